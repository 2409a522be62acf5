"""Confirms deadlocks among pending collectives. Unknown state never confirms a deadlock."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from launchpad.units import format_ranks
from launchpad.watchdog.flight_recorder import get_operation_family
from launchpad.watchdog.observations import Collective, RankRanges
from launchpad.watchdog.rank_activity import RankActivity, find_user_frame

CollectiveKey = tuple[str, int]  # a process group and a sequence number

# No member can finish these operations until all members have entered them.
_SYNCHRONIZING_COLLECTIVES = ("allreduce", "barrier", "allgather", "reducescatter", "alltoall")


@dataclass
class PendingCollective:
    """One unfinished collective, and the state of each member of its process group."""

    key: CollectiveKey
    waiters: list[int] = field(default_factory=list)
    callers: dict[str, list[int]] = field(default_factory=dict)  # by operation family
    absent: list[int] = field(default_factory=list)  # known not to have entered it
    exited: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)
    is_comparable: bool = True


@dataclass(frozen=True)
class Deadlock:
    ranks: tuple[int, ...]
    reason: str


def get_collective_key(collective: Collective) -> CollectiveKey:
    return collective.group, collective.sequence_number


def find_pending_collectives(
    activities: Mapping[int, RankActivity], groups: Mapping[str, RankRanges]
) -> dict[CollectiveKey, PendingCollective]:
    pending_by_key: dict[CollectiveKey, PendingCollective] = {}
    for rank, activity in activities.items():
        for collective in activity.awaited_collectives:
            pending = pending_by_key.setdefault(
                get_collective_key(collective), PendingCollective(get_collective_key(collective))
            )
            pending.waiters.append(rank)
            pending.is_comparable &= collective.is_comparable
    for (group, sequence_number), pending in pending_by_key.items():
        for member in (rank for rank_range in groups.get(group, ()) for rank in range(*rank_range)):
            inspection = activities[member].inspection if member in activities else None
            if inspection and inspection.state == "exited":
                pending.exited.append(member)
            elif inspection is None or group not in inspection.last_sequence_numbers:
                pending.unknown.append(member)
            elif inspection.last_sequence_numbers[group] < sequence_number:
                pending.absent.append(member)
            else:
                names = [
                    collective.name
                    for collective in inspection.pending
                    if get_collective_key(collective) == (group, sequence_number)
                ]
                if (
                    name := names[0]
                    if names
                    else inspection.recent_collectives.get(group, {}).get(sequence_number)
                ):
                    pending.callers.setdefault(get_operation_family(name), []).append(member)
    return pending_by_key


def find_deadlock(
    activities: Mapping[int, RankActivity],
    pending_by_key: Mapping[CollectiveKey, PendingCollective],
) -> Deadlock | None:
    comparable = [pending for pending in pending_by_key.values() if pending.is_comparable]
    for pending in comparable:
        if deadlock := _find_mismatch(pending) or _find_exited_member(pending, activities):
            return deadlock
    return _find_cycle(activities, pending_by_key)


def _get_minority_ranks(rank_sets: list[list[int]]) -> tuple[int, ...]:
    """Return the ranks outside the largest set, or all ranks if the largest sets are tied."""
    largest, *others = sorted(rank_sets, key=len, reverse=True)
    blamed = rank_sets if len(largest) == len(others[0]) else others
    return tuple(sorted({rank for rank_set in blamed for rank in rank_set}))


def _find_mismatch(pending: PendingCollective) -> Deadlock | None:
    # Different operations can still complete once a slow member has entered.
    if len(pending.callers) < 2 or pending.absent or pending.unknown:
        return None
    return Deadlock(
        _get_minority_ranks(list(pending.callers.values())),
        f"the ranks entered different collectives at #{pending.key[1]}",
    )


def _find_exited_member(
    pending: PendingCollective, activities: Mapping[int, RankActivity]
) -> Deadlock | None:
    if not pending.exited or not any(
        activities[rank].is_definitely_blocked for rank in pending.waiters
    ):
        return None
    # The exited rank may have done its part of a broadcast while the others wait for a slow rank.
    may_member_still_enter = pending.absent or pending.unknown
    if may_member_still_enter and not set(pending.callers) <= set(_SYNCHRONIZING_COLLECTIVES):
        return None
    return Deadlock(
        tuple(pending.exited),
        f"{format_ranks(pending.exited)} exited without entering collective #{pending.key[1]}",
    )


def _find_cycle(
    activities: Mapping[int, RankActivity],
    pending_by_key: Mapping[CollectiveKey, PendingCollective],
) -> Deadlock | None:
    deadlocked = _find_deadlocked_ranks(activities, pending_by_key)
    # Remove the collectives that wait for the cycle but are not part of it.
    dependencies = {
        key: {
            get_collective_key(collective)
            for rank in pending.absent
            if rank in deadlocked
            for collective in activities[rank].awaited_collectives
        }
        for key, pending in pending_by_key.items()
        if not deadlocked.isdisjoint(pending.waiters)
    }
    dependent_counts = Counter(target for targets in dependencies.values() for target in targets)
    outside_cycle = [key for key in dependencies if not dependent_counts[key]]
    for key in outside_cycle:
        for target in dependencies.pop(key):
            dependent_counts[target] -= 1
            if not dependent_counts[target]:
                outside_cycle.append(target)
    if len(dependencies) < 2:
        return None
    return Deadlock(
        _get_minority_ranks([pending_by_key[key].waiters for key in dependencies]),
        "the ranks wait on each other in a cycle across groups",
    )


def _find_deadlocked_ranks(
    activities: Mapping[int, RankActivity],
    pending_by_key: Mapping[CollectiveKey, PendingCollective],
) -> set[int]:
    """Assume that all blocked ranks are deadlocked, then remove each that could be unblocked."""
    deadlocked = {
        rank
        for rank, activity in activities.items()
        # Another user thread may still enter the collective for this rank.
        if activity.is_definitely_blocked
        and not any(map(find_user_frame, activity.inspection.thread_stacks))
    }
    blocked_keys_by_rank: dict[int, list[CollectiveKey]] = defaultdict(list)
    blocker_counts = {}
    for key, pending in pending_by_key.items():
        blocking_ranks = [
            rank for rank in pending.absent if rank in deadlocked and pending.is_comparable
        ]
        blocker_counts[key] = len(blocking_ranks)
        for rank in blocking_ranks:
            blocked_keys_by_rank[rank].append(key)
    completable_keys = [key for key, count in blocker_counts.items() if not count]
    for key in completable_keys:
        for rank in deadlocked.intersection(pending_by_key[key].waiters):
            deadlocked.remove(rank)
            for blocked_key in blocked_keys_by_rank[rank]:
                blocker_counts[blocked_key] -= 1
                if not blocker_counts[blocked_key]:
                    completable_keys.append(blocked_key)
    return deadlocked
