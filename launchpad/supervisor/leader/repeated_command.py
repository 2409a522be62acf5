"""Finds the unfinished runs whose saves a new run of the same command could overwrite."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from launchpad.checkpoints.storage.save_journal import JOURNAL_EVENT, SaveJournal
from launchpad.checkpoints.storage.superseded_run import SupersededRun
from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_run_command
from launchpad.record.lookup import list_runs_in
from launchpad.record.report import build_report
from launchpad.record.run_directory import RunDirectory
from launchpad.spec.job import JobSpec
from launchpad.spec.load import dump_redacted
from launchpad.supervisor.runtime.run_reporter import RunReporter

_MAX_RUNS_EXAMINED = 100
_MAX_RUNS_PROTECTED = 5
_COMMAND_FIELDS = ("script", "args", "cwd")


def protect_superseded_runs(spec: JobSpec, reporter: RunReporter) -> list[SupersededRun]:
    """Return the unfinished runs of this command whose checkpoints need a backup, and warn."""
    run_directory = reporter.run_directory
    superseded_runs: list[SupersededRun] = []
    recorded_spec = dump_redacted(spec)
    command = [recorded_spec.get(name) for name in _COMMAND_FIELDS]
    candidates = list_runs_in(run_directory.path.parent)[:_MAX_RUNS_EXAMINED]
    matches = (c for c in candidates if c.id != run_directory.id and _read_command(c) == command)
    for previous_run in islice(matches, _MAX_RUNS_PROTECTED):
        with suppress(LaunchpadError):
            report = build_report(previous_run)
            if report["state"] not in ("failed", "cancelled"):
                break
            runs = [run for run in _load_jobs(spec, previous_run, reporter.log) if run.is_at_risk]
            superseded_runs += runs
            if runs:
                step = (report["checkpoint"] or {}).get("step")
                outcome = "failed" if report["state"] == "failed" else "was cancelled"
                step_text = "" if step is None else f" after saving step {step}"
                reporter.log(
                    f"warning: run {previous_run.id} with the same command {outcome}{step_text}; "
                    f"use `{runs[0].resume_command}` to continue it. Its files are backed up "
                    "before this run replaces them"
                )
    return superseded_runs


def _read_command(run_directory: RunDirectory) -> list[object] | None:
    with suppress(LaunchpadError):
        recorded_spec = next(run_directory.read_events(), {}).get("spec", {})
        return [recorded_spec.get(name) for name in _COMMAND_FIELDS]
    return None


def _load_jobs(
    spec: JobSpec, previous_run: RunDirectory, log: Callable[[str], None]
) -> list[SupersededRun]:
    """A wrapped command has a journal for each of its jobs."""
    entries = [event for event in previous_run.read_all_events() if event["type"] == JOURNAL_EVENT]
    journals = (
        SaveJournal(
            spec, [e for e in entries if e.get("job", 0) == job], lambda *_, **__: None, log
        )
        for job in sorted({event.get("job", 0) for event in entries})
    )
    resume_command = format_run_command("resume", previous_run)
    return [SupersededRun(previous_run.id, resume_command, journal, log) for journal in journals]
