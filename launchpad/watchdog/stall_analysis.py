"""Analyzes a stall from two inspections: which ranks wait, for which, and whether any is active."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from launchpad.probe.frames import format_location, is_user_file
from launchpad.watchdog.deadlock import (
    CollectiveKey,
    Deadlock,
    PendingCollective,
    find_deadlock,
    find_pending_collectives,
)
from launchpad.watchdog.observations import Inspection
from launchpad.watchdog.rank_activity import RankActivity, analyze_rank

# Above the background traffic of ssh and monitoring, and far below a data transfer.
_IDLE_TRAFFIC_BYTES_PER_S = 100 * 1024
_IDLE_PCIE_BYTES_PER_S = 200 * 1024 * 1024  # a waiting NCCL kernel polls host memory


@dataclass(frozen=True)
class StallAnalysis:
    activities: dict[int, RankActivity]
    waiters: frozenset[int]
    absent: frozenset[int]  # known not to have entered a collective that others wait in
    suspects: tuple[int, ...]
    location: str | None
    deadlock: Deadlock | None
    is_idle: bool  # no rank is active, and no host has traffic
    cwd: str

    @property
    def in_debugger(self) -> bool:
        return any(activity.call == "debugger" for activity in self.activities.values())

    @property
    def stopped_ranks(self) -> tuple[int, ...]:
        return tuple(
            rank
            for rank, activity in self.activities.items()
            if activity.inspection.state == "stopped"
        )

    @property
    def code_locations(self) -> frozenset[str]:
        """The lines at which ranks wait, and the user functions that the other ranks are in."""
        locations: set[str] = set()
        for rank, activity in self.activities.items():
            if rank not in self.waiters:
                user_frames = (
                    frame for frame in activity.inspection.stack if is_user_file(frame.file)
                )
                locations.update(f"{frame.file}:{frame.function}" for frame in user_frames)
            elif frame := activity.user_frame:
                locations.add(f"{frame.file}:{frame.line}")
        return frozenset(locations)


def analyze_stall(previous: Inspection, current: Inspection) -> StallAnalysis:
    elapsed_s = max(current.at - previous.at, 1e-3)
    activities = {
        rank: analyze_rank(previous.ranks.get(rank, inspection), inspection, elapsed_s)
        for rank, inspection in current.ranks.items()
    }
    waiters = frozenset(rank for rank, activity in activities.items() if activity.is_waiting)
    pending_by_key = find_pending_collectives(activities, current.groups)
    deadlock = find_deadlock(activities, pending_by_key)
    suspects = deadlock.ranks if deadlock else _find_suspects(activities, waiters, pending_by_key)
    is_idle = all(activity.is_idle for activity in activities.values())
    return StallAnalysis(
        activities=activities,
        waiters=waiters,
        absent=frozenset(rank for pending in pending_by_key.values() for rank in pending.absent),
        suspects=suspects,
        location=_get_most_common_location([activities[rank] for rank in suspects], current.cwd)
        or _get_most_common_location([activities[rank] for rank in sorted(waiters)], current.cwd),
        deadlock=deadlock,
        is_idle=is_idle and _are_hosts_idle(previous, current, activities, waiters),
        cwd=current.cwd,
    )


def _find_suspects(
    activities: Mapping[int, RankActivity],
    waiters: frozenset[int],
    pending_by_key: Mapping[CollectiveKey, PendingCollective],
) -> tuple[int, ...]:
    """Return the ranks at the end of the wait-for chain."""
    live_ranks = {
        rank for rank, activity in activities.items() if activity.inspection.state != "exited"
    }
    awaited_ranks = {
        rank for pending in pending_by_key.values() for rank in (*pending.absent, *pending.unknown)
    } & live_ranks
    p2p_ranks = {
        rank
        for rank in waiters
        if activities[rank].call in ("p2p", "wait") and not activities[rank].awaited_collectives
    }
    stopped_ranks = {rank for rank in live_ranks if activities[rank].inspection.state == "stopped"}
    # A rank that has finished its script is a suspect only if no other rank is.
    exiting_ranks = {rank for rank in live_ranks if activities[rank].inspection.is_exiting}
    for candidates in (
        stopped_ranks,
        awaited_ranks - waiters,
        live_ranks - waiters - exiting_ranks,
        live_ranks - waiters,
        p2p_ranks if p2p_ranks != live_ranks else set(),
        _find_outliers(activities, live_ranks),
    ):
        if candidates:
            return tuple(sorted(candidates))
    return ()


def _find_outliers(activities: Mapping[int, RankActivity], ranks: set[int]) -> set[int]:
    """Return the ranks that wait at a different line than the majority."""
    frame_counts = Counter(activities[rank].user_frame for rank in ranks)
    if not frame_counts or frame_counts.most_common(1)[0][1] * 2 <= len(ranks):
        return ranks if len(frame_counts) > 1 else set()
    return {
        rank for rank in ranks if activities[rank].user_frame != frame_counts.most_common(1)[0][0]
    }


def _get_most_common_location(activities: list[RankActivity], cwd: str) -> str | None:
    frame_counts = Counter(filter(None, (activity.user_frame for activity in activities)))
    if not frame_counts:
        return None
    frame = frame_counts.most_common(1)[0][0]
    return format_location(frame.file, frame.line, cwd)


def _are_hosts_idle(
    previous: Inspection,
    current: Inspection,
    activities: Mapping[int, RankActivity],
    waiters: frozenset[int],
) -> bool:
    # A GPU whose rank waits in NCCL reports as busy, so only additional busy GPUs are active.
    spinning_counts = Counter(
        activities[rank].inspection.host for rank in waiters if activities[rank].inspection.on_gpu
    )
    for hostname, host in current.hosts.items():
        traffic_bytes = abs(host.traffic_bytes - previous.hosts.get(hostname, host).traffic_bytes)
        if (
            traffic_bytes > _IDLE_TRAFFIC_BYTES_PER_S * (current.at - previous.at)
            or host.pcie_bytes_per_s > _IDLE_PCIE_BYTES_PER_S
            or host.busy_gpu_count > spinning_counts[hostname]
        ):
            return False
    return True
