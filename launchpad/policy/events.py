"""The events on which later decisions depend, decoded from their stored form in events.jsonl."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from launchpad.policy.failure import Failure
from launchpad.serialization import decode_record


@dataclass(frozen=True)
class RunRequested:
    """The user submitted or resumed the run, which resets its restart limits."""


@dataclass(frozen=True)
class AttemptStarted:
    attempt_number: int
    job_number: int = 0  # of a wrapped command


@dataclass(frozen=True)
class FirstStepTaken:
    pass


@dataclass(frozen=True)
class CheckpointSaved:
    is_progress: bool


@dataclass(frozen=True)
class AttemptEnded:
    has_lost_all_peers: bool = False  # so the leader itself may be the unreachable node


@dataclass(frozen=True)
class NetworkTested:
    bad_hosts: tuple[str, ...]
    confirmed_error: str | None = None  # None if the job may still work


@dataclass(frozen=True)
class FailureObserved:
    failure: Failure


@dataclass(frozen=True)
class DecisionMade:
    failure: Failure | None  # None if it does not count toward the restart limits
    uses_older_checkpoint: bool = False


@dataclass(frozen=True)
class RunEnded:
    state: str
    reason: str | None
    exit_code: int


type RunEvent = (
    RunRequested
    | AttemptStarted
    | FirstStepTaken
    | CheckpointSaved
    | AttemptEnded
    | NetworkTested
    | FailureObserved
    | DecisionMade
    | RunEnded
)


def decode_run_event(stored: Mapping[str, Any]) -> RunEvent | None:
    """Return None for an event that no decision uses."""
    match stored:
        case {"type": "submitted"} | {"by_hand": True}:
            return RunRequested()
        case {"type": "attempt-started", "attempt": attempt_number}:
            return AttemptStarted(attempt_number, stored.get("job", 0))
        case {"type": "first-step"}:
            return FirstStepTaken()
        case {"type": "checkpoint"}:
            return CheckpointSaved(stored.get("is_progress", True))  # format 1 lacks the key
        case {"type": "attempt-ended"}:
            return AttemptEnded(bool(stored.get("was_left_alone")))
        case {"type": "network-tested", "hosts": hosts, "error": error}:
            return NetworkTested(tuple(hosts), error)
        case {"type": "failure", "failure": failure}:
            return FailureObserved(decode_record(Failure, failure))
        case {"type": "decision", "failure": failure}:
            uses_older_checkpoint = stored.get("change") == "older-checkpoint"
            return DecisionMade(failure and decode_record(Failure, failure), uses_older_checkpoint)
        case {"type": "run-ended", "state": state} if state != "queued":
            return RunEnded(state, stored["reason"], stored["exit_code"])
    return None
