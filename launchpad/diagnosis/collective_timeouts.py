"""Classifies collective timeouts: a late rank, mismatched collectives, or a hang at startup."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from launchpad.diagnosis.signature_matcher import LogEvent
from launchpad.units import format_ranks

_WORK = re.compile(
    r"Work\w+\((?:SeqNum=(?P<number>\d{1,18}), )?OpType=(?P<operation>\w+)"
    r"(?:, NumelIn=(?P<size>\d+))?"
)
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?(\w+)")
_NCCL2_TIMEOUT = re.compile(r"\[TC\]\[rank=\d+\]\[name=([^\]]+)\] Operation timed out")
_DDP_START = re.compile(rb"_verify_(?:model|param)\w+across|_sync_(?:module_states|params_and_buf)")
_PROGRESS_BAR = re.compile(rb"\d+/\d+ \[[\d:]+<")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_EQUAL_SIZE_OPERATIONS = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_MAX_STARTUP_COLLECTIVES = 6  # DDP's constructor, and a barrier or two before it
_MAX_SEQUENCE_GAP = 16  # sequence numbers further apart belong to different process groups


@dataclass(frozen=True)
class TimeoutCause:
    """The cause behind a set of timeouts, and the ranks that are suspected of it."""

    cause: str
    confidence: str
    ranks: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _PendingCollective:
    sequence_number: int | None
    operation: str
    size: str | None

    def __str__(self) -> str:
        sequence_number = "" if self.sequence_number is None else f" number {self.sequence_number}"
        return f"{self.operation}{sequence_number}" + (f" (size {self.size})" if self.size else "")


def classify_timeouts(
    events: Sequence[LogEvent], world_size: int, has_trained: bool
) -> TimeoutCause:
    timeouts = [event for event in events if event.cause == "collective-timeout"]
    if blamed_ranks := next((event.blamed_ranks for event in timeouts if event.blamed_ranks), None):
        return TimeoutCause("collective-timeout", "high", blamed_ranks)

    pending: dict[int, _PendingCollective] = {}
    for event in timeouts:
        if (work := _WORK.search(event.line.text)) and event.line.rank is not None:
            sequence_number = int(work["number"]) if work["number"] else None
            pending.setdefault(
                event.line.rank,
                _PendingCollective(sequence_number, work["operation"], work["size"]),
            )
    ranks_by_collective = defaultdict(list)
    for rank, collective in sorted(pending.items()):
        ranks_by_collective[collective].append(rank)
    summary = "; ".join(
        f"{format_ranks(r)} in {collective}"
        for collective, r in list(ranks_by_collective.items())[:4]
    )
    notes: tuple[str, ...] = (
        (f"Waiting: {summary}.",) if summary else _describe_nccl2_waits(timeouts)
    )

    groups = {match[1] for event in timeouts if (match := _GROUP.search(event.line.text))}
    if len(groups) < 2 and (confidence := _get_mismatch_confidence(list(ranks_by_collective))):
        return TimeoutCause(
            "collective-mismatch",
            confidence,
            _find_minority_ranks(list(ranks_by_collective.values())),
            notes,
        )
    if not has_trained and (confidence := _get_init_hang_confidence(events, pending)):
        notes += ("No training step came before it.",)
        if any("DDP expects same" in e.line.text or e.cause == "model-mismatch" for e in events):
            notes += (
                "The error about differing models follows from the timeout: DDP compared sizes "
                "that never arrived.",
            )
        return TimeoutCause("comms-init-hang", confidence, (), notes)

    timed_out_ranks = {
        e.line.rank for e in timeouts if e.line.rank is not None and e.kind != "hint"
    }
    # These ranks logged another rank's timeout, but did not time out themselves.
    notified_ranks = {e.line.rank for e in timeouts if e.line.rank is not None} - timed_out_ranks
    all_ranks = range(max(world_size, max(timed_out_ranks, default=-1) + 1))
    are_few_missing = 0 < len(all_ranks) - len(timed_out_ranks) <= len(timed_out_ranks)
    candidate_ranks = set(all_ranks) if are_few_missing else notified_ranks
    if timed_out_ranks and (missing_ranks := tuple(sorted(candidate_ranks - timed_out_ranks))):
        notes += (f"No timeout came from {format_ranks(missing_ranks)}: that is the suspect.",)
        return TimeoutCause("collective-timeout", "high", missing_ranks, notes)
    if len(timed_out_ranks) > 1 and len(timed_out_ranks) == world_size:
        notes += ("Every rank was waiting, so suspect the network or a GPU, and not one rank.",)
    return TimeoutCause("collective-timeout", "high", (), notes)


def _describe_nccl2_waits(timeouts: Sequence[LogEvent]) -> tuple[str, ...]:
    """nccl2 logs the process group of a timeout, but no operation or sequence number."""
    ranks_by_group: dict[str, set[int]] = defaultdict(set)
    for event in timeouts:
        if (match := _NCCL2_TIMEOUT.search(event.line.text)) and event.line.rank is not None:
            ranks_by_group[match[1]].add(event.line.rank)
    descriptions = [
        f"{format_ranks(sorted(r))} in group {name}" for name, r in ranks_by_group.items()
    ]
    if not descriptions:
        return ()
    return (
        f"Waiting: {'; '.join(descriptions[:4])}. nccl2 does not log the collective; each "
        "rank's flight recorder dump has it, by default in ~/.cache/torch/comm_lib_trace_rank_N.",
    )


def _get_mismatch_confidence(pending: Sequence[_PendingCollective]) -> str | None:
    """Return the confidence that the ranks are in different collectives, or None."""
    pending = [collective for collective in pending if collective.operation not in _POINT_TO_POINT]
    sequence_numbers = {
        collective.sequence_number
        for collective in pending
        if collective.sequence_number is not None
    }
    if sequence_numbers and max(sequence_numbers) - min(sequence_numbers) > _MAX_SEQUENCE_GAP:
        return None
    if len({collective.operation for collective in pending}) > 1:
        return "high" if len(sequence_numbers) == 1 else "medium"
    if len(sequence_numbers) > 1:
        return "medium"
    sizes = {c.size for c in pending if c.operation in _EQUAL_SIZE_OPERATIONS}
    return "high" if len(sizes) > 1 else None


def _find_minority_ranks(rank_groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    *smaller_groups, largest_group = sorted(rank_groups, key=len)
    other_ranks = sorted(rank for group in smaller_groups for rank in group)
    return tuple(other_ranks) if len(other_ranks) < len(largest_group) else ()


def _get_init_hang_confidence(
    events: Sequence[LogEvent], pending: dict[int, _PendingCollective]
) -> str | None:
    """Return the confidence that no collective ever completed, or None."""
    sequence_numbers = [
        collective.sequence_number
        for collective in pending.values()
        if collective.sequence_number is not None
    ]
    in_ddp_constructor = any(
        (event.cause in ("model-mismatch", "comms-init-hang") and event.kind != "last-words")
        or _DDP_START.search(event.context_before[-2000:])
        for event in events[:200]
    )
    if in_ddp_constructor and max(sequence_numbers, default=0) <= _MAX_STARTUP_COLLECTIVES:
        return "high"
    if sequence_numbers:
        # A progress bar just before the timeout indicates one rank working while the others wait.
        first = next(event for event in events if event.cause == "collective-timeout")
        progress_bar = _PROGRESS_BAR.search(first.context_before[-300:] + first.line.text.encode())
        return (
            "high"
            if max(sequence_numbers) <= 1 and not (progress_bar and 0 not in pending)
            else None
        )
    # Old torch logs no sequence numbers. Its DDP starts with a broadcast, which rank 0 only sends.
    all_broadcast = all(collective.operation == "BROADCAST" for collective in pending.values())
    return "low" if all_broadcast and 0 in pending and len(pending) > 1 else None
