"""Exits while a gloo worker still has tensors to release, each of which needs the GIL.

Without the probe it then aborts or, with --ddp, deadlocks when DDP frees the process group.
"""

import sys

import torch
import torch.distributed as dist


def leave_tensors_unreleased():
    sys.setswitchinterval(100)  # a worker then gets the GIL only when this thread releases it
    tensors = [torch.ones(1) for _ in range(30_000)]
    reduced = dist.group.WORLD.allreduce_coalesced(tensors).get_future()
    del tensors
    while not reduced.done():
        pass


def run_with_ddp():
    import torch._dynamo  # if imported later, it keeps the process group alive

    dist.init_process_group("gloo")
    _model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    leave_tensors_unreleased()
    dist.destroy_process_group()


if "--ddp" in sys.argv:
    run_with_ddp()
else:
    dist.init_process_group("gloo")
    print("finished", flush=True)
    leave_tensors_unreleased()
