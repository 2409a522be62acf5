"""Time lost per failure on two NCCL ranks, under launchpad and under torchrun's own restart.

Time lost runs from the fault to the end of the first step after the restart.
"""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import Workspace

JOB = Path(__file__).parents[1] / "tests" / "gpu" / "scripts" / "job.py"
FAULTS = ("kill", "exception", "oom", "assert", "mismatch", "stop")


def measure_time_lost(launcher: str, fault: str, python: str, timeout_s: float) -> float:
    """Return the seconds lost, or infinity if the job has not recovered after `timeout_s`."""
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory))
        try:
            if launcher == "launchpad":
                run = workspace.launch("--nproc-per-node=2", f"--python={python}", JOB, fault)
                run.wait_for_standby()
            else:
                run = workspace.start(
                    *("--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"),
                    *("--nproc-per-node=2", JOB, fault),
                    launchpad=(python, "-m", "torch.distributed.run"),
                    # A restart that reuses the store reads the previous attempt's NCCL id.
                    env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
                )
            (workspace.path / "go").touch()
            run.wait(lambda: read_timestamps(workspace, "fault"), "the fault")
            (fault_time,) = read_timestamps(workspace, "fault")
            while time.time() < fault_time + timeout_s and run.process.poll() is None:
                if len(read_timestamps(workspace, "first-step")) > 1:
                    break
                time.sleep(0.1)
            restart_times = read_timestamps(workspace, "first-step")[1:]
            return restart_times[0] - fault_time if restart_times else math.inf
        finally:
            with contextlib.redirect_stdout(None):
                workspace.close()


def read_timestamps(workspace: Workspace, event: str) -> list[float]:
    path = workspace.path / "timestamps"
    lines = path.read_text().splitlines() if path.exists() else []
    return [float(line.split()[1]) for line in lines if line.startswith(f"{event} ")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the job's interpreter")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a recovery")
    args = parser.parse_args()
    print("| Fault | launchpad | torchrun |\n|---|---|---|")
    for fault in args.faults:
        cells = []
        for launcher in ("launchpad", "torchrun"):
            seconds = statistics.median(
                measure_time_lost(launcher, fault, args.python, args.timeout)
                for _ in range(args.repeats)
            )
            cells.append(f"{seconds:.1f} s" if seconds < math.inf else f"> {args.timeout:g} s")
        print(f"| {fault} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
