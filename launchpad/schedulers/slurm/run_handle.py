"""`SlurmRunHandle`: manages a Slurm job's run from the login node.

It queries Slurm only when the run record is not sufficient.
"""

import json
import os
import shlex
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.record.commands import format_run_command
from launchpad.record.line_splitter import LineSplitter
from launchpad.record.report import SUPERVISOR_LOST_REASON, Report, build_report, override_state
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.record.writer import RunWriter, write_private
from launchpad.schedulers.run_handle import RunHandle
from launchpad.schedulers.slurm.client import (
    PURGED_STATE,
    JobInfo,
    SlurmClient,
    SlurmError,
    SlurmNotFoundError,
)
from launchpad.schedulers.slurm.job_record import SlurmJob, SlurmJobRecord
from launchpad.serialization import decode_record, encode_record
from launchpad.text import REDACTED
from launchpad.units import format_duration
lazy from launchpad.code_snapshot.legacy import remove_data_links
lazy from launchpad.job_environment import RUN_VARIABLE
lazy from launchpad.record.log_reader import list_logs
lazy from launchpad.schedulers.local import supervise_locally
lazy from launchpad.schedulers.node_command import build_node_command
lazy from launchpad.schedulers.slurm.allocation import exec_srun_if_needed, read_allocation
lazy from launchpad.schedulers.slurm.options import SlurmOptions
lazy from launchpad.schedulers.slurm.submission import prepare_script, submit_script
lazy from launchpad.schedulers.submission import record_submission
lazy from launchpad.spec.load import apply_overrides
lazy from launchpad.spec.renames import migrate_submission

_HEARTBEAT_TIMEOUT_S = 10  # the supervisor sends a heartbeat every 2 s
_MIN_QUERY_INTERVAL_S = 5.0
_MAX_QUERY_INTERVAL_S = 60.0
_QUERY_TIMEOUT_S = 10
_CANCEL_TIMEOUT_S = 90
_OUTPUT_TAIL_BYTES = 256 * 1024
_TERMINAL_STATE_DESCRIPTIONS = {
    "TIMEOUT": "reached its time limit",
    "NODE_FAIL": "lost a node",
    "PREEMPTED": "was preempted",
    "OUT_OF_MEMORY": "ran out of memory",
    "CANCELLED": "was cancelled",
    PURGED_STATE: "has ended, and Slurm no longer knows how",
}
_PENDING_REASON_HINTS = {
    "JobHeldUser": "it is held: {release}",
    "JobHeldAdmin": "an administrator has held it",
    "JobHoldMaxRequeue": "Slurm held it after repeated launch failures; have the nodes checked, "
    "then: {release}",
    "BadConstraints": "no nodes can meet its needs, or too many are excluded",
    "PartitionTimeLimit": "--time is over the partition's limit, so it will not start",
    "PartitionNodeLimit": "--nodes is outside the partition's limits, so it will not start",
    "DependencyNeverSatisfied": "the job that it depends on has failed, so it will not start",
}


class SlurmRunHandle(RunHandle):
    def __init__(self, run_directory: RunDirectory) -> None:
        super().__init__(run_directory)
        self.job_record = SlurmJobRecord(run_directory)
        self._job_info_cache_file = run_directory.path / ".slurm-view.json"
        self._query_interval_s = _MIN_QUERY_INTERVAL_S
        self._activity_cache: tuple[float, bool] = (0.0, True)

    def get_report(self) -> Report:
        report, job = build_report(self.run_directory), self.job_record.read_job()
        scheduler_info = {"name": "slurm", "job": job.id, "state": None, "summary": f"job {job.id}"}
        if _is_final(report):
            return report | {"scheduler": scheduler_info if job.id else None}
        if job.id is None:
            if time.time() - (report["submitted"] or 0) > 300:
                return override_state(report, "failed", "its submission was interrupted")
            return report
        if report["live"] and time.time() - report["live"].get("time", 0) < _HEARTBEAT_TIMEOUT_S:
            scheduler_info |= {
                "state": "RUNNING",
                "summary": f"job {job.id} is running on {job.node_list}",
            }
            return report | {"scheduler": scheduler_info}
        try:
            job_info = self._get_job_info(job, self._query_interval_s)
        except SlurmError as error:
            scheduler_info["summary"] = f"job {job.id} could not be looked up: {error}"
            is_lost = report["reason"] == SUPERVISOR_LOST_REASON
            if is_lost and not isinstance(error, SlurmNotFoundError):
                report = override_state(
                    report, "queued", "the supervisor is lost, but may be requeued"
                )
            return report | {"scheduler": scheduler_info}
        scheduler_info |= {
            "state": job_info.state,
            "reason": job_info.reason,
            "summary": _format_job_summary(job, job_info),
        }
        report = build_report(self.run_directory)  # the job may have ended meanwhile
        if not _is_final(report):
            report = override_state(report, *self._infer_run_state(report, job, job_info))
        return report | {"scheduler": scheduler_info}

    def has_ended(self) -> bool:
        """If the supervisor was lost, only Slurm knows whether the job will be requeued."""
        if self.run_directory.is_live():
            return False
        job = self.job_record.read_job()
        if job.id is None or _is_final(build_report(self.run_directory)):
            return super().has_ended()
        return self._get_job_info(job, self._query_interval_s).has_ended

    def _infer_run_state(
        self, report: Report, job: SlurmJob, job_info: JobInfo
    ) -> tuple[str, str | None]:
        is_lost = report["reason"] == SUPERVISOR_LOST_REASON
        if job_info.has_ended:
            reason = _format_job_summary(job, job_info)
            if job_info.state == "CANCELLED":
                return "cancelled", f"Slurm {reason}"
            if job_info.state == "COMPLETED" and job.submission and job.restart_count is not None:
                return "succeeded", None  # the last events are not visible on this host yet
            if job.restart_count is None:
                last_line = self._read_output_tail().strip().rpartition("\n")[2]
                last_line = (
                    last_line or "no output; check that the nodes can access the run directory"
                )
                reason += f" before launchpad had started: {last_line[:300]}"
            return "failed", f"Slurm {reason}"
        is_same_instance = (
            job_info.state != "PENDING" and job_info.restart_count == job.restart_count
        )
        if is_same_instance and report["state"] == "running":
            return "running", None
        if is_same_instance and is_lost and not job.submission:
            # The user's batch script continues without launchpad.
            return "failed", SUPERVISOR_LOST_REASON
        if job_info.state == "RUNNING" and job_info.restart_count != job.restart_count:
            return "queued", "its job has begun, and launchpad is about to start"
        return "queued", None if is_lost else report["reason"]

    def _get_job_info(self, job: SlurmJob, max_age_s: float) -> JobInfo:
        """Cache the result in a file, so that `watch launchpad status` rarely queries Slurm."""
        assert job.id is not None
        key = [job.id, self.run_directory.event_log.stat().st_size]
        with suppress(OSError, ValueError, TypeError, KeyError):
            cache = json.loads(self._job_info_cache_file.read_bytes())
            job_info = decode_record(JobInfo, cache["view"])
            is_fresh = 0 <= time.time() - cache["time"] < max_age_s
            if cache["key"] == key and (is_fresh or job_info.has_ended):
                return job_info
        client = SlurmClient(os.environ, job.cluster)
        job_info = client.get_job_info(job.id, _QUERY_TIMEOUT_S)
        if job_info.state == PURGED_STATE:
            job_info = client.get_purged_job_info(job.id)
        cache = {"key": key, "time": time.time(), "view": encode_record(job_info)}
        write_private(self._job_info_cache_file, json.dumps(cache).encode())
        return job_info

    def _read_output_tail(self) -> str:
        with suppress(OSError), self.job_record.output_file.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES, 0))
            splitter = LineSplitter()
            return splitter.feed(file.read()) + splitter.flush()
        return ""

    def is_active(self) -> bool:
        checked_at, is_active = self._activity_cache
        if self._has_recent_heartbeat():
            self._query_interval_s = _MIN_QUERY_INTERVAL_S
            return True
        if time.monotonic() - checked_at > 1:
            is_active = self.get_report()["state"] in ("queued", "running")
            self._query_interval_s = min(self._query_interval_s + 0.2, _MAX_QUERY_INTERVAL_S)
            self._activity_cache = (time.monotonic(), is_active)
        return is_active

    def read_logs(
        self, rank: int | None, attempt: int | None, follow: bool, tail: int | None
    ) -> Iterator[str]:
        """If no supervisor has started, also yield the job's Slurm output, which has the cause."""
        is_unfiltered = rank is None and attempt is None
        if (
            not is_unfiltered
            or list_logs(self.run_directory, None, None)
            or (follow and self.is_active())
        ):
            yield from super().read_logs(rank, attempt, follow, tail)
        elif not self._read_output_tail():
            raise LaunchpadError(
                f"run {self.run_directory.id} has no output",
                fix=f"see `{format_run_command('status', self.run_directory)}`, "
                "or use -f to wait for output",
            )
        if is_unfiltered and self.job_record.read_job().restart_count is None:
            lines = self._read_output_tail().splitlines(keepends=True)
            yield "".join(lines if tail is None else lines[max(len(lines) - tail, 0) :])

    def require_running(self) -> None:
        if (state := self.get_report()["state"]) != "running":
            raise self.build_not_running_error(state)

    def cancel(self, now: bool) -> str:
        state, job = self.get_report()["state"], self.job_record.read_job()
        if state not in ("queued", "running"):
            raise self.build_not_running_error(state)
        if state == "running" and not job.submission and self.run_directory.is_live():
            return super().cancel(now)  # the user's batch script may have further commands
        if state == "running" and self._has_recent_heartbeat():
            self.run_directory.send_request("kill" if now else "cancel")
            with suppress(LaunchpadError):
                self.wait_for_response(lambda: not self._has_recent_heartbeat() or None)
            if _is_final(report := build_report(self.run_directory)):
                return str(report["state"])
        if job.id:
            self._cancel_job(job)
        if not _is_final(build_report(self.run_directory)):
            self._record_end("cancelled", "by `launchpad cancel`", 143)
        return str(build_report(self.run_directory)["state"])

    def _has_recent_heartbeat(self) -> bool:
        """True also while the supervisor stops its ranks. False if its node has failed."""
        with (
            suppress(OSError),
            self.run_directory.lock_file.open("rb") as lock,
        ):  # NFS caches stat() results
            is_fresh = time.time() - os.fstat(lock.fileno()).st_mtime < _HEARTBEAT_TIMEOUT_S
            return is_fresh and self.run_directory.is_live()
        return False

    def _cancel_job(self, job: SlurmJob) -> None:
        assert job.id is not None
        client, wait_s = SlurmClient(os.environ, job.cluster), 0.25
        client.run_command("scancel", job.id)
        deadline = time.monotonic() + _CANCEL_TIMEOUT_S
        while (
            not (job_info := client.get_job_info(job.id)).has_ended and time.monotonic() < deadline
        ):
            if job_info.state == "PENDING":  # a requeue was in progress
                client.run_command("scancel", job.id)
            time.sleep(wait_s)
            wait_s = min(wait_s * 2, _MIN_QUERY_INTERVAL_S)

    def _record_end(self, state: str, reason: str, exit_code: int) -> None:
        remove_data_links(self.run_directory)
        writer = RunWriter(self.run_directory)
        writer.record("run-ended", state=state, reason=reason, exit_code=exit_code)
        writer.close()

    def get_overridable_options(self) -> Collection[str]:
        return ("time", "memory", "partition") if self.job_record.read_job().submission else ()

    def resume(self, args: Sequence[str] | None, detach: bool) -> int:
        job = self.job_record.read_job()
        if job.submission is None:
            return self._resume_in_allocation(job, args)
        spec = self.get_resume_spec(args, "submitted")
        options = self._load_recorded_options(job.submission)
        self.change_directory(spec.cwd)
        script = prepare_script(spec, options)
        if job.id and not self._get_job_info(job, 0).has_ended:
            self._cancel_job(job)  # two jobs must never share a run
        try:
            submit_script(self.job_record, spec, options, script)
        except LaunchpadError as error:
            if build_report(self.run_directory)["state"] == "queued":
                self._record_end("failed", str(error), error.exit_code)
            raise
        print(self.run_directory.id)
        return ExitCode.SUCCEEDED

    def _load_recorded_options(self, submission: Event) -> SlurmOptions:
        recorded = migrate_submission(submission)["options"] | {
            "setup": submission.get("setup", ())
        }
        variables = []
        for pair in recorded.get("env", ()):
            name = pair.partition("=")[0]
            if REDACTED in pair and name not in os.environ:
                raise LaunchpadError(
                    f"--env {name} held a secret, which was not recorded",
                    fix=f"export {name}, and resume again",
                )
            variables.append(f"{name}={os.environ[name]}" if REDACTED in pair else pair)
        return apply_overrides(
            SlurmOptions.model_validate(recorded | {"env": variables}), self.option_overrides
        )

    def _resume_in_allocation(self, job: SlurmJob, args: Sequence[str] | None) -> int:
        """Resume inside the current allocation: only the user's batch script can request one."""
        allocation = read_allocation(os.environ) if "SLURM_JOB_ID" in os.environ else None
        is_requeued = (
            allocation
            and allocation.job_id == job.id
            and allocation.restart_count > (job.restart_count or 0)
        )
        spec = self.load_recorded_spec(args) if is_requeued else self.get_resume_spec(args)
        if allocation is None or allocation.step_task_count > 1:
            raise LaunchpadError(
                f"run {self.run_directory.id} ran in your own Slurm job, "
                "and needs another allocation",
                fix=f"put `{format_run_command('resume', self.run_directory)}`, with no srun, "
                "in place of `launchpad run` in that script, or run it under salloc",
            )
        placement_fields = {
            "node_rank",
            "master_addr",
            "master_port",
            "rdzv_endpoint",
            "rdzv_backend",
        }
        spec = type(spec).model_validate(
            spec.model_dump(exclude_unset=True, exclude=placement_fields)
        )
        self.change_directory(spec.cwd)
        if not is_requeued:
            record_submission(self.run_directory, "slurm", spec, None, job=allocation.job_id)
        os.environ[RUN_VARIABLE] = str(self.run_directory.path)
        command = build_node_command(spec)
        exec_srun_if_needed(
            spec, command.arguments, {**os.environ, **command.secret_env, "LAUNCHPAD_CONFIG": ""}
        )
        return supervise_locally(spec)


def _is_final(report: Report) -> bool:
    return (
        report["state"] not in ("queued", "running") and report["reason"] != SUPERVISOR_LOST_REASON
    )


def _format_job_summary(job: SlurmJob, job_info: JobInfo) -> str:
    if job_info.has_ended:
        exit_code = job_info.exit_code.partition(":")[0]
        failure_text = (
            f"failed with exit code {exit_code}"
            if exit_code.strip("0")
            else f"ended as {job_info.state}"
        )
        return f"job {job.id} {_TERMINAL_STATE_DESCRIPTIONS.get(job_info.state, failure_text)}"
    text = f"job {job.id} is {job_info.state.lower()}"
    if job_info.state not in ("PENDING", "REQUEUE_HOLD"):
        return f"{text} on {job_info.node_list}" if job_info.node_list else text
    if job_info.reason:
        clusters = [f"--clusters={job.cluster}"] if job.cluster else []
        release = shlex.join(["scontrol", *clusters, "release", str(job.id)])
        hint = _PENDING_REASON_HINTS.get(job_info.reason, "").format(release=release)
        text += f" ({job_info.reason}{f': {hint}' * bool(hint)})"
    if job_info.start_time and (wait_s := job_info.start_time - time.time()) > 0:
        text += f", and may start in {format_duration(wait_s)}"
    return text
