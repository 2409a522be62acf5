"""Groups the ranks of a live status by activity, outliers first, for `top` and `status`. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from launchpad.units import format_ranks, format_size

LiveStatus = dict[str, Any]  # live.json, or one of its `ranks`

_ABNORMAL_STATES = {"stopped": "stopped by a signal", "traced": "in a debugger", "exited": "exited"}
_SAMPLE_SKEW_S = 2.0  # ranks are not sampled at the same instant
_MEMORY_OUTLIER_RATIO, _MEMORY_OUTLIER_BYTES = 1.3, 256 * 1024 * 1024
_WAITING_MARGIN, _GPU_PERCENT_MARGIN = 0.4, 40
_AWAITED = "holding up the others"
_SLOW = "slow, and often waited for"
# In display order.
_OUTLIER_NOTES = (
    *("behind the others", _SLOW, "more RAM than the others"),
    *("more GPU memory than the others", "GPU less busy than the others"),
)
_NOTES = (_AWAITED, *_ABNORMAL_STATES.values(), *_OUTLIER_NOTES)


@dataclass(frozen=True)
class RankGroup:
    """Ranks with the same activity. The field names are keys of `top --json`."""

    ranks: list[int]
    note: str | None  # why the group is an outlier
    state: str
    where: str | None
    place: str | None  # the most frequent source location
    waits_in: str | None
    steps: int  # the minimum
    steps_per_s: float | None
    waiting_share: float | None
    ram_bytes: int  # the maximum
    gpu_percent: int | None
    gpu_bytes: int | None


def get_live_status(report: dict[str, Any]) -> LiveStatus:
    """Return an empty dict between attempts, when live.json still describes the previous one."""
    live, attempts = report["live"] or {}, report["attempts"]
    if not attempts or attempts[-1]["ended"]:
        return {}
    return live if live.get("attempt", attempts[-1]["number"]) == attempts[-1]["number"] else {}


def get_step_rate(ranks: Sequence[LiveStatus]) -> float | None:
    """Return the median rank's optimizer steps per second."""
    rate: float | None = _get_median(rank.get("steps_per_s") for rank in ranks)
    return rate


def group_ranks(live: LiveStatus, *, per_rank: bool = False) -> list[RankGroup]:
    ranks, stall = live.get("ranks", []), live.get("pause")
    if not ranks:
        return []
    baseline = _build_group(ranks, None)
    medians = {
        "steps": _get_median(rank["steps"] for rank in ranks),
        "ram_bytes": _get_median(rank["ram_bytes"] or None for rank in ranks),
        "gpu_bytes": _get_median(_get_gpu_value(rank, "used_bytes") for rank in ranks),
    }
    has_waiters = any("waits_in" in rank for rank in ranks)
    awaited_ranks = set(stall["suspects"]) if stall and has_waiters else set()
    ranks_by_key: dict[tuple[str | None, object], list[LiveStatus]] = defaultdict(list)
    for rank in ranks:
        is_awaited = rank["rank"] in awaited_ranks and len(awaited_ranks) < len(ranks)
        note = _AWAITED if is_awaited else _get_outlier_note(rank, baseline, medians)
        # While the job progresses, the sampled line is arbitrary, so it does not split groups.
        activity = (
            _get_state(rank),
            rank["where"],
            stall and rank.get("place"),
            rank.get("waits_in"),
        )
        ranks_by_key[note, rank["rank"] if per_rank else activity].append(rank)
    groups = [_build_group(members, note) for (note, _), members in ranks_by_key.items()]
    note_order = {note: n for n, note in enumerate((*_NOTES, None))}
    return sorted(groups, key=lambda g: (note_order[g.note], -len(g.ranks), g.ranks[0]))


def summarize_stall(live: LiveStatus, groups: Sequence[RankGroup]) -> str | None:
    if stall := live.get("pause"):
        return str(stall["text"])
    slow_ranks = [rank for group in groups if group.note == _SLOW for rank in group.ranks]
    return (
        f"the others often wait for {format_ranks(slow_ranks)}" if slow_ranks else live.get("stall")
    )


def describe_group(group: RankGroup) -> str:
    fields = [f"{group.steps} steps"]
    if group.where:
        fields.append(f"in {group.where}" + (f" at {group.place}" if group.place else ""))
    if group.ram_bytes:
        fields.append(f"{format_size(group.ram_bytes)} RAM")
    note = f" ({group.note})" if group.note else ""
    return f"{format_ranks(group.ranks, max_spans=4)}: {', '.join(fields)}{note}"


def _get_outlier_note(rank: LiveStatus, baseline: RankGroup, medians: dict[str, Any]) -> str | None:
    if rank["state"] in _ABNORMAL_STATES:
        return _ABNORMAL_STATES[rank["state"]] if rank["state"] != baseline.state else None
    slack = 2 + (baseline.steps_per_s or 0) * _SAMPLE_SKEW_S
    percent, share = _get_gpu_value(rank, "percent"), rank.get("waiting_share")
    conditions = (
        rank["steps"] < medians["steps"] - slack,
        bool(baseline.steps_per_s)
        and _is_below_median(share, baseline.waiting_share, _WAITING_MARGIN),
        _is_memory_outlier(rank["ram_bytes"], medians["ram_bytes"]),
        _is_memory_outlier(_get_gpu_value(rank, "used_bytes"), medians["gpu_bytes"]),
        _is_below_median(percent, baseline.gpu_percent, _GPU_PERCENT_MARGIN),
    )
    return next(
        (note for note, is_met in zip(_OUTLIER_NOTES, conditions, strict=True) if is_met), None
    )


def _is_memory_outlier(size: int | None, median: int | None) -> bool:
    return bool(
        size
        and median
        and size > max(median * _MEMORY_OUTLIER_RATIO, median + _MEMORY_OUTLIER_BYTES)
    )


def _is_below_median(value: float | None, median: float | None, margin: float) -> bool:
    return value is not None and median is not None and value < median - margin


def _get_state(rank: LiveStatus) -> str:
    if rank["state"] in _ABNORMAL_STATES:
        return str(rank["state"])
    if rank.get("waiting") or "waits_in" in rank:
        return "waits"
    return "idle" if rank.get("idle") else "runs"


def _build_group(ranks: Sequence[LiveStatus], note: str | None) -> RankGroup:
    return RankGroup(
        ranks=[rank["rank"] for rank in ranks],
        note=note,
        state=_get_mode(map(_get_state, ranks)),
        where=ranks[0]["where"],
        place=_get_mode(rank.get("place") for rank in ranks),
        waits_in=ranks[0].get("waits_in"),
        steps=min(rank["steps"] for rank in ranks),
        steps_per_s=get_step_rate(ranks),
        waiting_share=_get_median(rank.get("waiting_share") for rank in ranks),
        ram_bytes=max(rank["ram_bytes"] for rank in ranks),
        gpu_percent=_get_median(_get_gpu_value(rank, "percent") for rank in ranks),
        gpu_bytes=max(_get_gpu_value(rank, "used_bytes") or 0 for rank in ranks) or None,
    )


def _get_gpu_value(rank: LiveStatus, key: str) -> Any:
    return (rank.get("gpu") or {}).get(key)


def _get_mode(values: Iterable[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]


def _get_median(values: Iterable[Any]) -> Any:
    known_values = [value for value in values if value is not None]
    return median_low(known_values) if known_values else None
