"""A log as a series of files, each named by the offset of its first byte.

`rank-0.log` starts at offset 0, and `rank-0.log.000000016777216` at that offset. Rotation deletes
bytes and renumbers none, so a reader's offset stays valid and a gap shows what is missing.
"""

import os
import re
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

_FILE_NAME = re.compile(r"(.+\.(?:log|index))(?:\.(\d{15}))?")


def get_segment_path(log_path: Path, start_offset: int) -> Path:
    return log_path.with_name(f"{log_path.name}.{start_offset:015}") if start_offset else log_path


class LogDirectory:
    """Reads the logs of one attempt, as of the last `refresh`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.start_offsets: dict[str, list[int]] = {}  # by log name, ascending
        self.refresh()

    def refresh(self) -> None:
        self.start_offsets = {}
        with suppress(OSError):
            for file_name in sorted(os.listdir(self.path)):
                if match := _FILE_NAME.fullmatch(file_name):
                    self.start_offsets.setdefault(match[1], []).append(int(match[2] or 0))

    def get_end_offset(self, name: str) -> int:
        for start_offset in reversed(self.start_offsets.get(name, ())):
            with suppress(FileNotFoundError):
                return (
                    start_offset + get_segment_path(self.path / name, start_offset).stat().st_size
                )
        return 0

    def read_bytes(self, name: str, offset: int, max_bytes: int) -> tuple[int, bytes]:
        return read_segments(self.path / name, self.start_offsets.get(name, []), offset, max_bytes)


def read_segments(
    log_path: Path, start_offsets: list[int], offset: int, max_bytes: int
) -> tuple[int, bytes]:
    """Return the first stored bytes at or after `offset`, preceded by their own offset."""
    for start_offset in start_offsets[max(bisect_right(start_offsets, offset) - 1, 0) :]:
        offset = max(offset, start_offset)
        with suppress(FileNotFoundError), open(get_segment_path(log_path, start_offset)) as file:
            if data := os.pread(file.fileno(), max_bytes, offset - start_offset):
                return offset, data
    return offset, b""
