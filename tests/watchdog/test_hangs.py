"""Real hangs on three gloo ranks: each must get the expected cause, ranks and source location."""

import json
from pathlib import Path

import pytest
from harness import blame

HANGS = Path(__file__).parent / "scripts" / "hangs.py"
RESUME_OPTION = "--resume-with={checkpoint}"


def get_location(name):
    lines = HANGS.read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {name}"))
    return f"{HANGS}:{number}"


def run_failing_job(launch, name, *options, env=None):
    run = launch(
        "--nproc-per-node=3", "--no-standby", "--max-restarts=0", *options, HANGS, name, env=env
    )
    diagnosis = run.finish(exit_code=1)["attempts"][0]["diagnosis"]
    assert diagnosis["place"] == get_location(name), run.output
    assert Path(run.events("stall")[-1]["stacks"]).read_text().count(f"{get_location(name)}\n") >= 1
    return run, (diagnosis["cause"], diagnosis["ranks"])


@pytest.mark.parametrize(
    ("name", "ranks", "expected_text"),
    [
        ("uneven_batches", [2], "rank 2 waits in barrier #11"),
        ("collective_on_rank_0_only", [0], "ranks 1-2 wait in all_reduce #6"),
        ("cycle_across_groups", [2], "in a cycle across groups"),
    ],
)
def test_deadlock_is_confirmed_with_default_options(launch, name, ranks, expected_text):
    run, cause_and_ranks = run_failing_job(launch, name)
    assert cause_and_ranks == ("collective-mismatch", ranks)
    assert expected_text in run.events("stall")[-1]["text"]
    dump = json.loads(
        next(run.folder.get_attempt_directory(0).glob("*-recorder-0.json")).read_text()
    )
    assert not dump[-1]["retired"]


@pytest.mark.parametrize(
    ("name", "ranks", "expected_text"),
    [
        (
            "idle_in_a_sub_group",
            [2],
            "rank 2 has not entered it, and is idle in idle_in_a_sub_group",
        ),
        ("receive_never_sent", [1], "rank 1 waits in recv"),
        ("sleeping_sender", [0], "ranks 1-2 wait in recv"),
        ("stuck_worker", [1], "waits for its dataloader, where a worker is in __getitem__"),
        ("lock", [0], "ranks 1-2 wait in all_reduce #6"),
        ("holds_the_gil", [1], "rank 1 is working in holds_the_gil"),
        ("logging_thread", [1], "is idle in logging_thread"),
        ("at_exit", [1], "has ended the script but not exited, held by a thread in block_exit"),
        ("late_for_init", [2], "ranks 0-1 wait in init_process_group"),
    ],
)
def test_a_stalled_rank_is_named(launch, name, ranks, expected_text):
    run, cause_and_ranks = run_failing_job(launch, name, "--hang-timeout=4")
    assert cause_and_ranks == ("rank-stalled", ranks)
    assert expected_text in run.events("stall")[-1]["text"]


def test_stopped_rank_is_a_confirmed_hang(launch):
    run, cause_and_ranks = run_failing_job(launch, "stopped", "--idle-timeout=5")
    assert cause_and_ranks == ("rank-stalled", [2])
    assert "is stopped by a signal in stopped" in run.events("stall")[-1]["text"]


def test_active_rank_runs_until_the_process_group_timeout(launch):
    name = "evaluates_past_the_timeout"
    run, cause_and_ranks = run_failing_job(
        launch, name, "--idle-timeout=2", env={"GROUP_TIMEOUT": "20"}
    )
    assert cause_and_ranks == ("collective-timeout", [0])
    assert "Timed out waiting 20000ms" in run.output


@pytest.mark.parametrize("name", ["lock", "holds_the_gil"])
def test_without_py_spy_the_stack_is_captured_inside_the_rank(launch, workspace, name):
    failing_py_spy = workspace.write("py-spy", "#!/bin/sh\necho 'Permission denied' >&2; exit 1")
    failing_py_spy.chmod(0o755)
    run, cause_and_ranks = run_failing_job(
        launch, name, "--hang-timeout=4", env={"LAUNCHPAD_PY_SPY": str(failing_py_spy)}
    )
    assert cause_and_ranks[0] == "rank-stalled"
    assert "taken inside the rank" in run.output


def test_suspected_hang_before_any_collective_is_restarted(launch):
    run = launch(
        "--nproc-per-node=3", "--no-standby", "--idle-timeout=4", HANGS, "wrong_world_size"
    )
    report = run.finish()
    assert blame(report) == [("comms-init-hang", []), (None, [])]
    assert report["attempts"][0]["diagnosis"]["place"] == get_location("wrong_world_size")


def test_false_suspicion_costs_one_restart_and_the_job_succeeds(launch):
    options = ("--nproc-per-node=2", "--no-standby", "--idle-timeout=3", RESUME_OPTION)
    run = launch(*options, HANGS, "sleeps_in_every_attempt")
    assert blame(run.finish()) == [("rank-stalled", [1]), (None, [])]
    assert "a restart did not fix the same stall before" in run.output


@pytest.mark.parametrize(
    ("option", "expected_reason"),
    [("--standby", "not yet known to resume"), ("--observe-only", "this run may not restart")],
)
def test_suspected_hang_is_not_ended_if_a_restart_could_lose_work(launch, option, expected_reason):
    run = launch("--nproc-per-node=2", "--idle-timeout=3", option, HANGS, "sleeps_in_every_attempt")
    assert blame(run.finish()) == [(None, [])]
    assert expected_reason in run.output


def test_nccl_timeout_message_ends_the_attempt_before_nccl_aborts(launch):
    run = launch("--nproc-per-node=3", "--no-standby", "--max-restarts=0", HANGS, "nccl_times_out")
    assert blame(run.finish(exit_code=1)) == [("collective-timeout", [2])]
