"""Reads or follows a run's logs, for `launchpad logs`."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launchpad.record.log_index import get_index_name, read_chunks
from launchpad.record.log_renderer import LogRenderer
from launchpad.record.log_segments import LogDirectory
from launchpad.record.run_directory import RunDirectory

_POLL_INTERVAL_S = 0.2
_FIRST_TAIL_BYTES = 256
_BLOCK_CHARS = 64 * 1024


@dataclass
class _Reader:
    offset: int = 0
    renderer: LogRenderer = field(default_factory=LogRenderer)

    def read_lines(self, directory: LogDirectory, name: str, is_final: bool) -> Iterator[str]:
        block = ""
        for chunk in read_chunks(directory, name, self.offset, is_final):
            self.offset = chunk.next_offset
            block += self.renderer.feed(chunk)
            if len(block) >= _BLOCK_CHARS:
                yield block
                block = ""
        yield block + self.renderer.flush() if is_final else block


def read_logs(
    run_directory: RunDirectory,
    rank: int | None,
    attempt: int | None,
    is_following: Callable[[], bool],
    tail: int | None,
) -> Iterator[str]:
    """Yield blocks of complete lines: those of `rank`, or else of all ranks and of launchpad."""
    readers: dict[Path, _Reader] = {}
    while True:
        is_final = not is_following()
        logs = list_logs(run_directory, rank, attempt)
        if tail is not None:
            for path, (offset, skipped_line_count) in find_tail_positions(logs, tail).items():
                readers[path] = _Reader(offset, LogRenderer(skipped_line_count))
            tail = None
        for path, directory in logs.items():
            reader = readers.setdefault(path, _Reader())
            yield from reader.read_lines(directory, path.name, is_final)
            if directory is not next(reversed(logs.values())):
                yield reader.renderer.flush()
        if is_final:
            return
        time.sleep(_POLL_INTERVAL_S)


def list_logs(
    run_directory: RunDirectory, rank: int | None, attempt: int | None
) -> dict[Path, LogDirectory]:
    """With no `rank`, each node's index, or in format 1 its console log, which has all output."""
    logs: dict[Path, LogDirectory] = {}
    for attempt_number in run_directory.list_attempts():
        if attempt not in (None, attempt_number):
            continue
        directory = LogDirectory(run_directory.get_attempt_directory(attempt_number))
        start_offsets = directory.start_offsets
        if rank is None:
            names = [n for n in start_offsets if n.startswith("console-") and n.endswith(".log")]
            names = [index if (index := get_index_name(n)) in start_offsets else n for n in names]
        else:
            names = list(
                start_offsets.keys() & {run_directory.get_rank_log(attempt_number, rank).name}
            )
        logs |= {directory.path / name: directory for name in names}
    return logs


def find_tail_positions(
    logs: Mapping[Path, LogDirectory], line_count: int
) -> dict[Path, tuple[int, int]]:
    """Return each log's offset and the lines to skip there, to read the last `line_count` lines."""
    positions = {}
    for path, directory in reversed(list(logs.items())):
        offset = end_offset = directory.get_end_offset(path.name)
        found_count, window_bytes = 0, _FIRST_TAIL_BYTES
        # One line more than requested, because the first may be incomplete.
        while line_count and offset and found_count <= line_count:
            offset, window_bytes = max(end_offset - window_bytes, 0), 4 * window_bytes
            blocks = _Reader(offset).read_lines(directory, path.name, is_final=True)
            found_count = sum(block.count("\n") for block in blocks)
        positions[path] = offset, max(found_count - line_count, 0)
        line_count = max(line_count - found_count, 0)
    return positions


def read_tail_bytes(log_path: Path, max_bytes: int) -> tuple[int, bytes]:
    """Return the offset and content of a log's end, back to its last gap. Raises OSError."""
    log_path.stat()
    directory = LogDirectory(log_path.parent)
    offset, content = max(directory.get_end_offset(log_path.name) - max_bytes, 0), b""
    for chunk in read_chunks(directory, log_path.name, offset, is_final=True):
        content = b"" if chunk.missing_bytes else content + chunk.data
        offset = chunk.next_offset - len(content)
    return offset, content
