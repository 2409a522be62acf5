"""The `Scheduler` protocol, and the lookup of a scheduler by name or for an existing run."""

import importlib
import os
from typing import Any, Protocol

from launchpad.record.lookup import find_run
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.schedulers.run_handle import RunHandle
from launchpad.spec import SCHEDULERS
lazy from launchpad.spec.job import JobSpec
lazy from launchpad.spec.scheduler_options import SchedulerOptions


class Scheduler[OptionsT: SchedulerOptions](Protocol):
    def render(self, spec: JobSpec, options: OptionsT) -> str:
        """Return the text that `submit` would send. Needs no cluster, and writes no files."""

    def submit(self, spec: JobSpec, options: OptionsT) -> RunHandle:
        """Create a run directory with a `submitted` event. On failure, remove what was created."""

    def open_run(self, run_directory: RunDirectory, submitted: Event) -> RunHandle:
        """Open a run whose last `submitted` event, or else its supervisor, names this scheduler."""

    def find_run(self, address: str) -> RunHandle:
        """Find the run `NAME:address`, which may have been submitted from another machine."""


def load_scheduler(name: str) -> Scheduler[Any]:
    module = importlib.import_module(f"launchpad.schedulers.{name}.scheduler")
    scheduler: Scheduler[Any] = getattr(module, f"{SCHEDULERS[name]}Scheduler")()
    return scheduler


def open_run(run: str | None) -> RunHandle:
    name, _, address = (run or "").partition(":")
    if name in SCHEDULERS and address and not os.path.isdir(run or ""):
        return load_scheduler(name).find_run(address)
    run_directory = find_run(run)
    events = [
        e for e in run_directory.read_events(with_key="scheduler") if e["scheduler"] in SCHEDULERS
    ]
    if events:
        last_event = ([event for event in events if event["type"] == "submitted"] or events)[-1]
        return load_scheduler(last_event["scheduler"]).open_run(run_directory, last_event)
    return RunHandle(run_directory)
