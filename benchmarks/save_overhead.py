"""Compares a protected save with a plain one, by size and by the number of saves.

    python benchmarks/save_overhead.py [size] [growth]

Protected and plain saves alternate in one rank, so both have the same disk and the same load.
The plain one is `torch.save.__wrapped__`, with the probe's file hooks suspended. SAVES=N
shortens `growth`. TMPDIR selects the file system.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHPAD = str(Path(sys.executable).with_name("launchpad"))
TARGET_RATIO, TARGET_MS = 0.05, 1.0
BLOCK_SIZE = 100

SCRIPT = """
import gc, json, os, sys, time, torch
reporter = next(one for one in gc.get_objects() if type(one).__name__ == "SaveReporter")
style, megabytes, save_count = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
weights = {f"{n}.weight": torch.ones(int(megabytes * 2**18) // 100) for n in range(100)}
parameter = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([parameter], lr=0.1)

def write(save, directory, step):
    state = {"model": weights, "optimizer": optimizer.state_dict(), "step": step}
    if style == "same path" or step == 1:
        save(state, f"{directory}/last.pt")
    elif style == "own open":
        with open(f"{directory}/last.pt", "wb") as file:
            save(state, file)
    elif style == "own rename":
        save(state, f"{directory}/last.tmp")
        os.replace(f"{directory}/last.tmp", f"{directory}/last.pt")
    else:
        save(weights if style == "weights only" else state, f"{directory}/step_{step}.pt")

times = {"plain": [], "protected": []}
for directory in times:
    os.mkdir(directory)
for step in range(1, save_count + 1):
    optimizer.step()
    for name in sorted(times, reverse=step % 2):
        time.sleep(0.002)  # simulates training, during which the leader validates the last save
        started = time.perf_counter()
        if name == "protected":
            write(torch.save, name, step)
        else:
            with reporter.suppress_events():
                write(torch.save.__wrapped__, name, step)
        times[name].append((time.perf_counter() - started) * 1000)
with open("times.json", "w") as file:
    json.dump(times, file)
"""


def measure_saves(style: str, megabytes: float, save_count: int) -> tuple[list[float], list[float]]:
    """Return the milliseconds of each plain save, and of each protected one."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "train.py").write_text(SCRIPT)
        command = [LAUNCHPAD, "run", "--no-standby", "train.py", style]
        subprocess.run(
            [*command, str(megabytes), str(save_count)],
            cwd=directory,
            env={**os.environ, "VIRTUAL_ENV": sys.prefix},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        times = json.loads(Path(directory, "times.json").read_text())
    return times["plain"], times["protected"]


def print_comparison(label: str, plain_ms: list[float], protected_ms: list[float]) -> None:
    plain, protected = statistics.median(plain_ms), statistics.median(protected_ms)
    verdict = "met" if protected - plain <= max(TARGET_MS, TARGET_RATIO * plain) else "MISSED"
    print(
        f"{label}: plain {plain:.2f} ms, protected {protected:.2f} ms, "
        f"{protected - plain:+.2f} ms, {protected / plain - 1:+.1%} "
        f"(target: +{TARGET_RATIO:.0%} or {TARGET_MS:g} ms, {verdict})",
        flush=True,
    )


def measure_by_size() -> None:
    for style in ("same path", "new path", "own open", "own rename"):
        print_comparison(f"1 MB, {style}", *measure_saves(style, 1, 200))
    for megabytes, save_count in ((100, 30), (1000, 7)):
        times = measure_saves("same path", megabytes, save_count)
        print_comparison(f"{megabytes} MB, same path", *times)


def measure_growth() -> None:
    save_count = int(os.environ.get("SAVES", 10_000))
    for style in ("same path", "new path", "weights only"):
        plain_ms, protected_ms = measure_saves(style, 0.05, save_count)
        for end in sorted({BLOCK_SIZE, min(1000, save_count), save_count}):
            block = slice(end - BLOCK_SIZE, end)
            print_comparison(f"{style}, at save {end}", plain_ms[block], protected_ms[block])
        mean_ms = statistics.mean(protected_ms) - statistics.mean(plain_ms)
        print(f"{style}, mean of all saves, with journal compaction: {mean_ms:+.2f} ms")


def main() -> None:
    benchmarks = {"size": measure_by_size, "growth": measure_growth}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
