"""Holds one `CheckpointManager` per job of a run. Only a wrapped command can have several jobs."""

from collections.abc import Callable
from typing import Any

from launchpad.checkpoints.manager.checkpoint_manager import CheckpointManager
from launchpad.checkpoints.storage.save_journal import CONTEXT_EVENTS, JOURNAL_EVENT
from launchpad.record.run_directory import Event
from launchpad.spec.job import JobSpec


class CheckpointManagers:
    def __init__(
        self,
        spec: JobSpec,
        previous_events: list[Event],
        record: Callable[..., None],
        log: Callable[[str], None],
        has_new_code: bool = False,
    ) -> None:
        self._spec, self._record, self._log = spec, record, log
        self._previous_events = [
            event for event in previous_events if event["type"] in (JOURNAL_EVENT, *CONTEXT_EVENTS)
        ]
        self._has_new_code = has_new_code
        self._by_job: dict[int, CheckpointManager] = {}
        self.select_job(0)

    def select_job(self, job_number: int) -> None:
        if job_number not in self._by_job:
            self._by_job[job_number] = self._create_manager(job_number)
        self.current = self._by_job[job_number]

    def finish(self, succeeded: bool) -> None:
        for manager in self._by_job.values():
            manager.finish(succeeded)

    def _create_manager(self, job_number: int) -> CheckpointManager:
        def record(type: str, **fields: Any) -> None:
            self._record(type, **fields, **({"job": job_number} if job_number else {}))

        def is_job_event(event: Event) -> bool:
            return (
                event["type"] in (JOURNAL_EVENT, "checkpoint") and event.get("job", 0) == job_number
            )

        job_events = [
            e for e in self._previous_events if is_job_event(e) or e["type"].startswith("run-")
        ]
        self._previous_events = [
            event for event in self._previous_events if not is_job_event(event)
        ]
        # `checkpoint_dir` belongs to job 0: a later job would resume from job 0's checkpoints.
        spec = self._spec.model_copy(update={"checkpoint_dir": None}) if job_number else self._spec
        manager = CheckpointManager(spec, job_events, record, self._log)
        if self._has_new_code:
            manager.restart.verifier.clear_failure()
        return manager
