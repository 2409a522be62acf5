import argparse
import os
import signal

import torch
import torch.distributed as dist
import training_utils

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
save_requests = []
signal.signal(signal.SIGUSR1, lambda *_: save_requests.append(True))

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(training_utils.create_network())
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]
os.makedirs("out", exist_ok=True)
data = training_utils.create_dataset()
for step in range(start + 1, 21):
    sample = data[2 * step - 1 - dist.get_rank()]
    optimizer.zero_grad()
    (model(sample["x"]) - sample["labels"]).square().sum().backward()
    optimizer.step()
    training_utils.on_step(step)
    if (step % 5 == 0 or save_requests) and dist.get_rank() == 0:
        save_requests.clear()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "out/last.pt")
training_utils.print_weights(model)
dist.destroy_process_group()
