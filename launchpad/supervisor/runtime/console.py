"""Writes to launchpad's stdout and stderr, and copies its messages to the run's logs."""

import math
import os
import signal
import stat
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from launchpad.errors import ExitCode
from launchpad.job_environment import STDOUT_IS_LOG_VARIABLE, RunResult
from launchpad.record.log_store import LogStore
from launchpad.redaction import redact_text
from launchpad.supervisor.runtime.file_output import FileSink
from launchpad.supervisor.runtime.output_pipe import OutputPipe
from launchpad.supervisor.runtime.sink import BUFFER_BYTES, STOPPING_BUFFER_BYTES
from launchpad.supervisor.runtime.terminal_output import TerminalSink
from launchpad.text import strip_control_codes
from launchpad.units import format_size

STDOUT, STDERR = 1, 2
STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_STALL_TIMEOUT_S = 5
_BLOCKED_WINDOW_S = 2.0
_SIGNAL_DELAY_S = 1.0


class Console:
    def __init__(self) -> None:
        self._is_stdout_log = os.environ.get(STDOUT_IS_LOG_VARIABLE) == "1"
        self.has_merged_streams = False
        with suppress(OSError):
            self.has_merged_streams = os.path.sameopenfile(STDOUT, STDERR)
        stdout = self._create_sink(STDOUT)
        self.sinks = {
            STDOUT: stdout,
            STDERR: stdout if self.has_merged_streams else self._create_sink(STDERR),
        }
        self.logs = LogStore()
        self._file_sinks = [
            sink for sink in dict.fromkeys(self.sinks.values()) if isinstance(sink, FileSink)
        ]
        self._inherited_pipes: list[OutputPipe] = []  # of ranks that have exited
        self._blocked_at = -math.inf
        self._write_errors: dict[str, OSError] = {}  # by destination
        self._failed_components: set[str] = set()

    def _create_sink(self, fd: int) -> FileSink | TerminalSink:
        if os.isatty(fd):
            return TerminalSink(fd)
        is_log = fd == STDERR or self.has_merged_streams or self._is_stdout_log
        return FileSink(fd, partial(self.report_write_error, STREAM_NAMES[fd]), is_log=is_log)

    def report_write_error(self, destination: str, error: OSError) -> None:
        if destination not in self._write_errors:
            self._write_errors[destination] = error
            self.log(
                f"warning: cannot write to {destination}: {error.strerror}. "
                "The job continues; see `launchpad logs` for its output"
            )

    def log(self, text: str) -> None:
        self.print(f"launchpad: {text}")

    def print(self, text: str) -> None:
        block = redact_text(strip_control_codes(text)).rstrip("\n") + "\n"
        self.write_transcript(block)
        self.sinks[STDERR].write_message(block)

    def write_transcript(self, text: str) -> None:
        self.logs.write_message(text.encode(errors="replace"))

    @contextmanager
    def suppress_errors(self, component: str) -> Iterator[None]:
        """Log the first exception of a monitoring `component`, which must not fail the job."""
        try:
            yield
        except Exception:
            if component not in self._failed_components:
                self._failed_components.add(component)
                self.log(f"a bug in {component}; training continues\n{traceback.format_exc()}")

    @property
    def is_blocking_ranks(self) -> bool:
        """Whether a process was recently blocked by a slow reader of stdout or stderr."""
        return time.monotonic() - self._blocked_at < _BLOCKED_WINDOW_S

    def record_blocked_writer(self) -> None:
        self._blocked_at = time.monotonic()

    def extend_buffers(self) -> None:
        """Let blocked ranks run, so that they can save or report an error before they stop."""
        for sink in self._file_sinks:
            sink.buffer_bytes = STOPPING_BUFFER_BYTES

    def prepare_restart(self) -> None:
        """Reset the buffer sizes, and end a truncated line, which would corrupt the next one."""
        for sink in self._file_sinks:
            sink.buffer_bytes = BUFFER_BYTES
            sink.end_line()

    def adopt_pipe(self, pipe: OutputPipe) -> None:
        """Keep forwarding the pipe of a rank that has exited, because its children inherited it."""
        self._inherited_pipes = [*self._close_finished_pipes(), pipe]

    def drain_inherited_pipes(self) -> list[OutputPipe]:
        """Return the pipes that a process still has open, and close the others."""
        for pipe in self._inherited_pipes:
            pipe.drain()
        return self._close_finished_pipes()

    def _close_finished_pipes(self) -> list[OutputPipe]:
        for pipe in self._inherited_pipes:
            if not pipe.is_open:
                pipe.close()
        return [pipe for pipe in self._inherited_pipes if pipe.is_open]

    def fail_if_output_lost(self, result: RunResult) -> RunResult:
        """Fail a successful run if output was lost, as with `> results.jsonl` on a full disk.

        A reader that closes its pipe is not a failure.
        """
        if result.state != "succeeded":
            return result
        for sink in self._file_sinks:
            if not stat.S_ISFIFO(os.fstat(sink.file).st_mode):
                sink.drain(_STALL_TIMEOUT_S)
        for destination, error in list(self._write_errors.items()):
            is_log = destination == "stderr" or (destination == "stdout" and self._is_stdout_log)
            if not is_log and not isinstance(error, ConnectionError):  # or a broken pipe
                reason = f"the job finished, but output to {destination} was lost: {error.strerror}"
                return replace(result, state="failed", reason=reason, exit_code=ExitCode.FAILED)
        return result

    def close(self, *, is_cancelled: bool = False) -> None:
        """Wait for the reader of a pipe, however slow, unless a signal has ended the run."""
        self.logs.close()
        if not is_cancelled:
            self._wait_for_readers()
        for sink in dict.fromkeys(self.sinks.values()):
            sink.drain(_STALL_TIMEOUT_S)

    def _wait_for_readers(self) -> None:
        # Only after a delay: on a requeue, Slurm's SIGTERM must not replace the exit code.
        deadline = time.monotonic() + _SIGNAL_DELAY_S
        while any(sink.pending_bytes for sink in self._file_sinks):
            if time.monotonic() > deadline:
                for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
                    signal.signal(signal_number, signal.SIG_DFL)
                break
            time.sleep(0.002)
        for sink in self._file_sinks:
            if not sink.drain(_STALL_TIMEOUT_S):
                size, name = format_size(sink.pending_bytes), STREAM_NAMES[sink.file]
                if not sink.is_log:
                    self.log(f"waiting for the reader of {name} to read the last {size}")
                sink.drain(math.inf)
