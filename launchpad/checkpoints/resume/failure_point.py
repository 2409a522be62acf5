"""Decides whether a restart has reached the point at which an earlier attempt failed. No I/O."""

from dataclasses import dataclass, field
from typing import Annotated

from launchpad.serialization import Key
from launchpad.units import pluralize

# Causes that declare the weights invalid. A restart without a step cannot clear them.
_INVALID_WEIGHTS_CAUSES = frozenset({"non-finite-loss"})


@dataclass(frozen=True)
class FailurePoint:
    attempt: Annotated[int, Key("attempt")]
    # None if the attempt was cancelled, or its end was not observed.
    cause: Annotated[str | None, Key("cause")]
    # Optimizer steps from the start of the run, including those of its checkpoint.
    step: Annotated[int, Key("step")] = 0
    is_external: Annotated[bool, Key("is_external")] = True
    # The user's frames as FILE:LINE, outermost first.
    stack: Annotated[tuple[str, ...], Key("stack")] = ()
    is_exception: Annotated[bool, Key("is_exception")] = False
    # Consecutive attempts that raised here just after their first save, so that each restart
    # skipped this location.
    skip_count: Annotated[int, Key("skip_count")] = 0

    @property
    def was_never_passed(self) -> bool:
        return self.skip_count > 1


@dataclass
class AttemptProgress:
    has_checkpoint: bool = False
    is_resumed: bool = False
    # It loaded weights, or state whose save was not reported, so its position is unknown.
    has_unverified_load: bool = False
    has_passed_location: bool = False
    has_later_checkpoint: bool = False
    step_offset: int = 0
    _step_counts: dict[int, int] = field(default_factory=dict)  # by rank
    _idle_step_counts: dict[int, int] = field(default_factory=dict)

    def record_steps(self, rank: int, step_count: int, trained_count: int | None = None) -> None:
        """`trained_count` excludes the steps that a library takes to create optimizer state."""
        self._step_counts[rank] = max(self._step_counts.get(rank, 0), step_count)
        if trained_count is not None:
            self._idle_step_counts[rank] = step_count - trained_count

    @property
    def trained_count(self) -> int:
        """The count of the lowest rank that has trained. It differs with uneven inputs."""
        counts = (
            count - self._idle_step_counts.get(rank, 0)
            for rank, count in sorted(self._step_counts.items())
        )
        return next((count for count in counts if count > 0), 0)

    @property
    def step(self) -> int:
        return self.step_offset + self.trained_count

    def has_passed(self, point: FailurePoint) -> bool:
        return self.step > point.step

    def find_shortfall(self, point: FailurePoint) -> str | None:
        """Return why this attempt has not reached `point`, as a predicate of "the attempt"."""
        failed_attempt = f"attempt {point.attempt}"
        is_position_unknown = self.has_unverified_load and not self.is_resumed
        if is_position_unknown and (self.trained_count or self._has_cleared_failure(point)):
            return None
        if self.step < point.step:
            steps = pluralize(self.step, "optimizer step")
            return f"ended after {steps} in total, where {failed_attempt} had reached {point.step}"
        if point.was_never_passed and not self.has_passed_location:
            return f"never reached {point.stack[-1]}, where {point.skip_count} attempts failed"
        if self.trained_count or self.has_later_checkpoint:
            return None
        if self.has_checkpoint and not self.is_resumed:
            return "neither loaded the checkpoint nor trained"
        if point.is_external or self._has_cleared_failure(point):
            return None
        if not self.is_resumed and not (point.is_exception and point.stack):
            return None  # it repeated the failed attempt from the start
        if point.stack and not self.has_passed_location:
            return f"had no step left and skipped {point.stack[-1]}, where {failed_attempt} failed"
        return f"had no step left, so it did not repeat the work in which {failed_attempt} failed"

    def _has_cleared_failure(self, point: FailurePoint) -> bool:
        return self.has_passed_location and point.cause not in _INVALID_WEIGHTS_CAUSES
