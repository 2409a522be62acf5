"""Slow but healthy jobs must finish in one attempt."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import TOY, blame, wait_for

HEALTHY = Path(__file__).parent / "scripts" / "healthy.py"
# Much stricter than the defaults: a suspected hang is ended, after 4 s instead of 2 minutes.
STRICT_OPTIONS = ("--no-standby", "--idle-timeout=4", "--resume-with={checkpoint}")


@pytest.mark.parametrize(
    "name",
    [
        "child_does_the_work",
        "downloads",
        "async_overlapped",
        "async_in_opposite_group_order",
        "async_pending_while_receiving",
        "pipeline",
        "ddp_join",
        "uneven_all_to_all",
        "early_exit",
        "slow_first_step",
    ],
)
def test_active_job_is_never_terminated(launch, name):
    assert blame(launch("--nproc-per-node=3", *STRICT_OPTIONS, HEALTHY, name).finish()) == [
        (None, [])
    ]


def test_a_single_rank_may_sleep(launch):
    assert blame(launch(*STRICT_OPTIONS, HEALTHY, "all_sleep").finish()) == [(None, [])]


def test_sleep_is_reported_but_not_interrupted_with_default_options(launch):
    run = launch("--nproc-per-node=3", "--no-standby", HEALTHY, "sleeps", env={"PAUSE_S": "18"})
    assert blame(run.finish()) == [(None, [])]
    assert "ranks 0, 2 wait in barrier #5" in run.output
    assert "rank 1 has not entered it, and is idle in sleeps" in run.output
    assert "the stall ended after" in run.output


def test_repeated_evaluation_stall_is_reported_once(launch):
    run = launch("--nproc-per-node=2", *STRICT_OPTIONS, HEALTHY, "evaluates_every_epoch")
    assert blame(run.finish()) == [(None, [])]
    assert run.output.count("rank 1 waits in barrier") == 1


@pytest.mark.parametrize("method", ["ctrl-z", "every process"])
def test_suspended_job_is_not_a_hang(launch, workspace, method):
    run = launch("--nproc-per-node=2", "--no-standby", "--hang-timeout=3", TOY, "--hold-at=3")
    run.wait_for_output("holding")
    ranks = [psutil.Process(run.pid_of(rank)) for rank in (0, 1)]
    processes = [psutil.Process(run.process.pid)]
    if method == "ctrl-z":
        run.process.send_signal(signal.SIGTSTP)
    else:
        processes += processes[0].children(recursive=True)
        for process in processes:
            process.suspend()
    wait_for(
        lambda: {process.status() for process in (*processes, *ranks)} == {"stopped"}, "all to stop"
    )
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(4.5)
    for process in processes:
        process.resume()
    (workspace.path / "go").touch()
    assert blame(run.finish()) == [(None, [])]


def test_a_mismatch_that_completes_is_a_warning(launch):
    run = launch("--nproc-per-node=3", "--no-standby", HEALTHY, "harmless_mismatch")
    (warning,) = run.finish()["attempts"][0]["warnings"]
    assert warning["ranks"] == [1]
    assert "all_reduce of 2 Int on rank 1" in warning["text"]


def test_straggler_is_reported_and_stacks_are_captured_on_demand(launch, workspace):
    run = launch("--nproc-per-node=3", "--no-standby", HEALTHY, "straggles")
    warning = run.wait_for_event("warning", topic="straggler")
    assert warning["ranks"] == [1]
    assert "mostly in load_batch()" in warning["text"]
    assert "> straggles at" in workspace.cli("stacks", check=True).stdout
    (workspace.path / "go").touch()
    run.finish()
