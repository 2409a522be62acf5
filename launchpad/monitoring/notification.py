"""Builds and rate-limits notifications. Pure functions of the run's events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launchpad.diagnosis.formatting import format_diagnosis
from launchpad.diagnosis.result import Diagnosis
from launchpad.record.run_directory import Event
from launchpad.text import strip_control_codes
from launchpad.units import format_ranks

_BURST_SIZE = 3
_INITIAL_BACKOFF_S = 120
_MAX_BACKOFF_S = 3600
_RATE_WINDOW_S = 86400
_MAX_BODY_CHARS = 1800  # Discord's limit is 2,000
_MAX_EVIDENCE_LINES = 3


@dataclass(frozen=True)
class Notification:
    title: str
    body: str
    kind: str  # one of apprise's types: info, success, warning or failure


def may_send(sent_at: Sequence[float], now: float) -> bool:
    """After the first few notifications in 24 hours, the interval doubles, up to one hour."""
    recent = [timestamp for timestamp in sent_at if now - timestamp < _RATE_WINDOW_S]
    if len(recent) < _BURST_SIZE:
        return True
    backoff_s: int = min(_INITIAL_BACKOFF_S * 2 ** (len(recent) - _BURST_SIZE), _MAX_BACKOFF_S)
    return now - max(recent) >= backoff_s


def is_notifiable(event: Event) -> bool:
    return event["type"] == "decision" or bool(event.get("diagnosis"))


def build_notification(script_name: str, footer: str, events: Sequence[Event]) -> Notification:
    """Combine all pending events into one notification: failures, decisions, a stall, the end."""
    failures = {
        e["attempt"]: Diagnosis.from_json(e["diagnosis"]) for e in events if e.get("diagnosis")
    }
    last, lines = events[-1], []
    if last["type"] == "run-ended":
        headline = last["state"]
        kind = {"succeeded": "success", "failed": "failure"}.get(last["state"], "info")
        lines += [f"Why: {last['reason']}"] if last["reason"] else []
    elif last["type"] == "stall":
        headline, kind = "is stalled", "warning"
        lines.append(f"{last['text']}. It has made no progress since, and has not been restarted.")
    else:
        is_restart = last.get("action") == "restart"
        headline, kind = "restarts" if is_restart else "has a failure", "warning"
        lines += [f"Restarting: {last['reason']}"] if is_restart else []
    if failures:
        attempt, diagnosis = list(failures.items())[-1]
        if headline not in ("succeeded", "cancelled", "is stalled"):
            blamed = f" on {format_ranks(diagnosis.ranks)}" if diagnosis.ranks else ""
            headline += f": {diagnosis.cause}{blamed}"
        if len(failures) > 1:
            causes = Counter(failure.cause for failure in failures.values()).most_common()
            cause_counts = ", ".join(f"{cause} x{count}" for cause, count in causes)
            lines.append(f"{len(failures)} failures since the last message: {cause_counts}")
        evidence = diagnosis.evidence[:_MAX_EVIDENCE_LINES]
        abridged = replace(diagnosis, traceback=None, explanation="", evidence=evidence)
        lines += [f"Attempt {attempt} failed:", format_diagnosis(abridged)]
    text = "\n".join(lines)
    text = text if len(text) <= _MAX_BODY_CHARS else f"{text[:_MAX_BODY_CHARS]}..."
    return Notification(
        strip_control_codes(f"{script_name} {headline}"),
        strip_control_codes(f"{text}\n{footer}".strip()),
        kind,
    )
