"""Runs the leader's metrics server and notifier. Their libraries are imported only if enabled."""

import asyncio
from collections.abc import Sequence

from launchpad.errors import LaunchpadError
from launchpad.job_environment import RunResult
from launchpad.record.run_directory import Event
from launchpad.spec.job import JobSpec
from launchpad.spec.script import get_script_argument
from launchpad.supervisor.runtime.run_reporter import RunReporter
lazy from launchpad.monitoring.metrics import RunCollector
lazy from launchpad.monitoring.metrics_server import MetricsServer
lazy from launchpad.monitoring.notification_sender import NotificationSender
lazy from launchpad.monitoring.notifier import Notifier

_POLL_INTERVAL_S = 1.0


class Monitors:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._sender: NotificationSender | None = None
        self._server: MetricsServer | None = None
        self._notifier: Notifier | None = None
        self._warning: str | None = None
        self._poll_task: asyncio.Task[None] | None = None

    def prepare(self, is_requeued: bool) -> None:
        """Validate the URLs and bind the metrics port, raising before the job starts.

        For a requeued job, a port that is in use is only a warning.
        """
        spec = self._spec
        if spec.notify:
            self._sender = NotificationSender(spec.notify)
        if spec.metrics_port is not None:
            try:
                self._server = MetricsServer(spec.metrics_host, spec.metrics_port)
            except LaunchpadError as error:
                if not is_requeued:
                    raise
                self._warning = f"{error}; training goes on without them"

    def start(
        self, reporter: RunReporter, previous_events: Sequence[Event], notifies: bool
    ) -> None:
        spec = self._spec
        if self._warning:
            reporter.warn("metrics", (), self._warning)
        if self._server:
            self._server.serve(RunCollector(reporter.run_directory))
            reporter.record("metrics-served", url=self._server.url)
            reporter.log(f"metrics at {self._server.url}")
        if self._sender and notifies:
            self._notifier = Notifier(
                self._sender,
                reporter.writer,
                get_script_argument(spec),
                previous_events,
                spec.notify,
                reporter.log,
            )
            reporter.listeners.append(self._notifier.handle_event)
            self._poll_task = asyncio.ensure_future(self._poll_notifier(self._notifier, reporter))

    async def _poll_notifier(self, notifier: Notifier, reporter: RunReporter) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            with reporter.console.suppress_errors("notifications"):
                notifier.send_due(self._spec.idle_timeout)

    def notify_result(self, reporter: RunReporter, result: RunResult) -> None:
        if self._notifier:
            with reporter.console.suppress_errors("notifications"):
                self._notifier.send_final(result.state, result.reason)

    def wait_for_delivery(self) -> None:
        """Wait a few seconds at most for the pending notifications."""
        if self._notifier:
            self._notifier.wait_for_deliveries()
