"""Measures how soon an idle rank is reported on default settings, and how stall analysis scales.

python benchmarks/hangs.py
"""

import time
from statistics import median

from running_job import start_job, wait_until

from launchpad.watchdog.formatting import format_stacks
from launchpad.watchdog.observations import Collective, Frame, Inspection, RankInspection
from launchpad.watchdog.stall_analysis import analyze_stall
from launchpad.watchdog.stall_policy import Stall, StallHistory, StallLimits, evaluate_stall

ROUNDS = 3


def measure_report_latency() -> None:
    latencies_s = []
    for _ in range(ROUNDS):
        with start_job("launchpad", 4) as job:
            job.wait_for_standby()
            job.inject_fault("stuck", rank=1)
            wait_until(
                lambda job=job: "rank 1 has not entered it" in job.output, "the stall report"
            )
            latencies_s.append(time.monotonic() - job.read_events()[-1].at)
    print(f"an idle rank, until it is reported: {median(latencies_s):.1f} s (target: 15 s)")


def measure_analysis(rank_count: int) -> None:
    """Groups of 8 wait on each other in a ring, under stacks 40 frames deep."""
    c10d = Frame("all_reduce", "/env/site-packages/torch/distributed/distributed_c10d.py", 1)
    stack = (c10d, *(Frame(f"layer_{n}", "model.py", n) for n in range(39)))
    groups = {
        f"{n}/0": ((n, n + 8, 1), ((n + 8) % rank_count, (n + 8) % rank_count + 1, 1))
        for n in range(0, rank_count, 8)
    }
    inspections = {}
    for rank in range(rank_count):
        own_group, previous_group = (
            f"{rank - rank % 8}/0",
            f"{(rank - rank % 8 - 8) % rank_count}/0",
        )
        pending = (Collective(own_group, 7, "all_reduce", is_latest=True),)
        inspections[rank] = RankInspection(
            rank,
            stack=stack,
            pending=pending,
            last_sequence_numbers={own_group: 7, previous_group: 6},
        )
    started_at = time.perf_counter()
    analysis = analyze_stall(Inspection(0, inspections, groups), Inspection(1, inspections, groups))
    stall = Stall(analysis, 5, 5, 5, 0, 0.5, True, True, True, len(analysis.activities))
    termination_reason = evaluate_stall(stall, StallLimits(120), StallHistory())
    format_stacks(analysis)
    assert termination_reason and termination_reason.cause == "collective-mismatch"
    print(
        f"analyzing {rank_count} ranks: {time.perf_counter() - started_at:.2f} s "
        "(target: 2 s for 16384)"
    )


if __name__ == "__main__":
    for size in (1024, 16384):
        measure_analysis(size)
    measure_report_latency()
