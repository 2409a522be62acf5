"""Agrees with the other ranks on the step of a requested save, without adding a collective.

On a request, each rank proposes the first step whose end it has not passed, and blocks at the end
of that step until the leader has chosen the highest proposal. No rank can therefore miss the agreed
step.
"""

from __future__ import annotations

import _thread
import time
from typing import Any

from .save_reporter import SaveReporter


class StepAgreement:
    def __init__(self, reporter: SaveReporter) -> None:
        self._reporter = reporter
        self._lock = _thread.allocate_lock()
        self._call_count = 0
        self._last_step: int | None = None
        self._pending_request: int | None = None
        self._agreed_step: int | None = None
        reporter.probe.register_handler("checkpoint-request", self._propose_step)

    def _propose_step(self, message: dict[str, Any]) -> None:
        with self._lock:
            self._pending_request = message["request"]
            step = 0 if self._last_step is None else self._last_step + 1
            call_count = self._call_count
        self._reporter.send("offer", request=message["request"], call=call_count, step=step)

    def begin_call(self) -> None:
        with self._lock:
            self._call_count += 1
            self._last_step = self._pending_request = self._agreed_step = None

    def is_save_due(self, step: int) -> bool:
        """Return whether to save now. The training thread calls it at the end of each step."""
        with self._lock:
            if step == self._last_step:  # gradients are accumulating
                return False
            self._last_step = step
            request, self._pending_request = self._pending_request, None
        if request is not None:
            while self._poll_agreed_step(request).get("waiting"):
                time.sleep(0.005)
        is_due = self._agreed_step is not None and step >= self._agreed_step
        if is_due:
            self._agreed_step = None
        return is_due

    def _poll_agreed_step(self, request: int) -> dict[str, Any]:
        reply = self._reporter.call_agent("agreed", request=request)
        if reply.get("step") is not None:
            self._agreed_step = reply["step"]
        return reply
