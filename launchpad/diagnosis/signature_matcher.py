"""Matches log lines against the catalogue's signatures, and turns the matches into events."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal

from ahocorasick_rs import BytesAhoCorasick, Implementation

from launchpad.diagnosis import exits, formatting, lines
from launchpad.diagnosis.cause import Cause, Signature, Weight
from launchpad.diagnosis.result import redact_line

# A `report` is a diagnosis that launchpad itself printed to the log.
EventKind = Weight | Literal["exception", "exit", "finished", "report"]

# In order of precedence, for a line that matches several signatures.
EVENT_KINDS: tuple[EventKind, ...] = (
    *("report", "fatal", "proof", "hint", "symptom", "exit", "noise"),
    *("exception", "warning", "last-words", "finished"),
)
ERROR_KINDS = frozenset(EVENT_KINDS[:8])

TRACEBACK_HEADER = "most recent call last"
_EXCEPTION_TEXTS = ("Error", "Exception", "error: ", "StopIteration", TRACEBACK_HEADER)
_EXCEPTION = re.compile(
    r"(?:^[\s|│>]*|[\]|] ?|[:-] )"
    r"(?P<type>(?:[a-zA-Z_]\w*\.){0,12}(?:(?:[A-Z]\w*)?[a-zA-Z]Error|\w*Exception|StopIteration)"
    r"|[a-z_][\w.]{0,80}\.(?:error|Error))(?::\s|:?$)"
)
_FINISHED_TEXTS = (
    *("worker group successfully finished", "exits successfully", "`Trainer.fit` stopped"),
    *("train_runtime", "raining complete", "raining Complete", "raining finished"),
    *("inished training", "inished Training", "raining done", "Training time "),
)
_WORLD_SIZE_PATTERNS = {
    "nranks ": r"nranks (\d{1,7})\b",
    "world_size": r"\bworld_size['\"]?[ :=]+(\d{1,7})\b",
    "WORLD_SIZE": r"\bWORLD_SIZE['\"]?[ :=]+(\d{1,7})\b",
    "orld size": r"[Ww]orld size[ :=]+(\d{1,7})\b",
    "MEMBER: ": r"MEMBER: \d+/(\d{1,7})\b",
    "nproc": r"nproc[-_]per[-_]node[ :=]+(\d{1,4})\b",
    "CUDA_VISIBLE_DEVICES": r"CUDA_VISIBLE_DEVICES(?:=|: \[)(\d+(?:,\d+)+)",
}
_compile_pattern = cache(re.compile)


@dataclass
class LogEvent:
    """A log line that is relevant to the diagnosis, with the text around it."""

    kind: EventKind
    cause: str
    line: lines.LogLine
    column: int = 0  # where the matched text starts in the line
    signature: Signature | None = None
    blamed_ranks: tuple[int, ...] = ()  # ranks that the line names as the cause
    exit: exits.ProcessExit | None = None
    is_exception: bool = False  # the line is the last line of a Python traceback
    source: str = ""
    line_number: int = 0
    context_before: bytes = field(default=b"", repr=False)
    context_after: bytes = field(default=b"", repr=False)

    @property
    def is_downgraded_error(self) -> bool:
        """For a warning event: whether its signature is an error that was logged as a warning."""
        return self.signature is not None and self.signature.weight == "proof"

    @property
    def shows_exit(self) -> bool:
        return self.exit is not None or self.kind in ("fatal", "report")

    def format_quote(self, width: int = 200) -> str:
        text = redact_line(self.line.text)
        start = self.column - 20 if self.column > width // 2 and len(text) > width else 0
        excerpt = text[start : start + width].strip()
        excerpt = f"{'...' if start else ''}{excerpt}{'...' if text[start + width :] else ''}"
        return f"{self.source}:{self.line_number}: {excerpt}" if self.source else excerpt


class SignatureMatcher:
    """Finds all literal texts in one pass, and runs regular expressions only on those lines."""

    def __init__(self, causes: Iterable[Cause]) -> None:
        self._signatures: dict[str, list[Signature]] = defaultdict(list)
        self._cause_by_heading = {}
        for cause in causes:
            self._cause_by_heading[formatting.format_heading(cause.id)] = cause.id
            for signature in cause.signatures:
                self._signatures[signature.text].append(signature)
        other_texts = (
            *self._cause_by_heading,
            *exits.EXIT_PATTERNS,
            *_EXCEPTION_TEXTS,
            *_FINISHED_TEXTS,
            *_WORLD_SIZE_PATTERNS,
        )
        self.texts = tuple(dict.fromkeys((*self._signatures, *other_texts)))

    @cached_property
    def automaton(self) -> BytesAhoCorasick:
        return build_automaton(self.texts)

    def compile(self) -> None:
        patterns = [*exits.EXIT_PATTERNS.values(), *_WORLD_SIZE_PATTERNS.values()]
        for signatures in self._signatures.values():
            patterns += [
                p
                for signature in signatures
                for p in (signature.pattern, signature.unless, signature.within)
                if p
            ]
        for pattern in patterns:
            _compile_pattern(pattern)
        self.automaton.find_matches_as_indexes(b"")

    def match_line(
        self, line: lines.LogLine, texts: Collection[str], preceding: bytes
    ) -> LogEvent | None:
        """Return the highest-precedence event for a line that contains `texts`.

        `preceding` is the output before the line.
        """
        matches = [
            event for text in texts for event in self._iterate_matches(line, text, preceding)
        ]
        exception = _EXCEPTION.search(line.text)
        if exception and not lines.is_mention_only(line.text, exception.start()):
            is_warning = lines.is_warning(line.text, exception.start())
            if not is_warning:
                matches.append(LogEvent("exception", "user-error", line, exception.start("type")))
        if not matches:
            return None
        best = min(matches, key=_get_precedence)
        best.is_exception = any(event.kind == "exception" for event in matches)
        best.exit = next((event.exit for event in matches if event.exit), None)
        return best

    def _iterate_matches(
        self, line: lines.LogLine, text: str, preceding: bytes
    ) -> Iterable[LogEvent]:
        column = line.text.find(text)
        if column < 0 or lines.is_mention_only(line.text, column):
            return
        for signature in self._signatures.get(text, ()):
            if event := _match_signature(line, column, signature, preceding):
                yield event
        if text in exits.EXIT_PATTERNS:
            match = _compile_pattern(exits.EXIT_PATTERNS[text]).search(line.text)
            if match and (process_exit := exits.parse_exit(match)):
                signal_cause = exits.SIGNAL_CAUSES.get(-process_exit.code)
                kind: EventKind = signal_cause[1] if signal_cause else "exit"
                yield LogEvent(
                    kind,
                    signal_cause[0] if signal_cause else "unknown",
                    line,
                    column,
                    exit=process_exit,
                )
        if text in self._cause_by_heading and line.text[column + len(text) :][:1] in ("", " "):
            yield LogEvent("report", self._cause_by_heading[text], line, column)
        if text in _FINISHED_TEXTS:
            yield LogEvent("finished", "unknown", line, column)
        if text == TRACEBACK_HEADER:
            yield LogEvent("noise", "unknown", line, column)


def build_automaton(texts: Iterable[str]) -> BytesAhoCorasick:
    return BytesAhoCorasick([text.encode() for text in texts], implementation=Implementation.DFA)


def parse_world_size(line: lines.LogLine, texts: Collection[str]) -> int:
    """Return the world size that the line mentions, or 0."""
    for text in texts:
        if text in _WORLD_SIZE_PATTERNS and (
            match := _compile_pattern(_WORLD_SIZE_PATTERNS[text]).search(line.text)
        ):
            return match[1].count(",") + 1 if "," in match[1] else int(match[1])
    return 0


def _match_signature(
    line: lines.LogLine, column: int, signature: Signature, preceding: bytes
) -> LogEvent | None:
    match = _compile_pattern(signature.pattern or "").search(line.text)
    if not match or (signature.unless and _compile_pattern(signature.unless).search(line.text)):
        return None
    if signature.within:
        traceback = preceding.rpartition(TRACEBACK_HEADER.encode())[2].decode(errors="replace")
        if not _compile_pattern(signature.within).search(traceback):
            return None
    kind = signature.weight
    can_be_handled = kind in ("proof", "hint", "symptom", "noise") and not signature.even_as_warning
    if can_be_handled and lines.is_warning(line.text, column):
        if kind == "noise":
            return None
        kind = "warning"
    blamed_ranks = re.findall(r"\d{1,7}", match.groupdict().get("rank") or "")
    return LogEvent(kind, signature.cause, line, column, signature, tuple(map(int, blamed_ranks)))


def _get_precedence(event: LogEvent) -> tuple[bool, int, int, bool, int]:
    """Sort key: site signatures first, then the stronger kind, then the more specific signature."""
    signature = event.signature or Signature("", "")
    from_site = signature.from_site and event.kind in ERROR_KINDS
    breadth = 0 if signature.within else 2 if signature.text in _EXCEPTION_TEXTS else 1
    return (
        not from_site,
        EVENT_KINDS.index(event.kind),
        breadth,
        not event.blamed_ranks,
        event.column,
    )
