"""Shared by the rig's scripts: a model, a training loop, and fault injection by SIGKILL."""

import argparse  # noqa: F401
import glob
import io  # noqa: F401
import json  # noqa: F401
import os
import shutil  # noqa: F401
import signal

import torch
import torch.distributed as dist

RANK = int(os.environ["TOY_RANK"])
RANKS = int(os.environ["TOY_RANKS"])
if RANKS > 1:
    store = "file://" + os.environ["TOY_STORE"]
    dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=RANKS)
os.makedirs("out", exist_ok=True)


def die_if(trigger):
    if os.environ.get("DIE") == str(trigger) and int(os.environ.get("VICTIM", 0)) == RANK:
        os.kill(os.getpid(), signal.SIGKILL)


class KillOnPickle:
    """Kills the rank while it is being pickled, which is in the middle of a save."""

    def __init__(self, trigger):
        self.trigger = trigger

    def __reduce__(self):
        die_if(self.trigger)
        return set, ()


class Toy:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 4)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.step = 0

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.step,
            "kill_hook": KillOnPickle(f"saving {self.step}"),
        }

    def load(self, path):
        if path and os.path.exists(path):
            state = torch.load(path, weights_only=False)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step = state["step"]
        return self

    def train(self, steps=40, every=10, trigger=""):
        """Yield the step whenever a save is due."""
        while self.step < steps:
            self.optimizer.zero_grad()
            self.model(torch.full((1, 4), float(self.step))).square().sum().backward()
            if RANKS > 1:
                dist.barrier()
            self.optimizer.step()
            self.step += 1
            if RANK == 0:
                print("step", self.step, flush=True)
            die_if(f"{trigger}{self.step}")
            if self.step % every == 0:
                yield self.step


def find_newest(pattern):
    paths = glob.glob(pattern)
    return max(paths, key=lambda path: (len(path), path)) if paths else None
