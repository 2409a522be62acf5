"""Trains up to the step in the file `allowed`, and fails as the file `fault` specifies."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, SAVE_INTERVAL = 60, 5
must_save = False


class MomentumOptimizer(torch.optim.Optimizer):
    """Skips `Optimizer.__init__`, whose imports take as long as torch itself."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self, gradient):
        momentum.mul_(0.9).add_(gradient)
        weights.sub_(0.01 * momentum)


def request_save(signal_number, frame):
    global must_save
    must_save = True


def save_checkpoint():
    if rank == 0:
        model = {"weights": weights}
        optimizer = {"state": {0: {"momentum_buffer": momentum}}, "param_groups": []}
        torch.save({"model": model, "optimizer": optimizer, "step": step}, "checkpoint.pt")
    dist.barrier()


def inject_fault(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(3600)
    # cgroup v2 kills the entire container at its limit. On v1, the OOM killer must select PID 1.
    Path("/proc/1/oom_score_adj").write_text("1000")
    allocations = []
    while True:
        allocations.append(b"x" * 50_000_000)


def wait_for_permission():
    """Wait until the next step is allowed. The all_reduce shows progress to the watchdog."""
    global must_save
    while True:
        if rank == 1 and Path("fault").exists():
            fault = Path("fault").read_text()
            os.remove("fault")
            inject_fault(fault)
        allowed_step = int(Path("allowed").read_text())
        votes = torch.tensor([float(step >= allowed_step), float(must_save)])
        dist.all_reduce(votes)
        if votes[1]:
            must_save = False
            save_checkpoint()
        if not votes[0]:
            return
        if rank == 0:
            Path("held").write_text(f"{attempt} {step}")
        time.sleep(0.1)


signal.signal(signal.SIGUSR1, request_save)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
rank = dist.get_rank()
Path(f"seen-{rank}.json").write_text(json.dumps({"args": sys.argv[1:], "env": dict(os.environ)}))
weights, momentum, step = torch.zeros(8), torch.zeros(8), 0
if os.path.exists("checkpoint.pt"):
    state = torch.load("checkpoint.pt")
    weights, step = state["model"]["weights"], state["step"]
    momentum = state["optimizer"]["state"][0]["momentum_buffer"]
print(f"attempt {attempt} starts after step {step}", flush=True)
sgd = MomentumOptimizer()
while step < STEPS:
    wait_for_permission()
    step += 1
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    gradient = batch.T @ (batch @ weights - batch.sum(1).tanh()) / 16
    dist.all_reduce(gradient)
    sgd.step(gradient)
    if step % SAVE_INTERVAL == 0:
        save_checkpoint()
Path(f"weights-{rank}.txt").write_text(" ".join(value.hex() for value in weights.tolist()))
print("finished")
dist.destroy_process_group()
