"""`RunHandle`: the operations that CLI commands perform on an existing run.

The base class uses only the run directory. Each scheduler's subclass adds the scheduler's state.
"""

import os
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_run_command
from launchpad.record.report import Report, build_report
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.text import REDACTED
lazy from launchpad.job_environment import RUN_VARIABLE
lazy from launchpad.monitoring.notification_sender import check_urls
lazy from launchpad.record.fingerprints import read_fingerprints
lazy from launchpad.record.log_reader import list_logs, read_logs
lazy from launchpad.redaction import get_redactor
lazy from launchpad.schedulers.local import supervise_locally
lazy from launchpad.spec.job import JobSpec
lazy from launchpad.spec.load import NOTIFY_VARIABLE, apply_overrides, find_notify_urls
lazy from launchpad.spec.renames import migrate_submission
lazy from launchpad.views.page_details import gather_details

_RESPONSE_TIMEOUT_S = 180
_STATE_DESCRIPTIONS = {
    "queued": "is queued",
    "running": "is running",
    "succeeded": "has succeeded",
    "failed": "has failed",
    "cancelled": "was cancelled",
}


class RunHandle:
    poll_interval_s = 1.0
    """The interval at which `launchpad top` requests a report."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.option_overrides: dict[str, object] = {}
        """Unparsed command-line options that `resume` uses instead of the recorded values."""

    def get_overridable_options(self) -> Collection[str]:
        """Return the scheduler-specific options that `resume` can override."""
        return ()

    def get_report(self) -> Report:
        """Subclasses add the key `scheduler`: a dict with `name`, `job` and `summary`."""
        return build_report(self.run_directory)

    def read_redacted_report(self) -> Report:
        """Return the report for display. An older release may have recorded undetected secrets."""
        report, redactor = self.get_report(), get_redactor()
        redactor.add_fingerprints(self._fingerprints)
        redactor.add_named_values(report)  # also applies to the logs in the HTML report
        return redactor.redact_data(report)

    @cached_property
    def _fingerprints(self) -> list[str]:
        return read_fingerprints(self.run_directory)

    def get_details(self) -> Report:
        """Return memory samples, stacks and log tails for the HTML report."""
        return gather_details(self.run_directory)

    def has_ended(self) -> bool:
        """Return whether only `resume` can restart the run. Raise if that cannot be determined."""
        if self.run_directory.is_live():
            return False
        return self.get_report()["state"] not in ("queued", "running")

    def is_active(self) -> bool:
        """Return whether the run may still produce output. Called several times per second."""
        return self.run_directory.is_live()

    def read_logs(
        self, rank: int | None, attempt: int | None, follow: bool, tail: int | None
    ) -> Iterator[str]:
        """Return log output as blocks of complete lines."""
        if not list_logs(self.run_directory, rank, attempt) and not (follow and self.is_active()):
            filters = (("rank", rank), ("attempt", attempt))
            filter_text = " in ".join(
                f"{name} {value}" for name, value in filters if value is not None
            )
            raise LaunchpadError(
                f"run {self.run_directory.id} has no log of {filter_text or 'any rank'}",
                fix="ranks and attempts count from 0; "
                f"see `{format_run_command('report', self.run_directory)}`",
            )
        return read_logs(
            self.run_directory, rank, attempt, lambda: follow and self.is_active(), tail
        )

    def dump_stacks(self) -> dict[str, str]:
        self.require_running()

        def read_stack_events() -> list[Event]:
            return [
                e for e in self.run_directory.read_events(with_key="file") if e["type"] == "stacks"
            ]

        previous_count = len(read_stack_events())
        self.run_directory.send_request("stacks")
        stack_event = self.wait_for_response(
            lambda: next(iter(read_stack_events()[previous_count:]), None)
        )
        file = Path(stack_event["file"])
        text = file.read_text(errors="replace") if file.is_file() else stack_event["text"]
        return {"summary": stack_event["text"], "file": stack_event["file"], "stacks": text}

    def request_checkpoint(self, timeout: str) -> str | None:
        """Request a checkpoint, and return a description of the result.

        Return None if the caller must send the request through the run directory.
        """
        self.require_running()
        return None

    def cancel(self, now: bool) -> str:
        """Cancel the run, wait for its ranks to exit, and return its final state."""
        self.require_running()
        self.run_directory.send_request("kill" if now else "cancel")
        self.wait_for_response(lambda: not self.run_directory.is_live() or None)
        return str(self.get_report()["state"])

    def resume(self, args: Sequence[str] | None, detach: bool) -> int:
        """Resume the run, and return launchpad's exit code."""
        spec = self.get_resume_spec(args)
        self.change_directory(spec.cwd)
        os.environ[RUN_VARIABLE] = str(self.run_directory.path)
        changes = {"detach": detach, "python": self.get_report()["python"]}
        return supervise_locally(spec.model_copy(update=changes), self.run_directory)

    def get_resume_spec(self, args: Sequence[str] | None, event_type: str | None = None) -> JobSpec:
        """Return the recorded spec. Raise unless the run failed or was cancelled."""
        if (state := self.get_report()["state"]) not in ("failed", "cancelled"):
            raise LaunchpadError(
                f"run {self.run_directory.id} {_STATE_DESCRIPTIONS[state]}",
                fix="only a run that failed or was cancelled can be resumed",
            )
        return self.load_recorded_spec(args, event_type)

    def load_recorded_spec(
        self, args: Sequence[str] | None, event_type: str | None = None
    ) -> JobSpec:
        """Return the most recently recorded spec, with `args` and `option_overrides` applied."""
        run_id = self.run_directory.id
        overridable = {*JobSpec.model_fields, *self.get_overridable_options()}
        for option in self.option_overrides.keys() - overridable:
            raise LaunchpadError(
                f"--{option} is for a run from `launchpad submit --on slurm`",
                fix="remove the option",
            )
        events = (e for e in self.run_directory.read_events() if event_type in (None, e["type"]))
        recorded_specs = [migrate_submission(event)["spec"] for event in events if "spec" in event]
        if not recorded_specs:
            raise LaunchpadError(f"run {run_id} never started", fix="use `launchpad run`")
        spec = JobSpec.model_validate(recorded_specs[-1] | ({"args": args} if args else {}))
        urls = self._resolve_notification_urls(spec)
        spec = apply_overrides(spec, self.option_overrides | ({"notify": urls} if urls else {}))
        check_urls(spec.notify)
        self._reject_redacted_values(spec, has_new_args=bool(args))
        return spec

    def _reject_redacted_values(self, spec: JobSpec, *, has_new_args: bool) -> None:
        """Raise if `spec` would pass the placeholder of a redacted secret to the job."""
        template, args = shlex.join(spec.resume_with), " ".join(spec.args)
        if REDACTED not in template and REDACTED not in args:
            return
        arguments = [f"--resume-with={template}"] if REDACTED in template else []
        arguments += ["--", *spec.args] if REDACTED in args or has_new_args else []
        command = format_run_command("resume", self.run_directory, *arguments)
        raise LaunchpadError(
            f"the arguments of run {self.run_directory.id} held a secret, which was not recorded",
            fix=f"put the real value in place of {REDACTED}: {command}",
        )

    def _resolve_notification_urls(self, spec: JobSpec) -> Sequence[str]:
        """Return the notification URLs for a resumed run. The run record does not store them."""
        was_disabled = "notify" in spec.model_fields_set and not spec.notify
        if "notify" in self.option_overrides or was_disabled:
            return ()
        urls = () if self.is_adopted() else find_notify_urls(spec)
        if spec.notify and not urls:
            variable_hint = "" if self.is_adopted() else f"set {NOTIFY_VARIABLE}, or "
            raise LaunchpadError(
                f"run {self.run_directory.id} sent notifications, to URLs that were not recorded",
                fix=f"{variable_hint}add --notify URL; or disable notifications: --notify none",
            )
        return urls

    def is_adopted(self) -> bool:
        """Return whether another machine submitted the run. If so, local secrets are not sent."""
        return False

    def change_directory(self, cwd: Path) -> None:
        try:
            os.chdir(cwd)
        except OSError as error:
            raise LaunchpadError(
                f"run {self.run_directory.id} ran in {cwd}: {error.strerror}",
                fix="restore that directory",
            ) from None
        os.environ["PWD"] = str(cwd)

    def require_running(self) -> None:
        if not self.run_directory.is_live():
            raise self.build_not_running_error(self.get_report()["state"])

    def build_not_running_error(self, state: str) -> LaunchpadError:
        return LaunchpadError(
            f"run {self.run_directory.id} is not running: it {_STATE_DESCRIPTIONS[state]}",
            fix=f"see `{format_run_command('report', self.run_directory)}`",
        )

    def wait_for_response[T](self, poll_response: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _RESPONSE_TIMEOUT_S
        while True:
            is_live = self.run_directory.is_live()
            if (response := poll_response()) is not None:
                return response
            if not is_live or time.monotonic() > deadline:
                problem = "has not responded" if is_live else "ended before it responded"
                raise LaunchpadError(
                    f"run {self.run_directory.id} {problem}",
                    fix=f"see `{format_run_command('status', self.run_directory)}`",
                )
            time.sleep(0.1)
