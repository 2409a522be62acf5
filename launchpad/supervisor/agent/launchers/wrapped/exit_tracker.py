"""Collects the exit codes of a wrapped command's scripts, which its shell may discard.

An attempt covers only the ranks of one job. This finds the other failures: a concurrent job, a job
that failed before it had a rank, a launcher that failed after its ranks, and a job with no probe.
"""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from launchpad.host.processes import read_stat
from launchpad.redaction import format_command
from launchpad.supervisor.agent.launchers.wrapped.python_process import PythonProcess

_MAX_LISTED_RESULTS = 100


@dataclass(eq=False)
class TrackedProcess:
    process: PythonProcess
    origin: PythonProcess  # the process itself, or the script that spawned it
    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None  # negative for a signal; None after the end if it is unknown
    # Called once the process has been reaped. A process that reported no exit was killed.
    read_exit_code: Callable[[], int | None] = lambda: -signal.SIGKILL
    descriptor: int | None = None  # used by `read_exit_code`, and closed at the end
    is_job: bool = False
    is_launcher: bool = False  # an ancestor of a job's script, which may outlive the job
    is_diagnosed: bool = False  # an attempt accounts for its failure

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class ExitTracker:
    def __init__(self) -> None:
        self._running: dict[int, TrackedProcess] = {}
        self._unsuccessful: list[TrackedProcess] = []
        self._last_ended: TrackedProcess | None = None
        self._job_programs: set[str] = set()

    def add(self, process: PythonProcess, origin: PythonProcess) -> TrackedProcess:
        """Return the record of `process`, which replaces that of a program that called exec."""
        tracked = self._running.get(process.pid)
        if tracked is None or tracked.process is not process:
            if tracked:
                tracked.close()
            tracked = self._running[process.pid] = TrackedProcess(process, origin, time.monotonic())
        return tracked

    def add_rank(self, process: PythonProcess, origin: PythonProcess) -> TrackedProcess:
        """Mark `process`, its script and its launchers as parts of a job."""
        rank = self.add(process, origin)
        rank.is_job = True
        for ancestor in self._find_running(process.list_ancestors()):
            ancestor.is_job, ancestor.is_launcher = True, ancestor.process is not origin
        programs = [origin.name]
        if origin.parent and "LOCAL_RANK" in origin.env:  # such as torchrun
            programs.append(origin.parent.name)
        self._job_programs.update(filter(None, programs))
        return rank

    def mark_job(self, pid: int) -> None:
        if tracked := self._running.get(pid):
            tracked.is_job = True

    def mark_diagnosed(self, processes: Iterable[PythonProcess]) -> None:
        diagnosed = set(processes)
        for tracked in (*self._running.values(), *self._unsuccessful):
            tracked.is_diagnosed |= tracked.process in diagnosed

    def record_exit_code(self, pid: int, code: int) -> None:
        """Record the code that the process's parent received."""
        if tracked := self._running.get(pid):
            self._finish(tracked, code)

    def record_exit_report(self, pid: int, code: int, pipes: list[int]) -> None:
        """Record the `code` that an exiting process expects. A pipe delivers the actual one."""
        pipe = pipes[0] if pipes else None

        def read_exit_code() -> int:
            with suppress(OSError, IndexError):
                if pipe is not None:
                    os.set_blocking(pipe, False)
                    return os.read(pipe, 1)[0]
            return code

        if tracked := self._running.get(pid):
            tracked.close()
            tracked.read_exit_code, tracked.descriptor = read_exit_code, pipe
        elif pipe is not None:
            os.close(pipe)

    def poll(self) -> None:
        for tracked in list(self._running.values()):
            self.poll_process(tracked)

    def poll_process(self, tracked: TrackedProcess) -> int | None:
        """Return its exit code, if it has ended."""
        if tracked is self._running.get(tracked.process.pid):
            stat = read_stat(tracked.process.pid)
            if stat is None or stat.has_exited:
                self._finish(tracked, stat.exit_code if stat else tracked.read_exit_code())
        return tracked.exit_code

    def list_running_jobs(self) -> list[PythonProcess]:
        """Return the job processes outside any attempt, including those that are still starting."""
        return [
            tracked.process
            for tracked in self._running.values()
            if self._is_job(tracked) and not (tracked.is_launcher or tracked.is_diagnosed)
        ]

    def list_failures(self) -> list[str]:
        failed = [
            tracked for tracked in self._unsuccessful if tracked.exit_code and self._is_job(tracked)
        ]
        last = self._last_ended
        # If no job started at all, treat the last script as the job.
        if not (failed or self._job_programs) and last and (last.exit_code or 0) > 0:
            failed = [last]
        return _describe_unique(tracked for tracked in failed if not tracked.is_diagnosed)

    def list_unverified(self) -> list[str]:
        return _describe_unique(
            tracked for tracked in self._unsuccessful if tracked.exit_code is None
        )

    def close(self) -> None:
        for tracked in self._running.values():
            tracked.close()
        self._running.clear()

    def _find_running(self, processes: Iterable[PythonProcess]) -> list[TrackedProcess]:
        candidates = ((process, self._running.get(process.pid)) for process in processes)
        return [
            tracked for process, tracked in candidates if tracked and tracked.process is process
        ]

    def _is_job(self, tracked: TrackedProcess) -> bool:
        return tracked.is_job or tracked.process.name in self._job_programs

    def _finish(self, tracked: TrackedProcess, code: int | None) -> None:
        del self._running[tracked.process.pid]
        tracked.close()
        tracked.exit_code, tracked.ended_at = code, time.monotonic()
        if tracked.process.parent is None:
            self._last_ended = tracked
        if code != 0:
            self._unsuccessful.append(tracked)
            return
        signature = tracked.origin.signature
        self._unsuccessful = [  # a successful retry supersedes a failure
            earlier
            for earlier in self._unsuccessful
            if earlier.origin.signature != signature or (earlier.ended_at or 0) > tracked.started_at
        ]


def _describe_unique(processes: Iterable[TrackedProcess]) -> list[str]:
    """Describe one process for each job: when a rank fails, so do its peers and launcher."""
    by_job: dict[PythonProcess, TrackedProcess] = {}
    for tracked in processes:
        parent = tracked.origin.parent
        is_launched_rank = parent is not None and "LOCAL_RANK" in tracked.origin.env
        by_job.setdefault(parent if parent and is_launched_rank else tracked.origin, tracked)
    return [_describe(tracked) for tracked in list(by_job.values())[:_MAX_LISTED_RESULTS]]


def _describe(tracked: TrackedProcess) -> str:
    command = format_command([tracked.origin.name or "python", *tracked.origin.args])
    if tracked.exit_code is None:
        return f"`{command}`"
    if tracked.exit_code < 0:
        return f"`{command}` was killed by a signal"
    return f"`{command}` exited with code {tracked.exit_code}"
