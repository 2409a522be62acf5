"""A wrapped command's behavior outside its ranks: other programs, files, multiple jobs and exit."""

import signal

import pytest
from harness import blame, wait_for

FORKED_JOB = "python job.py --spawn fork"  # the cheapest job: torch is imported once


def test_other_python_processes_and_user_sitecustomize_are_unaffected(wrap, workspace):
    workspace.write("site/sitecustomize.py", "import builtins; builtins.MINE = 'mine'")
    workspace.write(
        "prepare.py",
        """
        import faulthandler, os, sys, torch
        state = {"model": {"w": torch.ones(1)}, "optimizer": {"state": {}, "param_groups": []}}
        torch.save({**state, "step": 1}, "checkpoint.pt")
        inode = os.stat("checkpoint.pt").st_ino
        torch.save({**state, "step": 2}, "checkpoint.pt")
        assert os.stat("checkpoint.pt").st_ino == inode
        assert not faulthandler.is_enabled() and len(sys._current_frames()) == 1
        assert not any("probe" in entry for entry in sys.path)
        print("prepared", MINE)
        """,
    )
    script = f"""
        set -e
        python prepare.py
        python job.py --only-print
        {FORKED_JOB} --faults kill
        python job.py --only-print
    """
    run = wrap(script, env={"PYTHONPATH": str(workspace.path / "site")})
    report = run.finish()
    assert blame(report) == [("killed", [1]), (None, [])]
    assert run.output.count("\nprepared mine\n") == 2
    assert run.output.count("arguments: ['--only-print']\n") == 3
    assert {event["path"][-11:] for event in run.events("checkpoint")} == {"out/last.pt"}


def test_script_that_deletes_its_output_replaces_pythonpath_and_tees_a_log(wrap, workspace):
    run = wrap(f"rm -rf out; PYTHONPATH=. {FORKED_JOB} --faults raise 2>&1 | tee -a log")
    assert blame(run.finish()) == [("user-error", [1]), (None, [])]
    log = (workspace.path / "log").read_text()
    assert log.count("out starts after step 5") == 2
    assert log.count("out finished with 17.50792694091797") == 2


def test_sweep_continues_after_a_failed_job_and_is_rerun_only_on_request(wrap, workspace):
    script = f"{FORKED_JOB} --out a; {FORKED_JOB} --out b --faults kill; {FORKED_JOB} --out c"
    run = wrap(script)
    report = run.finish(exit_code=1)
    assert blame(report) == [(None, []), ("killed", [1]), (None, [])]
    assert "job 2 of the command's 3 failed" in report["reason"]
    assert "--rerun" in report["reason"]
    assert run.output.count("[rank 0] a starts") == 1
    assert "c finished" in run.output

    resumed = workspace.start("resume")
    assert resumed.finish()["state"] == "succeeded"
    for expected_line in (
        "a starts after step 20",
        "b starts after step 5",
        "c starts after step 20",
    ):
        assert expected_line in resumed.output


def test_rerun_passes_each_job_its_own_checkpoint(wrap):
    run = wrap(f"{FORKED_JOB} --out a; {FORKED_JOB} --out b --faults kill", "--rerun")
    assert [cause for cause, _ in blame(run.finish())] == [None, "killed", None, None]
    assert "a starts after step 20" in run.output
    assert "b starts after step 5" in run.output


def test_retry_loop_of_the_command_recovers_from_a_failure(wrap):
    run = wrap(f"until {FORKED_JOB} --faults kill; do echo again; done", "--max-restarts", 0)
    assert blame(run.finish()) == [*3 * [("killed", [1])], (None, [])]
    assert "out starts after step 15" in run.output


def test_concurrent_job_is_not_supervised(wrap):
    run = wrap(f"""
        {FORKED_JOB} --out a --faults hold &
        until [ -e a/last.pt ]; do sleep 0.1; done
        {FORKED_JOB} --out b
        wait
    """)
    run.wait_for_output("b finished")
    run.kill_rank(1)
    report = run.finish(exit_code=1)
    assert blame(report) == [("killed", [1])]
    assert "runs beside the job" in run.output
    assert "several jobs" in report["reason"]


def test_failure_after_the_job_does_not_rerun_it(wrap):
    run = wrap(f"{FORKED_JOB} & wait; echo no such bucket >&2; exit 4")
    report = run.finish(exit_code=1)
    assert blame(report) == [("user-error", [])]
    assert "after its job had finished" in report["reason"]
    assert "no such bucket" in report["attempts"][0]["diagnosis"]["evidence"]


def test_background_job_is_waited_for(wrap):
    run = wrap(f"nohup {FORKED_JOB} --faults kill > log 2>&1 &")
    assert blame(run.finish()) == [("killed", [1]), (None, [])]


@pytest.mark.parametrize(
    ("script", "exit_code", "expected_message"),
    [
        ("echo hello", 0, "no rank was seen"),
        ("echo 'conda: not found'; exit 127", 1, "The command exited with code 127"),
        ("python -c 'import no_such_module'", 1, "No module named 'no_such_module'"),
    ],
)
def test_command_without_ranks_runs_once(wrap, script, exit_code, expected_message):
    run = wrap(script)
    assert len(run.finish(exit_code)["attempts"]) == 1
    assert expected_message in run.output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_command_terminates_with_launchpad(wrap, workspace, signal_number):
    run = wrap("trap 'touch cleaned-up' EXIT; torchrun job.py --faults hold; touch continued")
    run.wait_for_output("holding")
    run.process.send_signal(signal_number)
    wait_for(lambda: run.process.poll() is not None, "launchpad to end")
    workspace.wait_until_no_processes()
    assert not (workspace.path / "continued").exists()
    assert (workspace.path / "cleaned-up").exists() == (signal_number == signal.SIGTERM)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "no command was given"),
        (("--", "no-such-program"), "there is no program no-such-program"),
        (("--", "CUDA_VISIBLE_DEVICES=0", "bash", "x.sh"), "set it before launchpad"),
        (("--tee", "3", "--", "bash", "x.sh"), "--tee is for a job whose ranks launchpad starts"),
    ],
)
def test_invalid_command_is_rejected(workspace, arguments, expected_message):
    result = workspace.cli("wrap", *arguments)
    assert result.returncode > 1
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
