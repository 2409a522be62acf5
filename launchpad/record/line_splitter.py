"""Splits raw output into complete lines, keeping only the last state of each progress bar."""

import codecs
import re

from launchpad.text import strip_control_codes

MAX_LINE_CHARS = 1024 * 1024

# tqdm draws an inner bar by going down some lines and back up.
_INNER_BAR = re.compile(r"\n{1,16}(\r[^\r\n\x1b]*)(?:\x1b\[A)+")
_CURSOR_UP = "\x1b[A"
_MAX_FAST_COLOURS = 8
TORCH_PREFIX_PATTERN = r"(?m)^\[rank\d+\]: ?"  # on each line of a traceback
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_OTHER_ESCAPE = re.compile(r"\x1b(?!\[[0-9;:]*m)")
_HIGH_CONTROL = re.compile(rb"\xc2[\x80-\x9f]")
# Deleting these finds the control codes several times faster than a search for them does.
_HARMLESS_BYTES = b"\t\n\x1b" + bytes(range(0x20, 0x7F)) + bytes(range(0x80, 0x100))


class LineSplitter:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._pending = ""

    @property
    def unfinished(self) -> str:
        """The current incomplete line."""
        return _render_line(self._pending)

    @property
    def is_drawing_bar(self) -> bool:
        return "\r" in self._pending

    def feed(self, data: bytes) -> str:
        """Return the lines that `data` completes, each with its newline."""
        text = self._pending + self._decode(data)
        if "\x1b" in text and _CURSOR_UP in text:
            text = _INNER_BAR.sub(r"\1", text)
        finished, newline, self._pending = text.rpartition("\n")
        finished += newline
        if _needs_cleaning(finished):
            lines = finished[:-1].split("\n")
            finished = "".join(
                _render_line(line) + "\n" for line in lines if not line.endswith(_CURSOR_UP)
            )
        elif "\x1b" in finished:
            finished = "\n".join(map(_append_colour_reset, finished.split("\n")))
        last_return = self._pending.rstrip("\r").rfind("\r")
        self._pending = self._pending[max(last_return, 0) :]
        if len(self._pending) > MAX_LINE_CHARS:
            finished += self.flush()
        return finished

    def flush(self) -> str:
        line, self._pending = self.unfinished, ""
        return line + "\n" if line.strip() else ""


def format_rank_prefix(rank: int | None) -> str:
    return "" if rank is None else f"[rank {rank}] "


def add_prefix(prefix: str, lines: str) -> str:
    """`lines` ends with a newline. A prefix that names the rank replaces torch's own."""
    if prefix.startswith("[rank") and "[rank" in lines:
        lines = re.sub(TORCH_PREFIX_PATTERN, "", lines)
    return prefix + lines[:-1].replace("\n", "\n" + prefix) + "\n"


def strip_colour(lines: str) -> str:
    """Remove colour codes from LineSplitter output, which has no other escape sequences."""
    for _ in range(_MAX_FAST_COLOURS):  # a log has few, and `replace` is quicker than `sub`
        if "\x1b" not in lines or not (colour := _COLOUR.search(lines)):
            return lines
        lines = lines.replace(colour[0], "")
    return _COLOUR.sub("", lines)


def _needs_cleaning(text: str) -> bool:
    if "\r" in text or ("\x1b" in text and _OTHER_ESCAPE.search(text)):
        return True
    data = text.encode()
    has_high_control = b"\xc2" in data and _HIGH_CONTROL.search(data)
    return bool(has_high_control or data.translate(None, _HARMLESS_BYTES))


def _render_line(line: str) -> str:
    visible = line.rstrip("\r").rpartition("\r")[2]
    if _needs_cleaning(visible):
        visible = strip_control_codes(visible, keep_color=True)
    return _append_colour_reset(visible)


def _append_colour_reset(line: str) -> str:
    return line + "\x1b[0m" if "\x1b" in line else line
