"""The messages that a check yields, the result that they combine into, and their formatting."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from launchpad.redaction import redact_text
from launchpad.text import strip_control_codes

Status = Literal["ok", "skip", "warn", "fail"]
_STATUSES_BY_SEVERITY: tuple[Status, ...] = ("ok", "skip", "warn", "fail")


class CheckMessage(NamedTuple):
    status: Status
    text: str
    fix: str = ""
    evidence: tuple[str, ...] = ()


CheckMessages = Iterator[CheckMessage]


def report_ok(message: str) -> CheckMessage:
    return CheckMessage("ok", message)


def report_skip(reason: str) -> CheckMessage:
    return CheckMessage("skip", reason)


def report_problem(
    message: str, *, fix: str, certain: bool = False, evidence: Iterable[str] = ()
) -> CheckMessage:
    """`message` states what was found and what is required. Only `certain` prevents a launch."""
    return CheckMessage("fail" if certain else "warn", message, fix, tuple(evidence))


class CheckResult(NamedTuple):
    id: str
    status: Status
    messages: tuple[CheckMessage, ...]

    @classmethod
    def from_messages(cls, check_id: str, messages: Iterable[CheckMessage]) -> CheckResult:
        """The most severe message sets the status, so a check may always end with `report_ok`."""
        by_severity = sorted(
            map(_sanitize_message, messages),
            key=lambda message: -_STATUSES_BY_SEVERITY.index(message.status),
        )
        problems = [message for message in by_severity if message.status in ("warn", "fail")]
        return cls(check_id, by_severity[0].status, tuple(problems or by_severity[:1]))

    @property
    def text(self) -> str:
        return "; ".join(message.text for message in self.messages)

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "status": self.status,
            "message": self.text,
            "evidence": [line for message in self.messages for line in message.evidence],
            "fix": "; ".join(message.fix for message in self.messages if message.fix) or None,
        }


def format_message_lines(message: CheckMessage) -> list[str]:
    """Return the message text, followed by the lines to indent below it."""
    return [message.text, *message.evidence, *([f"fix: {message.fix}"] if message.fix else [])]


def format_result_table(results: list[CheckResult]) -> str:
    """Format one row per message. Problems come last, so that they stay on the screen."""
    id_width = max(len(result.id) for result in results)
    rows = [
        f"{message.status:4}  {result.id:{id_width}}  "
        + f"\n{'':{id_width + 8}}".join(format_message_lines(message))
        for result in sorted(results, key=lambda result: _STATUSES_BY_SEVERITY.index(result.status))
        for message in result.messages
    ]
    statuses = [result.status for result in results]
    labels = ("passed", "skipped", "warned", "failed")
    counts = (
        f"{statuses.count(status)} {label}"
        for status, label in zip(_STATUSES_BY_SEVERITY, labels, strict=True)
    )
    return "\n".join([*rows, ", ".join(counts)])


def sanitize_line(text: str) -> str:
    """Redact and escape a path, a variable or another program's output as one printable line."""
    encodable = text.encode(errors="backslashreplace").decode()
    return strip_control_codes(redact_text(encodable.replace("\r", "\\r").replace("\n", "\\n")))


def _sanitize_message(message: CheckMessage) -> CheckMessage:
    evidence = tuple(map(sanitize_line, message.evidence))
    return CheckMessage(
        message.status, sanitize_line(message.text), sanitize_line(message.fix), evidence
    )
