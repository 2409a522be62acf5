"""Converts a run's events to notifications as they occur."""

import os
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from launchpad.monitoring.notification import build_notification, is_notifiable, may_send
from launchpad.monitoring.notification_sender import NotificationSender
from launchpad.record.commands import format_run_command
from launchpad.record.run_directory import Event
from launchpad.record.writer import RunWriter
from launchpad.redaction import get_redactor, redact_data

EXIT_TIMEOUT_S = 4


class Notifier:
    """Restores its state from the run's events, so the rate limit also holds across requeues."""

    def __init__(
        self,
        sender: NotificationSender,
        writer: RunWriter,
        script: str,
        earlier_events: Sequence[Event],
        urls: Collection[str],
        log: Callable[[str], None],
    ) -> None:
        get_redactor().add_values(urls)
        self._sender, self._writer, self._run_directory = sender, writer, writer.run_directory
        self._script_name, self._log = os.path.basename(script), log
        self._pending_events: list[Event] = []
        self._sent_at: list[float] = []
        self._stall: Event | None = None
        self._logged_errors: set[str] = set()
        for event in earlier_events:
            self.handle_event(event)

    def handle_event(self, event: Event) -> None:
        kind = event["type"]
        # A manual start: the user knows the earlier events.
        if kind == "submitted" or event.get("by_hand"):
            self._pending_events, self._sent_at = [], []
        elif kind == "notified":
            self._pending_events = []
            self._sent_at.append(event["time"])
        elif is_notifiable(event):
            self._pending_events.append(event)
        if kind in ("stall", "attempt-started", "attempt-ended"):
            self._stall = event if kind == "stall" else None

    def send_due(self, stall_delay_s: float) -> None:
        """Send pending events. A stall must persist for `stall_delay_s`: many are transient."""
        self._log_errors(self._sender.collect_errors())
        now = time.time()
        if not may_send(self._sent_at, now):
            return
        if self._stall and now - self._stall["time"] >= stall_delay_s:
            stall, self._stall = self._stall, None
            if self._run_directory.read_live_status().get("stall"):
                self._pending_events.append(stall)
        # A decision to stop is sent together with the end of the run, which follows immediately.
        if self._pending_events and self._pending_events[-1].get("action") != "stop":
            self._send_pending(now)

    def send_final(self, state: str, reason: str | None) -> None:
        """Always notify of the end of a run. A requeue is not an end, and is rate-limited."""
        if state != "queued":
            self._pending_events.append({"type": "run-ended", "state": state, "reason": reason})
            self._send_pending(time.time())
        elif self._pending_events and may_send(self._sent_at, time.time()):
            self._send_pending(time.time())

    def wait_for_deliveries(self) -> None:
        self._log_errors(self._sender.collect_errors(EXIT_TIMEOUT_S))

    def _send_pending(self, now: float) -> None:
        events, self._pending_events = self._pending_events, []
        self._sent_at.append(now)
        footer = f"On {socket.gethostname()}: {format_run_command('report', self._run_directory)}"
        script_name, events = redact_data(
            (self._script_name, events)
        )  # before a secret can be wrapped or cut
        self._sender.send(build_notification(script_name, footer, events))
        self._writer.record("notified")

    def _log_errors(self, errors: Iterable[str]) -> None:
        for error in errors:
            if error not in self._logged_errors:
                self._logged_errors.add(error)
                self._log(f"warning: {error}")
