"""The job that the launcher benchmarks run: DDP, a checkpoint, and injected faults.

The file `fault-RANK` names a fault, and the step within a save interval at which to trigger it.
The job logs timestamps to the file `job-events`, so that no result depends on a launcher's clock.
"""

import argparse
import contextlib
import ctypes
import importlib
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--sleep", type=float, default=0.01, help="simulates waiting for a GPU")
parser.add_argument("--save-every", type=int, required=True)
parser.add_argument("--atomic", action="store_true", help="save under another name, then rename")
parser.add_argument("--heartbeats", action="store_true", help="report each step to ft_launcher")
parser.add_argument("--group-timeout", type=float)
parser.add_argument("--also-import", action="append", default=[], metavar="MODULE")
args = parser.parse_args()
for module in args.also_import:
    importlib.import_module(module)


def log_event(event):
    os.write(event_fd, f"{event} {os.getpid()} {time.monotonic()} {step}\n".encode())


def create_step_context():
    """Return a context for each step. Saves and evaluations are outside it, with no timeout."""
    if not args.heartbeats:
        return contextlib.nullcontext
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client = RankMonitorClient()
    client.init_workload_monitoring()

    @contextlib.contextmanager
    def section():
        client.start_section("step")
        yield
        client.end_section("step")

    return section


def pop_due_fault():
    """Return the fault that is due at this step and its duration, or (None, None)."""
    path = f"fault-{rank}"
    if os.path.exists(path):
        with open(path) as file:
            fault, offset, seconds = file.read().split()
        if step % args.save_every == int(offset):
            os.remove(path)
            return fault, float(seconds)
    return None, None


def kill_self():
    log_event("fault")
    os.kill(os.getpid(), signal.SIGKILL)


def raise_segfault():
    ctypes.string_at(0)


def raise_error():
    raise ValueError("a bad batch")


def leak_memory():
    allocations = []
    while True:
        allocations.append(b"x" * 2**24)
        log_event("fault")  # the last event marks the time of the OOM kill


STEP_FAULTS = {
    "kill": kill_self,
    "early-kill": kill_self,
    "segfault": raise_segfault,
    "exception": raise_error,
    "oom": leak_memory,
    "mismatch": dist.barrier,
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stuck": lambda: time.sleep(10**6),
}


class KillOnPickle:
    """Kills the rank from within `torch.save`."""

    def __reduce__(self):
        kill_self()


class SlowDisk:
    BYTES_PER_S = 2**21
    CHUNK = 2**17

    def __init__(self, file):
        self.file, self.flush = file, file.flush

    def write(self, data):
        for start in range(0, len(data), self.CHUNK):
            time.sleep(self.file.write(data[start : start + self.CHUNK]) / self.BYTES_PER_S)
        return len(data)


def evaluate(seconds):
    deadline = time.monotonic() + seconds
    with torch.no_grad():
        while time.monotonic() < deadline:
            model(batch)


def save(fault, seconds):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    path = "checkpoint.tmp" if args.atomic else "checkpoint.pt"
    if fault == "save-kill":
        state["extra"] = KillOnPickle()
    if fault == "slow-save":
        state["extra"] = torch.zeros(int(seconds * SlowDisk.BYTES_PER_S), dtype=torch.uint8)
        with open(path, "wb") as file:
            torch.save(state, SlowDisk(file))
    else:
        torch.save(state, path)
    if args.atomic:
        os.replace(path, "checkpoint.pt")


def run_save_phase(fault, seconds):
    """Run rank 0's evaluation and save, during which the other ranks wait."""
    if fault:
        log_event("fault")
    if fault == "evaluation":
        evaluate(seconds)
    if fault == "idle-wait":
        time.sleep(seconds)
    save(fault, seconds)
    print(f"step {step}")


event_fd = os.open("job-events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
dist.init_process_group("gloo", timeout=args.group_timeout and timedelta(0, args.group_timeout))
rank, step = dist.get_rank(), 0
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(args.size, args.size) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
if os.path.exists("checkpoint.pt"):
    try:
        state = torch.load("checkpoint.pt")
    except Exception:
        log_event("corrupt")
        raise
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
ddp_model = torch.nn.parallel.DistributedDataParallel(model)
batch = torch.randn(args.size, args.size)
step_context = create_step_context()

while True:
    with step_context():
        step += 1
        fault, seconds = pop_due_fault()
        if fault in STEP_FAULTS:
            log_event("fault")
            STEP_FAULTS[fault]()
        optimizer.zero_grad()
        ddp_model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(args.sleep)
    if rank == 0:
        log_event("step")
    if step % args.save_every == 0:
        if rank == 0:
            run_save_phase(fault, seconds)
        dist.barrier()
