"""Selects the root cause among the log events of one failure, and builds its Diagnosis."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launchpad.diagnosis import collective_timeouts, frames, stacks
from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.result import Diagnosis
from launchpad.diagnosis.signature_matcher import TRACEBACK_HEADER, LogEvent

_DEFINITIVE_KINDS = ("fatal", "proof")
_LOCAL_IPC_ERROR = re.compile(r"BrokenPipe|ConnectionRe(?:set|fused)|EOFError|queue\.Empty")
_REFUSED = re.compile(r"Connection refused|Software caused connection abort")
_VALUE_ERROR = re.compile(r"(?:Assertion|Value|ZeroDivision|LinAlg)Error")
_UNUSED = re.compile(r"Parameter(s| indices) which did not receive grad for rank \d+: *(.+)")
_POSSIBLE_NAN_CONSEQUENCES = (
    "unused-parameters",
    "device-assert",
    "collective-timeout",
    "collective-mismatch",
    "user-error",
    "unknown",
)
_MAX_EVIDENCE_LINES = 4
_MAX_EXCEPTIONS = 24


@dataclass(frozen=True)
class RootCause:
    """The event that is taken as the root cause, and the confidence in that choice."""

    event: LogEvent
    confidence: str


def find_root_cause(events: Sequence[LogEvent], catalogue: Catalogue) -> RootCause | None:
    """Return None if `events` contains only warnings and secondary errors."""
    candidates = _list_candidates(events)
    unexplained = [
        event
        for index, event in enumerate(candidates)
        if not any(
            _is_explanation(other, event, n < index, catalogue)
            for n, other in enumerate(candidates)
        )
    ] or candidates
    if not unexplained:
        return None
    if definitive := next(
        (event for event in unexplained if event.kind in _DEFINITIVE_KINDS), None
    ):
        return RootCause(definitive, "high")
    first = unexplained[0]
    if first.kind == "exception":
        nans = (
            e for e in events if e.cause == "non-finite-loss" and e.line_number < first.line_number
        )
        if _VALUE_ERROR.search(first.line.text) and (nan := next(nans, None)):
            return RootCause(nan, "medium")
        return RootCause(first, "high" if stacks.get_traceback(first) else "medium")
    for warning in (event for event in events if event.kind == "warning"):
        if warning.cause == first.cause:
            return RootCause(first, "medium")
        if warning.is_downgraded_error and warning.cause in catalogue[first.cause].explained_by:
            return RootCause(warning, "medium")
    corroborated = len({e.signature for e in events if e.cause == first.cause and e.signature}) > 1
    is_likely = corroborated or first.cause == "user-error" or len(unexplained) < len(candidates)
    return RootCause(first, "medium" if is_likely else "low")


def _list_candidates(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the first possible root cause for each combination of cause and strength."""
    first_exit = next((event.exit for event in events if event.exit), None)
    # An exception ends a process with code 1, so it is not why one got SIGKILL or SIGBUS.
    was_killed = first_exit is not None and first_exit.code in (-9, -7)
    candidates: dict[tuple[str, bool], LogEvent] = {}
    failing_processes: set[str] = set()  # their later exceptions may only wrap an earlier error
    lost_peer = False
    exception_count = 0
    for event in _insert_unmatched_exceptions(events):
        if event.kind == "exception":
            if (
                was_killed
                or ("user-error", False) in candidates
                or exception_count > _MAX_EXCEPTIONS
            ):
                continue
            exception_count += 1
            is_wrapper = event.line.process_label in failing_processes and stacks.is_chained(event)
            if is_wrapper or _is_secondary_exception(event, events):
                continue
        if event.kind in ("symptom", "hint") or (event.kind == "noise" and event.is_exception):
            failing_processes.add(event.line.process_label)
        lost_peer = lost_peer or event.kind == "symptom"
        if lost_peer and (event.cause, event.kind) == ("native-crash", "hint"):
            continue  # an uncaught C++ exception aborts the process
        if is_connection_refused(event) and any(cause != event.cause for cause, _ in candidates):
            continue  # after torchrun's own restart, ranks connect to the ports of dead ranks
        if event.kind in (*_DEFINITIVE_KINDS, "hint", "exception"):
            candidates.setdefault((event.cause, event.kind in _DEFINITIVE_KINDS), event)
    return list(candidates.values())


def is_connection_refused(event: LogEvent) -> bool:
    """Whether a peer's address refused the connection: it is wrong, or the peer has exited."""
    return event.cause == "network-interface" and bool(_REFUSED.search(event.line.text))


def _insert_unmatched_exceptions(events: Sequence[LogEvent]) -> Iterator[LogEvent]:
    """Add exceptions that the scan, which matches by name, misses: `BackendCompilerFailed`."""
    for index, event in enumerate(events):
        yield event
        if TRACEBACK_HEADER not in event.line.text or not (
            match := stacks.find_exception_below(event)
        ):
            continue
        text, frame_lines = match
        if not any(e.line.text[:60] == text[:60] for e in events[index : index + 200]):
            before = "\n".join([event.line.text, *frame_lines]).encode()
            line = replace(event.line, text=text, process_label="")
            yield replace(
                event,
                kind="exception",
                cause="user-error",
                line=line,
                column=0,
                is_exception=True,
                context_before=before,
                context_after=b"",
                line_number=event.line_number + len(frame_lines) + 1,
            )


def _is_secondary_exception(event: LogEvent, events: Sequence[LogEvent]) -> bool:
    """Whether another exception replaced this one, or it only shows that a helper process died."""
    if b"terminated with the following error" in event.context_after[:200]:  # old spawn's wrapper
        return event.line.text.endswith("Exception:")
    others = (
        e
        for e in events
        if e is not event and (e.is_exception or e.kind in (*_DEFINITIVE_KINDS, "hint"))
    )
    if _LOCAL_IPC_ERROR.search(event.line.text):
        return any(other.kind != "noise" and other.cause != "user-error" for other in others)
    if stacks.is_handled(event):  # prefer the later exception, unless it reports a lost peer
        later = next(
            (e for e in others if e.is_exception and e.line_number > event.line_number), None
        )
        return later is not None and later.cause != "unknown"
    return False


def _is_explanation(
    other: LogEvent, event: LogEvent, is_earlier: bool, catalogue: Catalogue
) -> bool:
    cause = catalogue[event.cause]
    if other.cause in cause.explained_by and (other.kind != "hint" or event.kind == "hint"):
        return True
    # Events from different files have no known order.
    unordered = other.source != event.source and (other.kind != "hint" or other.exit is not None)
    return (is_earlier or unordered) and other.cause in (*cause.follows, *cause.explained_by)


def build_diagnosis(
    root_cause: RootCause,
    events: Sequence[LogEvent],
    catalogue: Catalogue,
    *,
    world_size: int = 0,
    has_trained: bool = False,
) -> Diagnosis:
    """Build the Diagnosis of a root cause. It blames only ranks that the events name."""
    event, confidence = root_cause.event, root_cause.confidence
    related_events = [event, *(e for e in events if e.cause == event.cause and e.kind != "noise")]
    ranks = next((e.blamed_ranks for e in related_events if e.blamed_ranks), ())
    cause = catalogue[event.cause]
    notes: tuple[str, ...] = ()
    if event.cause == "collective-timeout":
        timeout_cause = collective_timeouts.classify_timeouts(events, world_size, has_trained)
        cause = catalogue[timeout_cause.cause]
        ranks, notes = timeout_cause.ranks, timeout_cause.notes
        confidence = timeout_cause.confidence if confidence == "high" else confidence
    elif event.cause == "unused-parameters":
        notes = _describe_unused_parameters(related_events)
    elif event.kind == "warning":  # show what ended the job as well
        related_events += [e for e in events if e.kind in ("exception", "hint")][:1]

    traceback, location = _select_stack(related_events)
    signature_fix = (
        event.signature.fix if event.signature and cause.id == event.signature.cause else None
    )
    return Diagnosis(
        cause=cause.id,
        ranks=ranks,
        confidence=confidence,
        summary=event.line.text[event.column :] if event.kind == "exception" else cause.title,
        evidence=quote_events(related_events),
        fix=signature_fix or cause.fix,
        host=event.line.host,
        place=location,
        traceback="\n".join(traceback) or None,
        explanation=cause.explanation,
        notes=notes,
    )


def add_non_finite_evidence(diagnosis: Diagnosis, evidence_line: str) -> Diagnosis:
    """Record that the loss was NaN before the failure, which changes the recommended fix."""
    if diagnosis.cause not in _POSSIBLE_NAN_CONSEQUENCES:
        return diagnosis
    fix = f"Find the NaN first: it may be what led to this. {diagnosis.fix}"
    if diagnosis.cause == "unused-parameters":
        fix = (
            "Find the NaN first: code that drops a NaN term or its predictions leaves parameters "
            "without a gradient. Check the data and the learning rate, and use bf16 in place of "
            "fp16. find_unused_parameters=True would only hide it."
        )
    notes = (*diagnosis.notes, "A NaN or infinite value came first.")
    return replace(diagnosis, fix=fix, notes=notes, evidence=(evidence_line, *diagnosis.evidence))


def quote_events(events: Sequence[LogEvent]) -> tuple[str, ...]:
    """Quote the first few lines that differ in more than their numbers."""
    unique: dict[str, LogEvent] = {}
    for event in events:
        unique.setdefault(re.sub(r"\d+", "", event.line.text[event.column :][:40]), event)
        if len(unique) == _MAX_EVIDENCE_LINES:
            break
    return tuple(event.format_quote() for event in unique.values())


def _select_stack(related_events: Sequence[LogEvent]) -> tuple[list[str], str | None]:
    """Return the first stack that contains user code, or else the first stack."""
    first: list[str] = []
    for event in related_events[:_MAX_EXCEPTIONS]:
        crash = stacks.get_crash_stack(event)
        stack = crash or stacks.get_traceback(event)
        if location := frames.find_user_location(crash or reversed(stack)):
            return stack, location
        first = first or stack
    return first, None


def _describe_unused_parameters(events: Sequence[LogEvent]) -> tuple[str, ...]:
    matches = [match for event in events if (match := _UNUSED.search(event.line.text))]
    if parameter_names := next((match[2] for match in matches if match[1] == "s"), None):
        return (f"Without a gradient: {parameter_names[:400]}.",)
    if not matches:
        return ()
    return (
        f"Without a gradient: the parameters numbered {matches[0][2][:200]}. For their names, use "
        "`launchpad run`, or set TORCH_DISTRIBUTED_DEBUG=INFO.",
    )
