"""One node's logs, of all attempts and ranks, within their share of the disk budget."""

import errno
import threading
from contextlib import suppress
from pathlib import Path

from launchpad.host.disk_budget import DiskBudget, ReleaseOrder, get_disk_budget
from launchpad.record.log_index import Marker, format_entry, format_marker, get_index_name
from launchpad.record.log_segments import LogDirectory
from launchpad.record.rotating_log import BLOCK_BYTES, RotatingLog
from launchpad.record.run_directory import RunDirectory

MAX_RUN_BYTES = 512 * 1024**2
MIN_NODE_BYTES = 128 * 1024  # never released: the last lines explain a full disk too
_BUDGET_SHARE = 0.2
_MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 16 * 1024, 16 * 1024**2
_SEGMENTS_PER_LOG = 8
_STDERR = 2


class LogStore:
    """Thread-safe. Writes before the first `begin_attempt` are discarded."""

    def __init__(self) -> None:
        self.node_count = 1
        self._lock = threading.RLock()
        self._budget: DiskBudget | None = None
        self._directory: Path | None = None
        self._node = self._held_bytes = 0
        self._limit_bytes = MIN_NODE_BYTES
        self._max_run_bytes = MAX_RUN_BYTES
        self._logs: dict[Path, RotatingLog] = {}
        self._open_logs: dict[str, RotatingLog] = {}  # the current attempt's, by name
        self._existing: list[LogDirectory] = []  # what earlier processes wrote

    def begin_attempt(self, run_directory: RunDirectory, attempt: int, node: int) -> None:
        with self._lock:
            if self._directory is None:
                with suppress(OSError):
                    self._budget = get_disk_budget(run_directory.path)
                    self._budget.register(self, ReleaseOrder.LOGS)
                    self._existing = [
                        LogDirectory(run_directory.get_attempt_directory(n))
                        for n in run_directory.list_attempts()
                    ]
            self._close_logs()
            self._directory, self._node = run_directory.get_attempt_directory(attempt), node
            messages = self._open_log(run_directory.get_console_log(attempt, node).name)
            # Format 1 has no index, and a resumed run may continue one of its attempts.
            if not self._open_index().end_offset and messages.end_offset:
                self._append_entry(
                    format_entry(messages.path.stem, _STDERR, 0, messages.end_offset)
                )
            self.enforce_limit()

    def write_message(self, data: bytes) -> None:
        self._write(f"console-{self._node}", _STDERR, data)

    def write_output(self, rank: int | None, stream: int, data: bytes) -> None:
        """With no `rank`, `data` is a wrapped command's own output."""
        self._write(self._get_stem(rank), stream, data)

    def write_marker(self, rank: int | None, stream: int, marker: Marker) -> None:
        with self._lock:
            if self._directory:
                self._append_entry(format_marker(self._get_stem(rank), stream, marker))

    def enforce_limit(self) -> None:
        """Recompute the limit from the free space, and rotate down to it."""
        with self._lock:
            budget_bytes = self._budget.get_limit_bytes() if self._budget else 0
            run_bytes = min(int(budget_bytes * _BUDGET_SHARE), self._max_run_bytes)
            self._limit_bytes = max(run_bytes // self.node_count, MIN_NODE_BYTES)
            self._shrink_to(self._limit_bytes)

    def get_held_bytes(self) -> int:
        return self._held_bytes

    def release_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._limit_bytes = max(self._held_bytes - byte_count, MIN_NODE_BYTES)
            self._shrink_to(self._limit_bytes)

    def close(self) -> None:
        with self._lock:
            self.enforce_limit()
            self._close_logs()
            self._directory = None
            if self._budget:
                self._budget.unregister(self)

    def _get_stem(self, rank: int | None) -> str:
        return f"command-{self._node}" if rank is None else f"rank-{rank}"

    def _write(self, stem: str, stream: int, data: bytes) -> None:
        with self._lock:
            if self._directory is None:
                return
            log = self._open_log(f"{stem}.log")
            if data:
                offset = log.end_offset
                self._append(log, data)
                self._append_entry(format_entry(stem, stream, offset, len(data)))

    def _append_entry(self, entry: bytes) -> None:
        self._append(self._open_index(), entry)

    def _append(self, log: RotatingLog, data: bytes) -> None:
        segment_bytes = self._limit_bytes // (_SEGMENTS_PER_LOG * len(self._open_logs))
        segment_bytes = min(max(segment_bytes, _MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
        start = 0
        while start < len(data):
            end = start + segment_bytes
            if end < len(data):  # so that a gap begins and ends between lines
                end = data.rfind(b"\n", start, end) + 1 or end
            self._held_bytes -= log.held_bytes
            error_number = log.append(data[start:end], segment_bytes)
            self._held_bytes += log.held_bytes
            if error_number == errno.EDQUOT:  # a quota, which the free space does not show
                self._max_run_bytes, self._limit_bytes = 0, MIN_NODE_BYTES
            self._shrink_to(self._limit_bytes)
            start = end

    def _shrink_to(self, limit_bytes: int) -> None:
        """Shrink the largest log first, so that a verbose rank does not evict a quiet rank's
        output.

        Once all logs are minimal, empty them, oldest attempt first.
        """
        while self._held_bytes > limit_bytes:
            log = max(self._logs.values(), key=lambda log: log.held_bytes)
            if log.held_bytes <= 2 * BLOCK_BYTES:
                log = min((log for log in self._logs.values() if log.held_bytes), key=_get_attempt)
            self._held_bytes -= log.held_bytes
            log.shrink()
            self._held_bytes += log.held_bytes

    def _open_index(self) -> RotatingLog:
        return self._open_log(get_index_name(f"console-{self._node}.log"))

    def _open_log(self, name: str) -> RotatingLog:
        """A node also takes over the logs of that name from the run's earlier processes."""
        if log := self._open_logs.get(name):
            return log
        assert self._directory is not None
        for directory in self._existing:
            if start_offsets := directory.start_offsets.pop(name, None):
                self._add_log(RotatingLog(directory.path / name, start_offsets))
        path = self._directory / name
        log = self._open_logs[name] = self._logs.get(path) or self._add_log(RotatingLog(path))
        return log

    def _add_log(self, log: RotatingLog) -> RotatingLog:
        self._logs[log.path] = log
        self._held_bytes += log.held_bytes
        return log

    def _close_logs(self) -> None:
        for log in self._open_logs.values():
            log.close()
        self._open_logs = {}


def _get_attempt(log: RotatingLog) -> int:
    return int(log.path.parent.name.removeprefix("attempt-"))
