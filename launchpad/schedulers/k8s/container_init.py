"""`launchpad pod`: the container's PID 1, which prepares the volume and monitors the supervisor."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.host.memory import read_memory
from launchpad.record.run_directory import FORMAT, RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.rpc.secret import SECRET_VARIABLE, create_secret_file
from launchpad.schedulers.k8s import CODE_MOUNT, EXIT_KILLED, EXIT_REPLACE, WORK_DIRECTORY_NAME
from launchpad.schedulers.k8s.completion_index import CompletionIndex
from launchpad.schedulers.k8s.job_environment import write_termination_message
from launchpad.schedulers.node_command import restore_hidden_arguments
from launchpad.text import strip_control_codes
from launchpad.units import format_duration
lazy from launchpad.schedulers.k8s.unpack import unpack_code
lazy from launchpad.schedulers.local import supervise_locally
lazy from launchpad.spec.load import load_job

# These are blocked and read with sigtimedwait: the kernel drops signals that PID 1 does not handle.
_SIGNALS = {signal.SIGTERM, signal.SIGCHLD}
_POLL_INTERVAL_S = 1.0
_FENCING_DELAY_S = 3 * _POLL_INTERVAL_S


class _TerminationRequestedError(Exception):
    pass


def run_container(arguments: Sequence[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    completion_index = CompletionIndex(os.environ)
    try:
        _prepare_volume(completion_index)
    except _TerminationRequestedError:
        completion_index.write_marker("left")
        return EXIT_REPLACE
    except LaunchpadError as error:
        return _report_error(error)
    if not (child_pid := os.fork()):
        return _run_supervisor(arguments)
    return _monitor_supervisor(child_pid, completion_index)


def _prepare_volume(completion_index: CompletionIndex) -> None:
    ready_file = completion_index.state_directory / "ready"
    try:
        completion_index.run_path.mkdir(mode=0o700, parents=True, exist_ok=True)
        completion_index.state_directory.mkdir(mode=0o700, exist_ok=True)
        fencing_deadline = time.monotonic() + _FENCING_DELAY_S * completion_index.claim()
        _wait_until(
            lambda: completion_index.try_lock() and time.monotonic() >= fencing_deadline,
            f"the previous pod {completion_index.index} to stop",
            "it holds a lock on the volume; reboot its node",
        )
        if not os.environ.get(SECRET_VARIABLE):  # the manifests were rendered, not submitted
            create_secret_file(completion_index.state_directory / "secret")
            os.environ["LAUNCHPAD_SECRET_FILE"] = str(completion_index.state_directory / "secret")
        if completion_index.index == 0 and not _is_ready(ready_file, completion_index):
            _start_submission(completion_index)
            ready_file.write_text(completion_index.job_uid)
    except OSError as error:
        raise LaunchpadError(
            f"uid {os.getuid()} cannot write to "
            f"{error.filename or completion_index.run_path}: {error.strerror}",
            fix="give --run-as UID of a user who can write to the volume, or --fs-group GID to "
            "have Kubernetes assign it to that group, or choose another --run-dir",
        ) from None
    _wait_until(
        lambda: _is_ready(ready_file, completion_index),
        "pod 0 to start",
        "see `launchpad status`; if pod 0 did run, "
        f"the pods do not share {completion_index.run_path}",
    )
    workdir = os.environ["PWD"] = os.environ["LAUNCHPAD_POD_WORKDIR"]
    try:
        os.chdir(workdir)
    except OSError as error:
        raise LaunchpadError(
            f"cannot start in {workdir}: {error.strerror}", fix="check --workdir"
        ) from None


def _is_ready(ready_file: Path, completion_index: CompletionIndex) -> bool:
    return (
        ready_file.name in os.listdir(ready_file.parent)
        and ready_file.read_text() == completion_index.job_uid
    )


def _start_submission(completion_index: CompletionIndex) -> None:
    """Unpack the code and record `submitted`. Once per Job, as it resets the restart budget."""
    if parts := sorted(Path(CODE_MOUNT).glob("part-*")):
        packed = b"".join(part.read_bytes() for part in parts)
        for name in unpack_code(
            packed,
            completion_index.run_path / WORK_DIRECTORY_NAME,
            completion_index.state_directory / "code.json",
        ):
            _log(f"{name} was changed on the volume, so the copy that was sent does not replace it")
    workdir = Path(os.environ["LAUNCHPAD_POD_WORKDIR"])
    if workdir.is_relative_to(completion_index.run_path):
        workdir.mkdir(parents=True, exist_ok=True)
    writer = RunWriter(RunDirectory(completion_index.run_path))
    writer.record("submitted", format=FORMAT, job=os.environ["LAUNCHPAD_POD_JOB"])
    writer.close()


def _wait_until(condition: Callable[[], bool], description: str, fix: str) -> None:
    timeout_s = float(os.environ["LAUNCHPAD_POD_WAIT_S"])
    started_at, has_logged = time.monotonic(), False
    while not condition():
        if (waited_s := time.monotonic() - started_at) > timeout_s:
            raise LaunchpadError(f"waited {format_duration(timeout_s)} for {description}", fix=fix)
        if waited_s > 2 * _FENCING_DELAY_S and not has_logged:
            _log(f"waiting for {description}")
            has_logged = True
        if signal.sigtimedwait({signal.SIGTERM}, 0.2):
            raise _TerminationRequestedError


def _run_supervisor(arguments: Sequence[str]) -> int:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        return supervise_locally(load_job(restore_hidden_arguments(arguments, os.environ)))
    except LaunchpadError as error:
        return _report_error(error)
    except Exception as error:
        write_termination_message(f"launchpad itself failed: {error!r}", traceback.format_exc())
        raise


def _monitor_supervisor(child_pid: int, completion_index: CompletionIndex) -> int:
    initial_oom_kills = read_memory().oom_kills or 0
    while (exit_code := _reap_children(child_pid)) is None:
        signal_info = signal.sigtimedwait(_SIGNALS, _POLL_INTERVAL_S)
        if signal_info and signal_info.si_signo == signal.SIGTERM:
            os.kill(child_pid, signal.SIGTERM)
            completion_index.write_marker("signalled")
        elif successor := completion_index.find_successor():
            # This node is partitioned but can still access the volume, and must stop writing to it.
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
            reason = f"pod {successor['pod']} has replaced this pod"
            _log(reason)
            write_termination_message(reason)
            return EXIT_REPLACE if successor["job"] == completion_index.job_uid else ExitCode.FAILED
    if exit_code == -signal.SIGKILL:
        completion_index.write_marker(
            "out-of-memory" if (read_memory().oom_kills or 0) > initial_oom_kills else "killed"
        )
        return EXIT_KILLED
    completion_index.write_marker("left")
    if exit_code == -signal.SIGTERM:  # the supervisor had not installed its handlers yet
        return EXIT_REPLACE
    return exit_code if exit_code >= 0 else 128 - exit_code


def _reap_children(child_pid: int) -> int | None:
    """Reap all exited children, including orphans. Return the exit code of `child_pid`, if any."""
    while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
        if wait_result[0] == child_pid:
            return os.waitstatus_to_exitcode(wait_result[1])
    return None


def _report_error(error: LaunchpadError) -> int:
    text = f"{error}\n  fix: {error.fix}"
    _log(text)
    write_termination_message(text)
    return error.exit_code


def _log(text: str) -> None:
    print(strip_control_codes(f"launchpad: {text}"), file=sys.stderr, flush=True)
