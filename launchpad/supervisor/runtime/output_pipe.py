"""Reads one output stream of one rank, with back pressure if the console's reader is slow."""

import asyncio
import fcntl
import os
import struct
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from launchpad.record.log_index import Marker
from launchpad.supervisor.runtime.file_output import FileSink
from launchpad.supervisor.runtime.sink import STOPPING_BUFFER_BYTES, Sink, StreamView

_PIPE_BYTES = 256 * 1024
_SMALL_READ_BYTES = 16 * 1024
_BATCH_INTERVAL_S = 0.1
_BURST_BATCH_INTERVAL_S, _BURST_DURATION_S = 0.005, 1.0
_PAUSE_INTERVAL_S = 0.025
_PARTIAL_LINE_TIMEOUT_S = 1.0
_BAR_SNAPSHOT_INTERVAL_S = 30


@dataclass
class OutputRoute:
    sink: Sink | None = None  # None if the console does not show the stream
    views: list[StreamView] = field(default_factory=list)  # the first writes the rank's log
    redirect_file: int | None = None  # torchrun's --redirects or --tee


class OutputPipe:
    def __init__(
        self,
        route: OutputRoute,
        on_data: Callable[[bytes], None],
        on_marker: Callable[[Marker], None],
        on_blocked: Callable[[], None],
    ) -> None:
        self.route = route
        self.reader, self.writer = os.pipe()
        self.is_open = True  # until every process has closed its write end
        self._on_data, self._on_marker, self._on_blocked = on_data, on_marker, on_blocked
        self._loop = asyncio.get_running_loop()
        self._is_started = self._is_paused = False
        self._flush_timer: asyncio.TimerHandle | None = None
        self._line_shown_at = time.monotonic()
        self._burst_ends_at = 0.0  # until then, the rank may fill the pipe within a batch interval
        os.set_blocking(self.reader, False)
        with suppress(OSError):
            fcntl.fcntl(self.writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def start_reading(self) -> None:
        self._is_started = True
        self._listen()

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def discard_pending(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.reader, _PIPE_BYTES)

    def read_pending(self) -> None:
        """Read once despite back pressure, unless the sink holds `STOPPING_BUFFER_BYTES`."""
        sink = self.route.sink
        if not isinstance(sink, FileSink) or sink.pending_bytes < STOPPING_BUFFER_BYTES:
            self._read()

    def drain(self) -> None:
        """Forward all that has been written. Afterwards, `is_open` says if more can follow."""
        self.close_writer()
        unread_bytes = self._count_unread_bytes() if self.is_open else 0
        while (count := self._read()) and unread_bytes > 0:
            unread_bytes -= count
        if self.is_open:
            self._end_line()

    def hide(self) -> None:
        self.read_pending()
        self._end_line()
        self.route.sink, self.route.views = None, self.route.views[:1]

    def close(self) -> None:
        if self.reader < 0:
            return
        self._stop_reading()
        self.close_writer()
        os.close(self.reader)
        self.reader = -1
        if self.route.redirect_file is not None:
            os.close(self.route.redirect_file)

    def _listen(self) -> None:
        if self.is_open:
            self._loop.add_reader(self.reader, self._on_readable)

    def _on_readable(self, is_polled: bool = False) -> None:
        if not self.is_open:
            return
        self._is_paused = self._is_sink_full()
        if self._is_paused:
            # A full pipe is at least half used, because two writes share a page if they fit.
            if self._count_unread_bytes() >= fcntl.fcntl(self.reader, fcntl.F_GETPIPE_SZ) // 4:
                self._on_blocked()
            self._poll_later(_PAUSE_INTERVAL_S)
        elif 0 < self._read() < _SMALL_READ_BYTES:
            # Batch small reads: a wake-up per line would dominate the agent's CPU time.
            is_burst = time.monotonic() < self._burst_ends_at
            self._poll_later(_BURST_BATCH_INTERVAL_S if is_burst else _BATCH_INTERVAL_S)
        elif is_polled:
            self._listen()

    def _is_sink_full(self) -> bool:
        """A paused pipe resumes only below half of the buffer, so that no rank is starved."""
        sink = self.route.sink
        if not isinstance(sink, FileSink):
            return False
        return sink.pending_bytes >= sink.buffer_bytes // (2 if self._is_paused else 1)

    def _poll_later(self, interval_s: float) -> None:
        """Poll at the next multiple of `interval_s`, so that all ranks share one wake-up."""
        self._loop.remove_reader(self.reader)
        when = (self._loop.time() // interval_s + 1) * interval_s
        self._loop.call_at(when, self._on_readable, True)

    def _count_unread_bytes(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self.reader, termios.FIONREAD, bytes(4)))[0])

    def _read(self) -> int:
        if not (self._is_started and self.is_open):
            return 0
        try:
            data = os.read(self.reader, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        if len(data) >= _PIPE_BYTES // 4:
            self._burst_ends_at = time.monotonic() + _BURST_DURATION_S
        if data:
            self._forward(data)
        else:
            self._stop_reading()
        return len(data)

    def _forward(self, data: bytes) -> None:
        self._on_data(data)
        for view in self.route.views:
            view.feed(data)
        if data.endswith(b"\n"):
            self._line_shown_at = time.monotonic()
        elif b"\r" in data and time.monotonic() - self._line_shown_at > _BAR_SNAPSHOT_INTERVAL_S:
            self._line_shown_at = time.monotonic()
            for view in self.route.views:
                view.show_bar_snapshot()
            self._on_marker("bar")
        if b"\n" in data or len(data) >= _SMALL_READ_BYTES:
            self._cancel_flush()
        if self._flush_timer is None and any(view.has_partial_line for view in self.route.views):
            self._flush_timer = self._loop.call_later(_PARTIAL_LINE_TIMEOUT_S, self._flush_partial)

    def _flush_partial(self) -> None:
        """Flush a prompt or a progress bar, but not a line whose end is still in the pipe."""
        if self._is_paused:
            self._flush_timer = self._loop.call_later(_PARTIAL_LINE_TIMEOUT_S, self._flush_partial)
            return
        expired_timer = self._flush_timer
        self._read()
        if self._flush_timer is expired_timer:
            self._flush_timer = None
            for view in self.route.views:
                view.flush_partial_line()

    def _cancel_flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None

    def _end_line(self) -> None:
        self._cancel_flush()
        for view in self.route.views:
            view.flush_partial_line()
        if self._is_started:
            self._on_marker("end")

    def _stop_reading(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self.reader)
            self._end_line()
