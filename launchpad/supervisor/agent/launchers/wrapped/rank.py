"""A rank of a wrapped command. It is not the agent's child, and may share its process group."""

import os
import re
import signal
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from launchpad.host.processes import list_descendants, read_stat
from launchpad.supervisor.agent.rank import Rank
from launchpad.supervisor.agent.rank_output import TAIL_BYTES, RankOutput
from launchpad.supervisor.runtime.child_processes import signal_processes

_PARENT_REPORT_TIMEOUT_S = 1.0
_FATAL_SIGNALS = {
    b"Segmentation fault": signal.SIGSEGV,
    b"Aborted": signal.SIGABRT,
    b"Bus error": signal.SIGBUS,
    b"Illegal instruction": signal.SIGILL,
    b"Floating": signal.SIGFPE,
}
_FATAL_LINE = re.compile(rb"Fatal Python error: (%s)" % b"|".join(_FATAL_SIGNALS))


class WrappedRank(Rank):
    def __init__(
        self,
        global_rank: int,
        local_rank: int,
        pid: int,
        output: RankOutput,
        shared_output: RankOutput,
        get_peer_pids: Callable[[], Collection[int]],
        has_reporting_parent: bool,
        poll_exit_code: Callable[[], int | None],
    ) -> None:
        super().__init__(global_rank, local_rank, pid, output)
        self._shared_output, self._get_peer_pids = shared_output, get_peer_pids
        self._report_timeout_s = _PARENT_REPORT_TIMEOUT_S if has_reporting_parent else 0
        self._reaped_at: float | None = None
        self.poll_exit_code = poll_exit_code
        self._process_tree = {pid}
        self.process_groups.clear()
        # For stdout and stderr: the index of the command's pipe that it writes to, or None. Only
        # those are redirected, or `torchrun ... | tee log` would lose the rank's lines.
        self.streams = [shared_output.find_stream_index(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)]
        self._log_fds = [
            _open_regular_file(f"/proc/{pid}/fd/{fd}") if stream is None else None
            for fd, stream in enumerate(self.streams, 1)
        ]
        self._stderr_start_offset = os.fstat(log_fd).st_size if (log_fd := self._log_fds[1]) else 0
        self._last_tail = b""

    def list_descendants(self) -> list[int]:
        """Exclude the other ranks, which under Lightning are children of the first rank."""
        return list_descendants(self.pid, skip=self._get_peer_pids())

    @property
    def output_bytes(self) -> int:
        file_bytes = sum(os.fstat(log_fd).st_size for log_fd in self._log_fds if log_fd)
        pipe_bytes = (
            self._shared_output.total_bytes if None in self.streams and not file_bytes else 0
        )
        return self.output.total_bytes + file_bytes + pipe_bytes

    def read_log_tail(self) -> bytes:
        if self.streams[1] is not None:
            return super().read_log_tail()
        if log_fd := self._log_fds[1]:
            start = max(os.fstat(log_fd).st_size - TAIL_BYTES, self._stderr_start_offset)
            self._last_tail = os.pread(log_fd, TAIL_BYTES, start)
        self._shared_output.read_pending()
        return self._last_tail or bytes(self._shared_output.tail)

    def poll(self) -> int | None:
        if super().poll() is None and read_stat(self.pid) is None:
            self._reaped_at = self._reaped_at or time.monotonic()
            if time.monotonic() - self._reaped_at >= self._report_timeout_s:
                self.exit_code = self._infer_exit_code()
        return self.exit_code

    def _infer_exit_code(self) -> int:
        """Infer the code of a rank that a shell reaped. No exit report means a fatal signal."""
        self.read_pending()
        if (code := self.poll_exit_code()) not in (None, -signal.SIGKILL):
            return code
        fatal_errors = _FATAL_LINE.findall(self.read_log_tail())
        return -(_FATAL_SIGNALS[fatal_errors[-1]] if fatal_errors else signal.SIGKILL)

    def send_signal(self, signal_number: int) -> None:
        """Signal the process tree, which is cached: children are reparented when the rank dies."""
        if self.exit_code is None:
            self._process_tree.update(self.list_descendants())
        self._process_tree = {pid for pid in self._process_tree if _is_alive(pid)}
        signal_processes(self._process_tree, signal_number)

    @property
    def is_running(self) -> bool:
        """Unlike `poll`, this does not wait for the parent to report the exit code."""
        return self.exit_code is None and _is_alive(self.pid)

    @property
    def has_tree_exited(self) -> bool:
        return not any(map(_is_alive, self._process_tree))

    def close(self) -> None:
        self.read_log_tail()
        super().close()
        for log_fd in filter(None, self._log_fds):
            os.close(log_fd)
        self._log_fds = [None, None]


def _is_alive(pid: int) -> bool:
    process_stat = read_stat(pid)
    return process_stat is not None and not process_stat.has_exited


def _open_regular_file(path: str) -> int | None:
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            return os.open(path, os.O_RDONLY)
    return None
