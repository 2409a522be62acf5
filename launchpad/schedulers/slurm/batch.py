"""`launchpad batch`: the batch script's process, which runs srun.

If the supervisor dies, this process records the result and requeues the job. Slurm does not requeue
a preempted job whose script has exited, or a job whose task was killed.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launchpad.code_snapshot import legacy
from launchpad.errors import ExitCode, LaunchpadError
from launchpad.job_environment import RUN_VARIABLE, STDOUT_IS_LOG_VARIABLE, RunResult
from launchpad.record.run_directory import FORMAT, Event, RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.schedulers.slurm import job_instance, relay
from launchpad.schedulers.slurm.allocation import add_rpc_secret
from launchpad.schedulers.slurm.client import RELAY_VARIABLE
from launchpad.schedulers.slurm.job_environment import SlurmJobEnvironment, read_run_events
from launchpad.serialization import encode_record
from launchpad.spec.load import NOTIFY_VARIABLE
from launchpad.spec.values import parse_urls
from launchpad.text import strip_control_codes
lazy from launchpad.monitoring.notification_sender import NotificationSender
lazy from launchpad.monitoring.notifier import Notifier


def run_batch(command: Sequence[str], run_dir: Path | None) -> int:
    if "SLURM_JOB_ID" not in os.environ:
        raise LaunchpadError("this script must run in a Slurm job", fix="submit it with sbatch")
    for signal_number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(
            signal_number, lambda *_: None
        )  # not SIG_IGN, which srun's tasks would inherit
    job_environment = SlurmJobEnvironment()
    run_path = os.environ.get(RUN_VARIABLE)
    run_directory = (
        RunDirectory(Path(run_path))
        if run_path
        else job_instance.claim_run_directory(run_dir, job_environment.instance, "batch")
    )
    job_environment.run_directory, previous_event_count = (
        run_directory,
        len(read_run_events(run_directory)),
    )
    for line in legacy.prepare_job(run_directory):
        _log(line)
    env = {RUN_VARIABLE: str(run_directory.path), RELAY_VARIABLE: relay.start_relay(os.environ)}
    env[STDOUT_IS_LOG_VARIABLE] = "1"
    try:
        exit_code = subprocess.call(command, env=add_rpc_secret(os.environ) | env)
    except OSError as error:
        _log(f"cannot run {command[0]}: {error.strerror}")
        exit_code = ExitCode.FAILED
    result = _finalize_run(
        job_environment,
        run_directory,
        read_run_events(run_directory)[previous_event_count:],
        exit_code,
    )
    for line in legacy.move_outputs(run_directory) if result.state == "succeeded" else ():
        _log(line)
    return result.exit_code


def _finalize_run(
    job_environment: SlurmJobEnvironment,
    run_directory: RunDirectory,
    events: list[Event],
    exit_code: int,
) -> RunResult:
    for event in events:
        if event["type"] == "run-ended":
            result = RunResult(
                event["state"], event["reason"], event["exit_code"], event.get("cause")
            )
            return (
                job_environment.finalize_node(0, result)
                if _has_requeue_failed(job_environment, result)
                else result
            )
    job_info = job_environment.query_job_info()
    if job_info and (notice := job_environment.infer_termination_notice(job_info)):
        result = RunResult("queued", notice.evidence, ExitCode.FAILED, notice.cause)
    elif events or (job_info and job_info.state != "RUNNING"):
        result = RunResult(
            "queued", "the supervisor of node 0 exited unexpectedly", ExitCode.FAILED, "node-lost"
        )
    else:
        reason = f"srun exited with {exit_code} before launchpad had started; see `launchpad logs`"
        result = RunResult("failed", reason, exit_code if exit_code > 0 else ExitCode.FAILED)
    result = job_environment.finalize_node(0, result)
    _log(f"{result.state}: {result.reason}")
    with suppress(LaunchpadError):
        writer = RunWriter(run_directory)
        writer.record("run-ended", format=FORMAT, **encode_record(result))
        try:
            _send_end_notification(writer, result)
        finally:
            writer.close()
    return result


def _send_end_notification(writer: RunWriter, result: RunResult) -> None:
    """Report a result that no supervisor recorded. The next supervisor reports a requeue."""
    urls = parse_urls([os.environ.get(NOTIFY_VARIABLE, "")])
    if urls and result.state != "queued":
        name = f"Slurm job {os.environ['SLURM_JOB_ID']}"
        notifier = Notifier(NotificationSender(urls), writer, name, (), urls, _log)
        notifier.send_final(result.state, result.reason)
        notifier.wait_for_deliveries()


def _has_requeue_failed(job_environment: SlurmJobEnvironment, result: RunResult) -> bool:
    job_info = job_environment.query_job_info() if result.state == "queued" else None
    return bool(
        job_info
        and job_info.state == "RUNNING"
        and job_info.restart_count <= job_environment.allocation.restart_count
    )


def _log(text: str) -> None:
    with suppress(OSError):
        print(f"launchpad: {strip_control_codes(text)}", file=sys.stderr)
