"""Tracks the exits and exceptions of an attempt's ranks, until launchpad starts to stop them."""

import time
from collections.abc import Callable

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.evidence import AttemptEvidence, ExceptionInfo, RankExit
from launchpad.probe.wire import Message


class RankExitTracker:
    def __init__(self, get_world_size: Callable[[], int]) -> None:
        self.exit_codes: dict[int, int] = {}
        self.exceptions: dict[int, ExceptionInfo] = {}
        self.exception_stacks: dict[int, tuple[str, ...]] = {}  # the user's frames, as FILE:LINE
        self.interrupt_signal: int | None = None  # after which a rank exited with code 0
        self._failed_at: dict[int, float] = {}
        self._get_world_size = get_world_size

    @property
    def any_failed(self) -> bool:
        return any(self.exit_codes.values())

    @property
    def all_exited(self) -> bool:
        return len(self.exit_codes) == self._get_world_size()

    @property
    def first_failure(self) -> tuple[int, float] | None:
        """The rank that failed first, and the monotonic time of its failure."""
        return min(self._failed_at.items(), key=lambda failure: failure[1], default=None)

    def record_start(self, rank: int) -> None:
        """A wrapped job may restart a rank that has already exited."""
        self.exit_codes.pop(rank, None)

    def record_failure_time(self, rank: int) -> None:
        self._failed_at.setdefault(rank, time.monotonic())

    def record_exception(self, rank: int, message: Message) -> None:
        fields = ("type", "message", "traceback", "place", "details")
        self.exceptions[rank] = ExceptionInfo(*(message[field] for field in fields))
        self.exception_stacks[rank] = tuple(message.get("places", ()))
        self._failed_at[rank] = time.monotonic()

    def record_exit(self, rank: int, exit_code: int, stop_signal: int | None = None) -> None:
        self.exit_codes[rank] = exit_code
        if exit_code:
            self.record_failure_time(rank)
            return
        # Under --no-python, the enclosing shell script may have handled the exception.
        self.exceptions.pop(rank, None)
        self._failed_at.pop(rank, None)
        self.interrupt_signal = self.interrupt_signal or stop_signal

    def get_rank_exit(self, rank: int, host: str = "", log_tail: bytes = b"") -> RankExit:
        exit_code, failed_at = self.exit_codes.get(rank), self._failed_at.get(rank)
        return RankExit(rank, host, log_tail, exit_code, failed_at, self.exceptions.get(rank))

    def has_only_secondary_failures(self, catalogue: Catalogue) -> bool:
        """Return whether all failures so far are lost connections to a rank that has not exited.

        A rank closes its sockets long before it exits, so its peers may fail first.
        """
        from launchpad.diagnosis.attempt_diagnosis import diagnose_attempt, is_lost_peer

        ended_ranks = sorted({*self.exit_codes, *self.exceptions})
        if not self.exceptions or len(ended_ranks) == self._get_world_size():
            return False
        evidence = AttemptEvidence(tuple(map(self.get_rank_exit, ended_ranks)))
        return is_lost_peer(diagnose_attempt(evidence, catalogue))
