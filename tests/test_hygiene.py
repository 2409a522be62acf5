"""Process cleanup, signal handling, --detach and port allocation."""

import os
import pty
import signal

import psutil
import pytest
from harness import LAUNCHPAD, TOY, blame, wait_for

HOLDING_JOB = ("--nproc-per-node=2", TOY, "--hold-at=7", "--workers=1")


def release_ranks(workspace):
    (workspace.path / "go").touch()


def test_sigkill_of_launchpad_leaves_no_process_and_the_run_resumes(launch, workspace):
    run = launch(*HOLDING_JOB)
    run.wait_for_standby()
    assert len(workspace.processes()) >= 1 + (1 + 2 + 2) + (1 + 2)
    run.kill_rank(1, number=signal.SIGSTOP)
    run.process.kill()
    workspace.wait_until_no_processes()
    assert run.report()["state"] == "failed"

    release_ranks(workspace)
    resumed = workspace.start("resume")
    assert resumed.finish()["id"] == run.folder.id
    assert "attempt 1 starts after step 5" in resumed.output
    assert "has succeeded" in workspace.cli("resume").stderr


def test_after_sigkill_of_torchrun_old_ranks_exit_before_new_ones_start(launch, workspace):
    run = launch("--no-standby", *HOLDING_JOB)
    run.wait_for_output("holding in attempt 0")
    torchrun = psutil.Process(run.pid_of(0)).parent()
    old_processes = torchrun.children(recursive=True)
    torchrun.kill()
    run.wait_for_event("attempt-started", attempt=1)
    assert len(old_processes) == 4
    assert not any(process.is_running() for process in old_processes)
    release_ranks(workspace)
    assert blame(run.finish()) == [("killed", []), (None, [])]


SIGNAL_HANDLER_SCRIPT = """
import signal, sys, time
def on_signal(number, frame):
    print("caught", number)
    if sys.argv[1] == "exit":
        sys.exit(0)
signal.signal(signal.SIGINT, on_signal)
signal.signal(signal.SIGTERM, on_signal)
print("ready")
while True:
    time.sleep(1)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_launchpad_cancels_the_run(launch, workspace, signal_number):
    run = launch(workspace.write("handles_signals.py", SIGNAL_HANDLER_SCRIPT), "exit")
    run.wait_for_output("ready")
    run.process.send_signal(signal_number)
    assert run.finish(exit_code=128 + signal_number)["state"] == "cancelled"
    assert f"caught {int(signal_number)}" in run.output


def test_signal_to_only_the_ranks_cancels_the_run(launch, workspace):
    run = launch(workspace.write("handles_signals.py", SIGNAL_HANDLER_SCRIPT), "exit")
    run.wait_for_output("ready")
    run.kill_rank(0, number=signal.SIGTERM)
    assert run.finish(exit_code=143)["state"] == "cancelled"


def test_second_ctrl_c_stops_immediately(launch, workspace):
    run = launch(
        "--shutdown-timeout=1h",
        workspace.write("handles_signals.py", SIGNAL_HANDLER_SCRIPT),
        "ignore",
    )
    run.wait_for_output("ready")
    run.process.send_signal(signal.SIGINT)
    run.wait_for_output("caught 2")
    run.process.send_signal(signal.SIGINT)
    run.finish(exit_code=130)


def test_sighup_ends_a_run_but_not_under_nohup(launch, workspace):
    script = workspace.write("handles_signals.py", SIGNAL_HANDLER_SCRIPT)
    nohup_run, default_run = (
        launch(script, "exit", launchpad=("nohup", *LAUNCHPAD)),
        launch(script, "exit", launchpad=("env", "--default-signal=HUP", *LAUNCHPAD)),
    )
    for run in (nohup_run, default_run):
        run.wait_for_output("ready")
    for run in (nohup_run, default_run):
        run.process.send_signal(signal.SIGHUP)
    assert blame(default_run.finish(exit_code=129))[0][0] == "hangup"
    assert nohup_run.report()["state"] == "running"
    assert "cancelled" in workspace.cli("cancel", nohup_run.folder.id, check=True).stdout
    assert nohup_run.finish(exit_code=143)["state"] == "cancelled"


def test_closed_terminal_does_not_stop_training(launch, workspace):
    terminal, device = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    run = launch(
        "--no-standby",
        *HOLDING_JOB,
        launchpad=("setsid", "--ctty", *LAUNCHPAD),
        start_new_session=False,
        **streams,
    )
    os.close(device)
    run.wait_for_event("checkpoint")
    os.close(terminal)
    closed_at = run.wait(run.folder.read_live_status, "a live status")["time"]
    run.wait(lambda: run.folder.read_live_status()["time"] > closed_at + 4, "training to continue")
    release_ranks(workspace)
    assert run.finish()["state"] == "succeeded"


def test_detach_returns_immediately_and_logs_can_be_followed(workspace):
    run_id = workspace.cli(
        "run", "--detach", "--no-standby", *HOLDING_JOB, check=True
    ).stdout.strip()
    assert f"run {run_id}: running" in workspace.cli("status", check=True).stdout
    log_follower = workspace.start("logs", "-f", run_id)
    log_follower.wait_for_output(r"\[rank 1\] holding")
    release_ranks(workspace)
    wait_for(lambda: log_follower.process.poll() == 0, "the logs to end")
    assert "launchpad: succeeded" in log_follower.output
    workspace.wait_until_no_processes()


def test_detach_reports_a_preflight_error(workspace):
    result = workspace.cli("run", "--detach", "missing.py")
    assert (result.returncode, "missing.py" in result.stderr) == (3, True)


def test_two_jobs_that_request_the_same_port_do_not_collide(launch, workspace):
    directories = [workspace.path / name for name in "ab"]
    for directory in directories:
        directory.mkdir()
    runs = [
        launch("--master-port=29511", "--no-standby", *HOLDING_JOB, cwd=directory)
        for directory in directories
    ]
    for run in runs:
        run.wait_for_output("holding")
        torchrun = psutil.Process(run.pid_of(0)).parent()
        listening = {
            connection.laddr.ip
            for connection in torchrun.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}
    for directory in directories:
        (directory / "go").touch()
    assert [blame(run.finish()) for run in runs] == [[(None, [])]] * 2


def test_sigterm_requests_a_save_even_if_no_step_was_counted(launch, workspace):
    save_handler = "signal.signal(signal.SIGUSR1, lambda *_: print('saving'))"
    script = workspace.write(
        "handles_signals.py", f"import signal\n{save_handler}\n{SIGNAL_HANDLER_SCRIPT}"
    )
    run = launch("--save-signal=USR1", "--shutdown-timeout=2", script, "exit")
    run.wait_for_output("ready")
    run.process.terminate()
    run.finish(exit_code=143)
    assert "[rank 0] saving" in run.output
