"""A small model under FSDP or torch.compile. It resumes by itself, and prints its exact weights."""

import argparse
import hashlib
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--compile", metavar="BACKEND")
parser.add_argument("--compile-optimizer", action="store_true")
parser.add_argument("--slow-compile", type=float, default=0, help="seconds of work, on rank 1")
parser.add_argument("--faults", nargs="*", default=[], choices=["kill", "raise", "mismatch"])
args = parser.parse_args()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
step = 0


def backend(graph, inputs):
    """Compile a new shape slowly on rank 1 in the middle of training, while rank 0 waits."""
    if rank == 1 and step == 2 and args.slow_compile:
        print("compiling slowly")
        deadline = time.monotonic() + args.slow_compile
        while time.monotonic() < deadline:
            pass
    return torch._dynamo.lookup_backend(args.compile)(graph, inputs)


class Block(torch.nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x))


def inject_fault(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "mismatch":
        dist.broadcast(torch.zeros(3), src=0)
    raise ValueError("a bad batch")


def get_state():
    weights, moments = states.get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(Block(8, 16), Block(16, 2))
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
if os.path.exists("out/state"):
    saved = get_state()
    dcp.load(saved, checkpoint_id="out/state")
    states.set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    step = saved["step"]
forward = torch.compile(model, backend=backend, dynamic=False) if args.compile else model


def step_optimizer():
    optimizer.step()


if args.compile_optimizer:
    step_optimizer = torch.compile(step_optimizer, backend=backend)

while step < 15:
    if rank == 1 and attempt < len(args.faults) and step == 4 + 3 * attempt:
        inject_fault(args.faults[attempt])
    seed = torch.Generator().manual_seed(2 * step + rank)
    batch = torch.randn(6 if step == 2 else 4, 8, generator=seed)
    optimizer.zero_grad()
    (forward(batch) - batch[:, :2]).square().mean().backward()
    step_optimizer()
    step += 1
    if step % 3 == 0:
        dcp.save(get_state(), checkpoint_id="out/state")

full_parameters = [p.full_tensor() if args.fsdp else p for p in model.parameters()]
digest = hashlib.sha256(repr([p.tolist() for p in full_parameters]).encode()).hexdigest()
if rank == 0:
    counts = torch._dynamo.utils.counters
    print(f"weights {digest}")
    print(
        f"graphs {counts['stats']['unique_graphs']}, breaks {sum(counts['graph_break'].values())}"
    )
dist.destroy_process_group()
