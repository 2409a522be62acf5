"""A DDP job on NCCL that resumes from its own checkpoint and injects one fault.

Usage: job.py FAULT. At FAULT_STEP the first attempt waits for the file `go`, then injects FAULT.
The file `timestamps` gets the time of the fault and of each attempt's first step.
"""

import datetime
import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEP_COUNT, SAVE_INTERVAL, FAULT_STEP = 16, 5, 12
RANK, FAULT = int(os.environ["RANK"]), sys.argv[1]
CHECKPOINT, FAULT_MARKER = Path("checkpoint.pt"), Path("fault-injected")
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL rejects two ranks on one GPU unless their host ids differ. They then use sockets.
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo")


def record_timestamp(event):
    with open("timestamps", "a") as file:
        file.write(f"{event} {time.time()}\n")


def inject_kill():
    os.kill(os.getpid(), signal.SIGKILL)


def inject_stop():
    os.kill(os.getpid(), signal.SIGSTOP)  # line: stop


def inject_exception():
    raise ValueError("bad batch")  # line: exception


def inject_oom():
    torch.empty(2**41, dtype=torch.uint8, device=DEVICE)  # line: oom


def inject_assert():
    table, index = torch.ones(4, 4, device=DEVICE), torch.tensor([99], device=DEVICE)
    nn.functional.embedding(index, table).sum().item()  # line: assert


def inject_mismatch():
    # Large enough that neither side can finish from the other's buffered messages.
    tensor = torch.zeros(2**24, device=DEVICE)
    dist.broadcast(tensor, src=0)  # line: mismatch
    tensor.sum().item()


def inject_sleep():
    time.sleep(3600)  # line: sleep


def inject_evaluation():
    deadline = time.monotonic() + float(os.environ["EVALUATION_S"])
    matrix = torch.ones(1024, 1024, device=DEVICE)
    while time.monotonic() < deadline:
        (matrix @ matrix).sum().item()


def inject_none():
    pass


def reach_fault_step():
    is_first_attempt = not FAULT_MARKER.exists()
    is_released = torch.zeros(1, device=DEVICE)
    while not is_released.item():  # by collectives, since a stall would raise the idle timeout
        dist.all_reduce(is_released.fill_(Path("go").exists()))
        time.sleep(0.1)
    if is_first_attempt and RANK == 1:
        FAULT_MARKER.touch()
        record_timestamp("fault")
        globals()[f"inject_{FAULT}"]()
    tensor = torch.zeros(2**24, device=DEVICE)
    dist.all_reduce(tensor)  # line: all_reduce
    tensor.sum().item()


torch.cuda.set_device(DEVICE)
timeout = datetime.timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT_S", 600)))
dist.init_process_group("nccl", timeout=timeout)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
first_step = 1
if CHECKPOINT.exists():
    state = torch.load(CHECKPOINT, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first_step = state["step"] + 1
ddp = nn.parallel.DistributedDataParallel(model)

for step in range(first_step, STEP_COUNT + 1):
    generator = torch.Generator().manual_seed(100 * step + RANK)
    optimizer.zero_grad()
    loss = ddp(torch.randn(32, 256, generator=generator).to(DEVICE)).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    if step == first_step and RANK == 0:
        record_timestamp("first-step")
    if step == FAULT_STEP:
        reach_fault_step()
    if step % SAVE_INTERVAL == 0:
        if RANK == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, CHECKPOINT)
        dist.barrier()

if RANK == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    print("weights", hashlib.sha256(repr(weights).encode()).hexdigest())
dist.destroy_process_group()
