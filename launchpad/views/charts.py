"""Computes the coordinates and SVG paths of the HTML report's charts. Pure."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, zip_longest
from statistics import median_low
from typing import Any

from launchpad.record.goodput import PARTS, Span
from launchpad.record.goodput_formatting import format_span
from launchpad.units import format_ranks, format_size

LEFT, WIDTH, PLOT_HEIGHT, PEAKS_HEIGHT = 84, 860, 150, 60
_ATTEMPTS_PER_ROW, _MAX_ROWS = 12, 10
_MAX_WAIT_SHARE = 0.15  # of the running time
_WAIT_PARTS = ("queueing", "stopped")
_MIN_WIDTH = 1.5  # so that a short loss can be seen
_LETTER_WIDTH = 6.6
_COLUMN_WIDTH = 2
_MAX_TICKS, _TICK_WIDTH = 10, 76
_TICK_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200)
_MAX_LINES, _MAX_LINES_WITH_BAND = 8, 3
_MB = 1024 * 1024


class TimeAxis:
    """Maps times to positions from 0 to 1. Compresses long waits, which would dominate."""

    def __init__(self, spans: Sequence[Span]) -> None:
        running_s = sum(s.end - s.start for s in spans if s.part not in _WAIT_PARTS)
        longest_s = running_s * _MAX_WAIT_SHARE or math.inf
        lengths = [
            min(s.end - s.start, longest_s if s.part in _WAIT_PARTS else math.inf) for s in spans
        ]
        self.has_shortened = longest_s in lengths
        total = sum(lengths)
        self._times = [spans[0].start, *(s.end for s in spans)]
        self._positions = [length / total for length in accumulate(lengths, initial=0.0)]

    def get_position(self, time: float) -> float:
        return _interpolate(time, self._times, self._positions)

    def get_time(self, position: float) -> float:
        return _interpolate(position, self._positions, self._times)


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    n = min(max(bisect.bisect(xs, x), 1), len(xs) - 1)
    share = (x - xs[n - 1]) / ((xs[n] - xs[n - 1]) or 1)
    return ys[n - 1] + min(max(share, 0), 1) * (ys[n] - ys[n - 1])


def build_timeline_rows(
    spans: Sequence[Span], attempts: Sequence[dict[str, Any]], axis: TimeAxis
) -> list[dict[str, Any]]:
    """Lay out the timeline; a run with many attempts wraps over several rows."""
    row_count = min(max(math.ceil(len(attempts) / _ATTEMPTS_PER_ROW), 1), _MAX_ROWS)
    strokes: list[dict[str, dict[str, None]]] = [defaultdict(dict) for _ in range(row_count)]
    for start, end, part, _ in spans:
        left, right = axis.get_position(start) * row_count, axis.get_position(end) * row_count
        for row in range(int(left), min(math.ceil(right), row_count)):
            x, until = max(left - row, 0) * WIDTH, min(right - row, 1) * WIDTH
            width = max(until - x, _MIN_WIDTH if part == "redone" else 0.5)
            strokes[row][part][f"M{LEFT + x:.1f} 0h{width:.1f}"] = None
    rows: list[dict[str, Any]] = [
        {
            "label": format_span(axis.get_time(n / row_count) - axis.get_time(0)),
            "paths": {part: "".join(row[part]) for part in PARTS if part in row},
            "marks": [],
        }
        for n, row in enumerate(strokes)
    ]
    ends = (attempt["ended"] or attempt.get("seen") or attempt["started"] for attempt in attempts)
    positions = [axis.get_position(end) * row_count for end in ends]
    for attempt, position, previous_position in zip(
        attempts, positions, [0.0, *positions], strict=False
    ):
        row = min(int(position), row_count - 1)
        available_width = (position - max(previous_position, row)) * WIDTH - 10
        attempt_number = attempt["number"]
        blamed = f" on {format_ranks(attempt['ranks'], 2)}" if attempt["ranks"] else ""
        cause = f": {attempt['cause']}" if attempt["cause"] else ""
        labels = (
            f"attempt {attempt_number}{cause}{blamed}",
            f"{attempt_number}{cause}",
            f"{attempt_number}",
        )
        label = next((text for text in labels if len(text) * _LETTER_WIDTH < available_width), "")
        x = round(LEFT + (position - row) * WIDTH, 1)
        mark = {
            "x": x,
            "number": attempt_number,
            "label": label,
            "title": labels[0],
            "failed": bool(cause),
        }
        rows[row]["marks"].append(mark)
    return rows


def build_time_ticks(axis: TimeAxis) -> list[tuple[float, str]]:
    """Place ticks at round elapsed times, omitting those that would overlap."""
    start, end = axis.get_time(0), axis.get_time(1)
    min_step_s = (end - start) / _MAX_TICKS
    step_s = next(
        (s for s in _TICK_STEPS_S if s >= min_step_s), math.ceil(min_step_s / 86400) * 86400
    )
    ticks = [(float(LEFT), "0")]
    for n in range(1, _MAX_TICKS + 1):
        x = round(LEFT + WIDTH * axis.get_position(start + n * step_s), 1)
        if ticks[-1][0] + _TICK_WIDTH < x < LEFT + WIDTH - _TICK_WIDTH / 2:
            ticks.append((x, format_span(n * step_s)))
    return ticks


def build_memory_chart(
    histories: Sequence[dict[str, Any]], axis: TimeAxis
) -> dict[str, Any] | None:
    """Chart usage over time and each rank's peak, from each attempt's `MemoryHistory`."""
    if not histories:
        return None
    by_rank = zip_longest(*(history["peaks_mb"] for history in histories))
    peaks = [max(filter(None, sizes), default=0) for sizes in by_rank]
    step_mb = _round_step(max(peaks) / 4)
    top_mb = step_mb * math.ceil(max(peaks) * 1.02 / step_mb)
    ranks_by_peak = sorted(range(len(peaks)), key=lambda rank: -peaks[rank])
    has_few_ranks = len(peaks) <= _MAX_LINES
    labelled_ranks = range(len(peaks)) if has_few_ranks else ranks_by_peak[:_MAX_LINES_WITH_BAND]
    xs = [_get_columns(history["times"], axis) for history in histories]

    def trace_series(
        series: Callable[[dict[str, Any]], Sequence[int | None]], aggregate: Any
    ) -> _Trace:
        return _build_trace(
            zip(xs, map(series, histories), strict=True), aggregate, PLOT_HEIGHT / top_mb
        )

    def build_rank_path(rank: int) -> str:
        return _format_path(
            trace_series(
                lambda h: {
                    rank_series["rank"]: rank_series["mb"] for rank_series in h["lines"]
                }.get(rank, ()),
                max,
            )
        )

    minima, maxima = (
        trace_series(lambda h: h["least_mb"], min),
        trace_series(lambda h: h["most_mb"], max),
    )
    return {
        "levels": [
            (round(PLOT_HEIGHT * (1 - mb / top_mb), 1), format_size(mb * _MB) if mb else "0")
            for mb in range(0, top_mb + 1, step_mb)
        ],
        "band": "".join(
            f"{_format_path([a + b[::-1]])}z" for a, b in zip(maxima, minima, strict=True)
        ),
        "median": None
        if has_few_ranks
        else _format_path(trace_series(lambda h: h["median_mb"], median_low)),
        "lines": [
            (rank, format_size(peaks[rank] * _MB), build_rank_path(rank)) for rank in labelled_ranks
        ],
        "ranks": len(peaks),
        "peaks": None if has_few_ranks else _build_peak_bars(peaks, labelled_ranks),
    }


def _get_columns(times: list[float], axis: TimeAxis) -> list[int]:
    """Interpolate linearly: the axis is never compressed within an attempt."""
    first, last = (axis.get_position(times[n]) * WIDTH / _COLUMN_WIDTH for n in (0, -1))
    scale = (last - first) / ((times[-1] - times[0]) or 1)
    return [int(first + (time - times[0]) * scale) for time in times]


_Trace = list[list[tuple[int, int]]]  # runs of points, with a gap between attempts


def _build_trace(
    attempts: Iterable[tuple[list[int], Sequence[int | None]]], aggregate: Any, scale: float
) -> _Trace:
    """Reduce to one point per pixel column. Attempts that share a column are joined."""
    runs: list[dict[int, list[int]]] = []
    for xs, sizes in attempts:
        points = [(column, mb) for column, mb in zip(xs, sizes, strict=False) if mb]
        if points and not (runs and points[0][0] in runs[-1]):
            runs.append(defaultdict(list))
        for column, size in points:
            runs[-1][column].append(size)
    return [
        [
            (LEFT + n * _COLUMN_WIDTH, round(PLOT_HEIGHT - aggregate(mb) * scale))
            for n, mb in run.items()
        ]
        for run in runs
    ]


def _format_path(trace: _Trace) -> str:
    """`h0` makes a single point visible."""
    return "".join(f"M{' '.join(f'{x},{y}' for x, y in run)}h0" for run in trace)


def _build_peak_bars(peaks: list[int], labelled_ranks: Sequence[int]) -> dict[str, Any]:
    """If there are more ranks than pixel columns, each bar is the maximum of several ranks."""
    ranks_per_bar = math.ceil(len(peaks) * _COLUMN_WIDTH / WIDTH)
    width = WIDTH * ranks_per_bar / len(peaks)

    def format_bar(rank: int, size: int) -> str:
        x = LEFT + (rank // ranks_per_bar + 0.5) * width
        return f"M{x:.1f} {PEAKS_HEIGHT}v-{PEAKS_HEIGHT * size / max(peaks):.0f}"

    starts = range(0, len(peaks), ranks_per_bar)
    return {
        "top": format_size(max(peaks) * _MB),
        "median": format_size(median_low(peaks) * _MB),
        "width": round(width * 0.8 if width > 5 else width + 0.3, 1),
        "bars": "".join(
            format_bar(start, max(peaks[start : start + ranks_per_bar])) for start in starts
        ),
        "named": [format_bar(rank, peaks[rank]) for rank in labelled_ranks],
    }


def _round_step(min_mb: float) -> int:
    """Round up to a power of two, which gives round labels in both MB and GB."""
    return int(2 ** math.ceil(math.log2(max(min_mb, 1))))
