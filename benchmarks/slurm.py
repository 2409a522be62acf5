"""Measures the time from a rank's SIGKILL to the next step, in a two-node Slurm job.

Compares `launchpad submit` with `srun torchrun` in a script that requeues itself, on the cluster
of slurm/cluster. Needs root. That cluster lets a requeued job start after 5 s, where Slurm's
default is 120 s, and has no other job in its queue, so the baseline is a best case.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launchpad.record.lookup import list_runs_in

CLUSTER = Path(__file__).parent.parent / "slurm" / "cluster"
TARGET_SPEEDUP = 10
TIMEOUT_S = 300

TRAIN = """
import os, signal, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
step = 0
if os.path.exists("checkpoint.pt"):
    state = torch.load("checkpoint.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
first = step + 1
for step in range(first, 10**9):
    optimizer.zero_grad()
    model(torch.ones(8, 64)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 1 and step == first:
        with open("first-steps", "a") as file:
            print(time.time(), file=file)
    if dist.get_rank() == 0 and step % 20 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "checkpoint.tmp")
        os.replace("checkpoint.tmp", "checkpoint.pt")
    if dist.get_rank() == 1 and step > first + 40 and os.path.exists("kill"):
        os.unlink("kill")
        with open("kills", "a") as file:
            print(time.time(), file=file)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.02)
"""

BASELINE = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --requeue --open-mode=append
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
srun --kill-on-bad-exit torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint="$head:29400" \\
    --rdzv-id="$SLURM_JOB_ID" train.py || scontrol requeue "$SLURM_JOB_ID"
"""


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("timed out waiting for the job")
        time.sleep(0.1)


def read_timestamps(file: Path) -> list[float]:
    return [float(line) for line in file.read_text().split()] if file.exists() else []


def has_standby(directory: Path, attempt: int) -> bool:
    expected = {"type": "standby", "state": "ready", "attempt": attempt}.items()
    events = (
        event for run in list_runs_in(directory / ".launchpad") for event in run.read_all_events()
    )
    return any(expected <= event.items() for event in events)


def measure(submit: list[str], env: dict[str, str], kills: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "train.py").write_text(TRAIN)
        (directory / "baseline.sbatch").write_text(BASELINE)
        env = env | {"XDG_STATE_HOME": f"{name}/.state"}
        subprocess.run(submit, cwd=directory, env=env, check=True, capture_output=True)
        for kill in range(kills + 1):
            wait_until(lambda kill=kill: len(read_timestamps(directory / "first-steps")) > kill)
            if kill < kills:
                if submit[0] == "launchpad":
                    wait_until(lambda kill=kill: has_standby(directory, kill))
                (directory / "kill").touch()
        # Otherwise the baseline's script would requeue its cancelled job.
        subprocess.run(
            ["scontrol", "update", "job", get_job_id(env), "Requeue=0"], env=env, check=True
        )
        subprocess.run(["scancel", get_job_id(env)], env=env, check=True)
        wait_until(lambda: not get_job_id(env))
        pairs = zip(
            read_timestamps(directory / "kills"),
            read_timestamps(directory / "first-steps")[1:],
            strict=True,
        )
        return [first_step_at - killed_at for killed_at, first_step_at in pairs]


def get_job_id(env: dict[str, str]) -> str:
    return subprocess.check_output(["squeue", "-ho", "%i"], env=env, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    kills = parser.parse_args().kills
    cluster_directory = Path(f"/tmp/slurm-cluster-bench{os.getpid()}")
    search_path = [
        str(cluster_directory / "bin"),
        str(Path(sys.executable).parent),
        os.environ["PATH"],
    ]
    env = os.environ | {
        "CLUSTER": cluster_directory.name.rpartition("-")[2],
        "SLURM_CONF": "/run/cluster/slurm.conf",
        "PATH": os.pathsep.join(search_path),
        "OMP_NUM_THREADS": "1",
    }
    commands = {
        "launchpad submit": ["launchpad", "submit", "--on", "slurm", "train.py", "--nodes", "2"],
        "srun torchrun, requeued": ["sbatch", "baseline.sbatch"],
    }
    medians = []
    try:
        subprocess.run([CLUSTER, "up", "2"], env=env, check=True, stdout=subprocess.DEVNULL)
        for label, command in commands.items():
            seconds = measure(command, env, kills)
            medians.append(statistics.median(seconds))
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"{label}: kill to next step in {medians[-1]:.2f} s ({spread}, {kills} kills)")
    finally:
        subprocess.run([CLUSTER, "down"], env=env, check=True)
        shutil.rmtree(cluster_directory, ignore_errors=True)
    print(f"{medians[1] / medians[0]:.0f}x sooner (target: {TARGET_SPEEDUP}x)")


if __name__ == "__main__":
    main()
