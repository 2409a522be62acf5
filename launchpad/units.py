"""Parses and formats durations, sizes and sets of ranks."""

import re
from collections.abc import Iterable
from itertools import groupby

NUMBER_PATTERN = r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"
SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_SIZE_PREFIXES = "kmgt"


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `10m`, `1h30m` or `1:30:00`."""
    normalized = text.strip().lower()
    if re.fullmatch(NUMBER_PATTERN, normalized):
        return float(normalized)
    if clock_match := re.fullmatch(r"(\d{1,9}):([0-5]\d):([0-5]\d)", normalized):
        return float(int(clock_match[1]) * 3600 + int(clock_match[2]) * 60 + int(clock_match[3]))
    part_pattern = rf"{NUMBER_PATTERN} *([a-z]+) *"
    parts = re.findall(part_pattern, normalized)
    if re.fullmatch(f"(?:{part_pattern})+", normalized) and all(
        unit in SECONDS_PER_UNIT for _, unit in parts
    ):
        return sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in parts)
    raise ValueError("expected a duration such as 90, 10m, 1h30m or 1:30:00")


def parse_size(text: str) -> int:
    """Return the bytes in `96G` or `1.5 gb`. Units are powers of 1024, as in Slurm and Docker."""
    size = re.fullmatch(rf"{NUMBER_PATTERN} *(?:([{_SIZE_PREFIXES}])i?b?|b)", text.strip().lower())
    if not size:
        raise ValueError("expected a size with its unit, such as 96G or 512M")
    power = _SIZE_PREFIXES.index(size[2]) + 1 if size[2] else 0
    return int(float(size[1]) * 1024**power)


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_size(size_bytes: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "KB")):
        if size_bytes >= 1024**power:
            return f"{round(size_bytes / 1024**power, 1):g} {unit}"
    return f"{size_bytes:.0f} B"


def format_ranks(ranks: Iterable[int], max_spans: int = 8) -> str:
    """Return `rank 3` or `ranks 0-2, 5`, with at most `max_spans` ranges."""
    ordered = sorted(set(ranks))
    spans = [
        [rank for _, rank in span]
        for _, span in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(
        f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans[:max_spans]
    )
    if omitted_count := sum(map(len, spans[max_spans:])):
        text += f" and {omitted_count} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")
