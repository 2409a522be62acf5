"""Detects a straggler: a rank that makes the other ranks wait in step after step."""

from collections import Counter
from collections.abc import Sequence

from launchpad.watchdog.observations import Sample

_WINDOW_SAMPLES = 40
_MIN_STEPS = 8
_MIN_LATE_SHARE = 0.3
_MIN_WAITING_SHARE = 0.9


class StragglerDetector:
    """Counts the samples in which one rank is busy and nearly all others wait in a collective."""

    def __init__(self) -> None:
        self._reported_ranks: set[int] = set()
        self._reset(0)

    def _reset(self, step_count: int) -> None:
        self._window_start_step, self._sample_count = step_count, 0
        self._late_counts: Counter[int] = Counter()
        self._late_steps: dict[int, set[int]] = {}
        self._function_counts: dict[int, Counter[str | None]] = {}

    def update(self, samples: Sequence[Sample]) -> tuple[int, str] | None:
        step_count = max((sample.step_count for sample in samples), default=0)
        if not step_count or len(samples) < 2:
            return None
        self._sample_count += 1
        late_samples = [sample for sample in samples if not sample.waiting]
        if len(late_samples) <= max(1, len(samples) * (1 - _MIN_WAITING_SHARE)):
            for sample in late_samples:
                self._late_steps.setdefault(sample.rank, set()).add(step_count)
                self._late_counts[sample.rank] += 1
                self._function_counts.setdefault(sample.rank, Counter())[sample.function] += 1
        if (
            self._sample_count < _WINDOW_SAMPLES
            or step_count - self._window_start_step < _MIN_STEPS
        ):
            return None
        straggler = self._find_straggler()
        self._reset(step_count)
        return straggler

    def _find_straggler(self) -> tuple[int, str] | None:
        (rank, late_count), (_, second_late_count) = [
            *self._late_counts.most_common(2),
            (-1, 0),
            (-1, 0),
        ][:2]
        late_share = late_count / self._sample_count
        if (
            late_share < _MIN_LATE_SHARE
            or late_count < 4 * second_late_count
            or rank in self._reported_ranks
        ):
            return None
        if len(self._late_steps[rank]) < _MIN_STEPS:  # one long stall does not make a straggler
            return None
        self._reported_ranks.add(rank)
        function = self._function_counts[rank].most_common(1)[0][0]
        location_text = f", mostly in {function}()" if function and function != "<module>" else ""
        return rank, (
            f"rank {rank} keeps the others waiting step after step{location_text}; "
            f"that costs about {late_share:.0%} of the training time"
        )
