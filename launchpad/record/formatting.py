"""Formats a report as text, for `launchpad status` and `launchpad report`."""

import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence

from launchpad.diagnosis.formatting import format_diagnosis
from launchpad.diagnosis.result import Diagnosis
from launchpad.record.commands import format_report_command
from launchpad.record.goodput_formatting import (
    format_count,
    format_goodput_table,
    format_interval_advice,
    format_span,
)
from launchpad.record.rank_groups import describe_group, get_live_status, group_ranks
from launchpad.record.report import Report
from launchpad.units import format_duration, format_ranks, format_size

_MAX_RANK_LINES = 16
_MAX_DETAILED_ATTEMPTS = 10
_MAX_MESSAGES_SHOWN = 5
_MAX_NAMES_SHOWN = 8


def format_status(report: Report) -> str:
    lines = list(_format_heading(report))
    if report["attempts"]:
        lines.append(f"  {_format_attempt_summary(report['attempts'][-1])}")
    if live := get_live_status(report):
        top_command = format_report_command("top", report)
        lines += (f"    {line}" for line in _format_rank_groups(live, top_command))
        if live.get("stall"):
            lines.append(f"  stalled: {live['stall']}")
        if standby := report["attempts"][-1]["standby"]:
            lines.append(f"  standby: {_format_standby(standby)}")
    return "\n".join(lines)


def format_report(report: Report) -> str:
    lines = [
        *_format_heading(report),
        *(f"  {line}" for line in _format_code(report.get("code") or {})),
    ]
    if earlier_attempts := report["attempts"][:-_MAX_DETAILED_ATTEMPTS]:
        lines += ["", *map(_format_attempt_summary, earlier_attempts)]
    for attempt in report["attempts"][-_MAX_DETAILED_ATTEMPTS:]:
        lines += [
            "",
            _format_attempt_summary(attempt),
            *(f"  {line}" for line in format_attempt_details(attempt)),
        ]
    lines += ["", *format_goodput_table(report["goodput"])]
    if report["goodput"]["share"] is not None:
        lines += ["", "checkpoint interval:"]
        for sentence in format_interval_advice(report["goodput"]["checkpoint_interval"]):
            lines += textwrap.wrap(sentence, 100, initial_indent="  ", subsequent_indent="  ")
    failures = [attempt["diagnosis"] for attempt in report["attempts"] if attempt["diagnosis"]]
    if failures:
        lines += ["", "The last failure:", format_diagnosis(Diagnosis.from_json(failures[-1]))]
    return "\n".join(lines)


def _format_heading(report: Report) -> Iterator[str]:
    preposition = "for" if report["state"] in ("queued", "running") else "after"
    yield f"run {report['id']}: {report['state']} {preposition} {format_span(report['seconds'])}"
    if report["reason"]:
        yield f"  why: {report['reason']}"
    yield f"  command: {report['command']}"
    yield f"  directory: {report['folder']}"
    if scheduler := report.get("scheduler"):
        yield f"  {scheduler['name']}: {scheduler['summary']}"
    if report["state"] == "running" and report["pid"]:
        yield f"  launchpad: pid {report['pid']} on {report['host']}"
    if checkpoint := report["checkpoint"]:
        age = format_duration(max(time.time() - checkpoint["time"], 0))
        description = _format_checkpoint(checkpoint["path"], checkpoint["step"])
        yield f"  checkpoint: {description}, {age} ago"


def _format_code(code: Report) -> Iterator[str]:
    if code.get("git_commit"):
        yield f"git: {code['git_commit']}, {'dirty' if code['git_dirty'] else 'clean'}"
    if code.get("archive"):
        size = f"{format_count(code['file_count'], 'file')}, {format_size(code['size_bytes'])}"
        yield f"code snapshot: {code['archive']} ({size})"
    if code.get("exceeded_limit"):
        yield f"the code snapshot is partial: the project has more than {code['exceeded_limit']}"
    if code.get("withheld"):
        yield f"files withheld: {format_names(code['withheld'])}"
    if code.get("changes"):
        yield f"changed before the last resume: {format_changes(code['changes'])}"


def format_changes(changes: Mapping[str, str]) -> str:
    """`changes` maps the name of a file to `modified`, `deleted` or `added`."""
    names = sorted(changes, key=lambda name: (not name.endswith(".py"), name))
    return format_names([f"{name} ({changes[name]})" for name in names])


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + f" and {omitted_count} more" * (omitted_count > 0)


def _format_checkpoint(path: str, step: int | None) -> str:
    return path if step is None else f"{path} (step {step})"


def _format_attempt_summary(attempt: Report) -> str:
    if attempt["cause"]:
        blamed = f" on {format_ranks(attempt['ranks'])}" if attempt["ranks"] else ""
        outcome = f"{attempt['cause']}{blamed}"
    elif attempt["rejection"]:
        outcome = "rejected"
    else:
        outcome = "no failure" if attempt["ended"] else "no end recorded yet"
    if attempt["ended"]:
        outcome += f", after {format_duration(attempt['ended'] - attempt['started'])}"
    return f"attempt {attempt['number']}: {outcome}"


def format_attempt_details(attempt: Report) -> Iterator[str]:
    start = "from standby" if attempt["from_standby"] else "cold"
    if attempt["first_step"]:
        start += f", first step after {format_duration(attempt['first_step'] - attempt['started'])}"
    yield f"started {start}"
    code_changes = attempt.get("code_changes") or {}
    if changes := code_changes.get("restored"):
        yield f"ran the code snapshot, and not these later changes: {format_changes(changes)}"
    if changes := code_changes.get("not_restored"):
        yield f"changed since the code snapshot, and not restored: {format_changes(changes)}"
    if attempt["resumed_from"]:
        verb = "resumed from" if attempt["read_checkpoint"] else "was to resume from"
        yield f"{verb} {_format_checkpoint(attempt['resumed_from'], attempt['resumed_step'])}"
    if attempt["rejection"]:
        yield attempt["rejection"]
    if attempt["steps"]:
        lost_steps = attempt["steps_lost"]
        redone = (
            f", of which {lost_steps} were not saved and are to be redone" if lost_steps else ""
        )
        yield f"{attempt['steps']} optimizer steps{redone}"
    if checkpoint := attempt["checkpoint"]:
        yield f"last saved {_format_checkpoint(checkpoint['path'], checkpoint['step'])}"
    if attempt["peak_ram_bytes"]:
        yield f"host RAM peaked at {format_size(attempt['peak_ram_bytes'])} a rank"
    if attempt["standby"]:
        yield f"standby: {_format_standby(attempt['standby'])}"
    yield from _format_latest_messages("warning", attempt["warnings"])
    yield from _format_latest_messages("stall", attempt["stalls"])
    if decision := attempt["decision"]:
        yield f"{decision['action']}: {decision['reason']}"


def _format_standby(standby: Report) -> str:
    return str(standby["state"]) + (f" ({standby['reason']})" if standby["reason"] else "")


def _format_rank_groups(live: Report, top_command: str) -> Iterator[str]:
    groups = group_ranks(live)
    yield from map(describe_group, groups[:_MAX_RANK_LINES])
    if omitted_count := sum(len(group.ranks) for group in groups[_MAX_RANK_LINES:]):
        yield f"and {omitted_count} more ranks (see `{top_command}`)"


def _format_latest_messages(kind: str, messages: list[Report]) -> Iterator[str]:
    if omitted_count := len(messages[:-_MAX_MESSAGES_SHOWN]):
        yield f"{format_count(omitted_count, f'earlier {kind}')} (see --json)"
    yield from (f"{kind}: {message['text']}" for message in messages[-_MAX_MESSAGES_SHOWN:])
