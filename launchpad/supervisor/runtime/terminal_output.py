"""Output to a terminal: complete lines, with progress bars at the bottom and no control codes."""

import os
import re
import termios
from collections.abc import Hashable
from contextlib import suppress

from launchpad.record.line_splitter import LineSplitter, add_prefix
from launchpad.supervisor.runtime.sink import Sink
from launchpad.text import should_use_color, strip_control_codes

_MAX_PENDING_BYTES = 16 * 1024**2
_MAX_LIVE_ROWS = 8
_MAX_LIVE_ROW_CHARS = 1000
_DEBUGGER_PROMPT = re.compile(r"(\(+Pdb\+*\)+|pdb>|>>>|\(com\)) (\x1b\[0m)?$")


class TerminalSink(Sink):
    """A terminal that is suspended, slow or closed loses lines, and never blocks a rank."""

    write_bytes = 4096  # small enough that `drain` sees the progress of a slow terminal

    def __init__(self, fd: int) -> None:
        super().__init__(fd, on_error=lambda error: None)
        self.has_live_rows = os.environ.get("TERM") != "dumb"
        self.live_rows: dict[Hashable, str] = {}
        self._has_colour = should_use_color(True)
        self._drawn_rows: list[str] = []
        self._dropped_line_count = 0

    def write_message(self, text: str) -> None:
        with self.lock:
            if self._dropped_line_count:
                notice = f"{self._dropped_line_count} lines dropped: the terminal is too slow"
                text = f"launchpad: {notice}; see `launchpad logs`\n{text}"
                self._dropped_line_count = 0
            rows = list(self.live_rows.values())[-_MAX_LIVE_ROWS:]
            if not self._has_colour:
                text, rows = _remove_escapes(text), list(map(_remove_escapes, rows))
            if not text and rows == self._drawn_rows:
                return
            if self._drawn_rows:
                text = "\r" + "\x1b[A" * (len(self._drawn_rows) - 1) + "\x1b[J" + text
            if rows:  # with wrapping off, a row is one line whatever its width
                text += "\x1b[?7l" + "\n".join(rows) + "\x1b[?7h"
            self._drawn_rows = rows
            if not self._translates_newlines():
                text = text.replace("\n", "\r\n")
            self._enqueue(text.encode(errors="replace"))

    def write_output(self, text: str) -> None:
        if self.pending_bytes > _MAX_PENDING_BYTES:
            self._dropped_line_count += text.count("\n")
        else:
            self.write_message(text)

    def drain(self, stall_timeout_s: float) -> bool:
        self.live_rows.clear()
        self.write_message("")
        return super().drain(stall_timeout_s)

    def _translates_newlines(self) -> bool:
        """Return False while a rank's line editor has the shared terminal in raw mode."""
        with suppress(termios.error):
            return bool(termios.tcgetattr(self.file)[1] & termios.OPOST)
        return True


class TerminalView:
    has_partial_line = False  # it is shown at once, as a live row

    def __init__(self, sink: TerminalSink, prefix: str) -> None:
        self._sink, self._prefix = sink, prefix
        self._splitter = LineSplitter()

    def feed(self, data: bytes) -> None:
        self._show_lines(self._splitter.feed(data))

    def flush_partial_line(self) -> None:
        self._show_lines(self._splitter.flush())

    def show_bar_snapshot(self) -> None:
        if self._splitter.is_drawing_bar and not self._sink.has_live_rows:
            self._sink.write_output(add_prefix(self._prefix, self._splitter.unfinished + "\n"))

    def _show_lines(self, lines: str) -> None:
        sink, unfinished = self._sink, self._splitter.unfinished
        text = add_prefix(self._prefix, lines) if lines else ""
        if _DEBUGGER_PROMPT.search(unfinished[-20:]):
            sink.live_rows.clear()  # the user's typing is about to move the cursor
            sink.write_message(text + self._prefix + self._splitter.flush()[:-1])
            return
        if unfinished.strip() and sink.has_live_rows:
            sink.live_rows[self] = self._prefix + unfinished[:_MAX_LIVE_ROW_CHARS]
        else:
            sink.live_rows.pop(self, None)
        sink.write_output(text)


def get_debugger_env() -> dict[str, str]:
    """Disable pdb's line editor (Python 3.15): it moves a cursor that all ranks share."""
    return {"PYTHON_BASIC_REPL": "1"} if os.isatty(0) else {}


def _remove_escapes(text: str) -> str:
    return strip_control_codes(text) if "\x1b" in text else text
