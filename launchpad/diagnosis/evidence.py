"""The input of a diagnosis: what the supervisor observed of a failed attempt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ExceptionInfo:
    """An uncaught exception of a rank."""

    type: str
    message: str
    traceback: str
    location: str | None  # the innermost line of the user's own code, as `train.py:88`
    details: dict[str, Any] = field(default_factory=dict)  # from `probe.exception_details`


@dataclass(frozen=True)
class RankExit:
    """How one rank ended, with the tail of its log."""

    rank: int
    host: str
    log_tail: bytes
    exit_code: int | None = None  # negative for a signal; None if launchpad ended the rank
    failed_at: float | None = None  # monotonic time of its exception, or else of its exit
    exception: ExceptionInfo | None = None


@dataclass(frozen=True)
class TerminationReason:
    """Why the watchdog or the scheduler terminated an attempt."""

    cause: str
    ranks: tuple[int, ...]
    summary: str
    location: str | None = None
    evidence: tuple[str, ...] = ()
    is_suspected: bool = False
    host: str | None = None


@dataclass(frozen=True)
class MemoryUse:
    """Host RAM usage during the attempt."""

    # Kernel OOM kills in this job's scope; None if the counters are unreadable.
    oom_kills: int | None
    limit_bytes: int
    limit_source: str
    peak_bytes: dict[int, int]  # by rank, with its workers
    forecast: str | None = None  # the warning issued while usage grew


@dataclass(frozen=True)
class AttemptEvidence:
    ranks: tuple[RankExit, ...]
    torchrun_log: bytes = b""
    torchrun_exit_code: int | None = None  # None if launchpad ended it
    is_wrapped: bool = False  # the two fields above then describe the wrapped command
    termination_reason: TerminationReason | None = None
    memory: MemoryUse | None = None
    received_sighup: bool = False  # launchpad itself got SIGHUP
    has_trained: bool = False  # this attempt took a training step
    resumed_from: str | None = None
