"""The fault benchmark's scoring, on job events and output with known results."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT


@pytest.fixture(scope="module")
def bench():
    sys.path.append(str(ROOT / "benchmarks"))
    try:
        names = ("running_job", "launchers", "faults_plan", "faults_score", "faults_tables")
        yield SimpleNamespace(**{n.split("_")[-1]: importlib.import_module(n) for n in names})
    finally:
        sys.path.remove(str(ROOT / "benchmarks"))


def test_fault_is_scored_from_job_events(bench):
    event, score = bench.job.JobEvent, bench.score.score_fault

    def make_steps(pid, numbers, first_at, step_s=0.1):
        return [event("step", pid, first_at + n * step_s, step) for n, step in enumerate(numbers)]

    before = make_steps(10, range(1, 36), 0.1)
    # A leak logs events until it is killed, and rank 0 finishes one more step.
    fault = [event("fault", 12, 3.52, 36), event("fault", 12, 3.55, 36), *make_steps(10, [36], 3.6)]
    restarted_steps = make_steps(20, range(31, 47), 5.55, step_s=0.2)
    restarted = score(before, [*fault, *restarted_steps], 60, has_ended=False)
    assert (restarted.outcome, restarted.steps_redone) == ("restarted", 6)
    assert (restarted.lost_s, restarted.setback_s) == pytest.approx((2, 4))

    def get_outcome(after, has_ended=False):
        scored = score(before, [*fault, *after], 60, has_ended)
        return scored.outcome, scored.lost_s

    assert get_outcome([]) == ("capped", 60)
    assert (
        get_outcome([], has_ended=True)
        == get_outcome([event("corrupt", 20, 6, 0)])
        == ("job-lost", None)
    )
    assert get_outcome(make_steps(10, [37], 20)) == ("went-on", None)


@pytest.mark.parametrize(
    ("output", "ranks"),
    [
        ("[rank 0] Where: rank 9\nWhere:    ranks 0, 2-3 on vm at job.py:7", [0, 2, 3]),
        (
            "[rank0]: RuntimeError: Connection closed by peer\n"
            "api.py:1002] failed (exitcode: -9) local_rank: 1 (pid: 13529) of binary: python\n"
            "api.py:1002] failed (exitcode: 1) local_rank: 2 (pid: 13530) of binary: python",
            [1],
        ),
        (
            "[WARNING] [RankMonServer257@vm:3] Section 'step' has been open for 10 s\n"
            "failed (exitcode: -9) local_rank: 0 (pid: 1) of binary: python",
            [3],
        ),
        ("[rank2]: ValueError: a bad batch", []),
    ],
)
def test_blamed_ranks_come_from_the_launchers_first_failure_line(bench, output, ranks):
    assert bench.launchers.parse_blamed_ranks(output) == ranks


def test_every_launcher_gets_the_same_faults(bench):
    launchers = list(bench.launchers.LAUNCHERS.values())
    runs = bench.plan.plan_runs(launchers, bench.plan.TITLES, [1])
    for launcher in launchers:
        faults = [fault for run in runs if run.launcher == launcher for fault in run.faults]
        assert sorted(faults, key=str) == sorted(bench.plan.generate_faults(1), key=str)
    assert bench.plan.generate_faults(1) != bench.plan.generate_faults(2)


def test_a_cap_or_a_lost_job_stays_a_bound_in_the_tables(bench, tmp_path):
    def make_row(launcher, kind, get_outcome, lost_s):
        scored = {"outcome": get_outcome, "lost_s": lost_s, "steps_redone": 4, "setback_s": lost_s}
        run_fields = {
            "launch_s": 5,
            "memory_bytes": 2**30,
            "version": "1",
            "rank": 1,
            "blamed": [1],
        }
        return json.dumps({"launcher": launcher, "kind": kind, "seed": 1} | scored | run_fields)

    rows = [
        make_row("launchpad", "kill", "restarted", 99),  # replaced by the next
        make_row("launchpad", "kill", "restarted", 0.5),
        make_row("torchrun", "kill", "restarted", 6),
        make_row("ft_launcher", "kill", "restarted", 4.99),
        make_row("launchpad", "save-kill", "restarted", 0.5),
        make_row("torchrun", "save-kill", "job-lost", None),
        make_row("launchpad", "mismatch", "restarted", 3),
        make_row("torchrun", "mismatch", "capped", 60),
        make_row("launchpad", "frozen", "restarted", 30),
        make_row("torchrun", "frozen", "capped", 60),
    ]
    (tmp_path / "results").write_text("\n".join(rows))
    text = bench.tables.format_tables(bench.tables.Results(tmp_path / "results"))
    for line in (
        "| SIGKILL | 0.50 s | 6.0 s | 5.0 s | 9.9x, **missed** |",
        "| SIGKILL inside a save | 0.50 s | job lost | not run | no peer recovers |",
        "| Collective mismatch | 3.0 s | more than 60.0 s | not run | more than 20x | not run |",
        "| 30.0 s | more than 60.0 s | not run | more than 2.0x, not shown |",
        "| Goodput, a crash every 10 min | 99.9% | at most 66.4% | not run |",
    ):
        assert line in text
