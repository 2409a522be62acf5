"""Reports this process's exit code to the agent, which a parent shell would not do."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from typing import Any, Callable, NoReturn


class ExitCodeReporter:
    def __init__(self, send_message: Callable[..., object]) -> None:
        """`send_message(message, descriptors)` returns when the agent has handled the message."""
        self._send_message = send_message
        self._enabled_pid: int | None = None  # a forked child inherits the hooks, disabled

    def enable(self) -> None:
        if self._enabled_pid is None:
            self._patch_os_exit()
        if self._enabled_pid != os.getpid():
            atexit.register(self._report_at_exit, os.getpid())
        self._enabled_pid = os.getpid()

    def _patch_os_exit(self) -> None:
        original = os._exit

        @functools.wraps(original)
        def report_and_exit(status: int) -> NoReturn:
            if self._enabled_pid == os.getpid():
                with contextlib.suppress(Exception):
                    self._send_message({"kind": "process-exit", "code": status & 0xFF}, [])
            original(status)

        report_and_exit.__module__ = "os"  # where pickle must look it up
        os._exit = report_and_exit

    def _report_at_exit(self, pid: int) -> None:
        if pid != os.getpid():
            return
        error = getattr(sys, "last_value", None)
        message = {"kind": "process-exit", "code": int(error is not None)}
        descriptors = []
        with contextlib.suppress(Exception):
            descriptors.append(_open_exit_code_pipe())
        with contextlib.suppress(Exception):
            self._send_message(message, descriptors)


def _open_exit_code_pipe() -> int:
    """Return a pipe's read end, to which the C library writes the exit code as one byte.

    Python gives exit handlers no access to the code of a `SystemExit`. glibc's `on_exit` calls
    `handler(code, argument)` after the interpreter has finalized, which is `fputc`'s signature.
    The read end stays open here too, so that the write cannot raise SIGPIPE.
    """
    import ctypes

    libc: Any = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    libc.on_exit.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    read_end, write_end = os.pipe()
    stream = libc.fdopen(write_end, b"w")
    if stream:
        libc.on_exit(ctypes.cast(libc.fputc, ctypes.c_void_p), stream)
    return read_end
