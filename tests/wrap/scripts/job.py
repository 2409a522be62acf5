"""A tiny job that any launcher can start, or that spawns its ranks. It resumes with --resume."""

import argparse
import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


class Descent(torch.optim.Optimizer):
    """Leaves out `Optimizer.__init__`, whose imports take as long as torch's."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})
        if hasattr(self, "_hook_for_profile"):
            self._hook_for_profile()

    def step(self, weights, gradient):
        weights -= 0.125 * gradient


def inject_fault(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(7)
    if fault == "mismatch":
        dist.barrier()  # the mismatch
    if fault == "hold":
        print("holding", flush=True)
        time.sleep(3600)
    if fault == "raise":
        raise ValueError("a bad batch")  # the bug


def train(rank, args):
    if args.faults == ["late"] and (rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, "0"):
        time.sleep(3600)
    if args.spawn:
        init_method = f"file://{os.path.abspath('store')}-{os.getppid()}"
        dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    else:
        dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    weights, optimizer, start_step = torch.zeros(4), Descent(), 0
    if args.resume:
        state = torch.load(args.resume)
        weights, start_step = state["model"]["weights"], state["step"]
    print(f"{args.out} starts after step {start_step}")
    for step in range(start_step + 1, 21):
        if rank == args.fault_rank and step == start_step + 7 and attempt < len(args.faults):
            inject_fault(args.faults[attempt])
        gradient = weights - (step + rank)
        dist.all_reduce(gradient)
        optimizer.step(weights, gradient)
        if rank == 0 and step % 5 == 0:
            state = {"model": {"weights": weights}, "optimizer": {"state": {}, "param_groups": []}}
            os.makedirs(args.out, exist_ok=True)
            torch.save({**state, "step": step}, os.path.join(args.out, "last.pt"))
        dist.barrier()
    print(f"{args.out} finished with {weights[0].item()!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=lambda text: text.split(","), default=[])
    parser.add_argument("--fault-rank", type=int, default=1)
    parser.add_argument("--spawn", choices=["spawn", "fork"])
    parser.add_argument("--out", default="out")
    parser.add_argument("--resume")
    parser.add_argument("--only-print", action="store_true")
    parser.add_argument("--local_rank", "--local-rank")
    args = parser.parse_args()
    if args.only_print:
        print("arguments:", sys.argv[1:])
    elif args.spawn:
        torch.multiprocessing.start_processes(train, (args,), 2, start_method=args.spawn)
    else:
        train(None, args)
