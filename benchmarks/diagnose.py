"""Measures the time and memory of `launchpad diagnose`, and the time of a live diagnosis.

Run: python benchmarks/diagnose.py [--megabytes 1000]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MB = 1_000_000
FAILURE = (
    b"\nTraceback (most recent call last):\n"
    b'  File "train.py", line 88, in main\n'
    b"    loss.backward()\n"
    b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    b"E0102 10:00:00 api.py:869] failed (exitcode: 1) local_rank: 3 (pid: 7) of binary: python\n"
)
SHAPES = {
    "training lines": "2026-01-02 10:00:00 INFO epoch 3 step {n} loss {x:.4f} lr 3e-4 data 0.02\n",
    "coloured bars": "\r\x1b[32m{n}%\x1b[0m|\x1b[34m██\x1b[0m| {n}/9000 [01:02<03:04, {x:.2f}it/s]",
    "a warning a line": "step {n} loss: nan aux_loss: nan, RuntimeError: retrying, world_size=8\n",
    "a caught error a step": (
        'step {n} loss {x:.4f}\nTraceback (most recent call last):\n  File "data.py", line 9\n'
        "OSError: image {n} is truncated\nstep {n}1 loss 1.0\nstep {n}2 loss 1.0\n"
    ),
    "one line": "step {n} loss {x:.4f} lr 3e-4 ",
}


def write_log(path: Path, shape: str, size: int) -> None:
    block = "".join(shape.format(n=n, x=9 / (n + 1)) for n in range(10_000)).encode()
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.write(FAILURE)


def measure_command(path: Path) -> tuple[float, float, float]:
    """Return the command's wall time and CPU time in seconds, and its peak RSS in megabytes."""
    command = [sys.executable, "-m", "launchpad", "diagnose", "--json", str(path)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert json.loads(output)["cause"] == "gpu-oom", output
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MB


def measure_live_diagnosis_ms() -> dict[str, float]:
    from launchpad.diagnosis.attempt_diagnosis import diagnose_attempt
    from launchpad.diagnosis.catalogue import load_catalogue
    from launchpad.diagnosis.evidence import AttemptEvidence, ExceptionInfo, MemoryUse, RankExit

    catalogue = load_catalogue()
    catalogue.prepare()
    lines = (SHAPES["training lines"].format(n=n, x=1.5) for n in range(5000))
    tail = "".join(lines).encode()[-(256 << 10) :]
    stack = "Traceback (most recent call last):\n" + '  File "a.py", line 1, in f\n    f()\n' * 12

    def make_rank_exit(rank: int, message: str) -> RankExit:
        text = f"{stack}RuntimeError: {message}\n"
        error = ExceptionInfo("RuntimeError", message, text, "a.py:1")
        return RankExit(rank, "node", tail + text.encode(), 1, rank / 1000, error)

    peers = [
        make_rank_exit(rank, "[gloo/pair.cc:5] Connection closed by peer") for rank in range(7)
    ]
    root_cause_exits = {
        "killed": RankExit(7, "node", tail, -9, 0.01),
        "user-error": make_rank_exit(7, "bad shape"),
    }
    medians = {}
    for cause, root_cause_exit in root_cause_exits.items():
        evidence = AttemptEvidence(
            (*peers, root_cause_exit), memory=MemoryUse(0, 1 << 30, "host", {})
        )
        times = []
        for _ in range(30):
            start = time.perf_counter()
            diagnosis = diagnose_attempt(evidence, catalogue)
            times.append(time.perf_counter() - start)
            assert (diagnosis.cause, diagnosis.ranks) == (cause, (7,))
        medians[cause] = statistics.median(times) * 1000
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the large logs")
    large_bytes = parser.parse_args().megabytes * MB
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "job.log")
        write_log(path, SHAPES["training lines"], 20_000)
        small_s = statistics.median(measure_command(path)[0] for _ in range(7))
        print(f"20 KB log: {small_s:.2f} s (target: under 0.5 s)")

        print("large logs (target: under 10 s per GB, and under 150 MB)")
        cases = [(name, large_bytes) for name in SHAPES if name != "one line"]
        results = {}
        for name, size in [
            *cases,
            ("training lines", large_bytes // 10),
            ("one line", large_bytes // 10),
        ]:
            write_log(path, SHAPES[name], size)
            results[name], cpu_s, memory = measure_command(path)
            print(
                f"  {size // MB:5} MB, {name:22} {results[name]:5.2f} s "
                f"({cpu_s:.2f} s of CPU), {memory:.0f} MB"
            )
        ratio = results["one line"] / results["training lines"]
        print(f"one line against many, per byte: {ratio:.2f}x (target: about 1x or less)")
    for cause, milliseconds in measure_live_diagnosis_ms().items():
        print(f"live, 8 ranks, {cause} seen after 7 peers' errors: {milliseconds:.1f} ms")


if __name__ == "__main__":
    main()
