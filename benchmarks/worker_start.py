"""Measures the time that the probe adds to the start of a DataLoader worker, for each start method.

python benchmarks/worker_start.py [--repeats 5]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

START_METHODS = ("fork", "forkserver", "spawn")
RESULT_FILE = "durations.json"


def time_first_batch(start_method: str) -> float:
    import torch

    started_at = time.perf_counter()
    loader = torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context=start_method)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started_at


def run_rank(repeat_count: int) -> None:
    durations = {}
    for method in START_METHODS:
        time_first_batch(method)  # starts the fork server
        durations[method] = statistics.median(time_first_batch(method) for _ in range(repeat_count))
    Path(RESULT_FILE).write_text(json.dumps(durations))


def measure(launcher: list[str], repeat_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        script = [str(Path(__file__).resolve()), "--as-rank", f"--repeats={repeat_count}"]
        command = [sys.executable, "-m", *launcher, *script]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return json.loads(Path(directory, RESULT_FILE).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        run_rank(arguments.repeats)
        return
    baseline = measure(["torch.distributed.run", "--standalone"], arguments.repeats)
    supervised = measure(["launchpad", "run", "--no-standby"], arguments.repeats)
    for method in START_METHODS:
        print(
            f"{method}: first batch after {supervised[method] * 1000:.0f} ms, "
            f"{supervised[method] / baseline[method]:.2f} of torchrun's time"
        )


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    import torch  # noqa: F401  # as a training script does, so that the fork server preloads it
