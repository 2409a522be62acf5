import argparse
import os

import torch
import training_utils
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()

accelerator = Accelerator(cpu=True)
model = training_utils.create_network()
loader = torch.utils.data.DataLoader(
    training_utils.create_dataset(), batch_size=8 // accelerator.num_processes
)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
start = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    start = int(os.path.basename(args.resume_from_checkpoint).replace("epoch_", "")) + 1
for epoch in range(start, 4):
    for index, batch in enumerate(loader):
        optimizer.zero_grad()
        accelerator.backward((model(batch["x"]) - batch["labels"]).square().mean())
        optimizer.step()
        training_utils.on_step(5 * epoch + index + 1)
    accelerator.save_state(f"out/epoch_{epoch}")
training_utils.print_weights(model)
accelerator.end_training()
