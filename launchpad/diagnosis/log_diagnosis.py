"""Diagnoses saved logs of any job, with no information other than their text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from launchpad.diagnosis import formatting, log_files, root_cause
from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.lines import split_lines
from launchpad.diagnosis.log_scanner import ErrorCluster, ScanResult, scan_log
from launchpad.diagnosis.result import Diagnosis, redact_line
from launchpad.diagnosis.signature_matcher import ERROR_KINDS, LogEvent

_SUMMARY_RANK = re.compile(rb"\brank *: (\d{1,7}) \(local_rank: (\d{1,7})\)")
_SUMMARY_HOST = re.compile(rb"\bhost *: (\S{1,255})")
_SPAWNED = re.compile(r"Process (\d{1,7}) terminated with")
_TIME = re.compile(r"(\d\d)-?(\d\d)[T _](\d\d:\d\d:\d\d)")
_MAX_LINES_AFTER_WARNING = 3
_MAX_WARNING_DISTANCE = 50  # lines from a warning to the failure that it may explain
_MAX_LINES_BEFORE_EXIT = 20  # that other ranks may print between an error and its exit
_MAX_GRACE_PERIOD_LINES = 300  # that a job may print after a termination notice
_MAX_NAN_DISTANCE = 500  # an earlier NaN is treated as unrelated to the failure
_MAX_EVENTS = 50_000  # over all logs
_MAX_CONTEXTS = 1000


def diagnose_files(paths: Sequence[Path], catalogue: Catalogue) -> Diagnosis:
    """Diagnose `paths` as the logs of a single job."""
    logs = log_files.find_logs(paths)
    names = {path.name for path in logs}

    def scan_file(path: Path) -> ScanResult:
        name = path.name if len(names) == len(logs) else str(path)
        source = "stdin" if path == log_files.STDIN else name
        return scan_log(
            log_files.read_blocks(path),
            catalogue.matcher,
            source,
            log_files.parse_rank_from_path(path),
        )

    return _diagnose_scans(map(scan_file, logs), catalogue)


def diagnose_bytes(log: bytes, catalogue: Catalogue) -> Diagnosis:
    return _diagnose_scans([scan_log([log], catalogue.matcher)], catalogue)


class _JobSummary:
    """Accumulates the scan results of a job's logs, without retaining each result."""

    def __init__(self) -> None:
        self.final_events_per_log: list[list[LogEvent]] = []
        self.nonfatal_events: list[LogEvent] = []
        self.non_finite: LogEvent | None = None
        self.notes: dict[str, None] = {}
        self.last_lines: list[str] = []
        self.world_size = 0
        self.has_trained = False
        self._event_count = self._context_count = 0

    def add_scan(self, scan: ScanResult, catalogue: Catalogue) -> None:
        self.world_size = max(self.world_size, scan.world_size)
        self.last_lines = [line.text for line in split_lines(scan.tail) if line.text.strip()] or (
            self.last_lines
        )
        events = self._select_final_events(scan, catalogue)
        self.has_trained |= scan.last.trained_before if events else scan.has_trained
        if not events:
            nonfatal_events = [
                e for e in scan.last.events if e.cause != "unknown" and e.kind != "last-words"
            ]
            self.nonfatal_events = self.nonfatal_events or nonfatal_events
        is_nan_recent = scan.non_finite and (
            scan.last.events[0].line_number - scan.last_non_finite_line < _MAX_NAN_DISTANCE
        )
        self.non_finite = self.non_finite or (scan.non_finite if is_nan_recent else None)
        if self._event_count > _MAX_EVENTS:
            events = list({(e.cause, e.kind): e for e in reversed(events)}.values())[::-1]
        if self._context_count > _MAX_CONTEXTS:
            events = [
                replace(
                    e, context_before=e.context_before[-600:], context_after=e.context_after[:200]
                )
                for e in events
            ]
        self._event_count += len(events)
        self._context_count += sum(bool(event.context_before) for event in events)
        self.final_events_per_log.append(events)

    def _select_final_events(self, scan: ScanResult, catalogue: Catalogue) -> list[LogEvent]:
        """Return the events from which the job did not recover."""
        last = scan.last
        if last.has_errors and (last.has_exit or not last.has_recovered):
            if last.has_recovered and last.lines_after > 100:
                self.notes["The log continues after this, so the job was started again."] = None
            if scan.last_with_exit and (
                earlier_cause := root_cause.find_root_cause(scan.last_with_exit.events, catalogue)
            ):
                note = f"An earlier attempt failed too ({earlier_cause.event.cause}, at line "
                self.notes[f"{note}{earlier_cause.event.line_number})."] = None
            if scan.previous and _is_same_failure(scan.previous, last, catalogue):
                return scan.previous.events + last.events
            return last.events
        if scan.last_with_exit:
            self.notes["The log continues after this, so the job was started again."] = None
            return scan.last_with_exit.events
        final = scan.trailing_warnings or last
        diverged = sum(event.cause == "non-finite-loss" for event in final.events) > 2
        if final.has_recovered or _count_lines_after(final, scan) > (
            _MAX_WARNING_DISTANCE if diverged else _MAX_LINES_AFTER_WARNING
        ):
            return []
        return [e for e in final.events if e.kind == "warning" or not scan.has_progress]


def _count_lines_after(cluster: ErrorCluster, scan: ScanResult) -> int:
    """Blank lines and separator lines are not counted."""
    lines = scan.tail.splitlines()[-cluster.lines_after :] if cluster.lines_after else []
    unread_count = max(0, cluster.lines_after - 1 - len(lines))
    return unread_count + sum(bool(line.strip(b" \t-=*")) for line in lines)


def _is_same_failure(previous: ErrorCluster, last: ErrorCluster, catalogue: Catalogue) -> bool:
    """Whether two clusters are one failure, despite a few training steps between them."""
    if any(event.cause in ("preempted", "time-limit") for event in previous.events):
        return previous.lines_after < _MAX_GRACE_PERIOD_LINES
    if previous.has_exit or previous.lines_after > _MAX_LINES_BEFORE_EXIT:
        return False
    return root_cause.find_root_cause(last.events, catalogue) is None


def _diagnose_scans(scans: Iterable[ScanResult], catalogue: Catalogue) -> Diagnosis:
    job = _JobSummary()
    for scan in scans:
        job.add_scan(scan, catalogue)
    if not job.last_lines:
        return Diagnosis(
            summary="The log is empty.", fix="Pass the job's output, including stderr."
        )
    events = [
        event
        for log_events in _sort_by_first_error(job.final_events_per_log)
        for event in log_events
    ]
    errors = [event for event in events if event.kind in ERROR_KINDS]

    if printed_diagnoses := [event for event in events if event.kind == "report"]:
        return _parse_printed_diagnosis(printed_diagnoses[-1], job)
    if cause_match := root_cause.find_root_cause(events, catalogue) or _find_likeliest_warning(
        events, errors
    ):
        world_size = max(job.world_size, _infer_world_size(events))
        diagnosis = root_cause.build_diagnosis(
            cause_match, events, catalogue, world_size=world_size, has_trained=job.has_trained
        )
        diagnosis = _attribute_to_rank(diagnosis, cause_match.event, events, catalogue)
    elif errors:
        diagnosis = _diagnose_unknown(errors, job.last_lines, catalogue)
    else:
        note = "The job continued after these lines, so they are not a failure."
        return Diagnosis(
            summary="No failure found.",
            notes=(note,) if job.nonfatal_events else (),
            evidence=root_cause.quote_events(job.nonfatal_events),
        )
    if job.non_finite:
        diagnosis = root_cause.add_non_finite_evidence(diagnosis, job.non_finite.format_quote())
    return replace(diagnosis, notes=(*diagnosis.notes, *list(job.notes)[:2]))


def _parse_printed_diagnosis(heading: LogEvent, job: _JobSummary) -> Diagnosis:
    """Reuse the diagnosis that launchpad printed: it had more evidence than the log contains."""
    following_lines = (line.text for line in split_lines(heading.context_after.lstrip(b"\r\n")))
    diagnosis = formatting.parse_diagnosis(
        heading.cause, [heading.line.text[heading.column :], *following_lines]
    )
    evidence = diagnosis.evidence or (heading.format_quote(),)
    return replace(diagnosis, evidence=evidence, notes=tuple(job.notes)[:2])


def _sort_by_first_error(events_per_log: list[list[LogEvent]]) -> list[list[LogEvent]]:
    """Sort by the time of the first error if every log has one; otherwise keep the order."""
    events_per_log = [log_events for log_events in events_per_log if log_events]
    times = [_get_first_error_time(log_events) for log_events in events_per_log]
    if not all(times):
        return events_per_log
    return [
        log_events
        for _, log_events in sorted(zip(times, events_per_log, strict=True), key=lambda p: p[0])
    ]


def _get_first_error_time(events: Sequence[LogEvent]) -> str:
    time_matches = (
        _TIME.search(e.line.prefix + e.line.text[:80]) for e in events if e.kind in ERROR_KINDS
    )
    return next(("".join(time_match.groups()) for time_match in time_matches if time_match), "")


def _find_likeliest_warning(
    events: Sequence[LogEvent], errors: Sequence[LogEvent]
) -> root_cause.RootCause | None:
    """Fall back to a warning that the job did not recover from, if no error implies a cause."""
    warnings = [e for e in events if e.kind == "warning" and e.cause != "unknown"]
    if errors:
        first = errors[0]
        warnings = [
            e
            for e in warnings
            if e.source != first.source or first.line_number - e.line_number < _MAX_WARNING_DISTANCE
        ]
    else:
        warnings = warnings or [event for event in events[-1:] if event.kind == "last-words"]
    if not warnings:
        return None
    downgraded_errors = [event for event in warnings if event.is_downgraded_error]
    return root_cause.RootCause(
        (downgraded_errors or warnings)[0], "medium" if downgraded_errors and errors else "low"
    )


def _infer_world_size(events: Sequence[LogEvent]) -> int:
    return max((event.line.rank + 1 for event in events if event.line.rank is not None), default=0)


def _parse_summary_entry(event: LogEvent) -> tuple[int, int, str | None, bool] | None:
    """Parse the entry of torchrun's failure summary that ends in the event's exit code.

    Return the global rank, the local rank, the host, and whether torchrun lists the entry as the
    root cause.
    """
    preceding = event.context_before[-600:]
    ranks = _SUMMARY_RANK.findall(preceding)
    if not event.exit or not ranks or "exitcode" not in event.line.text[:20]:
        return None
    hosts = _SUMMARY_HOST.findall(preceding)
    host = hosts[-1].decode(errors="replace") if hosts else None
    return int(ranks[-1][0]), int(ranks[-1][1]), host, b"Root Cause" in preceding[-400:]


def _find_first_exit(events: Sequence[LogEvent], code: int | None) -> tuple[int | None, str | None]:
    exits = [e for e in events if e.exit and code in (None, e.exit.code)]
    entries = [entry for event in exits if (entry := _parse_summary_entry(event))]
    for rank, _, host, _ in sorted(entries, key=lambda entry: not entry[3]):
        return rank, host
    for event in events:
        if spawn_match := _SPAWNED.search(event.line.text):
            return int(spawn_match[1]), None
    first = next((e for e in exits if e.exit and e.exit.rank is not None), None)
    return (first.exit.rank, first.line.host) if first and first.exit else (None, None)


def _attribute_to_rank(
    diagnosis: Diagnosis, event: LogEvent, events: Sequence[LogEvent], catalogue: Catalogue
) -> Diagnosis:
    # A rank that reports a timeout, or exits, was only waiting.
    if event.cause == "collective-timeout":
        return replace(diagnosis, host=None, waiting_rank=event.line.rank)
    exited_rank, host = _find_first_exit(events, event.exit.code if event.exit else None)
    if catalogue[event.cause].whole_job:
        return replace(diagnosis, host=diagnosis.host or host)
    if not event.exit and any(e.kind == "symptom" and e.line.rank is None for e in events):
        exited_rank = None  # torchrun names the first exit it sees, and that may be a peer's
    labelled_ranks = (
        e.line.rank for e in (event, *events) if e.cause == event.cause and not e.exit
    )
    rank = next(
        (r for r in (*diagnosis.ranks, *labelled_ranks, exited_rank) if r is not None),
        None,
    )
    if rank is None:
        return diagnosis
    secondary_ranks = {
        e.line.rank for e in events if e.kind == "symptom" or e.cause == "collective-timeout"
    }
    return replace(
        diagnosis,
        ranks=(rank,),
        host=diagnosis.host or (host if rank == exited_rank else None),
        followers=tuple(sorted(r for r in secondary_ranks if r is not None and r != rank)),
    )


def _diagnose_unknown(
    errors: Sequence[LogEvent], last_lines: list[str], catalogue: Catalogue
) -> Diagnosis:
    cause = catalogue["unknown"]
    informative_events = [
        event for event in errors if event.signature or event.exit or event.is_exception
    ]
    lost_peer = any(event.kind == "symptom" for event in errors)
    # A rank that loses a peer raises or aborts, so any other exit is the peer's own.
    primary_errors = [e for e in errors if not lost_peer or (e.exit and e.exit.code not in (1, -6))]
    rank, host = _find_first_exit(primary_errors, None)
    note = "Ranks here lost a peer that ended first, and this log does not contain the cause."
    return Diagnosis(
        cause="unknown",
        ranks=() if rank is None else (rank,),
        confidence="low",
        summary=cause.title,
        evidence=root_cause.quote_events(informative_events)
        or tuple(redact_line(line)[:200] for line in last_lines[-3:]),
        fix=cause.fix,
        host=host,
        notes=(note,) if lost_peer else (),
    )
