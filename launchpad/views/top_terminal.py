"""Runs `top`: prints one frame, or refreshes the screen until the run ends or the user quits."""

import io
import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, ScreenContext
from rich.text import Text

from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_report_command
from launchpad.record.report import Report
from launchpad.text import should_use_color, strip_control_codes
from launchpad.views.top_layout import join_lines, render_heading, render_table
from launchpad.views.top_status import build_top_status

_ACTIVE_STATES = ("queued", "running")
_TICK_S = 0.2
_MAX_PLAIN_LINES = 40
_PIPE_COLUMNS = 100
_QUEUED_SLOWDOWN = 12
_BUSY_SHARE = 0.1  # the maximum share of time spent reading the record
_CLEANUP_TIMEOUT_S = 20
_LINE_KEYS = {
    **dict.fromkeys((b"j", b"\x1b[B", b"\x1bOB"), 1),
    **dict.fromkeys((b"k", b"\x1b[A", b"\x1bOA"), -1),
}
_PAGE_KEYS = {b" ": 1, b"\x1b[6~": 1, b"b": -1, b"\x1b[5~": -1}


def show_top(read_report: Callable[[], Report], interval_s: float, *, once: bool) -> None:
    report = read_report()
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(
        force_terminal=is_terminal,
        color_system="standard" if should_use_color(is_terminal) else None,
        width=None if sys.stdout.isatty() else _PIPE_COLUMNS,
    )
    if is_terminal and not once and report["state"] in _ACTIVE_STATES:
        poller = _ReportPoller(read_report, interval_s, report)
        try:
            _Screen(console, poller).run()
        finally:
            poller.close()
        if (report := poller.report)["state"] in _ACTIVE_STATES:
            return
    status = build_top_status(
        report, time.time(), per_rank=_fits_in_rows(report, _MAX_PLAIN_LINES // 2)
    )
    rows, _ = render_table(status["groups"], console.width, _MAX_PLAIN_LINES, 0)
    lines = [*render_heading(status, console), *([Text(), *rows] if rows else [])]
    for line in lines:
        line.rstrip()
    console.print(join_lines(lines, console.width))
    if report["state"] not in _ACTIVE_STATES:  # a command must not be cut or wrapped
        hint = strip_control_codes(f"more: {format_report_command('report', report)}")
        console.print(Text(hint, "dim"), soft_wrap=True)


def _fits_in_rows(report: Report, row_count: int) -> bool:
    return len((report["live"] or {}).get("ranks", ())) <= row_count


class _ReportPoller:
    """Polls the report in a thread, so that keys stay responsive while a cluster is slow."""

    def __init__(
        self, read_report: Callable[[], Report], interval_s: float, report: Report
    ) -> None:
        self.report = report
        self.read_error: str | None = None
        self.exception: Exception | None = None
        self._read_report, self._interval_s = read_report, interval_s
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_reports, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Wait for a read in progress, which may have a pod to delete."""
        self._stop_event.set()
        with suppress(KeyboardInterrupt):
            self._thread.join(_CLEANUP_TIMEOUT_S)

    def _poll_reports(self) -> None:
        wait_s = self._interval_s
        while self.report["state"] in _ACTIVE_STATES and not self._stop_event.wait(wait_s):
            cpu_s = time.thread_time()
            try:
                self.report, self.read_error = self._read_report(), None
            except (LaunchpadError, OSError) as error:
                self.read_error = str(error)
            except Exception as error:
                self.exception = error
                return
            if self.report["state"] == "running" and not self.read_error:
                wait_s = max(self._interval_s, (time.thread_time() - cpu_s) / _BUSY_SHARE)
            else:  # back off: a job may be queued for hours, and each read queries its scheduler
                wait_s = min(wait_s * 1.5, self._interval_s * _QUEUED_SLOWDOWN)


class _Screen:
    def __init__(self, console: Console, poller: _ReportPoller) -> None:
        self._console, self._poller = console, poller
        self._first_index, self._page_size = 0, 1
        self._per_rank_choice: bool | None = None  # None: choose by what fits on the screen
        self._is_per_rank = False
        self._input_fds = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []
        self._signal: int | None = None

    def run(self) -> None:
        def record_signal(signal_number: int, _: object) -> None:
            self._signal = signal_number

        signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGTSTP)
        previous_handlers = [
            signal.signal(signal_number, record_signal) for signal_number in signal_numbers
        ]
        try:
            while True:
                with self._enter_cbreak_mode(), self._console.screen() as screen:
                    self._run_refresh_loop(screen)
                if self._signal != signal.SIGTSTP:
                    break
                self._signal = None
                os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            for signal_number, handler in zip(signal_numbers, previous_handlers, strict=True):
                signal.signal(signal_number, handler)
        if self._poller.exception:
            raise self._poller.exception

    @contextmanager
    def _enter_cbreak_mode(self) -> Iterator[None]:
        modes = {fd: termios.tcgetattr(fd) for fd in self._input_fds}
        try:
            for fd in modes:
                tty.setcbreak(fd)
            yield
        finally:
            for fd, mode in modes.items():
                with suppress(termios.error):
                    termios.tcsetattr(fd, termios.TCSAFLUSH, mode)

    def _run_refresh_loop(self, screen: ScreenContext) -> None:
        poller, drawn_key = self._poller, None
        while not (self._signal or poller.exception) and poller.report["state"] in _ACTIVE_STATES:
            size = os.get_terminal_size(sys.stdout.fileno())  # rich would use a stale COLUMNS
            frame_key = (
                size,
                id(poller.report),
                int(time.monotonic()),
                self._first_index,
                self._per_rank_choice,
            )
            if frame_key != drawn_key:
                drawn_key, self._console.size = frame_key, (size.columns or 80, size.lines or 24)
                screen.update(self._render_frame())
            if select.select(self._input_fds, [], [], _TICK_S)[0]:
                keys = os.read(self._input_fds[0], 1024)
                if not keys or b"q" in keys.lower():
                    return
                self._handle_keys(keys)

    def _handle_keys(self, keys: bytes) -> None:
        moves = sum(keys.count(key) * step for key, step in _LINE_KEYS.items())
        pages = sum(keys.count(key) * step for key, step in _PAGE_KEYS.items())
        self._first_index = max(self._first_index + moves + pages * self._page_size, 0)
        if b"a" in keys:
            self._first_index, self._per_rank_choice = 0, not self._is_per_rank

    def _render_frame(self) -> Text:
        (width, height), report = self._console.size, self._poller.report
        fits = _fits_in_rows(report, height - 12)
        self._is_per_rank = fits if self._per_rank_choice is None else self._per_rank_choice
        status = build_top_status(report, time.time(), per_rank=self._is_per_rank)
        lines = [*render_heading(status, self._console)[: max(height - 6, 1)], Text()]
        self._first_index = max(min(self._first_index, len(status["groups"]) - 1), 0)
        rows, shown_count = render_table(
            status["groups"], width, height - len(lines) - 1, self._first_index
        )
        self._page_size, lines = max(shown_count, 1), lines + rows
        toggle_label = "group ranks" if self._is_per_rank else "all ranks"
        footer = Text(f"q quit   a {toggle_label}   up/down/space scroll", "dim")
        if read_error := self._poller.read_error:
            footer = Text(
                strip_control_codes(f"cannot read the run: {read_error}").partition("\n")[0], "red"
            )
        return join_lines([*lines, *[Text()] * (height - len(lines) - 1), footer], width)
