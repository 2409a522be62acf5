import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training_utils
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


class State:
    step = 0

    def state_dict(self):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optim": moments, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        self.step = state["step"]


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(training_utils.create_network())
optimizer = torch.optim.Adam(model.parameters())
state = State()
if os.path.exists("out/state"):
    dcp.load({"app": state}, checkpoint_id="out/state")
data = training_utils.create_dataset()
while state.step < 20:
    sample = data[2 * state.step + dist.get_rank()]
    optimizer.zero_grad()
    (model(sample["x"]) - sample["labels"]).square().sum().backward()
    optimizer.step()
    state.step += 1
    training_utils.on_step(state.step)
    if state.step % 5 == 0:
        dcp.save({"app": state}, checkpoint_id="out/state")
training_utils.print_weights(model)
dist.destroy_process_group()
