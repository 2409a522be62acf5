"""Flushes the newest checkpoint to disk in the background, so that no rank waits for fsync.

The previous checkpoint's backup is removed when the next save begins. By then the newest checkpoint
should survive a power loss.
"""

import contextlib
import os
import threading

_DELAY_S = 1.0  # saves within this interval share one flush


class Flusher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._paths: list[str] = []
        self._timer: threading.Timer | None = None

    def schedule_flush(self, paths: list[str]) -> None:
        """`paths` replace those of any flush that has not started."""
        with self._lock:
            self._paths = paths
            if self._timer is None:
                self._start_timer()

    def cancel(self) -> None:
        with self._lock:
            self._paths = []

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_DELAY_S, self._flush)
        self._timer.daemon = True
        self._timer.start()

    def _flush(self) -> None:
        with self._lock:
            paths, self._paths = self._paths, []
        for path in paths:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                os.fsync(file.fileno())
        with self._lock:
            self._timer = None
            if self._paths:
                self._start_timer()
