"""Measures the cost of the code snapshot, at a typical project size and at ten times that size.

    python benchmarks/code_snapshot.py [--data-files 1000000] [--launches 5]

The project's modules are copies of launchpad's own. A launch is one rank that imports 50 of them.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launchpad
from launchpad.code_snapshot.selection import LAUNCH_LIMITS
from launchpad.code_snapshot.server import SnapshotServer
from launchpad.code_snapshot.snapshot import save_snapshot, take_snapshot
from launchpad.code_snapshot.store import SnapshotStore
from launchpad.record.lookup import create_run
from launchpad.spec.load import load_job
from launchpad.units import format_size

USUAL_FILE_COUNT = 500
IMPORTED_FILE_COUNT = 50
LAUNCHPAD = Path(sys.executable).with_name("launchpad")


def create_project(project: Path, file_count: int) -> None:
    sources = itertools.cycle(
        path.read_text() for path in Path(launchpad.__path__[0]).rglob("*.py")
    )
    for index in range(file_count):
        path = project / f"package_{index // 25}" / f"module_{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"# {line}\n" for line in next(sources).splitlines()))
    imports = (f"import package_{i // 25}.module_{i}\n" for i in range(IMPORTED_FILE_COUNT))
    (project / "train.py").write_text("".join(imports))


def create_data_set(directory: Path, file_count: int) -> None:
    """Hard links, which need no inodes."""
    for index in range(file_count):
        class_directory = directory / f"class_{index // 1000}"
        if index % 1000 == 0:
            class_directory.mkdir(parents=True)
            (class_directory / "0.jpg").touch()
        else:
            os.link(class_directory / "0.jpg", class_directory / f"{index}.jpg")


def measure_snapshot(label: str) -> None:
    spec = load_job(["train.py"], {})
    store = SnapshotStore(create_run(None), spec, 0)
    store.create_directories()
    server, start = SnapshotServer(spec, store), time.perf_counter()
    server.snapshot = save_snapshot(take_snapshot(spec, LAUNCH_LIMITS), store.manifest_path)
    stored = time.perf_counter()
    server.prepare_restoring_attempt()
    print(
        f"{label}: {len(server.snapshot.files)} files, {format_size(server.snapshot.size_bytes)}; "
        f"{stored - start:.2f} s in the background, "
        f"{(time.perf_counter() - stored) * 1000:.0f} ms at a restart",
        flush=True,
    )


def time_launch(*options: str) -> float:
    start = time.perf_counter()
    subprocess.run([LAUNCHPAD, "run", *options, "train.py"], check=True, capture_output=True)
    return time.perf_counter() - start


def measure_launch(launch_count: int) -> None:
    ratios = [time_launch() / time_launch("--no-code-snapshot") for _ in range(launch_count)]
    if ratios:
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  launch: {statistics.median(ratios):.2f} ({spread}) of one without a snapshot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-files", type=int, default=1_000_000)
    parser.add_argument("--launches", type=int, default=5)
    options = parser.parse_args()
    cases = (
        ("usual size", USUAL_FILE_COUNT, 0),
        ("ten times the size", 10 * USUAL_FILE_COUNT, 0),
        (f"usual size and {options.data_files} data files", USUAL_FILE_COUNT, options.data_files),
    )
    for label, file_count, data_file_count in cases:
        with tempfile.TemporaryDirectory() as directory:
            project = Path(directory, "project")
            create_project(project, file_count)
            create_data_set(project / "data", data_file_count)
            os.environ["XDG_STATE_HOME"] = directory
            os.chdir(project)
            measure_snapshot(label)
            measure_launch(options.launches)
            os.chdir("/")


if __name__ == "__main__":
    main()
