"""Tracks a node's host RAM and /dev/shm usage, and warns before either is exhausted."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

from launchpad.diagnosis.evidence import MemoryUse
from launchpad.host.memory import HostMemory
from launchpad.host.processes import read_fields, read_proc
from launchpad.serialization import Key
from launchpad.units import format_duration, format_ranks, format_size

# Sampling intervals of the trend windows. Growth must appear in three consecutive intervals, so a
# fast leak is detected in seconds and a slow one in minutes, and one large allocation is not a
# trend.
_TREND_INTERVALS_S = (2, 20, 200)
_FORECAST_HORIZON_INTERVALS = 300
_OOM_WINDOW_S = 10  # torch notices a killed dataloader worker within 5 s
_STARTUP_USAGE_SHARE = 0.7
_SHM_FULL_SHARE = 0.9
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def read_private_bytes(pid: int) -> int:
    """Return the resident size of `pid`, excluding file-backed and shared pages. This is cheap."""
    fields = read_proc(pid, "statm").split()
    return (int(fields[1]) - int(fields[2])) * _PAGE_BYTES if fields else 0


def read_process_tree_bytes(pids: Iterable[int]) -> int:
    """Return the total size of `pids`, counting shared pages once. Slow: it walks page tables."""
    total_bytes = 0
    for pid in pids:
        fields = read_fields(pid, "smaps_rollup")
        if b"Pss" not in fields:
            total_bytes += read_private_bytes(pid)
        else:  # file-backed pages are reclaimable, so they do not count
            total_bytes += (fields[b"Pss"] - fields.get(b"Pss_File", 0)) * 1024
    return total_bytes


@dataclass(frozen=True)
class MemoryWarning:
    topic: Annotated[str, Key("topic")]
    ranks: Annotated[tuple[int, ...], Key("ranks")]
    text: Annotated[str, Key("text")]


@dataclass(frozen=True)
class _MemoryPoint:
    at: float
    bytes_by_rank: Mapping[int, int]
    function_by_rank: Mapping[int, str | None]
    free_bytes: int


def _get_steady_growth_rate(points: list[tuple[float, float]]) -> float:
    """Return bytes per second if every interval of `points` grew at a similar rate, else 0."""
    rates = [
        (end_bytes - start_bytes) / (end - start)
        for (start, start_bytes), (end, end_bytes) in pairwise(points)
    ]
    return sum(rates) / len(rates) if min(rates) > max(max(rates) / 4, 0) else 0.0


class MemoryMonitor:
    def __init__(self, host: HostMemory, now: float) -> None:
        self.peak_bytes: dict[int, int] = {}
        self._host = host
        self._forecast: str | None = None
        self._warned_eta_s = float("inf")
        self._points: dict[int, deque[_MemoryPoint]] = {
            interval_s: deque(maxlen=4) for interval_s in _TREND_INTERVALS_S
        }
        self._oom_counts = deque([(now, host.oom_kills)])
        self._shm_points: deque[tuple[float, float]] = deque(maxlen=4)
        self._shm_warned = False

    def record_size(self, rank: int, size_bytes: int) -> None:
        self.peak_bytes[rank] = max(self.peak_bytes.get(rank, 0), size_bytes)

    def update(
        self,
        now: float,
        host: HostMemory,
        bytes_by_rank: Mapping[int, int],
        function_by_rank: Mapping[int, str | None],
        standby_bytes: int,
        has_trained: bool,
    ) -> MemoryWarning | None:
        """Record a measurement, and return a warning if host RAM is forecast to run out.

        `standby_bytes` counts as free, because the standby is released before memory runs out.
        """
        self._host = host
        self._oom_counts.append((now, host.oom_kills))
        while now - self._oom_counts[1][0] > _OOM_WINDOW_S:
            self._oom_counts.popleft()
        point = _MemoryPoint(
            now, bytes_by_rank, function_by_rank, host.available_bytes + standby_bytes
        )
        # Memory usage always grows during startup.
        may_warn = has_trained or point.free_bytes < (1 - _STARTUP_USAGE_SHARE) * host.limit_bytes
        warning = None
        for interval_s, points in self._points.items():
            if not points or now - points[-1].at >= interval_s:
                points.append(point)
                if may_warn and len(points) == points.maxlen:
                    warning = warning or self._forecast_exhaustion(list(points), interval_s)
        if not may_warn:
            self._points = {
                interval_s: deque([point], maxlen=4) for interval_s in _TREND_INTERVALS_S
            }
        return warning

    def _forecast_exhaustion(
        self, points: list[_MemoryPoint], interval_s: int
    ) -> MemoryWarning | None:
        rate = _get_steady_growth_rate(
            [(point.at, sum(point.bytes_by_rank.values())) for point in points]
        )
        first, last = points[0], points[-1]
        eta_s = last.free_bytes / rate if rate else float("inf")
        if eta_s > min(interval_s * _FORECAST_HORIZON_INTERVALS, self._warned_eta_s / 4):
            return None
        self._warned_eta_s = eta_s if eta_s > 60 else -1
        growth = {
            rank: size - first.bytes_by_rank.get(rank, 0)
            for rank, size in last.bytes_by_rank.items()
        }
        ranks = tuple(rank for rank, size in growth.items() if size >= max(growth.values()) / 2)
        function = Counter(
            p.function_by_rank.get(rank) for p in points[1:] for rank in ranks
        ).most_common(1)[0][0]
        location_text = f" in {function}()" if function and function != "<module>" else ""
        verb = "grows" if len(ranks) == 1 else "together grow"
        self._forecast = (
            f"{format_ranks(ranks)} {verb} {format_size(rate * 60)}/min{location_text}; "
            f"host RAM reaches {format_size(self._host.limit_bytes)}, {self._host.source}, "
            f"in about {format_duration(eta_s)}"
        )
        return MemoryWarning("host-ram", ranks, self._forecast)

    def update_shm(self, now: float, used_bytes: int, size_bytes: int) -> MemoryWarning | None:
        if self._shm_warned or not size_bytes:
            return None
        if not self._shm_points or now - self._shm_points[-1][0] >= _TREND_INTERVALS_S[0]:
            self._shm_points.append((now, used_bytes))
        rate = (
            _get_steady_growth_rate(list(self._shm_points))
            if len(self._shm_points) == self._shm_points.maxlen
            else 0
        )
        eta_s = (size_bytes - used_bytes) / rate if rate else float("inf")
        if used_bytes < _SHM_FULL_SHARE * size_bytes and eta_s > 120:
            return None
        self._shm_warned = True
        forecast_text = f", and full in about {format_duration(eta_s)}" if rate else ""
        return MemoryWarning(
            "shm",
            (),
            f"/dev/shm usage is {format_size(used_bytes)} of {format_size(size_bytes)}"
            f"{forecast_text}; when it is full, dataloader workers and NCCL fail",
        )

    def get_memory_use(self, host: HostMemory) -> MemoryUse:
        """Summarize memory usage. An OOM kill older than `_OOM_WINDOW_S` is not this job's."""
        previous_kill_count = self._oom_counts[0][1]
        kill_count = (
            None
            if host.oom_kills is None or previous_kill_count is None
            else host.oom_kills - previous_kill_count
        )
        return MemoryUse(kill_count, host.limit_bytes, host.source, self.peak_bytes, self._forecast)
