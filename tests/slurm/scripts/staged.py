"""A small training job that waits at each step in --holds until the file go-STEP exists.

While waiting, it continues to load batches and run collectives, and saves on SIGUSR1. Its last
rank fails in the way that the file `fault` specifies.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--holds", type=int, nargs="*", default=[])
parser.add_argument("--save-every", type=int, default=4)
parser.add_argument("--out", default="weights.pt")
args = parser.parse_args()
save_requests = []
signal.signal(signal.SIGUSR1, lambda *_: save_requests.append(True))


class SgdOptimizer(torch.optim.Optimizer):
    """Skips `Optimizer.__init__`, whose imports take seconds."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self, gradient):
        weights.sub_(0.1 * gradient)


def save_checkpoint(step):
    if rank == 0:
        state = {"model": {"weights": weights}, "optimizer": {"state": {}, "param_groups": []}}
        torch.save({**state, "step": step}, "checkpoint.pt")


def inject_fault():
    with open("fault") as file:
        fault = file.read()
    os.unlink("fault")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(3600)
    if fault == "supervisor":
        with open(f"/proc/{os.getppid()}/stat") as file:
            os.kill(int(file.read().rpartition(")")[2].split()[1]), signal.SIGKILL)
    raise RuntimeError(fault)


def wait_for_release(step):
    if rank == 0:
        print(f"holding at {step} in attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}")
    while True:
        next(batches)
        flags = torch.tensor([os.path.exists(f"go-{step}"), bool(save_requests)], dtype=torch.float)
        dist.all_reduce(flags)
        if flags[0]:
            return
        if flags[1]:
            save_requests.clear()
            save_checkpoint(step)
        if rank == dist.get_world_size() - 1 and os.path.exists("fault"):
            inject_fault()
        time.sleep(0.2)


dist.init_process_group("gloo")
rank = dist.get_rank()
weights, optimizer, completed_step = torch.zeros(64), SgdOptimizer(), 0
if os.path.exists("checkpoint.pt"):
    state = torch.load("checkpoint.pt")
    weights, completed_step = state["model"]["weights"], state["step"]
# The other start methods import this script again, and it has no `__main__` guard.
loader = torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork")
batches = iter(loader)
for step in range(completed_step + 1, args.steps + 1):
    target = torch.randn(64, generator=torch.Generator().manual_seed(step * 100 + rank))
    gradient = torch.tanh(weights) - target
    dist.all_reduce(gradient)
    optimizer.step(gradient)
    if args.save_every and step % args.save_every == 0:
        save_checkpoint(step)
    if step in args.holds:
        wait_for_release(step)
if rank == 0:
    with open(args.out, "w") as file:
        file.write(" ".join(value.hex() for value in weights.tolist()))
dist.destroy_process_group()
