"""Writes to launchpad's stdout or stderr from a thread, so that no reader blocks the event loop."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

BUFFER_BYTES = 8 * 1024**2
STOPPING_BUFFER_BYTES = 64 * 1024**2


class StreamView(Protocol):
    """Presents one output stream of one rank on a sink."""

    @property
    def has_partial_line(self) -> bool:
        """Whether `flush_partial_line` should be called if no newline follows soon."""

    def feed(self, data: bytes) -> None: ...

    def flush_partial_line(self) -> None: ...

    def show_bar_snapshot(self) -> None: ...


class Sink:
    """Never discards queued bytes while the file accepts writes."""

    write_bytes = 64 * 1024

    def __init__(self, fd: int, on_error: Callable[[OSError], None]) -> None:
        self.file = fd
        self.buffer_bytes = BUFFER_BYTES
        self.lock = threading.RLock()
        self._on_error = on_error
        self._queue: deque[bytes] = deque()
        self._queued_bytes = self._written_bytes = 0
        self._wake = threading.Semaphore(0)
        threading.Thread(target=self._write_queue, daemon=True).start()

    @property
    def pending_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def drain(self, stall_timeout_s: float) -> bool:
        """Return whether all was written, waiting for as long as the reader makes progress."""
        written_bytes, progress_at = self._written_bytes, time.monotonic()
        while self.pending_bytes and time.monotonic() - progress_at < stall_timeout_s:
            time.sleep(0.002)
            if self._written_bytes != written_bytes:
                written_bytes, progress_at = self._written_bytes, time.monotonic()
        return not self.pending_bytes

    def _enqueue(self, data: bytes) -> None:
        with self.lock:
            self._queued_bytes += len(data)
            self._queue.append(data)
        self._wake.release()

    def _write_queue(self) -> None:
        while self._wake.acquire():
            data = memoryview(self._queue.popleft())
            while data:
                try:
                    count = os.write(self.file, data[: self.write_bytes])
                except BlockingIOError:  # another process shares the file, and set O_NONBLOCK
                    select.select([], [self.file], [])
                    continue
                except OSError as error:
                    count = len(data)
                    self._on_error(error)
                self._written_bytes += count
                data = data[count:]
