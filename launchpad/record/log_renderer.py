"""Turns the chunks of one log or index into the lines that `launchpad logs` prints."""

from launchpad.record.line_splitter import LineSplitter, add_prefix, format_rank_prefix
from launchpad.record.log_index import LogChunk


class LogRenderer:
    def __init__(self, skipped_line_count: int = 0) -> None:
        self._skipped_line_count = skipped_line_count
        self._splitters: dict[str, LineSplitter] = {}  # by source
        self._reported_gaps: set[str] = set()  # the sources with no data since their last gap

    def feed(self, chunk: LogChunk) -> str:
        """Return the lines that `chunk` completes."""
        source = chunk.source
        text = self._render_gap(source) if chunk.missing_bytes else ""
        if (splitter := self._splitters.get(source)) is None:
            splitter = self._splitters[source] = LineSplitter()
        if chunk.data:
            self._reported_gaps.discard(source)
            text += _label_lines(source, splitter.feed(chunk.data))
        elif chunk.marker == "end":
            text += _label_lines(source, splitter.flush())
        elif chunk.marker == "bar" and splitter.is_drawing_bar:
            text += _label_lines(source, splitter.unfinished + "\n")
        return self._skip_lines(text)

    def flush(self) -> str:
        return self._skip_lines(self._flush_sources(list(self._splitters)))

    def _flush_sources(self, sources: list[str]) -> str:
        splitters = ((source, self._splitters.pop(source, None)) for source in sources)
        return "".join(
            _label_lines(source, splitter.flush()) for source, splitter in splitters if splitter
        )

    def _render_gap(self, source: str) -> str:
        if source in self._reported_gaps:
            return ""
        if source:
            self._reported_gaps.add(source)
        text = self._flush_sources([source] if source else list(self._splitters))
        rank = _get_rank(source)
        subject = "output" if rank is None else f"output of rank {rank}"
        return f"{text}launchpad: {subject} was rotated away here, to limit disk usage\n"

    def _skip_lines(self, text: str) -> str:
        if not self._skipped_line_count:
            return text
        *skipped_lines, text = text.split("\n", self._skipped_line_count)
        self._skipped_line_count -= len(skipped_lines)
        return text


def _get_rank(source: str) -> int | None:
    return int(source[len("rank-") : -2]) if source.startswith("rank-") else None


def _label_lines(source: str, lines: str) -> str:
    return add_prefix(format_rank_prefix(_get_rank(source)), lines) if lines else ""
