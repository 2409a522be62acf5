"""Tracks when a job last made progress, and the typical interval between progress events."""

import statistics
from collections import deque
from collections.abc import Sequence

from launchpad.watchdog.observations import Sample

_MAX_GAPS = 51
_MIN_TRAINING_COLLECTIVES = 20  # more than setup needs; a proxy for steps that cannot be counted


class ProgressTracker:
    """Progress is an optimizer step, or a collective launched or completed, on any rank."""

    def __init__(self, now: float) -> None:
        self.last_progress_at = self.last_output_at = now
        self.has_trained = False
        self.has_communicated = False  # a collective is known to have completed
        self.has_progressed = False
        self._gaps: deque[float] = deque(maxlen=_MAX_GAPS)
        self._last_samples: dict[int, Sample] = {}

    @property
    def median_gap_s(self) -> float:
        return statistics.median_low(self._gaps) if self._gaps else 0.0

    def update(self, samples: Sequence[Sample], now: float) -> float | None:
        """Record `samples`. On progress, return the seconds since the previous progress."""
        has_new_progress = False
        for sample in samples:
            previous = self._last_samples.get(sample.rank) or Sample(sample.rank)
            has_new_progress |= _get_counters(sample) != _get_counters(previous)
            has_new_progress |= sample.state == "exited" and previous.state != "exited"
            # A logging thread may keep printing in a rank that is blocked.
            has_main_thread_run = (
                sample.main_thread_ns is None or sample.main_thread_ns != previous.main_thread_ns
            )
            if (
                sample.output_bytes != previous.output_bytes
                and has_main_thread_run
                and not sample.waiting
            ):
                self.last_output_at = now
            self.has_trained |= (
                sample.step_count > 0 or (sample.completed_count or 0) >= _MIN_TRAINING_COLLECTIVES
            )
            # Old torch counts only launches; a second launch implies that the first completed.
            has_completed = (
                sample.launched_count > 1
                if sample.completed_count is None
                else sample.completed_count > 0
            )
            self.has_communicated |= has_completed
            self._last_samples[sample.rank] = sample
        if not has_new_progress:
            return None
        gap_s, self.last_progress_at = now - self.last_progress_at, now
        if self.has_progressed:
            self._gaps.append(gap_s)
        self.has_progressed = True
        return gap_s

    def reset_timers(self, now: float) -> None:
        """Discard the time up to `now`, during which the job was suspended or in a debugger."""
        self.last_progress_at = self.last_output_at = now


def _get_counters(sample: Sample) -> tuple[int, int, int]:
    return sample.step_count, sample.launched_count, sample.completed_count or 0
