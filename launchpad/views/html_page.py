"""Renders a run as a self-contained HTML page. All text is redacted, and then escaped."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from launchpad import __version__
from launchpad.diagnosis.frames import collapse_library_frames
from launchpad.errors import LaunchpadError
from launchpad.record import goodput_formatting
from launchpad.record.formatting import format_attempt_details
from launchpad.record.goodput import build_timeline
from launchpad.record.report import Report, count_restarts
from launchpad.redaction import get_redactor
from launchpad.templating import get_builtin_template
from launchpad.text import strip_control_codes
from launchpad.units import format_ranks
from launchpad.views import charts
from launchpad.views.stack_tree import build_stack_tree

_MAX_ATTEMPTS = 200
_MAX_RANK_STACKS, _MAX_OTHER_STACKS = 12, 6
_MAX_LINES, _MAX_LINE_CHARS = 60, 600


def write_page(path: Path, report: Report, get_details: Callable[[], dict[str, Any]]) -> None:
    if (
        path.suffix.lower() not in (".html", ".htm")
        and os.path.isfile(path)
        and not path.is_symlink()
    ):
        raise LaunchpadError(
            f"{path} exists, and is not a page", fix="pass another path, such as report.html"
        )
    try:
        details = get_details()
    except LaunchpadError as error:
        details = {"memory": [], "attempts": [], "problem": str(error)}
    page = render_page(report, details).encode(errors="replace")
    try:
        if str(path) == "-":
            sys.stdout.buffer.write(page)
        else:
            path.write_bytes(page)
    except OSError as error:
        raise LaunchpadError(
            f"cannot write {path}: {error.strerror}", fix="pass a path in a writable directory"
        ) from None


def render_page(report: Report, details: dict[str, Any]) -> str:
    now, attempts = time.time(), report["attempts"]
    details_by_attempt = {
        attempt_details["number"]: attempt_details for attempt_details in details["attempts"]
    }
    shown_attempts = [
        attempt
        | {"facts": list(format_attempt_details(attempt))}
        | details_by_attempt.get(attempt["number"], {})
        for age, attempt in enumerate(reversed(attempts))
        if age < _MAX_ATTEMPTS or attempt["number"] in details_by_attempt
    ]
    redactor = get_redactor().extend_with([report["command"], report["reason"], shown_attempts])
    redactor.add_fingerprints(details.get("fingerprints", ()))

    def finalize_value(value: object) -> object:
        return (
            _truncate_text(strip_control_codes(redactor.redact_text(value)))
            if type(value) is str
            else value
        )

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(get_builtin_template("report")),
        autoescape=True,
        finalize=finalize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        span=goodput_formatting.format_span,
        count=goodput_formatting.format_count,
        ranks=format_ranks,
        utc=_format_utc,
    )
    environment.filters.update(folded=_collapse_traceback, forest=_build_stack_trees)
    return environment.get_template("page.html.j2").render(
        report=report,
        restarts=count_restarts(report),
        attempts=shown_attempts,
        last_failed=next(
            (attempt["number"] for attempt in shown_attempts if attempt["cause"]), None
        ),
        causes=_summarize_causes(attempts),
        problem=details.get("problem"),
        formatting=goodput_formatting,
        charts=charts,
        now=now,
        version=__version__,
        **_build_charts(report, details, now),
    )


def _build_charts(report: Report, details: dict[str, Any], now: float) -> dict[str, Any]:
    if not (spans := build_timeline(report, now)):
        return {}
    axis = charts.TimeAxis(spans)
    memory = {
        title: charts.build_memory_chart(
            [history[key] for history in details["memory"] if history.get(key)], axis
        )
        for key, title in (("ram", "Host RAM per rank"), ("gpu", "GPU memory per rank"))
    }
    return {
        "rows": charts.build_timeline_rows(spans, report["attempts"], axis),
        "ticks": charts.build_time_ticks(axis),
        "has_shortened": axis.has_shortened,
        "memory": {title: chart for title, chart in memory.items() if chart},
    }


def _summarize_causes(attempts: list[Report]) -> list[dict[str, Any]]:
    attempts_by_cause = defaultdict(list)
    for attempt in attempts:
        if attempt["cause"]:
            attempts_by_cause[attempt["cause"]].append(attempt)
    return [
        {
            "cause": cause,
            "times": len(failed),
            "ranks": {rank for attempt in failed for rank in attempt["ranks"]},
            "last": failed[-1]["number"],
        }
        for cause, failed in sorted(attempts_by_cause.items(), key=lambda item: -len(item[1]))
    ]


def _build_stack_trees(merged: dict[str, Any]) -> dict[str, Any]:
    trees: dict[str, Any] = {"left_out": merged["stacks_left_out"]}
    for role in ("rank", "thread", "child"):
        stacks = [stack for stack in merged["stacks"] if stack["of"] == role]
        max_count = _MAX_RANK_STACKS if role == "rank" else _MAX_OTHER_STACKS
        trees[role] = build_stack_tree(stacks[:max_count], merged["suspects"])
        trees["left_out"] += len(stacks[max_count:])
    return trees


def _collapse_traceback(traceback: str) -> str:
    lines = [line for line in traceback.splitlines() if line.strip(" ^~")]
    return "\n".join(collapse_library_frames(lines) if len(lines) > _MAX_LINES // 3 else lines)


def _truncate_text(text: str) -> str:
    """Call this only after redaction: a truncated secret would not be detected."""
    if len(text) <= _MAX_LINE_CHARS:
        return text
    lines = text.split("\n")
    if (omitted_count := len(lines) - _MAX_LINES) > 1:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = [f"... {omitted_count} more lines ..."]
    return "\n".join(
        line if len(line) <= _MAX_LINE_CHARS else f"{line[:_MAX_LINE_CHARS]}..." for line in lines
    )


def _format_utc(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(timestamp))
