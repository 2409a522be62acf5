"""Records each rank's memory usage over an attempt, in constant space."""

from collections.abc import Mapping
from typing import Any

MAX_POINTS = 96
_MAX_RANK_SERIES = 8
_MB = 1024 * 1024


class MemoryHistory:
    """Each point is a rank's maximum over a time span. At MAX_POINTS, the spans double."""

    def __init__(self) -> None:
        self._span_s = 1.0
        self._times: list[float] = []
        self._points: list[dict[int, int]] = []  # megabytes, by rank
        # Minimum, median and maximum of each finished point.
        self._bands: list[tuple[int, int, int]] = []
        self._peaks: dict[int, int] = {}

    def add(self, now: float, bytes_by_rank: Mapping[int, int | None]) -> None:
        point = {rank: -(-size // _MB) for rank, size in bytes_by_rank.items() if size}
        if not point:
            return
        self._peaks = _merge_maxima(self._peaks, point)
        if self._times and now - self._times[-1] < self._span_s:
            self._points[-1] = _merge_maxima(self._points[-1], point)
            return
        if len(self._points) == MAX_POINTS:
            self._span_s = 2 * (now - self._times[0]) / MAX_POINTS
            self._points = list(
                map(_merge_maxima, self._points[::2], self._points[1::2], strict=False)
            )
            self._times, self._bands = self._times[::2], []
        self._bands += map(_compute_band, self._points[len(self._bands) :])
        self._times.append(now)
        self._points.append(point)

    def to_json(self) -> dict[str, Any] | None:
        """Return the range over all ranks, each rank's peak, and the highest ranks' series."""
        if not self._points:
            return None
        minima, medians, maxima = zip(*self._bands, _compute_band(self._points[-1]), strict=True)
        highest_ranks = sorted(self._peaks, key=self._peaks.__getitem__, reverse=True)[
            :_MAX_RANK_SERIES
        ]
        return {
            "times": [round(timestamp, 1) for timestamp in self._times],
            "least_mb": minima,
            "median_mb": medians,
            "most_mb": maxima,
            "lines": [
                {"rank": rank, "mb": [point.get(rank) for point in self._points]}
                for rank in highest_ranks
            ],
            "peaks_mb": [self._peaks.get(rank) for rank in range(max(self._peaks) + 1)],
        }


def _merge_maxima(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    return first | {rank: size for rank, size in second.items() if size > first.get(rank, 0)}


def _compute_band(point: dict[int, int]) -> tuple[int, int, int]:
    sizes = sorted(point.values())
    return sizes[0], sizes[(len(sizes) - 1) // 2], sizes[-1]
