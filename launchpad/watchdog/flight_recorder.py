"""Parses the entries of torch's flight recorder into the state of each process group."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from typing import Any

from launchpad.probe.frames import is_user_file
from launchpad.units import format_ranks
from launchpad.watchdog.observations import Collective, Frame, RankRanges

RecorderEntry = Mapping[str, Any]
CollectiveSignature = tuple[str, int, str]  # group, sequence number and operation

_MAX_RECENT_PER_GROUP = 16
# Variants of one operation, which are compatible with each other. NCCL's barrier is an all-reduce.
_VARIANT = re.compile(r"_(?:base|oop|into_tensor|tensor|single|barrier|v)$|_")
_SAME_SIZE_ON_ALL = ("allreduce", "broadcast", "reduce")


@dataclass(frozen=True)
class RecorderState:
    """What one rank's flight recorder shows about its process groups."""

    groups: dict[str, RankRanges] = field(default_factory=dict)
    pending: tuple[Collective, ...] = ()
    last_sequence_numbers: dict[str, int] = field(default_factory=dict)
    recent_collectives: dict[str, dict[int, str]] = field(default_factory=dict)
    uses_p2p: bool = False


def get_operation_family(name: str) -> str:
    return _VARIANT.sub("", name)


def compress_ranks(ranks: Sequence[int]) -> RankRanges:
    """Encode `ranks` as ranges. Real groups are evenly spaced, so one range usually suffices."""
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if list(ranks) == list(range(ranks[0], ranks[-1] + 1, step)):
        return ((ranks[0], ranks[-1] + 1, step),)
    return tuple((rank, rank + 1, 1) for rank in ranks)


def _get_operation_name(entry: RecorderEntry) -> str:
    return str(entry.get("profiling_name", "")).partition(":")[2].split(" ")[0]


def _get_group_name(entry: RecorderEntry) -> str:
    return str((entry.get("process_group") or [entry.get("pg_id", "")])[0])


def _get_backend(entry: RecorderEntry) -> str:
    return str(entry.get("profiling_name")).partition(":")[0]


def _is_p2p(entry: RecorderEntry) -> bool:
    return bool(entry.get("is_p2p")) or _get_operation_name(entry) in ("send", "recv")


def _is_plain(entry: RecorderEntry) -> bool:
    return "collective_seq_id" in entry and not (
        _is_p2p(entry) or "coalesced" in _get_operation_name(entry)
    )


def _merge_buffers(entries: Sequence[RecorderEntry]) -> list[RecorderEntry]:
    """Return one group's `entries` in launch order.

    gloo's send and recv are omitted: they have their own numbering and delay no collective.
    Of a group that was destroyed and created again, only the last instance is kept.
    """
    last_group_ids = {_get_backend(entry): entry.get("pg_id") for entry in entries}
    current = [
        entry
        for entry in entries
        if entry.get("pg_id") == last_group_ids[_get_backend(entry)]
        and not (_get_backend(entry) == "gloo" and _is_p2p(entry))
    ]
    if len(last_group_ids) > 1:
        current.sort(key=lambda entry: entry.get("op_id", 0))
    return current


def _is_comparable(entries: Sequence[RecorderEntry]) -> bool:
    """Whether the sequence numbers in one group's `entries` mean the same on every member.

    Up to torch 2.14 each backend of a group has its own counter, so the numbers are ambiguous.
    """
    backends = set(map(_get_backend, entries))
    if "nccl" in backends and len(backends) > 1:
        return False
    return all(map(_is_plain, entries)) and all(
        _get_sequence_number(a) < _get_sequence_number(b) for a, b in pairwise(entries)
    )


def _is_finished(entry: RecorderEntry) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _get_sequence_number(entry: RecorderEntry) -> int:
    return int(entry.get("collective_seq_id", entry.get("seq_id", 0)))


def read_recorder(
    groups: Sequence[Mapping[str, Any]], entries: Sequence[RecorderEntry]
) -> RecorderState:
    entries_by_group: dict[str, list[RecorderEntry]] = {group["name"]: [] for group in groups}
    for entry in entries:
        entries_by_group.get(_get_group_name(entry), []).append(entry)
    is_history_complete = bool(entries) and _has_first_records(entries)
    latest = max(entries, key=lambda entry: entry.get("time_created_ns", 0), default=None)
    members, pending, last_sequence_numbers, recent_collectives, uses_p2p = {}, [], {}, {}, False
    for group in groups:
        # Disjoint groups can share a name.
        key = f"{group['name']}/{group['ranks'][0]}"
        group_entries = _merge_buffers(entries_by_group[group["name"]])
        members[key] = compress_ranks(group["ranks"])
        plain_entries = list(filter(_is_plain, group_entries))
        is_comparable = _is_comparable(group_entries)
        last_sequence_number = _get_sequence_number(plain_entries[-1]) if plain_entries else 0
        # gloo's send and recv are not in `group_entries`, but do count as launched.
        uses_p2p |= not is_comparable or group["launched"] > last_sequence_number
        if is_comparable and (group_entries or is_history_complete):
            last_sequence_numbers[key] = last_sequence_number
            recent_collectives[key] = {
                _get_sequence_number(entry): _get_operation_name(entry)
                for entry in plain_entries[-_MAX_RECENT_PER_GROUP:]
            }
        if oldest := next((entry for entry in group_entries if not _is_finished(entry)), None):
            pending.append(
                _make_collective(key, oldest, is_comparable, group_entries[-1] is latest)
            )
    return RecorderState(
        members, tuple(pending), last_sequence_numbers, recent_collectives, uses_p2p
    )


def _has_first_records(entries: Sequence[RecorderEntry]) -> bool:
    """Whether no backend's ring buffer has overwritten its oldest entry."""
    first_record_ids: dict[str, int] = {}
    for entry in entries:
        first_record_ids.setdefault(_get_backend(entry), entry.get("record_id", 1))
    return not any(first_record_ids.values())


def _make_collective(
    group: str, entry: RecorderEntry, is_comparable: bool, is_latest: bool
) -> Collective:
    frames = (
        Frame(frame["name"], frame["filename"], frame["line"]) for frame in entry.get("frames", ())
    )
    return Collective(
        group=group,
        sequence_number=_get_sequence_number(entry),
        name=_get_operation_name(entry),
        on_gpu="ccl" in _get_backend(entry),
        is_comparable=is_comparable,
        is_latest=is_latest,
        launched_at=next((frame for frame in frames if is_user_file(frame.file)), None),
    )


def get_collective_signatures(entries: Sequence[RecorderEntry]) -> list[CollectiveSignature]:
    """Return the default group's finished collectives, which must be identical on every rank."""
    group_entries = _merge_buffers([entry for entry in entries if _get_group_name(entry) == "0"])
    if not _is_comparable(group_entries):
        return []
    return [
        (_get_call_key(entry), _get_sequence_number(entry), _format_call(entry))
        for entry in group_entries
        if _is_finished(entry)
    ]


def _get_call_key(entry: RecorderEntry) -> str:
    return f"{entry.get('pg_id')}:{_get_backend(entry)}"


def _format_call(entry: RecorderEntry) -> str:
    name = _get_operation_name(entry)
    if get_operation_family(name) not in _SAME_SIZE_ON_ALL or name.endswith("barrier"):
        return get_operation_family(name)
    element_count = sum(map(prod, entry.get("input_sizes", ())))
    return f"{name} of {element_count} {'/'.join(entry.get('input_dtypes', ()))}".strip()


def find_completed_mismatches(
    signatures_by_rank: Mapping[int, Sequence[CollectiveSignature]],
) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yield the minority ranks and a message for each collective that completed with a mismatch."""
    calls: dict[tuple[str, int], dict[str, list[int]]] = {}
    for rank, signatures in signatures_by_rank.items():
        for group, sequence_number, call in signatures:
            calls.setdefault((group, sequence_number), {}).setdefault(call, []).append(rank)
    for (_, sequence_number), callers in sorted(calls.items()):
        if len(callers) > 1:
            variants = sorted(callers.items(), key=lambda variant: -len(variant[1]))
            description = ", but ".join(
                f"{call} on {format_ranks(ranks)}" for call, ranks in variants
            )
            yield (
                tuple(sorted(variants[-1][1])),
                f"collective #{sequence_number} was {description}; "
                "it completed, so its result may be wrong",
            )
