"""Helper processes and threads with timeouts, so that a hung driver or disk blocks no check."""

import ast
import fcntl
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launchpad.redaction import redact_text
from launchpad.text import strip_control_codes

PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
_REPORT_MARKER = b"launchpad-report "
_MAX_OUTPUT_BYTES = 64 * 1024

HelperReport = dict[str, Any]


class HelperError(Exception):
    """A helper process failed to start, exited without a report, or timed out."""


class HelperProcess:
    """A child process that the kernel kills when launchpad exits, for any reason.

    The programs in `programs/` report by printing a line with `_REPORT_MARKER` and a Python
    literal.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self.reports: list[HelperReport] = []
        self.is_at_eof = False
        self._output = b""
        self._partial_line = b""
        child_fd, self._parent_death_fd = os.pipe()
        try:
            fcntl.fcntl(child_fd, fcntl.F_SETSIG, signal.SIGKILL)
            self._process = subprocess.Popen(
                argv,
                env={**env, "PYTHONIOENCODING": "utf-8"},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[child_fd],
                start_new_session=True,
            )
            # From now on, closing the pipe's last write end sends SIGKILL to the child's process
            # group.
            fcntl.fcntl(child_fd, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(child_fd, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            os.close(self._parent_death_fd)
            raise
        finally:
            os.close(child_fd)
        self.pid = self._process.pid

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    @property
    def output(self) -> str:
        """The tail of the process's output, excluding reports."""
        text = (self._output + self._partial_line).decode(errors="replace")
        return redact_text(strip_control_codes(text))

    def get_last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:300] or "it exited without output"

    def read_output(self) -> None:
        data = os.read(self.fileno(), 65536)
        self.is_at_eof = not data
        *lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[-16 * _MAX_OUTPUT_BYTES :]
        for line in lines:
            text, marker, literal = line.partition(_REPORT_MARKER)
            self._output = (self._output + text + b"\n")[-_MAX_OUTPUT_BYTES:]
            if marker:
                with suppress(SyntaxError, ValueError):
                    self.reports.append(ast.literal_eval(literal.decode()))

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self, timeout_s: float = 2) -> bool:
        """Kill the process. Return False if it does not exit, as when it is blocked in a driver."""
        self.kill()
        os.close(self._parent_death_fd)
        assert self._process.stdout
        self._process.stdout.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self._process.returncode is not None


def read_until(
    helpers: Sequence[HelperProcess], condition: Callable[[], bool], timeout_s: float
) -> bool:
    """Read from `helpers` until `condition` is true. Return False after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    with selectors.PollSelector() as selector:
        for helper in helpers:
            selector.register(helper, selectors.EVENT_READ, helper)
        while not condition():
            remaining_s = deadline - time.monotonic()
            for key, _ in selector.select(max(remaining_s, 0)):
                key.data.read_output()
                if key.data.is_at_eof:
                    selector.unregister(key.data)
            if remaining_s <= 0:
                return condition()
    return True


def run_helper(
    python: str,
    program: str,
    arguments: Sequence[str],
    env: Mapping[str, str],
    timeout_s: float,
    cwd: Path | None = None,
) -> HelperReport:
    """Run `program` from `PROGRAMS_DIRECTORY` and return its first report."""
    try:
        helper = HelperProcess([python, str(PROGRAMS_DIRECTORY / program), *arguments], env, cwd)
    except (OSError, ValueError) as error:
        raise HelperError(str(error)) from error
    try:
        if not read_until([helper], lambda: bool(helper.reports) or helper.is_at_eof, timeout_s):
            raise HelperError(f"timed out after {timeout_s:g} s")
        if not helper.reports:
            raise HelperError(helper.get_last_line())
        return helper.reports[0]
    finally:
        helper.close()


class BackgroundTask[T]:
    """Runs a function on a daemon thread, which is abandoned if it exceeds `timeout_s`."""

    def __init__(self, function: Callable[[], T], timeout_s: float) -> None:
        self._deadline = time.monotonic() + timeout_s
        self._value: T | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._value = function()
        except OSError:
            pass
        except Exception as error:
            self._error = error

    def wait_for_result(self) -> T | None:
        """Return the function's result, or None if it raised OSError or timed out."""
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        if self._error:
            raise self._error
        return self._value
