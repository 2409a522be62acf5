"""The index from which a node's console is reconstructed, so that output is stored only once.

`console-NODE.index` has a line for each write to one of the node's logs, in order:

    rank-3 1 4096 120   120 bytes of stdout (file 1), at offset 4096 of rank-3.log
    rank-3 2 bar        show the progress bar that stderr is drawing
    rank-3 2 end        stderr ended, perhaps inside a line
"""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from launchpad.record.log_segments import LogDirectory
from launchpad.serialization import Key

type Marker = Literal["bar", "end"]

_ENTRY = re.compile(
    rb"^(((?:rank|console|command)-\d+) [12]) (?:(\d{1,15}) (\d{1,15})|(bar|end))\n", re.MULTILINE
)
_CHUNK_BYTES = 256 * 1024
_READ_AHEAD_BYTES = 16 * 1024


class LogChunk(NamedTuple):
    # Where to continue in the log or index that is being read.
    next_offset: Annotated[int, Key("next_offset")]
    data: Annotated[bytes, Key("data")] = b""
    # Such as "rank-3 1"; empty for the log or index itself.
    source: Annotated[str, Key("source")] = ""
    marker: Annotated[str, Key("marker")] = ""
    missing_bytes: Annotated[int, Key("missing_bytes")] = 0


def get_index_name(console_log_name: str) -> str:
    return console_log_name.removesuffix(".log") + ".index"


def format_entry(log_stem: str, stream: int, offset: int, length: int) -> bytes:
    return f"{log_stem} {stream} {offset} {length}\n".encode()


def format_marker(log_stem: str, stream: int, marker: Marker) -> bytes:
    return f"{log_stem} {stream} {marker}\n".encode()


def read_chunks(
    directory: LogDirectory, name: str, offset: int, is_final: bool
) -> Iterator[LogChunk]:
    """Read a log, or the output that an index lists, from `offset`.

    Unless `is_final`, stop at an entry whose bytes a network file system does not show yet.
    """
    is_index, resolver = name.endswith(".index"), _EntryResolver(directory)
    partial_entry = b""
    while True:
        data_offset, data = directory.read_bytes(name, offset, _CHUNK_BYTES)
        if data_offset > offset:
            yield LogChunk(data_offset, missing_bytes=data_offset - offset)
            partial_entry = b""
        if not data:
            return
        offset = data_offset + len(data)
        if not is_index:
            yield LogChunk(offset, data)
            continue
        entries = partial_entry + data
        base_offset, partial_entry = offset - len(entries), entries.rpartition(b"\n")[2][-100:]
        for entry in _ENTRY.finditer(entries):
            next_offset, source = base_offset + entry.end(), entry[1].decode()
            if entry[5]:
                yield LogChunk(next_offset, source=source, marker=entry[5].decode())
                continue
            length = int(entry[4])
            output = resolver.read_range(f"{entry[2].decode()}.log", int(entry[3]), length)
            if output is None and not is_final:
                return
            for part in output or [(length, b"")]:
                yield LogChunk(next_offset, part[1], source, "", part[0])


class _EntryResolver:
    """Reads ahead in each log, because most entries are a line or two."""

    def __init__(self, directory: LogDirectory) -> None:
        self._directory, self._is_refreshed = directory, False
        # By log name: the offset that was requested, and the offset and bytes that were returned.
        self._windows: dict[str, tuple[int, int, bytes]] = {}

    def read_range(self, name: str, offset: int, length: int) -> list[tuple[int, bytes]] | None:
        """Return pairs of a missing byte count and the bytes after it; None past the log's end."""
        parts, end_offset = [], offset + length
        while offset < end_offset:
            window_offset, window = self._get_window(name, offset, end_offset - offset)
            if not window and window_offset < end_offset:
                return None
            start = min(max(window_offset, offset), end_offset)
            data = (
                window[start - window_offset : end_offset - window_offset]
                if start < end_offset
                else b""
            )
            parts.append((start - offset, data))
            offset = start + len(data)
        return parts

    def _get_window(self, name: str, offset: int, length: int) -> tuple[int, bytes]:
        requested_offset, window_offset, window = self._windows.get(name, (0, 0, b""))
        if not requested_offset <= offset < window_offset + len(window):
            max_bytes = min(max(length, _READ_AHEAD_BYTES), _CHUNK_BYTES)
            window_offset, window = self._directory.read_bytes(name, offset, max_bytes)
            if not window and window_offset == offset and not self._is_refreshed:
                self._directory.refresh()  # the index may be newer than the listing
                window_offset, window = self._directory.read_bytes(name, offset, max_bytes)
                self._is_refreshed = not window
            self._windows[name] = offset, window_offset, window
        return window_offset, window
