"""Setup shared by the watchdog's scripts: a process group, a few steps and a checkpoint."""

import datetime
import os
import time

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])


class NoOpOptimizer(torch.optim.Optimizer):
    """Skips `Optimizer.__init__`, whose imports take as long as importing torch."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self):
        pass


def init_group():
    timeout = datetime.timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", 1800)))
    dist.init_process_group("gloo", timeout=timeout)


def train(steps=3):
    optimizer = NoOpOptimizer()
    for _ in range(steps):
        dist.all_reduce(torch.ones(2))
        optimizer.step()


def save_checkpoint():
    if RANK == 0:
        state = {"model": {"w": torch.ones(1)}, "optimizer": {"state": {}, "param_groups": []}}
        torch.save({**state, "step": 3}, "checkpoint.pt")
    dist.barrier()


def burn_cpu(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10000))
