"""A small job with one real fault, named by its first argument. Rank 1 is the one at fault."""

import argparse
import ctypes
import datetime
import os
import resource
import signal
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--resume")
ARGUMENTS = parser.parse_args()
FAULT = ARGUMENTS.fault
RANK = int(os.environ["RANK"])
GUILTY = RANK == 1
FIRST_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
FAULT_STEP = 4
kept = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.body = nn.Linear(4, 8 if FAULT == "model-mismatch" and GUILTY else 4)
        self.boxes = nn.Linear(4, 1)
        self.classes = nn.Linear(4, 1)

    def forward(self, x, scale):
        x = self.body(self.frozen(x))
        losses = {"classes": self.classes(x).mean(), "boxes": self.boxes(x).mean() * scale}
        if FAULT == "unused-parameters":
            del losses["boxes"]
        return losses


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if FAULT == "worker-crash":
            ctypes.string_at(0)
        return torch.zeros(4 << 20 if FAULT == "shm-exhausted" else 1)


def evaluate():
    for _ in range(1000):
        kept.append(torch.ones(1 << 19))
        time.sleep(0.02)


def inject():
    if FAULT == "bug":
        return {}["label"]  # the bug
    if FAULT == "exit":
        dist.destroy_process_group()  # or a thread of gloo's may abort the exit
        sys.exit(3)
    if FAULT == "segfault":
        ctypes.string_at(0)  # the segfault
    if FAULT == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "stall" and FIRST_ATTEMPT:
        time.sleep(600)  # the stall
    if FAULT == "impatient":
        time.sleep(600)
    if FAULT == "leak":
        evaluate()
    if FAULT == "disk-full":
        with open("/dev/full", "wb") as file:
            torch.save(torch.zeros(1 << 16), file)
    if FAULT == "too-many-open-files":
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        kept.extend(os.open(__file__, os.O_RDONLY) for _ in range(200))
    if FAULT in ("worker-crash", "shm-exhausted"):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}  # there is no main guard
        kept.extend(torch.utils.data.DataLoader(Samples(), batch_size=2, **options))
    return None


def before_start():
    if FAULT == "network-interface":
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
    if FAULT in ("port-in-use", "rendezvous-failed") and GUILTY:
        taken = socket.socket()
        taken.bind(("127.0.0.1", 0))
        serve = FAULT == "port-in-use"
        if serve:
            taken.listen()
        wait = datetime.timedelta(seconds=1)
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], 2, serve, wait)
    if FAULT == "corrupt-checkpoint" and GUILTY:
        torch.save(torch.zeros(1000), "weights.bin")
        os.truncate("weights.bin", 2000)
        torch.load("weights.bin")


def train_with_ddp():
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    first = 0
    if ARGUMENTS.resume:
        saved = torch.load(ARGUMENTS.resume)
        model.load_state_dict(saved["model"])
        first = saved["step"]
    for step in range(first, 8):
        at_fault = GUILTY and step == FAULT_STEP
        if at_fault:
            inject()
        losses = model(torch.ones(2, 4), float("nan") if at_fault and "nan" in FAULT else 1.0)
        loss = sum(term for term in losses.values() if term.isfinite() or FAULT != "nan-dropped")
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")
        if step + 1 == FAULT_STEP:
            if RANK == 0:
                torch.save({"model": model.state_dict(), "step": step + 1}, "last.pt")
            dist.barrier()


def only_talk():
    """Starts in half the time that DDP takes."""
    for step in range(8):
        if GUILTY and step == FAULT_STEP:
            if FAULT == "leaves-early":
                return
            inject()
        work = dist.all_reduce(torch.ones(4), async_op=True)
        if FAULT == "impatient" and step == FAULT_STEP:
            work.wait(datetime.timedelta(seconds=1))
        work.wait()


before_start()
dist.init_process_group("gloo")
if FAULT in ("unused-parameters", "nan-dropped", "nan", "model-mismatch", "bug", "stall"):
    train_with_ddp()
else:
    only_talk()
dist.destroy_process_group()  # gloo may abort a process that exits with its threads running
