"""Diagnoses a supervised attempt, using its exit codes, timestamps, exceptions and memory usage."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from launchpad.diagnosis import frames, root_cause, stacks
from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.evidence import AttemptEvidence, MemoryUse, RankExit, TerminationReason
from launchpad.diagnosis.exits import SIGNAL_CAUSES, describe_exit
from launchpad.diagnosis.lines import decode_line, split_lines
from launchpad.diagnosis.load_errors import attribute_load_error
from launchpad.diagnosis.log_scanner import ScanResult, scan_log
from launchpad.diagnosis.result import Diagnosis, redact_line
from launchpad.diagnosis.signature_matcher import ERROR_KINDS, LogEvent
from launchpad.units import format_ranks, format_size

_TAIL_BYTES = 64 << 10
# Only the supervisor may report these causes: matched in a rank's output, they could allow
# unlimited restarts.
_SUPERVISOR_ONLY_CAUSES = ("preempted", "time-limit", "hangup", "killed")
# With one of these termination reasons, all rank failures are secondary.
_OVERRIDING_CAUSES = ("preempted", "time-limit", "node-lost", "host-oom", "killed")
_FATAL = re.compile(
    rb"\[Rank \d+\] Watchdog caught collective operation timeout: Work"
    rb"|detected by watchdog at work"
    rb"|To avoid (?:data|this) inconsistency, we are taking the entire process down"
    # nccl2's "Operation timed out" is also logged for an exception that the script can catch.
    rb"|\[TC\].*(?:flight recorder dump before aborting|Aborting process on rank \d+)"
)
_LOST_PEER = "The rank lost its connection to another"
_MAX_LINE_CHARS = 2000
_MAX_NAMES = 12


def aborts_on_timeout(environment: Mapping[str, str]) -> bool:
    """Whether torch aborts a rank after a `find_fatal_line` match, as it does by default."""

    def get_setting(name: str, default: str) -> str:
        return environment.get(f"TORCH_{name}", environment.get(name, default))

    tears_down = get_setting("NCCL_ASYNC_ERROR_HANDLING", "1") in ("1", "3")
    return tears_down and get_setting("NCCL_BLOCKING_WAIT", "0") == "0"


def find_fatal_line(chunk: bytes) -> str | None:
    """Return the line after which torch's NCCL watchdog is certain to abort its rank, if any."""
    if b"ProcessGroupNCCL.cpp:" not in chunk:
        return None
    for line in chunk.splitlines():
        if b"ProcessGroupNCCL.cpp:" in line and _FATAL.search(line):
            return decode_line(line[-1000:])
    return None


def diagnose_attempt(evidence: AttemptEvidence, catalogue: Catalogue) -> Diagnosis:
    if evidence.termination_reason and evidence.termination_reason.cause in _OVERRIDING_CAUSES:
        return _diagnose_termination(evidence.termination_reason, evidence, catalogue)
    if evidence.received_sighup:
        return _build_diagnosis(catalogue, "hangup", evidence=("launchpad received SIGHUP",))
    if evidence.torchrun_exit_code is not None and evidence.torchrun_exit_code < 0:
        return _diagnose_torchrun_exit(evidence, catalogue)

    failed = sorted(
        (rank_exit for rank_exit in evidence.ranks if rank_exit.exception or rank_exit.exit_code),
        key=lambda rank_exit: (rank_exit.failed_at is None, rank_exit.failed_at, rank_exit.rank),
    )
    secondary: list[tuple[RankExit, Diagnosis]] = []
    for rank_exit in _order_by_likelihood(failed, catalogue):
        diagnosis = _diagnose_rank(rank_exit, evidence, catalogue)
        if not _is_secondary_failure(diagnosis):
            rank_exit = _find_originating_rank(rank_exit, evidence)
            secondary_ranks = tuple(
                other.rank for other in evidence.ranks if _is_secondary_exit(other, rank_exit)
            )
            return replace(
                diagnosis, ranks=(rank_exit.rank,), host=rank_exit.host, followers=secondary_ranks
            )
        secondary.append((rank_exit, diagnosis))

    if evidence.termination_reason:
        return _diagnose_termination(evidence.termination_reason, evidence, catalogue)
    if not failed and evidence.torchrun_exit_code:
        return _diagnose_torchrun_exit(evidence, catalogue)
    return _diagnose_across_ranks(secondary, evidence, catalogue)


def _find_originating_rank(rank_exit: RankExit, evidence: AttemptEvidence) -> RankExit:
    """Return the rank where the error originated: a library may re-raise it on all ranks."""
    ranks = rank_exit.exception.details.get("raised_on", ()) if rank_exit.exception else ()
    return next(
        (candidate for candidate in (rank_exit, *evidence.ranks) if candidate.rank in ranks),
        rank_exit,
    )


def _order_by_likelihood(failed: Sequence[RankExit], catalogue: Catalogue) -> Iterator[RankExit]:
    """Yield ranks that only lost a peer last, so that their logs seldom need scanning."""
    disconnected = []
    for rank_exit in failed:
        message = rank_exit.exception.message[:_MAX_LINE_CHARS] if rank_exit.exception else ""
        if any(
            e.kind == "symptom"
            for e in _scan_output(message.encode(errors="replace"), catalogue)[1]
        ):
            disconnected.append(rank_exit)
        else:
            yield rank_exit
    yield from disconnected


def is_lost_peer(diagnosis: Diagnosis) -> bool:
    """Whether the root cause may be on a rank whose exit has not been observed yet."""
    return diagnosis.summary == _LOST_PEER


def _is_secondary_failure(diagnosis: Diagnosis) -> bool:
    timeout_causes = ("collective-timeout", "collective-mismatch", "comms-init-hang")
    return diagnosis.cause in timeout_causes or is_lost_peer(diagnosis)


def _is_secondary_exit(other: RankExit, first: RankExit) -> bool:
    return other is not first and other.exit_code != 0


def _build_diagnosis(catalogue: Catalogue, cause: str, **fields: Any) -> Diagnosis:
    entry = catalogue[cause]
    return replace(
        Diagnosis(cause, summary=entry.title, fix=entry.fix, explanation=entry.explanation),
        **fields,
    )


def _scan_output(text: bytes, catalogue: Catalogue) -> tuple[ScanResult, list[LogEvent]]:
    """Return the scan result, and the events from which the process did not recover."""
    scan_result = scan_log([text[-_TAIL_BYTES:]], catalogue.matcher)
    events = []
    for event in () if scan_result.last.has_recovered else scan_result.last.events:
        if event.cause == "node-lost":
            events.append(replace(event, kind="symptom", cause="unknown"))
        elif (
            event.cause not in _SUPERVISOR_ONLY_CAUSES and event.kind != "report" and not event.exit
        ):
            events.append(event)
    return scan_result, events


def _diagnose_rank(
    rank_exit: RankExit, evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    if rank_exit.exit_code == -signal.SIGKILL and not rank_exit.exception:
        return _diagnose_sigkill(f"rank {rank_exit.rank}", evidence.memory, catalogue)
    scan_result, log_events = _scan_output(rank_exit.log_tail, catalogue)
    if rank_exit.exception:
        diagnosis = _diagnose_exception(rank_exit, log_events, evidence, catalogue)
        diagnosis = attribute_load_error(diagnosis, rank_exit.exception, evidence, catalogue)
    else:
        diagnosis = _diagnose_exit(rank_exit, log_events, evidence, catalogue)

    memory = evidence.memory
    if memory and diagnosis.cause in ("dataloader-worker-died", "host-oom"):
        if memory.oom_kills:
            oom = _diagnose_sigkill(f"a process of rank {rank_exit.rank}", memory, catalogue)
            return replace(oom, place=diagnosis.place, traceback=diagnosis.traceback)
        if diagnosis.cause == "host-oom":
            diagnosis = replace(
                diagnosis, evidence=(*diagnosis.evidence, *_format_memory_evidence(memory))
            )
    details = rank_exit.exception.details if rank_exit.exception else {}
    diagnosis = _add_exception_details(diagnosis, details)
    if names := details.get("non_finite"):
        return root_cause.add_non_finite_evidence(diagnosis, f"not finite: {_format_names(names)}")
    if scan_result.non_finite:
        return root_cause.add_non_finite_evidence(diagnosis, scan_result.non_finite.format_quote())
    return diagnosis


def _diagnose_exception(
    rank_exit: RankExit, log_events: list[LogEvent], evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    """Diagnose from the exception. The log may only refine one that implies no cause itself."""
    assert rank_exit.exception
    exception = rank_exit.exception
    traceback_events = _scan_output(exception.traceback.encode(errors="replace"), catalogue)[1]
    cause_match = root_cause.find_root_cause(traceback_events, catalogue)
    is_unexplained = any(
        e.kind == "symptom" or (e.kind == "noise" and e.is_exception) for e in traceback_events
    )
    headline = f"{exception.type}: {exception.message.strip()}".splitlines()[0].rstrip(": ")
    headline = redact_line(headline[:_MAX_LINE_CHARS])[:300]

    if cause_match.event.cause == "user-error" if cause_match else not is_unexplained:
        diagnosis = _build_diagnosis(
            catalogue, "user-error", summary=headline, evidence=(headline,)
        )
    else:
        relevant_causes = tuple(catalogue.causes)
        if cause_match:
            cause = catalogue[cause_match.event.cause]
            relevant_causes = (cause.id, *cause.follows, *cause.explained_by)
        events = [
            e for e in log_events if e.cause in relevant_causes and e.cause != "user-error"
        ] + traceback_events
        if cause_match := root_cause.find_root_cause(events, catalogue):
            diagnosis = _describe_root_cause(cause_match, events, evidence, catalogue)
        else:
            diagnosis = _diagnose_unknown(traceback_events, catalogue, headline)
    traceback = "\n".join(
        line[:_MAX_LINE_CHARS] for line in _truncate_middle(exception.traceback.splitlines())
    )
    return replace(diagnosis, place=exception.location, traceback=traceback)


def _truncate_middle(lines: list[str], lines_per_end: int = 150) -> list[str]:
    return (
        lines
        if len(lines) <= 2 * lines_per_end
        else [*lines[:lines_per_end], "...", *lines[-lines_per_end:]]
    )


def _diagnose_exit(
    rank_exit: RankExit, log_events: list[LogEvent], evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    code = rank_exit.exit_code or 0
    exit_description = f"rank {rank_exit.rank} {describe_exit(code)}"
    if code < 0:  # an exception that was printed did not end this process
        log_events = [event for event in log_events if event.kind != "exception"]
        if -code not in SIGNAL_CAUSES or -code == signal.SIGHUP:
            return _build_diagnosis(catalogue, "killed", evidence=(exit_description,))
    cause_match = root_cause.find_root_cause(log_events, catalogue)
    crash_stack = next(filter(None, map(stacks.get_crash_stack, reversed(log_events))), [])
    has_lost_peer = any(event.kind == "symptom" for event in log_events)
    nan_warnings = [e for e in log_events if e.kind == "warning" and e.cause == "non-finite-loss"]

    if cause_match and not (has_lost_peer and cause_match.confidence != "high"):
        diagnosis = _describe_root_cause(cause_match, log_events, evidence, catalogue)
        if diagnosis.cause == "native-crash":
            diagnosis = replace(diagnosis, confidence="high")
    elif has_lost_peer:
        diagnosis = _diagnose_unknown(log_events, catalogue, exit_description)
    elif code < 0:
        cause = SIGNAL_CAUSES[-code][0]
        diagnosis = _build_diagnosis(
            catalogue, cause, confidence="high" if "crash" in cause else "low"
        )
    elif nan_warnings:
        diagnosis = _describe_root_cause(
            root_cause.RootCause(nan_warnings[0], "medium"), log_events, evidence, catalogue
        )
    else:
        summary = f"The script {describe_exit(code)}"
        diagnosis = _build_diagnosis(
            catalogue, "user-error", summary=summary, evidence=_get_last_lines(rank_exit.log_tail)
        )
    location = diagnosis.place or frames.find_user_location(crash_stack)
    return replace(
        diagnosis,
        evidence=(exit_description, *diagnosis.evidence),
        place=location,
        traceback=diagnosis.traceback or "\n".join(crash_stack) or None,
        exit_code=code if location is None and code > 0 else None,
    )


def _describe_root_cause(
    cause_match: root_cause.RootCause,
    events: list[LogEvent],
    evidence: AttemptEvidence,
    catalogue: Catalogue,
) -> Diagnosis:
    world_size = max((rank_exit.rank + 1 for rank_exit in evidence.ranks), default=0)
    if (
        root_cause.is_connection_refused(cause_match.event)
        and len({rank_exit.host for rank_exit in evidence.ranks}) == 1
    ):
        # On a single host the address cannot be wrong, so the peer has exited.
        return _diagnose_unknown([cause_match.event], catalogue, _LOST_PEER)
    diagnosis = root_cause.build_diagnosis(
        cause_match, events, catalogue, world_size=world_size, has_trained=evidence.has_trained
    )
    # The policy does not count a suspected hang, but here torch itself timed out.
    if diagnosis.is_low_confidence and _is_secondary_failure(diagnosis):
        return replace(diagnosis, confidence="medium")
    return diagnosis


def _diagnose_unknown(events: Sequence[LogEvent], catalogue: Catalogue, summary: str) -> Diagnosis:
    has_lost_peer = any(event.kind == "symptom" for event in events)
    return _build_diagnosis(
        catalogue,
        "unknown",
        confidence="low",
        summary=_LOST_PEER if has_lost_peer else summary,
        evidence=root_cause.quote_events(
            [e for e in events if e.kind in ERROR_KINDS and e.signature]
        ),
    )


def _diagnose_sigkill(
    process_name: str, memory: MemoryUse | None, catalogue: Catalogue
) -> Diagnosis:
    description = f"{process_name} was ended by SIGKILL"
    if memory is None or memory.oom_kills is None:
        note = "The kernel's count of out-of-memory kills cannot be read here."
        lines = (description, *(_format_memory_evidence(memory) if memory else ()))
        return _build_diagnosis(
            catalogue, "host-oom", confidence="low", evidence=lines, notes=(note,)
        )
    if not memory.oom_kills:
        return _build_diagnosis(
            catalogue, "killed", evidence=(description, "the kernel counted no OOM kill")
        )
    lines = (f"{description}, and the kernel counted an OOM kill", *_format_memory_evidence(memory))
    return _build_diagnosis(catalogue, "host-oom", evidence=lines)


def _format_memory_evidence(memory: MemoryUse) -> tuple[str, ...]:
    lines = [f"host RAM limit: {format_size(memory.limit_bytes)} ({memory.limit_source})"]
    if memory.peak_bytes:
        rank, peak_bytes = max(memory.peak_bytes.items(), key=lambda pair: pair[1])
        total = format_size(sum(memory.peak_bytes.values()))
        lines.append(f"last seen: {format_size(peak_bytes)} in rank {rank}, {total} in all ranks")
    return (*lines, memory.forecast) if memory.forecast else tuple(lines)


def _add_exception_details(diagnosis: Diagnosis, details: Mapping[str, Any]) -> Diagnosis:
    if (names := details.get("unused_parameters")) and diagnosis.cause == "unused-parameters":
        formatted_names = _format_names(names, details.get("unused_count"))
        diagnosis = replace(diagnosis, notes=(f"Without a gradient: {formatted_names}.",))
    evidence_lines = []
    if gpu := details.get("gpu_memory"):
        allocated, reserved, total = (
            format_size(gpu[key]) for key in ("allocated", "reserved", "total")
        )
        evidence_lines.append(
            f"GPU {gpu['device']} has {total}: {allocated} in tensors, {reserved} held by torch"
        )
    for disk in details.get("disks", ()):
        free, total = format_size(disk["free"]), format_size(disk["total"])
        evidence_lines.append(f"{disk['path']} has {free} free of {total}")
    if limit := details.get("open_files_limit"):
        evidence_lines.append(f"the limit on open files (ulimit -n) is {limit}")
    return (
        replace(diagnosis, evidence=(*diagnosis.evidence, *evidence_lines))
        if evidence_lines
        else diagnosis
    )


def _format_names(names: Sequence[str], count: int | None = None) -> str:
    shown_names = names[:_MAX_NAMES]
    omitted_count = (count or len(names)) - len(shown_names)
    return ", ".join(shown_names) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _diagnose_termination(
    termination: TerminationReason, evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    return _build_diagnosis(
        catalogue,
        termination.cause,
        ranks=termination.ranks,
        confidence="low" if termination.is_suspected else "high",
        summary=termination.summary,
        evidence=termination.evidence,
        place=termination.location,
        host=termination.host or _get_common_host(termination.ranks, evidence),
    )


def _get_common_host(ranks: Sequence[int], evidence: AttemptEvidence) -> str | None:
    rank_set = set(ranks)
    hosts = {rank_exit.host for rank_exit in evidence.ranks if rank_exit.rank in rank_set}
    return hosts.pop() if len(hosts) == 1 else None


def _diagnose_torchrun_exit(evidence: AttemptEvidence, catalogue: Catalogue) -> Diagnosis:
    code = evidence.torchrun_exit_code or 0
    name = "the command" if evidence.is_wrapped else "torchrun"
    if code == -signal.SIGKILL or (evidence.is_wrapped and code == 128 + signal.SIGKILL):
        return _diagnose_sigkill(name, evidence.memory, catalogue)
    exit_description = f"{name} {describe_exit(code)}"
    if code < 0 or b"death signal" in evidence.torchrun_log:
        has_crashed = SIGNAL_CAUSES.get(-code, ("",))[0] == "native-crash"
        lines = (exit_description, *_get_last_lines(evidence.torchrun_log, 1))
        return _build_diagnosis(
            catalogue, "native-crash" if has_crashed else "killed", evidence=lines
        )
    events = _scan_output(evidence.torchrun_log, catalogue)[1]
    if cause_match := root_cause.find_root_cause(events, catalogue):
        diagnosis = _describe_root_cause(cause_match, events, evidence, catalogue)
        return replace(diagnosis, ranks=(), evidence=(exit_description, *diagnosis.evidence))
    if evidence.is_wrapped:
        fields = {
            "summary": exit_description.capitalize(),
            "evidence": _get_last_lines(evidence.torchrun_log),
        }
        return _build_diagnosis(catalogue, "user-error", exit_code=code, **fields)
    lines = (exit_description, *_get_last_lines(evidence.torchrun_log))
    return _build_diagnosis(catalogue, "unknown", confidence="low", evidence=lines)


def _diagnose_across_ranks(
    secondary: Sequence[tuple[RankExit, Diagnosis]], evidence: AttemptEvidence, catalogue: Catalogue
) -> Diagnosis:
    """Diagnose from all ranks' logs together, when each rank only timed out or lost a peer."""
    events = [
        replace(event, line=replace(event.line, rank=rank_exit.rank, host=rank_exit.host))
        for rank_exit in evidence.ranks
        for event in _scan_output(_get_rank_output(rank_exit), catalogue)[1]
        if event.kind != "exception"
    ]
    first, rank_diagnosis = secondary[0] if secondary else (None, Diagnosis())
    if cause_match := root_cause.find_root_cause(events, catalogue):
        diagnosis = _describe_root_cause(cause_match, events, evidence, catalogue)
        rank_diagnosis = next(
            (d for rank_exit, d in secondary if rank_exit.rank == cause_match.event.line.rank),
            rank_diagnosis,
        )
        ranks = diagnosis.ranks
        if (
            not ranks
            and not _is_secondary_failure(diagnosis)
            and cause_match.event.line.rank is not None
        ):
            ranks = (cause_match.event.line.rank,)
        host = _get_common_host(ranks, evidence)
        waiting_rank = (
            cause_match.event.line.rank
            if ranks and cause_match.event.line.rank not in ranks
            else None
        )
        return replace(
            diagnosis,
            ranks=ranks,
            host=host,
            place=rank_diagnosis.place,
            traceback=rank_diagnosis.traceback,
            waiting_rank=waiting_rank,
        )

    finished_ranks = tuple(
        rank_exit.rank for rank_exit in evidence.ranks if rank_exit.exit_code == 0
    )
    if first and finished_ranks:
        return _build_diagnosis(
            catalogue,
            "collective-mismatch",
            ranks=finished_ranks,
            host=_get_common_host(finished_ranks, evidence),
            summary=f"{format_ranks(finished_ranks)} finished "
            f"while rank {first.rank} still needed it",
            evidence=rank_diagnosis.evidence,
            place=rank_diagnosis.place,
            traceback=rank_diagnosis.traceback,
            followers=tuple(rank_exit.rank for rank_exit, _ in secondary),
            waiting_rank=first.rank,
        )
    if first:
        return replace(rank_diagnosis, host=first.host)
    return _build_diagnosis(
        catalogue, "unknown", confidence="low", evidence=_get_last_lines(evidence.torchrun_log)
    )


def _get_rank_output(rank_exit: RankExit) -> bytes:
    traceback = (
        rank_exit.exception.traceback.encode(errors="replace") if rank_exit.exception else b""
    )
    return rank_exit.log_tail[-_TAIL_BYTES // 2 :] + b"\n" + traceback


def _get_last_lines(log: bytes, count: int = 3) -> tuple[str, ...]:
    return tuple(
        [redact_line(line.text)[:200] for line in split_lines(log[-2000:]) if line.text][-count:]
    )
