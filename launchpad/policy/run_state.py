"""The run state that the restart policy reads. A new leader replays it from the recorded events."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from launchpad.policy import events
from launchpad.policy.failure import Failure


@dataclass(frozen=True)
class AttemptState:
    """The latest attempt, until a decision follows it."""

    has_trained: bool = False
    has_progressed: bool = False
    has_ended: bool = False
    has_lost_all_peers: bool = False
    network_test: events.NetworkTested | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class RunState:
    next_attempt: int = 0
    job_number: int = 0  # of a wrapped command, in the latest attempt
    attempt: AttemptState | None = None
    failures: tuple[Failure, ...] = ()  # with a decision, since the last submit or resume
    has_trained: bool = False
    suspected_hang_locations: frozenset[str | None] = frozenset()
    # By job number: the failure after which that job must not load its newest checkpoint.
    checkpoint_rejections: Mapping[int, Failure] = field(default_factory=dict)
    result: events.RunEnded | None = None  # reset by a later submit or resume

    @classmethod
    def replay(cls, stored_events: Iterable[Mapping[str, Any]]) -> RunState:
        return reduce(cls.apply, filter(None, map(events.decode_run_event, stored_events)), cls())

    def apply(self, event: events.RunEvent) -> RunState:
        match event:
            case events.RunRequested():
                is_undecided = self.attempt is not None and self.attempt.has_ended
                attempt = None if is_undecided else self.attempt
                return replace(
                    self, attempt=attempt, failures=(), checkpoint_rejections={}, result=None
                )
            case events.AttemptStarted(attempt_number, job_number):
                rejections = {
                    n: f for n, f in self.checkpoint_rejections.items() if n != job_number
                }
                return replace(
                    self,
                    next_attempt=attempt_number + 1,
                    job_number=job_number,
                    attempt=AttemptState(),
                    checkpoint_rejections=rejections,
                )
            case events.FirstStepTaken():
                return replace(self._update_attempt(has_trained=True), has_trained=True)
            case events.CheckpointSaved(is_progress):
                return self._update_attempt(has_progressed=True) if is_progress else self
            case events.AttemptEnded(has_lost_all_peers):
                return self._update_attempt(has_ended=True, has_lost_all_peers=has_lost_all_peers)
            case events.NetworkTested():
                return self._update_attempt(network_test=event)
            case events.FailureObserved(failure):
                return self._update_attempt(failure=failure)
            case events.DecisionMade():
                return self._apply_decision(event)
            case events.RunEnded():
                return replace(self, result=event)

    def _update_attempt(self, **changes: Any) -> RunState:
        return replace(self, attempt=replace(self.attempt, **changes)) if self.attempt else self

    def _apply_decision(self, decision: events.DecisionMade) -> RunState:
        failure = decision.failure
        if failure is None:
            return replace(self, attempt=None)
        rejections = {self.job_number: failure} if decision.uses_older_checkpoint else {}
        locations = {failure.location} if failure.is_suspected_hang else set()
        return replace(
            self,
            attempt=None,
            failures=(*self.failures, failure),
            checkpoint_rejections={**self.checkpoint_rejections, **rejections},
            suspected_hang_locations=self.suspected_hang_locations | locations,
        )
