"""Injects seeded random faults into real runs, and compares each with an uninterrupted run.

    python benchmarks/soak.py --on one-node --faults 200
    python benchmarks/soak.py --on one-node --faults 50 --per-run 50 --endurance
    python benchmarks/soak.py --on slurm --faults 30
    k8s/cluster exec python benchmarks/soak.py --on k8s --faults 30    # K8S_CLUSTER_NODES=3

It needs root, to mount the disks that it fills. The implementation is in tests/soak.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Replaces this directory, whose soak.py, slurm.py and k8s.py shadow the test packages.
sys.path.pop(0)
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from harness import Workspace
from k8s.helpers import get_cluster_directory
from soak import oracle
from soak.runner import SoakRun, run_soak
from soak.schedule import ENVIRONMENTS, Schedule, generate_schedule


def run_schedule(schedule: Schedule, digests: dict[int, str]) -> SoakRun | None:
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    try:
        run = run_soak(Workspace(directory), schedule, digests)
    except AssertionError as error:
        print(f"{error}\nFAILED; its files are in {directory}\n", flush=True)
        return None
    shutil.rmtree(directory)
    print(f"clean: {schedule.replay} ({schedule.save_method})", flush=True)
    return run


def print_summary(runs: list[SoakRun]) -> None:
    faults = [fault for run in runs for fault in run.schedule.faults]
    for field in ("kind", "moment"):
        counts = Counter(getattr(fault, field) for fault in faults).most_common()
        print(f"  {field}s: {', '.join(f'{name} {count}' for name, count in counts)}")
    print(f"  stopped for a correct reason, and resumed: {sum(run.resume_count for run in runs)}")
    for run in runs:
        supervisor = run.resource_usage.get_longest_lived()
        files, sizes = run.resource_usage.files[supervisor], run.resource_usage.bytes[supervisor]
        if len(sizes) >= oracle.MIN_RESTARTS_FOR_GROWTH_CHECK:
            growth_bytes = run.resource_usage.compute_growth(supervisor)
            print(
                f"  one supervisor, {len(sizes) - 1} restarts: {files[1]} to {files[-1]} files, "
                f"{sizes[1] / 2**20:.1f} to {sizes[-1] / 2**20:.1f} MB, "
                f"typically {growth_bytes / 1024:+.0f} KB per restart"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--on", choices=ENVIRONMENTS, default=ENVIRONMENTS[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--per-run", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; incremented per run")
    parser.add_argument("--at-once", type=int, default=1, help="concurrent runs")
    parser.add_argument("--endurance", action="store_true", help="never kill the supervisor")
    parser.add_argument("--python", help="the job's interpreter, such as one with an old torch")
    args = parser.parse_args()
    if args.on == "k8s" and (args.at_once > 1 or args.python or not get_cluster_directory()):
        parser.error("--on k8s runs under `k8s/cluster exec`, one run at a time, in this Python")
    counts = [min(args.per_run, args.faults - n) for n in range(0, args.faults, args.per_run)]
    schedules = [
        generate_schedule(
            args.on,
            args.seed + n,
            count,
            endurance=args.endurance,
            python=args.python,
        )
        for n, count in enumerate(counts)
    ]
    started = time.monotonic()
    digests = oracle.compute_reference_digests(
        max(schedule.steps for schedule in schedules), schedules[0].python
    )
    with ThreadPoolExecutor(args.at_once) as pool:
        clean = list(
            filter(None, pool.map(lambda schedule: run_schedule(schedule, digests), schedules))
        )
    minutes = (time.monotonic() - started) / 60
    total = sum(len(run.schedule.faults) for run in clean)
    print(f"{len(clean)} of {len(schedules)} runs clean, with {total} faults, in {minutes:.1f} min")
    print_summary(clean)
    sys.exit(len(clean) < len(schedules))


if __name__ == "__main__":
    main()
