"""Scans a log of any size in one pass and bounded memory, and retains its final errors.

A log is a series of error clusters: sequences of events with no training progress between them.
Errors that the job recovered from are in an earlier cluster than the fatal ones.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

from launchpad.diagnosis import lines, stacks
from launchpad.diagnosis.signature_matcher import (
    ERROR_KINDS,
    LogEvent,
    SignatureMatcher,
    build_automaton,
    parse_world_size,
)

BLOCK_BYTES = 256 << 10
# After this many matches, a text is matched once per block, except in the last two blocks.
FLOOD_THRESHOLD = 2000
# If the total over all texts reaches five times that threshold, a much lower threshold applies.
_TOTAL_FLOOD_THRESHOLD, _REDUCED_FLOOD_THRESHOLD = 5 * FLOOD_THRESHOLD, 10
RECOVERY_STEP_COUNT = 3
RECOVERY_LINE_COUNT = 2000

_LINE_BEFORE, _LINE_AFTER = 600, 1400  # of a longer line, only this much around the text is read
_CONTEXT_BEFORE, _CONTEXT_AFTER = 24 << 10, 24 << 10
_TRACEBACK_BYTES = 3000
_PROGRESS_WINDOW = 4 << 10
_MAX_EVENTS, _MAX_CONTEXTS = 10_000, 200  # per cluster
_MAX_SIMILAR, _MAX_SIMILAR_WITH_CONTEXT = 2048, 24
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,40}[mK]")
_LINE_END = re.compile(rb"[\r\n]")


@dataclass
class ErrorCluster:
    """Consecutive events with no training progress between them."""

    events: list[LogEvent] = field(default_factory=list)
    trained_before: bool = False
    has_recovered: bool = False  # the log shows progress after it
    lines_after: int = 0
    similar_counts: Counter[object] = field(default_factory=Counter)
    context_count: int = 0

    @property
    def has_exit(self) -> bool:
        return any(event.shows_exit for event in self.events)

    @property
    def has_errors(self) -> bool:
        return any(event.kind in ERROR_KINDS for event in self.events)


@dataclass
class ScanResult:
    """The clusters and statistics retained from one log."""

    # The last cluster with an error, or else the last with a warning.
    last: ErrorCluster = field(default_factory=ErrorCluster)
    previous: ErrorCluster | None = None  # the last one before it with an error
    last_with_exit: ErrorCluster | None = None  # the last one before it in which a process died
    non_finite: LogEvent | None = None  # the first of the latest run of NaN losses
    last_non_finite_line: int = 0  # the line number of the last NaN loss
    trailing_warnings: ErrorCluster | None = None  # set if the log ends in later warnings
    world_size: int = 0
    has_trained: bool = False  # a line had a step and its loss
    has_progress: bool = False  # a step counter or a progress bar advanced
    line_count: int = 0
    tail: bytes = b""


def scan_log(
    blocks: Iterable[bytes], matcher: SignatureMatcher, source: str = "", rank: int | None = None
) -> ScanResult:
    """Scan `blocks`, which should end at line boundaries. `rank` is set for a per-rank log."""
    scanner = _LogScanner(matcher, source, rank)
    window = [b""]
    # NULs are the holes that a crash leaves in a file on NFS, or half of UTF-16.
    for block in chain((block.replace(b"\0", b"") or b" " for block in blocks), [b"", b""]):
        window = [*window[-3:], block]
        if len(window) == 4 and window[1]:
            scanner.scan_block(window[0], window[1], window[2], is_near_end=not block)
    return scanner.finish()


class _LogScanner:
    def __init__(self, matcher: SignatureMatcher, source: str, rank: int | None) -> None:
        self._rank = rank
        self._matcher = matcher
        self._source = source
        self._result = ScanResult()
        self._cluster = ErrorCluster()
        self._progress_markers: set[bytes] = set()  # since the last event
        self._lines_since_event = 0
        self._match_counts: Counter[str] = Counter()
        self._flooded_texts: list[str] = []
        self._texts, self._automaton = matcher.texts, matcher.automaton

    def scan_block(
        self, previous: bytes, block: bytes, following: bytes, is_near_end: bool
    ) -> None:
        if is_near_end:
            self._flooded_texts = []
            self._texts, self._automaton = self._matcher.texts, self._matcher.automaton
        if not previous.endswith((b"\n", b"\r")):  # a text may span the block boundary
            block = previous[-200:].splitlines()[-1] + block if previous else block
        matches = self._automaton.find_matches_as_indexes(block, overlapping=True)
        if (matches or is_near_end) and b"\x1b" in block:  # colour may split a signature
            block = _COLOUR.sub(b"", block)
            matches = self._automaton.find_matches_as_indexes(block, overlapping=True)

        scanned_offset = 0
        for (start, end), texts in sorted(self._find_matching_lines(block, matches).items()):
            preceding = _get_preceding_bytes(previous, block, start, _TRACEBACK_BYTES)
            for line in lines.parse_lines(lines.decode_line(block[start:end])):
                self._result.world_size = max(
                    self._result.world_size, parse_world_size(line, texts)
                )
                if event := self._matcher.match_line(line, texts, preceding):
                    self._scan_ordinary_output(block, scanned_offset, max(scanned_offset, start))
                    scanned_offset = max(scanned_offset, end)
                    self._add_event(event, previous, block, following, start, end)
        self._scan_ordinary_output(block, scanned_offset, len(block))
        self._result.tail = (self._result.tail + block[-_PROGRESS_WINDOW:])[-_PROGRESS_WINDOW:]
        self._update_flooded_texts()

    def finish(self) -> ScanResult:
        has_continued = len(self._progress_markers) >= RECOVERY_STEP_COUNT - 1
        self._close_cluster(
            has_recovered=has_continued or self._lines_since_event > RECOVERY_LINE_COUNT // 10
        )
        return self._result

    def _find_matching_lines(
        self, block: bytes, matches: list[tuple[int, int, int]]
    ) -> dict[tuple[int, int], list[str]]:
        offsets = defaultdict(list)
        for index, start, _ in matches:
            offsets[self._texts[index]].append(start)
        for text, starts in offsets.items():
            self._match_counts[text] += len(starts)
            if len(starts) > FLOOD_THRESHOLD:
                del starts[FLOOD_THRESHOLD // 2 : -FLOOD_THRESHOLD // 2]
        for text in self._flooded_texts:
            if (start := block.rfind(text.encode())) >= 0:
                offsets[text].append(start)
        texts_by_span: dict[tuple[int, int], list[str]] = defaultdict(list)
        span = (0, 0)
        for offset, text in sorted(
            (offset, text) for text, starts in offsets.items() for offset in starts
        ):
            is_truncated = span[1] - span[0] >= _LINE_AFTER
            if offset >= span[1] - (_LINE_BEFORE if is_truncated else 0):
                span = _find_line_span(block, offset)
            if text not in texts_by_span[span]:
                texts_by_span[span].append(text)
        return texts_by_span

    def _update_flooded_texts(self) -> None:
        has_many_floods = (
            sum(min(count, FLOOD_THRESHOLD) for count in self._match_counts.values())
            > _TOTAL_FLOOD_THRESHOLD
        )
        limit = _REDUCED_FLOOD_THRESHOLD if has_many_floods else FLOOD_THRESHOLD
        flooded = [text for text, count in self._match_counts.items() if count > limit]
        if len(flooded) > len(self._flooded_texts):
            self._flooded_texts = flooded
            self._texts = tuple(text for text in self._matcher.texts if text not in flooded)
            self._automaton = build_automaton(self._texts)

    def _scan_ordinary_output(self, block: bytes, start: int, end: int) -> None:
        """Count the lines between two events, and look for training progress in them."""
        count = block.count(b"\n", start, end)
        self._result.line_count += count
        self._lines_since_event += count
        needs_markers = self._cluster.events and len(self._progress_markers) < RECOVERY_STEP_COUNT
        if end - start > 4 and (needs_markers or not self._result.has_trained):
            window = block[max(start, end - _PROGRESS_WINDOW) : end]
            markers, has_trained = lines.find_progress_markers(window, RECOVERY_STEP_COUNT)
            self._progress_markers |= markers if needs_markers else set()
            self._result.has_trained |= has_trained
            self._result.has_progress |= has_trained or len(markers) >= RECOVERY_STEP_COUNT

    def _add_event(
        self, event: LogEvent, previous: bytes, block: bytes, following: bytes, start: int, end: int
    ) -> None:
        if event.kind == "finished":
            diverged = sum(e.cause == "non-finite-loss" for e in self._cluster.events[-3:]) == 3
            if self._progress_markers or not diverged:
                self._close_cluster(has_recovered=True)
            return
        if (
            len(self._progress_markers) >= RECOVERY_STEP_COUNT
            or self._lines_since_event > RECOVERY_LINE_COUNT
        ):
            self._close_cluster(has_recovered=True)
        self._progress_markers, self._lines_since_event = set(), 0
        event.source, event.line_number = self._source, self._result.line_count + 1
        if event.line.rank is None and self._rank is not None:
            event.line = replace(event.line, rank=self._rank)
        if event.cause == "non-finite-loss":
            self._result.last_non_finite_line = event.line_number

        cluster = self._cluster
        if event.kind == "report":  # only the latest one matters
            cluster.events = [existing for existing in cluster.events if existing.kind != "report"]
        if not cluster.events:
            cluster.trained_before = self._result.has_trained
        key = event.signature or (event.kind, event.line.text[event.column :][:12])
        cluster.similar_counts[key] += 1
        is_new = cluster.similar_counts[key] == 1 and event.kind != "exception"
        if cluster.similar_counts[key] > _MAX_SIMILAR or (
            len(cluster.events) > _MAX_EVENTS and not is_new
        ):
            return
        has_context_budget = (
            cluster.similar_counts[key] <= _MAX_SIMILAR_WITH_CONTEXT
            and cluster.context_count < _MAX_CONTEXTS
        )
        if event.kind == "report" or (event.kind in ERROR_KINDS and has_context_budget):
            cluster.context_count += 1
            event.context_before = _get_preceding_bytes(previous, block, start, _CONTEXT_BEFORE)
            event.context_after = block[end : end + _CONTEXT_AFTER]
            event.context_after += following[: _CONTEXT_AFTER - len(event.context_after)]
            if event.kind in ("exception", "noise") and stacks.is_ignored(event):
                return
        cluster.events.append(event)

    def _close_cluster(self, *, has_recovered: bool) -> None:
        cluster, result = self._cluster, self._result
        if not cluster.events:
            self._cluster = ErrorCluster()
            return
        cluster.has_recovered, cluster.lines_after = has_recovered, self._lines_since_event
        self._cluster, self._progress_markers = ErrorCluster(), set()
        non_finite = (event for event in cluster.events if event.cause == "non-finite-loss")
        result.non_finite = next(non_finite, result.non_finite)
        result.trailing_warnings = None
        if result.last.has_errors and not cluster.has_errors:
            result.trailing_warnings = cluster
            return
        if result.last.has_errors:
            result.previous = result.last
            result.last_with_exit = result.last if result.last.has_exit else result.last_with_exit
        result.last = cluster


def _get_preceding_bytes(previous: bytes, block: bytes, end: int, size: int) -> bytes:
    """Return the `size` bytes before block[end]."""
    return block[end - size : end] if end >= size else previous[end - size :] + block[:end]


def _find_line_span(block: bytes, offset: int) -> tuple[int, int]:
    min_offset = max(0, offset - _LINE_BEFORE)
    line_ends = block.rfind(b"\n", min_offset, offset), block.rfind(b"\r", min_offset, offset)
    start = max(*line_ends, min_offset - 1) + 1
    end = _LINE_END.search(block, offset, offset + _LINE_AFTER)
    return start, end.start() if end else min(len(block), offset + _LINE_AFTER)
