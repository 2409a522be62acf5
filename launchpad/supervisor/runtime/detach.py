"""Implements --detach, and ensures that launchpad's standard file descriptors are open."""

import os
from contextlib import suppress

from launchpad.errors import ExitCode


def open_standard_files() -> None:
    """Open /dev/null on any closed descriptor 0 to 2, so that no other file gets its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


class Daemonizer:
    """Forks when it is created, which must be before any thread or socket exists.

    The parent process stays in the foreground, and shares the terminal, until the run has started
    or has been rejected.
    """

    def __init__(self) -> None:
        ready_reader, self._ready_writer = os.pipe()
        if child_pid := os.fork():
            os.close(self._ready_writer)
            os._exit(_wait_for_detach(ready_reader, child_pid))
        os.close(ready_reader)

    def detach(self, run_id: str | None) -> None:
        with suppress(OSError):
            if run_id:
                os.write(1, f"{run_id}\n".encode())
            hint = f"; follow it with `launchpad logs -f {run_id}`" if run_id else ""
            os.write(2, f"launchpad: detached{hint}\n".encode())
        os.setsid()
        devnull = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(devnull, fd)
        os.close(devnull)
        with suppress(OSError):
            os.write(self._ready_writer, b".")
        os.close(self._ready_writer)


def _wait_for_detach(ready_reader: int, child_pid: int) -> int:
    try:
        if os.read(ready_reader, 1):
            return ExitCode.SUCCEEDED
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) % 256
    except KeyboardInterrupt:
        return 130
