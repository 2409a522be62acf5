"""Output to a pipe or a file: every byte arrives, and lines of different ranks are not mixed."""

import re
from collections.abc import Callable

from launchpad.record.line_splitter import TORCH_PREFIX_PATTERN
from launchpad.supervisor.runtime.sink import Sink

MAX_LINE_BYTES = 16 * 1024**2
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")
_TORCH_PREFIX = re.compile(TORCH_PREFIX_PATTERN.encode())


class FileSink(Sink):
    def __init__(self, fd: int, on_error: Callable[[OSError], None], *, is_log: bool) -> None:
        """With `is_log`, the file also gets launchpad's messages; otherwise only ranks' stdout."""
        super().__init__(fd, on_error)
        self.is_log = is_log
        self._last_writer: object = None
        self._last_byte = b"\n"

    def write_message(self, text: str) -> None:
        self.write_output(None, b"", text.encode(errors="replace"))

    def write_output(self, writer: object, prefix: bytes, data: bytes) -> None:
        with self.lock:
            is_continuation = writer is self._last_writer
            # A progress bar redraws the current line itself.
            if not is_continuation and (self.is_log or prefix) and not data.startswith(b"\r"):
                self.end_line()
            if prefix:
                data = insert_prefix(prefix, data, self._last_byte if is_continuation else b"\n")
            if data:
                self._last_writer, self._last_byte = writer, data[-1:]
                self._enqueue(data)

    def end_line(self) -> None:
        with self.lock:
            if self._last_byte != b"\n":
                self._last_byte = b"\n"
                self._enqueue(b"\n")


def insert_prefix(prefix: bytes, data: bytes, previous_byte: bytes) -> bytes:
    """Insert `prefix` after each newline or carriage return that is followed by text.

    `previous_byte` is the last byte before `data`.
    """
    if prefix.startswith(b"[rank") and b"[rank" in data:
        data = _TORCH_PREFIX.sub(b"", data)
    data = previous_byte + data
    if b"\r" in data:
        return prefix.join(_LINE_START.split(data))[1:]
    return (data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:])[1:]


class FileView:
    """Buffers a line until it is complete, so that lines of different ranks do not interleave."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._partial_line = bytearray()

    @property
    def has_partial_line(self) -> bool:
        return bool(self._partial_line)

    def feed(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._partial_line += lines + newline
            self.flush_partial_line()
        self._partial_line += rest
        if len(self._partial_line) >= MAX_LINE_BYTES:
            self.flush_partial_line()

    def flush_partial_line(self) -> None:
        if self._partial_line:
            self._write(bytes(self._partial_line))
            self._partial_line.clear()

    def show_bar_snapshot(self) -> None:
        self.flush_partial_line()
