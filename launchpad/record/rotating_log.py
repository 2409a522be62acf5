"""Writes one segmented log, and shrinks it by deleting its middle. Never raises OSError."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launchpad.record.log_segments import get_segment_path, read_segments
from launchpad.record.writer import LogFile

BLOCK_BYTES = 4096
_MIN_SEGMENT_COUNT = 4  # with fewer, deleting a whole segment could leave almost no tail


class RotatingLog:
    def __init__(self, path: Path, start_offsets: Sequence[int] = ()) -> None:
        """`start_offsets` names the segments that an earlier process left."""
        self.path = path
        self._sizes: dict[int, int] = {}  # by start offset, ascending
        self._file: LogFile | None = None
        for start_offset in start_offsets:
            with suppress(OSError):
                self._sizes[start_offset] = get_segment_path(path, start_offset).stat().st_size
        if not self._sizes:
            self._start_segment(0)
        self.held_bytes = self._count_held_bytes()

    @property
    def end_offset(self) -> int:
        return sum(next(reversed(self._sizes.items())))

    def append(self, data: bytes, segment_bytes: int) -> int | None:
        """Start a new segment first if the last has `segment_bytes`.

        A failed write leaves a gap, and returns its errno.
        """
        start_offset, size = next(reversed(self._sizes.items()))
        if size >= segment_bytes:
            start_offset, size = start_offset + size, 0
            self._start_segment(start_offset)
        self._file = self._file or LogFile(get_segment_path(self.path, start_offset))
        written_bytes, error_number = self._file.append(data), self._file.error_number
        self._sizes[start_offset] += written_bytes
        self.held_bytes += _round_to_blocks(size + written_bytes) - _round_to_blocks(size)
        if written_bytes < len(data):
            if not self._sizes[start_offset]:
                self._truncate_segment(start_offset, 0)
            self._start_segment(start_offset + size + len(data))
        return error_number

    def shrink(self) -> None:
        """Free some space. Repeated calls leave only the empty files that mark the gap."""
        if len(self._sizes) >= _MIN_SEGMENT_COUNT:
            self._truncate_segment(list(self._sizes)[1], 0)
        elif self.held_bytes > 2 * BLOCK_BYTES:
            head_bytes = max(self.held_bytes // 8, BLOCK_BYTES)
            self._keep_ends(head_bytes, max(self.held_bytes // 2 - head_bytes, BLOCK_BYTES))
        else:
            self._keep_ends(0, 0)
        self.held_bytes = self._count_held_bytes()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _keep_ends(self, head_bytes: int, tail_bytes: int) -> None:
        """Cut at line boundaries where possible. The tail is copied into a new segment."""
        end_offset = self.end_offset
        head = self._read_contiguous(0, min(head_bytes, self._sizes.get(0, 0)))
        head_bytes = head.rfind(b"\n") + 1 or len(head)
        tail = self._read_contiguous(max(end_offset - tail_bytes, head_bytes), end_offset)
        tail = tail[tail.find(b"\n", 0, len(tail) // 2) + 1 :]
        self.close()
        for start_offset in list(self._sizes):
            self._truncate_segment(start_offset, 0 if start_offset else head_bytes)
        self._start_segment(end_offset - len(tail))
        self.append(tail, len(tail) + 1)
        self.close()

    def _read_contiguous(self, offset: int, end_offset: int) -> bytes:
        """Return the longest stored range that ends at `end_offset`, from `offset` at most."""
        content = b""
        with suppress(OSError):
            while offset < end_offset:
                data_offset, data = read_segments(
                    self.path, list(self._sizes), offset, end_offset - offset
                )
                if not data:
                    break
                content = content + data if data_offset == offset else data
                offset = data_offset + len(data)
        return content if offset == end_offset else b""

    def _start_segment(self, start_offset: int) -> None:
        """Create the file even if it stays empty: its name tells a reader where a gap ends."""
        self.close()
        self._sizes[start_offset] = 0
        self._file = LogFile(get_segment_path(self.path, start_offset))
        self._file.append(b"")

    def _truncate_segment(self, start_offset: int, size: int) -> None:
        """An empty segment is deleted, except the first, by which readers find the log."""
        path = get_segment_path(self.path, start_offset)
        with suppress(OSError):
            if size or not start_offset:
                self._sizes[start_offset] = size
                os.truncate(path, size)
            else:
                del self._sizes[start_offset]
                path.unlink()

    def _count_held_bytes(self) -> int:
        return sum(map(_round_to_blocks, self._sizes.values()))


def _round_to_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
