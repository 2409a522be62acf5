"""Extracts an event's Python stack from a log in which processes' lines are interleaved."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from launchpad.diagnosis.frames import FRAME
from launchpad.diagnosis.lines import decode_line, parse_lines
from launchpad.diagnosis.signature_matcher import TRACEBACK_HEADER, LogEvent

_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored ", "--- Logging error ---", "Error in atexit")
_ANY_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*[a-z]\w*(?:: |$)")
_MAX_LINES = 200


def get_traceback(event: LogEvent) -> list[str]:
    """Return the traceback that ends in the event's line."""
    return _parse_traceback(event)[1]


def is_chained(event: LogEvent) -> bool:
    """Whether the exception was raised while another was handled."""
    return any(marker in _parse_traceback(event)[0] for marker in _CHAINED)


def is_ignored(event: LogEvent) -> bool:
    """Whether Python only printed the exception and continued."""
    if not any(marker.encode() in event.context_before for marker in _IGNORED):
        return False
    if TRACEBACK_HEADER in event.line.text:
        prelude = next(
            _filter_process_lines(event, reversed(event.context_before.splitlines())), ""
        )
    else:
        prelude = _parse_traceback(event)[0]
    return any(marker in prelude for marker in _IGNORED)


def is_handled(event: LogEvent) -> bool:
    """Whether another exception was raised in place of this one."""
    following = islice(_filter_process_lines(event, event.context_after[:2000].splitlines()), 3)
    return any(marker in line for line in following for marker in _CHAINED)


def find_exception_below(header: LogEvent) -> tuple[str, list[str]] | None:
    """Return the exception line that ends a traceback, of any type, and the frame lines."""
    frames: list[str] = []
    for line in islice(
        _filter_process_lines(header, header.context_after.splitlines()), _MAX_LINES
    ):
        if not line.startswith(" "):
            return (line, frames) if frames and _ANY_EXCEPTION.match(line) else None
        frames.append(line)
    return None


def get_crash_stack(event: LogEvent) -> list[str]:
    """Return faulthandler's stack of the crashed thread, innermost frame first."""
    if "Fatal Python error" not in event.line.text:
        return []
    threads: list[list[str]] = [[""]]
    for line in _filter_process_lines(event, event.context_after.splitlines()):
        if "C stack trace" in line:  # from Python 3.14 it follows the Python stacks
            break
        if "most recent call first" in line:
            threads.append([line])
        elif FRAME.search(line):
            threads[-1].append(line)
        elif line.startswith(("Extension modules", "Fatal Python error", "Traceback")):
            break
    # With no current thread, a native one crashed. The main thread is printed last.
    crashed_thread = next(
        (thread for thread in threads if thread[0].startswith("Current")), threads[-1]
    )
    return [line for line in crashed_thread if line and "/launchpad/probe/" not in line]


def _filter_process_lines(event: LogEvent, raw_lines: Iterable[bytes]) -> Iterator[str]:
    for raw in raw_lines:
        for line in parse_lines(decode_line(raw)):
            if line.text and line.process_label == event.line.process_label:
                yield line.text


def _parse_traceback(event: LogEvent) -> tuple[str, list[str]]:
    """Return the line that precedes the event's traceback, and the traceback."""
    if not event.is_exception:
        return "", []
    preceding_lines = islice(
        _filter_process_lines(event, reversed(event.context_before.splitlines())), _MAX_LINES
    )
    visited_lines = [event.line.text]
    traceback_length = unindented_count = 0
    for line in preceding_lines:
        visited_lines.append(line)
        if TRACEBACK_HEADER in line:
            return next(preceding_lines, ""), visited_lines[::-1]
        if FRAME.search(line):
            traceback_length, unindented_count = len(visited_lines), 0
        elif (unindented_count := unindented_count + (not line.startswith(("  ", "│", "╰")))) > 2:
            break  # pasted logs lose their indentation, so two such lines may still be source
    return "", visited_lines[:traceback_length][::-1]
