"""Tracks the jobs that a wrapped command launches. Each job runs as a separate attempt."""

import itertools
from dataclasses import dataclass, field, replace

from launchpad.checkpoints.resume.argument_edit import ArgumentEdit
from launchpad.diagnosis.evidence import AttemptEvidence
from launchpad.errors import ExitCode
from launchpad.job_environment import RunResult
from launchpad.probe.wire import Message
from launchpad.serialization import encode_record
from launchpad.supervisor.agent.worker_group import Entrypoint, WrapConfig
from launchpad.supervisor.runtime.run_reporter import RunReporter

JOB_MESSAGE_KINDS = ("job", "other-job", "unwatched-results")
_RETRYABLE_CAUSES = ("port-in-use", "rendezvous-failed")


@dataclass
class WrappedJobs:
    # A job keeps its number, and so its checkpoints, in every execution of the command.
    job_number: int = 0
    continues_command: bool = False
    has_changed_job: bool = False  # the user has replaced a known job by another
    has_concurrent_jobs: bool = False  # another job ran concurrently with this one
    entrypoints: dict[int, Entrypoint] = field(default_factory=dict)  # from all executions
    # Started since the user last started launchpad, so the user cannot have edited them.
    unedited_jobs: set[int] = field(default_factory=set)
    started_jobs: set[int] = field(default_factory=set)  # in this execution
    failed_jobs: dict[int, RunResult] = field(default_factory=dict)
    unwatched_results: dict[int, Message] = field(default_factory=dict)  # by node

    @property
    def has_multiple_jobs(self) -> bool:
        return self.job_number > 0 or len(self.started_jobs) > 1 or self.has_concurrent_jobs

    def build_wrap_config(self, argument_edit: ArgumentEdit | None) -> WrapConfig:
        other_jobs = {
            n: entrypoint
            for n, entrypoint in self._get_pending_entrypoints().items()
            if n != self.job_number
        }
        expects_more = any(n > self.job_number for n in other_jobs)
        signatures = tuple(
            signature for entrypoint in other_jobs.values() for signature in entrypoint.signatures
        )
        # The user may change the arguments of a command's only job before `launchpad resume`.
        requires_match = len(self.entrypoints) > 1 or self.job_number in self.unedited_jobs
        entrypoint = self.entrypoints.get(self.job_number)
        return WrapConfig(
            self.continues_command,
            expects_more,
            entrypoint,
            argument_edit,
            signatures,
            requires_match,
        )

    def _get_pending_entrypoints(self) -> dict[int, Entrypoint]:
        """Return the known jobs that this execution may still start or retry."""
        entrypoints = sorted(self.entrypoints.items())
        return {
            n: entrypoint
            for n, entrypoint in entrypoints
            if n in self.failed_jobs or n not in self.started_jobs
        }

    def handle_message(self, node: int, message: Message, reporter: RunReporter) -> None:
        if message["kind"] == "job":
            self.started_jobs.add(self.job_number)
            self.unedited_jobs.add(self.job_number)
            self._update_entrypoint(Entrypoint.from_json(message["entry"]), reporter)
        elif message["kind"] == "unwatched-results":
            self.unwatched_results[node] = message
        elif not self.has_concurrent_jobs:
            self.has_concurrent_jobs = True
            text = "runs beside the job that is watched, so only its exit code is checked"
            reporter.warn("wrap", (), f"{message['program']} {text}")

    def _update_entrypoint(self, entrypoint: Entrypoint, reporter: RunReporter) -> None:
        """Accumulate the signatures, which may differ by rank, by node and by rerun."""
        recorded = self.entrypoints.get(self.job_number)
        if recorded:
            concurrent = {*recorded.concurrent_signatures, *entrypoint.concurrent_signatures}
            entrypoint = replace(
                entrypoint,
                signatures=tuple(sorted({*recorded.signatures, *entrypoint.signatures})),
                concurrent_signatures=tuple(sorted(concurrent)),
            )
        if entrypoint != recorded:
            self.entrypoints[self.job_number] = entrypoint
            reporter.record("job-entry", job=self.job_number, entry=encode_record(entrypoint))

    def reset_for_rerun(self) -> None:
        self.job_number, self.started_jobs = 0, set()
        self.failed_jobs, self.unwatched_results = {}, {}
        self.continues_command = self.has_concurrent_jobs = self.has_changed_job = False

    def select_next_job(self, signature: int) -> None:
        """Select the job with `signature`, else the next in order, else a new one."""
        pending, used = self._get_pending_entrypoints(), self.started_jobs | self.failed_jobs.keys()
        if matches := [
            n for n, entrypoint in pending.items() if signature in entrypoint.signatures
        ]:
            self.job_number = matches[0]
        elif self.job_number in used:
            self.job_number = next(n for n in itertools.count(self.job_number) if n not in used)
        else:  # the started process does not match the job with this number
            self.has_changed_job |= self.job_number not in self.unedited_jobs
            self.job_number = max(self.job_number, *self.entrypoints, 0) + 1
        self.continues_command = True

    def list_skipped(self) -> list[int]:
        """Return the known jobs that this execution has neither started nor replaced."""
        return [] if self.has_changed_job else sorted(self.entrypoints.keys() - self.started_jobs)

    def find_rerun_blocker(
        self, cause: str, is_interruption: bool, evidence: AttemptEvidence
    ) -> str | None:
        """Return why the command must not be rerun without --rerun, or None if it may be."""
        if self.has_multiple_jobs:
            reason = "the command launched several jobs, and a rerun would repeat them all"
        elif is_interruption or cause in _RETRYABLE_CAUSES:
            return None
        elif not evidence.ranks and not self.entrypoints:
            reason = "the command failed before launchpad saw any rank"
        elif evidence.ranks and all(rank_exit.exit_code == 0 for rank_exit in evidence.ranks):
            reason = "the command failed after its job had finished"
        else:
            return None
        return f"{reason}; --rerun allows that"

    def get_command_result(self, last_result: RunResult) -> RunResult:
        """Combine the jobs' results: without `set -e`, a script exits 0 even if a job failed."""
        result = self._get_watched_result(last_result)
        if failures := self._list_unwatched("failures"):
            reason = f"an unwatched job failed{_format_remainder(len(failures))}: {failures[0]}"
            if result.state == "failed":
                return replace(result, reason=f"{result.reason}; {reason}")
            return RunResult("failed", reason, ExitCode.FAILED)
        if result.state == "succeeded" and (unverified := self._list_unwatched("unverified")):
            reason = f"the command exited with 0, but the exit code of {unverified[0]} is unknown"
            return replace(result, reason=reason)
        return result

    def _get_watched_result(self, last_result: RunResult) -> RunResult:
        if not self.failed_jobs or (not self.has_multiple_jobs and last_result.state == "failed"):
            return last_result
        job_number, first_failure = min(self.failed_jobs.items())
        job_count = max(*self.started_jobs, *self.failed_jobs, 0) + 1
        remainder = _format_remainder(len(self.failed_jobs))
        job = f"job {job_number + 1} of the command's {job_count}"
        subject = job if job_count > 1 else "the watched job"
        reason = f"{subject} failed{remainder}: {first_failure.reason}"
        return RunResult(
            "failed",
            reason,
            first_failure.exit_code,
            first_failure.cause,
            diagnosis_text=first_failure.diagnosis_text,
        )

    def _list_unwatched(self, key: str) -> list[str]:
        results = sorted(self.unwatched_results.items())
        return [description for _, message in results for description in message[key]]


def _format_remainder(failure_count: int) -> str:
    return f", and so did {failure_count - 1} more" if failure_count > 1 else ""
