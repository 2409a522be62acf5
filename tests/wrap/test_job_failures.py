"""A failure of any job fails the run, and a rerun passes each job only its own checkpoint."""

import pytest
from harness import blame

JOB = "python single_process.py"


def count_completions(workspace, name):
    path = workspace.path / f"{name}.completed"
    return len(path.read_text().splitlines()) if path.exists() else 0


@pytest.mark.parametrize(
    ("fault", "wait", "expected"),
    [
        ("system-exit", "wait", "exited with code 3"),
        ("kill", "", "was killed by a signal"),
        ("startup", "exit 1", "exited with code 1"),
    ],
)
def test_failure_of_the_unwatched_job_fails_the_run(wrap, workspace, fault, wait, expected):
    workspace.write("b.fault", fault)
    run = wrap(f"""
        {JOB} --name a --finish-after b.ended &
        {JOB} --name b --start-after a.saved
        touch b.ended
        {wait}
    """)
    report = run.finish(exit_code=1)
    assert expected in report["reason"] and "--name b" in report["reason"]
    assert (len(report["attempts"]), count_completions(workspace, "a")) == (1, 1)


def test_job_that_outlives_the_command_and_the_watched_job_is_waited_for(wrap, workspace):
    workspace.write("b.fault", "raise")
    script = f"""
        {JOB} --name a --finish-after b.saved &
        {JOB} --name b --start-after a.saved --finish-after release &
    """
    run = wrap(script, "--shutdown-timeout=0.5")
    run.wait(lambda: count_completions(workspace, "a"), "the watched job to complete")
    completed_at = run.wait(run.folder.read_live_status, "a live status")["time"]
    run.wait(
        lambda: run.folder.read_live_status()["time"] > completed_at + 3,
        "the shutdown timeout to pass",
    )
    (workspace.path / "release").touch()
    assert "an unwatched job failed" in run.finish(exit_code=1)["reason"]


def test_concurrent_job_completes_once_and_is_not_given_the_failed_jobs_checkpoint(wrap, workspace):
    workspace.write("a.fault", "raise")
    run = wrap(f"""
        ({JOB} --name a --start-after a.go --finish-after b.saved; touch a.ended) &
        {JOB} --name b --start-after a.saved --finish-after a.ended &
        until [ -e b.saved -o ! -e a.saved ]; do sleep 0.1; done; touch a.go
        wait
    """)
    assert blame(run.finish(exit_code=1)) == [("user-error", [0])]
    assert count_completions(workspace, "b") == 1

    # In the rerun, b reaches its first step before a does.
    for name in ("a.fault", "a.go", "a.ended", "b.saved"):
        (workspace.path / name).unlink()
    resumed = workspace.start("resume")
    assert resumed.finish()["state"] == "succeeded"
    assert "b starts after step 0 from None" in resumed.output
    assert "a starts after step 5" in resumed.output


def test_watched_job_is_not_rerun_while_another_is_starting(wrap, workspace):
    workspace.write("a.fault", "kill")
    run = wrap(f"""
        ({JOB} --name a --finish-after b.launched; touch a.ended) &
        {JOB} --name b --start-after a.ended &
        wait
    """)
    assert blame(run.finish(exit_code=1)) == [("killed", [0]), (None, [])]
    assert count_completions(workspace, "b") == 1


def test_system_exit_of_a_rank_that_the_shell_reaps_is_a_failure(wrap, workspace):
    workspace.write("a.fault", "system-exit")
    run = wrap(f"{JOB} --name a; echo done", "--max-restarts=0")
    run.finish(exit_code=1)
    assert "exited with code 3" in run.output


def test_other_script_that_fails_before_its_first_step_fails_the_run(wrap, workspace):
    workspace.write("b.fault", "first-forward")
    workspace.write("optional.py", "raise OSError")
    run = wrap(f"""
        cp single_process.py finetune.py
        python finetune.py --name b
        {JOB} --name a
        python optional.py || true
    """)
    reason = run.finish(exit_code=1)["reason"]
    assert reason == "an unwatched job failed: `finetune.py --name b` exited with code 1"


@pytest.mark.parametrize(
    ("script", "exit_code"),
    [
        (f"{JOB} --name a; echo done", 1),
        (f"until {JOB} --name a; do rm a.fault; done", 0),
        ("python -c 'raise OSError' || true", 0),
    ],
    ids=["ignored", "retried", "inline-check"],
)
def test_startup_failure_of_the_only_job(wrap, workspace, script, exit_code):
    workspace.write("a.fault", "startup")
    wrap(script).finish(exit_code)


def test_sweep_over_a_variable_that_skips_completed_jobs(wrap, workspace):
    workspace.write("b.fault", "raise")
    run = wrap(f"for name in a b c; do [ -e $name.completed ] || JOB_NAME=$name {JOB}; done")
    assert "job 2 of the command's 3 failed" in run.finish(exit_code=1)["reason"]
    assert "c starts after step 0 from None" in run.output

    (workspace.path / "b.fault").unlink()
    resumed = workspace.start("resume")
    assert resumed.finish()["state"] == "succeeded"
    assert "b starts after step 5 from " in resumed.output and "a/last.pt" not in resumed.output


def test_rerun_that_skips_the_failed_job_fails(wrap, workspace):
    workspace.write("a.fault", "raise")
    run = wrap(f"[ -e a ] || {JOB} --name a; {JOB} --name b")
    reason = run.finish(exit_code=1)["reason"]
    assert "job 1 did not finish earlier, and the command skipped it" in reason
    assert "b starts after step 0 from None" in run.output


def test_idle_command_is_not_terminated_after_a_failed_job(wrap, workspace):
    workspace.write("a.fault", "kill")
    run = wrap(f"{JOB} --name a; sleep 3; touch uploaded", "--max-restarts=0", "--idle-timeout=1")
    run.finish(exit_code=1)
    assert (workspace.path / "uploaded").exists()
