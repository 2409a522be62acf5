"""Lets a test observe each step of a job, pause or kill it at a step, and compare its weights."""

import hashlib
import os
import signal
import time

import torch


def on_step(step):
    """HOLD and DIE list a step for each attempt."""
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"attempt {attempt} step {step} at {time.time():.3f}", flush=True)
    if os.environ.get("DIE", "").split(",")[attempt:][:1] == [str(step)]:
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("HOLD", "").split(",")[attempt:][:1] == [str(step)]:
        print("holding in process", os.getpid(), flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)


def create_dataset():
    inputs = torch.randn(40, 8, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "labels": x.sum(0, keepdim=True)} for x in inputs]


def create_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def print_weights(model):
    if os.environ.get("RANK", "0") == "0":
        values = [parameter.tolist() for parameter in model.parameters()]
        print("weights", hashlib.sha1(repr(values).encode()).hexdigest(), flush=True)
