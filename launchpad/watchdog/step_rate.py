"""Measures each rank's step rate, the job's last work, and time spent saving (in Unix time)."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from launchpad.watchdog.observations import Sample

_RATE_WINDOW_S = 20.0
_RATE_POINT_INTERVAL_S = 2.0
_OVERDUE_AFTER_S, _OVERDUE_AFTER_STEPS = 2.0, 3
_MAX_WAITING_SAMPLES, _MIN_WAITING_SAMPLES = 40, 10
_MAX_INTERVALS = 64


class StepRate:
    """Step rates, waiting shares and the time of the last work in one attempt.

    Unlike `ProgressTracker`, it never resets its timers, and does not count an exit or a timeout as
    work.
    """

    def __init__(self, now: float) -> None:
        self.last_work_at = now
        self.training_started_at: float | None = None  # for a job whose steps cannot be counted
        self._sampled_at = self._previously_sampled_at = now
        self._last_samples: dict[int, Sample] = {}
        self._step_points: dict[int, deque[tuple[float, int]]] = {}  # on the rank's clock
        self._step_seen_at: dict[int, float] = {}
        self._waiting: dict[int, deque[bool]] = defaultdict(
            lambda: deque(maxlen=_MAX_WAITING_SAMPLES)
        )

    def update(self, samples: Sequence[Sample], now: float, has_trained: bool) -> None:
        for sample in samples:
            previous = self._last_samples.get(sample.rank) or Sample(sample.rank)
            if sample.step_count > previous.step_count:
                self._record_step(sample, now)
            elif sample.launched_count > previous.launched_count:
                self.last_work_at = max(self.last_work_at, self._sampled_at)
            if has_trained:
                self._waiting[sample.rank].append(sample.waiting)
            self._last_samples[sample.rank] = sample
        if has_trained and self.training_started_at is None:
            self.training_started_at = self._sampled_at
        self._previously_sampled_at, self._sampled_at = self._sampled_at, now

    def _record_step(self, sample: Sample, now: float) -> None:
        stepped_at = sample.stepped_at or now
        # Another host's clock may be skewed, and a reply may arrive one sample late.
        self.last_work_at = max(
            self.last_work_at, min(max(stepped_at, self._previously_sampled_at), now)
        )
        self._step_seen_at[sample.rank] = now
        points = self._step_points.setdefault(sample.rank, deque())
        if len(points) > 1 and points[-1][0] - points[-2][0] < _RATE_POINT_INTERVAL_S:
            points.pop()
        points.append((stepped_at, sample.step_count))
        while len(points) > 2 and stepped_at - points[1][0] >= _RATE_WINDOW_S:
            points.popleft()

    def get_steps_per_s(self, rank: int) -> float | None:
        """Return None until two steps have been observed, and 0 once the next is long overdue."""
        points = self._step_points.get(rank)
        if not points or points[-1][0] <= points[0][0]:
            return None
        rate = (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
        since_last_step_s = self._sampled_at - self._step_seen_at[rank]
        return (
            0.0 if since_last_step_s > max(_OVERDUE_AFTER_S, _OVERDUE_AFTER_STEPS / rate) else rate
        )

    def get_waiting_share(self, rank: int) -> float | None:
        """Return the fraction of recent samples in which `rank` had an unfinished collective."""
        waiting_flags = self._waiting[rank]
        return (
            round(sum(waiting_flags) / len(waiting_flags), 2)
            if len(waiting_flags) >= _MIN_WAITING_SAMPLES
            else None
        )


class SaveTimer:
    """The total time during which a save blocked any rank. A save that overlaps steps adds none."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.ended_at = 0.0
        self._open_saves: dict[Hashable, tuple[float, int]] = {}
        self._intervals: deque[tuple[float, float]] = deque(
            maxlen=_MAX_INTERVALS
        )  # disjoint, sorted

    def begin_save(self, save_key: Hashable, step_count: int, now: float) -> None:
        self._open_saves[save_key] = (now, step_count)

    def end_save(self, save_key: Hashable, step_count: int, now: float) -> None:
        began_at, initial_step_count = self._open_saves.pop(save_key, (now, None))
        if step_count != initial_step_count:
            return
        while self._intervals and self._intervals[-1][1] >= began_at:
            start, end = self._intervals.pop()
            self.seconds -= end - start
            began_at = min(began_at, start)
        self._intervals.append((began_at, now))
        self.seconds += now - began_at
        self.ended_at = now
