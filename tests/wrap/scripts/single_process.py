"""A one-process job whose timing other jobs control through marker files."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--name", default=os.environ.get("JOB_NAME"))
parser.add_argument("--start-after", help="a file to wait for before importing torch")
parser.add_argument("--finish-after", help="a file to wait for after the first checkpoint")
parser.add_argument("--resume")
args = parser.parse_args()
# In a file, so that a rerun without the fault has the same arguments.
fault_file = Path(f"{args.name}.fault")
fault = fault_file.read_text() if fault_file.exists() else None


def wait_for_file(name):
    while name and not os.path.exists(name):
        time.sleep(0.05)


Path(f"{args.name}.launched").touch()
wait_for_file(args.start_after)
if fault == "startup":
    sys.exit("no such dataset")

import torch  # noqa: E402
from job import Descent  # noqa: E402

args = parser.parse_args()  # launchpad finds the resume option only once torch is imported
if fault == "first-forward":
    torch.optim.SGD([torch.zeros(1)])
    raise MemoryError
weights, optimizer, start_step = torch.zeros(1), Descent(), 0
if args.resume:
    start_step = torch.load(args.resume)["step"]
print(f"{args.name} starts after step {start_step} from {args.resume}")
for step in range(start_step + 1, 11):
    optimizer.step(weights, torch.ones(1))
    if step == 5:
        state = {"model": {"weights": weights}, "optimizer": {"state": {}, "param_groups": []}}
        os.makedirs(args.name, exist_ok=True)
        torch.save({**state, "step": step}, f"{args.name}/last.pt")
        Path(f"{args.name}.saved").touch()
        wait_for_file(args.finish_after)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "system-exit":
            raise SystemExit(3)
        if fault == "raise":
            raise ValueError("a bad batch")
with open(f"{args.name}.completed", "a") as file:
    file.write("completed\n")
