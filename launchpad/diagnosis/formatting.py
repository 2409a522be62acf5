"""Formats a Diagnosis as one screen of plain text, and parses that format from a log."""

import re
import textwrap
from collections.abc import Iterable

from launchpad.diagnosis.frames import collapse_library_frames
from launchpad.diagnosis.result import Diagnosis
from launchpad.units import format_ranks

_WIDTH = 100
_LABEL_WIDTH = 10
_MAX_TRACEBACK_LINES = 24
_MAX_EVIDENCE_LINES = 8
_WHERE = re.compile(r"(?:ranks? ([\d, -]+)(?:and \d+ more)?)? ?(?:on ([^\s;]+))? ?(?:at (.+))?")
_CONFIDENCE_SUFFIXES = {"low": " (a guess)", "medium": " (likely)"}


def format_heading(cause: str) -> str:
    """Return the first line's prefix. `diagnose` searches for it in launchpad's own output."""
    return f"{'Cause:':<{_LABEL_WIDTH}}{cause}"


def format_diagnosis(diagnosis: Diagnosis) -> str:
    rows = []
    if diagnosis.cause is None:
        rows.append(diagnosis.summary)
    else:
        confidence_suffix = (
            ""
            if diagnosis.cause == "unknown"
            else _CONFIDENCE_SUFFIXES.get(diagnosis.confidence, "")
        )
        rows.append(format_heading(diagnosis.cause) + confidence_suffix)
        rows += _format_paragraphs("What:", [_truncate_line(diagnosis.summary)])
    rows += _format_paragraphs("Where:", [_format_location(diagnosis)])
    rows += _format_paragraphs("Why:", [*diagnosis.notes, diagnosis.explanation])
    stack = _shorten_traceback(diagnosis.traceback or "")
    evidence = [line for line in diagnosis.evidence if not any(line in row for row in stack)]
    rows += _add_label("Evidence:", evidence[:_MAX_EVIDENCE_LINES])
    rows += _add_label("Stack:", stack)
    if diagnosis.followers:
        rows += _format_paragraphs(
            "Others:", [f"{format_ranks(diagnosis.followers)} ended because of this."]
        )
    rows += _format_paragraphs("Fix:", [diagnosis.fix])
    return "\n".join(rows)


def parse_diagnosis(cause: str, rows: Iterable[str]) -> Diagnosis:
    """Parse the output of `format_diagnosis`; `rows` starts at its heading."""
    parts: dict[str, list[str]] = {}
    lines: list[str] = []
    for row in rows:
        label = row[:_LABEL_WIDTH].strip()
        if not row or (label and ("Fix:" in parts or not label.endswith(":"))):
            break
        lines = parts.setdefault(label, []) if label else lines
        lines.append(row[_LABEL_WIDTH:])
    text = {label: " ".join(lines) for label, lines in parts.items()}
    location_match = _WHERE.match(re.sub(r"rank \d+ waited at .*", "", text.get("Where:", "")))
    spans, host, location = location_match.groups() if location_match else (None, None, None)
    bounds = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", spans or "")[:8]
    confidences = (
        name for name, suffix in _CONFIDENCE_SUFFIXES.items() if suffix in text.get("Cause:", "")
    )
    return Diagnosis(
        cause=cause,
        ranks=tuple(n for low, high in bounds for n in range(int(low), int(high or low) + 1)),
        confidence="low" if cause == "unknown" else next(confidences, "high"),
        summary=text.get("What:", ""),
        evidence=tuple(parts.get("Evidence:", ())),
        fix=text.get("Fix:", ""),
        host=host,
        place=location,
        traceback="\n".join(parts.get("Stack:", ())) or None,
        explanation=text.get("Why:", ""),
    )


def _format_location(diagnosis: Diagnosis) -> str:
    culprit = format_ranks(diagnosis.ranks) if diagnosis.ranks else ""
    culprit = f"{culprit} on {diagnosis.host}".strip() if diagnosis.host else culprit
    if not diagnosis.place:
        return culprit
    if diagnosis.waiting_rank is None:
        return f"{culprit} at {diagnosis.place}".strip()
    return f"{culprit}; rank {diagnosis.waiting_rank} waited at {diagnosis.place}".lstrip("; ")


def _shorten_traceback(traceback: str) -> list[str]:
    lines = [_truncate_line(line) for line in traceback.splitlines() if line.strip(" ^~")]
    if len(lines) > _MAX_TRACEBACK_LINES // 2:
        lines = collapse_library_frames(lines)
    if len(lines) <= _MAX_TRACEBACK_LINES:
        return lines
    head, tail = _MAX_TRACEBACK_LINES // 3, _MAX_TRACEBACK_LINES * 2 // 3
    return [*lines[:head], f"  ... {len(lines) - head - tail} more lines ...", *lines[-tail:]]


def _truncate_line(line: str) -> str:
    return line if len(line) <= 3 * _WIDTH else f"{line[: 3 * _WIDTH]}..."


def _format_paragraphs(label: str, paragraphs: Iterable[str]) -> list[str]:
    # Never break an option or a path, so that it can be copied.
    wrapper = textwrap.TextWrapper(
        _WIDTH - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False
    )
    return _add_label(label, [line for text in paragraphs for line in wrapper.wrap(text)])


def _add_label(label: str, lines: Iterable[str]) -> list[str]:
    return [f"{'' if n else label:<{_LABEL_WIDTH}}{line}" for n, line in enumerate(lines)]
