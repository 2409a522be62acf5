"""A minimal data-parallel job that resumes from its own checkpoint, with injectable faults.

It reduces gradients manually, because DDP would double the import time of many tests.
"""

import argparse
import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--fault", choices=["kill", "raise", "segfault", "exit", "hang"])
parser.add_argument("--fault-rank", type=int, default=1)
parser.add_argument("--fault-step", type=int, default=7)
parser.add_argument("--fault-attempts", type=int, default=1)
parser.add_argument("--hold-at", type=int, help="wait at this step until the file `go` exists")
parser.add_argument("--start-from", default="checkpoint.pt")
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class MinimalSGD(torch.optim.Optimizer):
    """Skips `Optimizer.__init__`, which triggers the same imports as DDP."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self, weights, gradient):
        weights -= 0.125 * gradient


def inject_fault():
    if args.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if args.fault == "segfault":
        ctypes.string_at(0)
    if args.fault == "exit":
        sys.exit(7)
    if args.fault == "hang":
        time.sleep(3600)
    raise ValueError("a bad batch")


def wait_for_go_file():
    """Wait on all ranks for the file `go`. The collectives count as progress meanwhile."""
    print(f"holding in attempt {attempt}")
    has_go_file = torch.zeros(1)
    while not has_go_file.item():
        time.sleep(0.05)
        has_go_file.fill_(os.path.exists("go"))
        dist.all_reduce(has_go_file)


dist.init_process_group("gloo")
rank = dist.get_rank()
weights, optimizer, resumed_step = torch.zeros(4), MinimalSGD(), 0
if os.path.exists(args.start_from):
    state = torch.load(args.start_from)
    weights, resumed_step = state["model"]["weights"], state["step"]
# The other start methods import this script again, and it has no `__main__` guard.
worker_options = {"num_workers": args.workers, "multiprocessing_context": "fork"}
batches = iter(torch.utils.data.DataLoader(range(1000), **(worker_options if args.workers else {})))
print(f"attempt {attempt} starts after step {resumed_step}")
for step in range(resumed_step + 1, args.steps + 1):
    next(batches)
    if step == args.hold_at:
        wait_for_go_file()
    is_due = (rank, step) == (args.fault_rank, args.fault_step) and attempt < args.fault_attempts
    if args.fault and is_due:
        inject_fault()
    gradient = weights - (step + rank)
    dist.all_reduce(gradient)
    optimizer.step(weights, gradient)
    if rank == 0 and step % args.save_every == 0:
        state = {"model": {"weights": weights}, "optimizer": {"state": {}, "param_groups": []}}
        torch.save({**state, "step": step}, "checkpoint.pt")
    dist.barrier()
print(f"finished with {weights[0].item()!r}")
dist.destroy_process_group()
