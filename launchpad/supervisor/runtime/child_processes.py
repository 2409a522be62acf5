"""Spawns, signals and reaps launchpad's descendant processes."""

import asyncio
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from launchpad.host.processes import list_descendants, read_stat
from launchpad.probe.wire import kill_group_on_close
from launchpad.supervisor.runtime.surviving_children import SurvivingChildren

_PR_SET_CHILD_SUBREAPER = 36
_IDLE_ORPHAN_TIMEOUT_S = 0.25


class Reaper:
    """Makes launchpad a child subreaper, so that it receives the exit codes of orphans."""

    def __init__(self) -> None:
        self.surviving_children = SurvivingChildren()
        self._exit_callbacks: dict[int, Callable[[int], None]] = {}
        arguments = [ctypes.c_ulong(value) for value in (1, 0, 0, 0)]
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # SIG_IGN would discard the exit codes

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        self._exit_callbacks[pid] = on_exit

    def unwatch(self, pid: int) -> None:
        self._exit_callbacks.pop(pid, None)

    def reap(self, process_groups: Iterable[int] = ()) -> None:
        """Reap the watched processes, the members of `process_groups`, and orphans."""
        for target in (
            *self._exit_callbacks,
            *(-process_group for process_group in process_groups),
        ):
            while self._reap_one(target):
                pass
        with suppress(ChildProcessError):
            while exit_info := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                stat = read_stat(exit_info.si_pid)
                if stat is None or stat.session == os.getsid(0):
                    return  # a helper such as py-spy, which its caller will reap
                self._reap_one(exit_info.si_pid)

    def _reap_one(self, target: int) -> bool:
        try:
            pid, status = os.waitpid(target, os.WNOHANG)
        except ChildProcessError:
            return False
        if on_exit := self._exit_callbacks.pop(pid, None):
            on_exit(os.waitstatus_to_exitcode(status))
        return pid > 0

    async def kill_orphans(self, timeout_s: float) -> None:
        """Kill the processes that left their rank's process group and outlast `timeout_s`.

        The wait lets torch's shared memory manager, which is one of them, clean up.
        """
        if not await wait_until(lambda: not self._list_orphans(), timeout_s):
            signal_processes(self._list_orphans(), signal.SIGKILL)
            await wait_until(lambda: not self._list_orphans(), timeout_s)

    async def wait_for_exiting_orphans(self, timeout_s: float) -> list[int]:
        """Wait for the orphans that are exiting, and return the pids of the others.

        A helper process that exits with its rank stays runnable until it has exited.
        """

        def are_idle() -> bool:
            stats = map(read_stat, self._list_orphans())
            return not any(stat and stat.state in "RD" for stat in stats)

        if not await wait_until(lambda: not self._list_orphans(), _IDLE_ORPHAN_TIMEOUT_S):
            await wait_until(are_idle, timeout_s)
        return self._list_orphans()

    def _list_orphans(self) -> list[int]:
        self.reap()
        return list_descendants(os.getpid())


def spawn_with_parent_death_pipe(
    command: list[str], pass_fds: Iterable[int] = (), **options: Any
) -> tuple[subprocess.Popen[bytes], int]:
    """Start `command` in a new session. Also return a pipe whose closing kills its group."""
    reader, writer = os.pipe()
    try:
        process = subprocess.Popen(
            command, pass_fds=[reader, *pass_fds], start_new_session=True, **options
        )
        kill_group_on_close(reader, process.pid)
    except OSError:
        os.close(writer)
        raise
    finally:
        os.close(reader)
    return process, writer


def signal_processes(pids: Iterable[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal_number)


def signal_process_group(process_group: int, signal_number: int) -> bool:
    """Signal the process group, and return whether it still has members."""
    try:
        os.killpg(process_group, signal_number)
    except OSError:
        return False
    return True


def set_oom_score(pid: int, score: bytes) -> None:
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_bytes(score)


async def wait_until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Poll `condition`, and return False on timeout.

    The interval starts at 1 ms and grows, because most waits are short and delay a restart.
    """
    started_at = time.monotonic()
    while not condition():
        waited_s = time.monotonic() - started_at
        if timeout_s is not None and waited_s >= timeout_s:
            return False
        await asyncio.sleep(min(0.001 + waited_s / 20, 0.05))
    return True
