"""Builds the report that `status`, `top` and `report` display from a run's events."""

import time
from typing import Any

from launchpad.record.goodput import compute_goodput
from launchpad.record.lineage import Lineage
from launchpad.record.run_directory import Event, RunDirectory

Report = dict[str, Any]

SUPERVISOR_LOST_REASON = "launchpad was killed, or its host went down, before the run ended"
_CODE_KEYS = (
    *("project", "git_commit", "git_dirty", "archive", "file_count", "size_bytes"),
    *("withheld", "exceeded_limit", "changes"),
)


def build_report(run_directory: RunDirectory) -> Report:
    is_live = run_directory.is_live()  # first: the run may end between the two reads
    builder = _ReportBuilder(run_directory)
    for event in run_directory.read_events():
        builder.apply_event(event)
    report, live = builder.report, run_directory.read_live_status()
    if report["state"] == "running":
        builder.apply_live_status(live.get("attempt"), live.get("time", 0), live.get("progress"))
    if report["state"] == "running" and not is_live:
        report.update(state="failed", reason=SUPERVISOR_LOST_REASON, ended=builder.last_seen_at)
        report["history"].append(
            [builder.last_seen_at, "queued"]
        )  # applies if the scheduler reports a requeue
    report["live"] = live
    return override_state(report, report["state"], report["reason"])


def override_state(report: Report, state: str, reason: str | None) -> Report:
    """Return the report with `state`, and with the fields that depend on it recomputed.

    Schedulers use this when they know a later state, which a dead node could not record.
    """
    now = time.time()
    ended = None if state in ("queued", "running") else report["ended"] or report["submitted"]
    since = report["submitted"] if state == "queued" else report["started"]
    seconds = max((ended or now) - (since or now), 0)
    live = report["live"] if state == "running" else None
    report = report | {
        "state": state,
        "reason": reason,
        "ended": ended,
        "seconds": seconds,
        "live": live,
    }
    return report | {"goodput": compute_goodput(report, now)}


def count_restarts(report: Report) -> int:
    return sum(
        (attempt["decision"] or {}).get("action") == "restart" for attempt in report["attempts"]
    )


class _ReportBuilder:
    """Accumulates a report by applying events in order."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.report: Report = {
            "id": run_directory.id,
            "folder": str(run_directory.path),
            "state": "running",
            **dict.fromkeys(("reason", "exit_code", "command", "host", "pid", "started", "ended")),
            **dict.fromkeys(("python", "version", "submitted", "checkpoint", "scheduler")),
            "code": None,
            "checks": [],
            "submissions": [],
            "history": [],  # the times of transitions to running, queued or stopped
            "attempts": [],
        }
        self.last_seen_at = 0.0  # the supervisor's last recorded activity
        self._attempt: Report | None = None  # set while the supervisor that started it is alive
        self._code_changes: Report | None = None
        self._lineage = Lineage()
        self._may_ignore_checkpoint = False

    def apply_event(self, event: Event) -> None:
        kind, report = event["type"], self.report
        if kind == "last-seen":
            self.apply_live_status(event["attempt"], event["seen"], event["progress"])
            return
        if kind in ("run-started", "run-resumed", "submitted", "run-ended"):
            self._apply_to_run(event)
        elif kind == "code-snapshot":
            report["code"] = _select_keys(event, *_CODE_KEYS)
        elif kind == "code-changed":  # it precedes the start of its attempt
            self._code_changes = _select_keys(event, "restored", "not_restored")
        elif kind == "checks":
            report["checks"] = event["findings"]
        elif kind == "attempt-started":
            self._attempt = _build_attempt(event) | {"code_changes": self._code_changes}
            self._code_changes = None
            report["attempts"].append(self._attempt)
            self._lineage.record_origin(report["attempts"])
        elif report["attempts"]:
            self._apply_to_attempt(report["attempts"][-1], event)
        self._update_last_seen(event["time"])

    def apply_live_status(
        self, attempt: int | None, timestamp: float, progress: Report | None
    ) -> None:
        """Apply live.json, which is newer than the last event and has the attempt's progress."""
        self._update_last_seen(timestamp)
        if self._attempt and self._attempt["number"] == attempt and not self._attempt["progress"]:
            self._attempt["progress"] = progress

    def _update_last_seen(self, timestamp: float) -> None:
        self.last_seen_at = max(self.last_seen_at, timestamp)
        if self._attempt and not self._attempt["ended"]:
            self._attempt["seen"] = self.last_seen_at

    def _apply_to_run(self, event: Event) -> None:
        kind, report, history = event["type"], self.report, self.report["history"]
        was_killed = bool(history) and history[-1][1] == "running" and kind != "run-ended"
        if was_killed:
            is_manual = kind == "submitted" or event.get("by_hand")
            history.append([self.last_seen_at, "stopped" if is_manual else "queued"])
        self._attempt = None
        if kind == "submitted":
            report.update(command=event.get("command") or report["command"], state="queued")
            report.update(reason=None, exit_code=None, ended=None, submitted=event["time"])
            report["submissions"].append(event["time"])
            report["code"] = _select_keys(event["code"], *_CODE_KEYS) if event.get("code") else None
        elif kind != "run-ended":
            report.update(_select_keys(event, "host", "pid", "python", "version"))
            if not report["submitted"] or not report["command"]:
                report["command"] = event.get("command")
            report.update(state="running", reason=None, exit_code=None, ended=None)
            report["started"] = report["started"] or event["time"]
            self._may_ignore_checkpoint = event.get("spec", {}).get("restart_from_scratch", False)
        elif event.get("state") == "queued":
            report.update(state="queued", reason=event.get("reason"), submitted=event["time"])
        else:
            report.update(_select_keys(event, "state", "reason", "exit_code"), ended=event["time"])
        has_ended = report["state"] not in ("queued", "running")
        history.append([event["time"], "stopped" if has_ended else report["state"]])

    def _apply_to_attempt(self, attempt: Report, event: Event) -> None:
        kind = event["type"]
        if kind == "checkpoint":
            self._lineage.record_save(attempt, event)
            self.report["checkpoint"] = attempt["checkpoint"] = _select_keys(
                event, "path", "step", "time"
            )
        elif kind == "first-step":
            attempt["first_step"] = event["time"]
            if self._may_ignore_checkpoint and not attempt["read_checkpoint"]:
                attempt["origin"] = None
        elif kind == "checkpoint-resumed":
            attempt.update(resumed_from=event["path"], resumed_step=event.get("step"))
            attempt["read_checkpoint"] = True
            self._lineage.record_origin(self.report["attempts"])
        elif kind == "ranks-started":
            attempt["world_size"] = event.get("world_size") or len(event["pids"])
        elif kind == "progress":
            attempt["progress"] = {
                k: event[k] for k in event if k not in ("type", "time", "attempt")
            }
        elif kind == "standby":
            attempt["standby"] = _select_keys(event, "state", "reason", "imports")
        elif kind == "stall":
            stall = _select_keys(event, "time", "cause", "ranks", "place", "text", "stacks")
            attempt["stalls"].append(stall)
        elif kind == "warning":
            attempt["warnings"].append(_select_keys(event, "time", "topic", "ranks", "text"))
        elif kind == "decision":
            attempt["decision"] = _select_keys(event, "action", "reason")
        elif kind == "attempt-ended":
            self._end_attempt(attempt, event)

    def _end_attempt(self, attempt: Report, event: Event) -> None:
        diagnosis = event.get("diagnosis") or {}
        attempt.update(_select_keys(event, "diagnosis", "rejection", "steps", "steps_lost"))
        attempt.update(_select_keys(event, "peak_ram_bytes"))
        attempt.update(cause=diagnosis.get("cause"), ranks=diagnosis.get("ranks", []))
        self._update_last_seen(event["time"])
        # The next supervisor ends the attempt of one that was killed, perhaps days later.
        attempt["ended"] = attempt["seen"]


def _build_attempt(event: Event) -> Report:
    return {
        "number": event["attempt"],
        "started": event["time"],
        "seen": event["time"],
        **_select_keys(event, "from_standby", "resumed_from", "resumed_step", "world_size"),
        **_select_keys(event, "job", "continued"),
        **dict.fromkeys(("cause", "diagnosis", "decision", "ended", "first_step", "standby")),
        **dict.fromkeys(("steps", "steps_lost", "peak_ram_bytes", "checkpoint")),
        **dict.fromkeys(("progress", "origin", "saved_until", "rejection")),
        "read_checkpoint": False,
        "saves": 0,
        "save_s": 0.0,
        "ranks": [],
        "stalls": [],
        "warnings": [],
    }


def _select_keys(event: Event, *keys: str) -> Report:
    return {key: event.get(key) for key in keys}
