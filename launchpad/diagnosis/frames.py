"""Parses the frames of a printed Python stack, and separates user code from library code."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)|│ (?P<rich>/\S+\.py):(?P<at>\d+)')
_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib(?:64)?[/\\]python[\d.]+[/\\]|^<"
    r"|[/\\]launchpad[/\\]probe[/\\]|[/\\]bin[/\\](?:torchrun|accelerate|deepspeed)$"
)


def parse_user_location(line: str) -> str | None:
    """Return a location such as `train.py:88` if the line is a frame in user code."""
    frame = FRAME.search(line)
    if not frame or _LIBRARY.search(file := frame["file"] or frame["rich"]):
        return None
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{frame['line'] or frame['at']}"


def find_user_location(innermost_first: Iterable[str]) -> str | None:
    return next(filter(None, map(parse_user_location, innermost_first)), None)


def collapse_library_frames(stack: Sequence[str]) -> list[str]:
    """Replace each sequence of library frames by a count and its last frame."""
    entries: list[list[str]] = []
    for line in stack:
        is_source = entries and len(entries[-1]) == 1 and FRAME.search(entries[-1][0])
        if entries and not FRAME.search(line) and (is_source or line.startswith("    ")):
            entries[-1].append(line)
        else:
            entries.append([line])
    collapsed = []
    for is_library, group in groupby(entries, key=_is_library_frame):
        group_entries = list(group)
        # Keep the last entry: a frame without a source line may have absorbed the exception line.
        if is_library and len(group_entries) > 2:
            group_entries = [
                [f"  ... {len(group_entries) - 1} frames in libraries ..."],
                group_entries[-1],
            ]
        collapsed += [line for entry in group_entries for line in entry]
    return collapsed


def _is_library_frame(entry: Sequence[str]) -> bool:
    return bool(FRAME.search(entry[0])) and not parse_user_location(entry[0])
