"""Formats goodput and the checkpoint interval advice as text."""

from collections.abc import Iterator
from typing import Any

from launchpad.units import format_duration

_UNITS = (("s", 1), ("min", 60), ("h", 3600), ("d", 86400))
PART_LABELS = {
    "training": ("training", "work that was kept"),
    "saving": ("saving", "ranks blocked by saves"),
    "redone": ("redone work", "work after the last usable checkpoint"),
    "detection": ("detection", "from a fault until it was detected"),
    "restart": ("restart", "from detection until training continued"),
    "startup": ("start-up", "checks, imports and loading"),
    "finishing": ("finishing", "from the last work until the end"),
    "queueing": ("queueing", "waiting for the scheduler"),
    "stopped": ("stopped", "ended, until it was resumed manually"),
}
INEXACT_NOTE = (
    "Some attempts have no record of their last progress, so detection counts as redone work."
)


def format_span(seconds: float) -> str:
    """Like `format_duration`, but from milliseconds to days, and precise enough to sum parts."""
    if 0 < seconds < 0.095:
        return f"{max(seconds * 1000, 1):.0f} ms"
    if seconds < 100:
        return format_duration(seconds)
    unit_index = (seconds >= 3600) + (seconds >= 3 * 86400)
    (small, small_s), (large, large_s) = _UNITS[unit_index : unit_index + 2]
    large_count, small_count = divmod(round(seconds / small_s), large_s // small_s)
    return (
        f"{large_count} {large} {small_count} {small}" if small_count else f"{large_count} {large}"
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_goodput_summary(goodput: dict[str, Any]) -> str:
    if goodput["share"] is None:
        return "unknown, as no optimizer step or run of collectives has been seen"
    line = f"{goodput['share']:.1%} of {format_span(goodput['wall_s'])}"
    if goodput["share_while_running"] - goodput["share"] >= 0.001:
        line += f", and {goodput['share_while_running']:.1%} of the time for which it ran"
    return line


def format_goodput_table(goodput: dict[str, Any]) -> Iterator[str]:
    yield f"goodput: {format_goodput_summary(goodput)}"
    for part, seconds in goodput["seconds"].items():
        if seconds:
            name, meaning = PART_LABELS[part]
            share = seconds / (goodput["wall_s"] or 1)
            yield f"  {name:<12}{format_span(seconds):>12} {share:>7.1%}   {meaning}"
    if not goodput["is_exact"]:
        yield f"  {INEXACT_NOTE}"


def format_interval_advice(advice: dict[str, Any]) -> list[str]:
    """Return the recommendation first, then the measurements that it is based on."""
    basis, failures = advice["basis"], format_count(advice["failures"], "failure")
    if basis == "no-saves":
        return ["Insufficient data: no save has been seen during training."]
    current = f"The run saves every {format_span(advice['current_s'])}"
    if basis == "unmeasured-saves":
        return [
            "Insufficient data: training continues during saves, so their cost is unknown.",
            f"{current}.",
        ]
    current += f", and a save takes {format_span(advice['save_s'])}."
    if basis == "no-failures":
        return ["Insufficient data: no failure has interrupted training.", current]
    steps = f" ({format_count(advice['best_steps'], 'step')})" if advice["best_steps"] else ""
    best = f"every {format_span(advice['best_s'])}{steps}"
    rate = f"one failure in {format_span(advice['between_failures_s'])} of training"
    if basis == "few-failures":
        return [
            f"Insufficient data, with {failures}. A rough estimate is to save {best}.",
            f"{current} It has had {rate}.",
        ]
    return [
        f"Save {best}.",
        f"{current} Its {failures} make {rate}.",
        f"Saves and redone work should then cost {advice['best_loss']:.1%} of the time, "
        f"against {advice['current_loss']:.1%} as it is.",
    ]
