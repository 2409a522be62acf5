"""Parses single log lines: launcher prefixes, warning markers and signs of training progress."""

import re
from dataclasses import dataclass
from functools import lru_cache

from launchpad.text import strip_control_codes

_PREFIX = re.compile(
    r" {0,8}(?:"
    r"\[rank ?(?P<rank>\d{1,7})\]:? ?"  # torch, launchpad
    r"|\[(?:\d+,)?(?P<mpi_rank>\d{1,7})\]<std(?:out|err)>: ?"
    r"|\[[a-z_]{1,30}(?P<local_rank>\d{1,4})\]:"  # torchrun --tee
    r"|(?P<task>\d{1,6}):(?: |$)"  # srun --label
    r"|\[pod/(?P<pod>[^/\] ]+)/[^\] ]+\] "  # kubectl logs --prefix
    r"|\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) [FP] )?"  # --timestamps, CRI
    r"|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,\d]* "  # ts, and log viewers
    r"|\(\w+ pid=\d+[^)]{0,40}\) "  # Ray
    r"|(?P<host>(?:[a-z][a-z.-]{0,40})?\d[a-z\d.-]{0,40}): "  # pdsh, as DeepSpeed uses it
    r"|[a-z][\w.-]{0,60}[-_]\d+ +\| "  # docker compose
    r")"
)
_RANK_LABEL = re.compile(r"(?=\[rank\d{1,7}\]:)")
_RANK_IN_MESSAGE = re.compile(r"[\[ ]Rank (\d{1,7})\]|\[rank: (\d{1,7})\]")
_NCCL_HOST = re.compile(r"(?<![\w.-])([\w.-]+):\d+:\d+ \[\d+\] ")
_WARNING = re.compile(
    r"Warning\b|\bWARNING\b|\bwarning:|\[W\d* |^W\d{4} |\[warn|(?<!NCCL )\bWARN\b|NCCL INFO"
)
_HANDLED = re.compile(
    r"(?i)\b(?:retrying|will retry|skipp(?:ing|ed)|ignoring|falling back|trying again"
    r"|recover(?:ing|ed)|(?:reduc|halv|lower)ing (?:the )?batch)\b"
)
_RAISED = re.compile(r"\s*[\w.]+Error: ")
_ADVICE = re.compile(
    r"(?i)\bif you (?:see|get|encounter|run|hit|meet)\b|\bto (?:avoid|prevent) (?!\w+ inconsis)"
    r"|\bin case of\b|\b(?:may|might|can|could) (?:cause|lead to|result in)\b"
)
_CONCATENATED_ERROR = re.compile(r"\)[\w.]+Error: ")
_SOURCE_CODE = re.compile(
    r"\s*(?:(?:raise|if|elif|except|assert|return|with|from|import) |print\(|warnings\.warn\(|#"
    r"|f?[\"']\w[^\"']*[\"'],?\s*$)|\s*│.{0,6}\d+ "
)
_COUNTER = re.compile(
    rb"\b(?:(?:global_)?step|iter|iteration|batch|epoch)(?:\(\w+\))?\W{1,8}\d[\d.]*(?:\]\W{1,5}\d+)?"
    rb"|\d+/\d+(?= \[[\d:<?]+, +[\d.]+ ?(?:it/s|s/it))"
)
_LOSS = re.compile(rb"loss[\w/]{0,30}\W{1,5}\d+\.\d+")
_NOT_PROGRESS = re.compile(rb'file "|(?:^|\]: ) {4}[a-z_]|loading|fetching')  # or source code


@dataclass(frozen=True)
class LogLine:
    text: str  # without colour, and without the prefixes that launchers add
    process_label: str = ""  # the prefix values that distinguish interleaved processes
    rank: int | None = None
    host: str | None = None
    prefix: str = ""


def decode_line(raw: bytes) -> str:
    return strip_control_codes(raw.decode(errors="replace"))


def parse_lines(text: str) -> list[LogLine]:
    """Return several lines if one rank wrote into the middle of another rank's line."""
    if text.find("[rank", 1) < 0:
        return [_parse_line(text)]
    first, *rest = _RANK_LABEL.split(text)
    if rest and not _parse_line(first).text:  # only other prefixes
        first += rest.pop(0)
    return [_parse_line(piece) for piece in (first, *rest)]


def _parse_line(text: str) -> LogLine:
    prefix_values: dict[str, str] = {}
    start = 0
    while prefix_match := _PREFIX.match(text, start):
        prefix_values.update(
            (name, value) for name, value in prefix_match.groupdict().items() if value
        )
        start = prefix_match.end()
    prefix, text = text[:start], text[start:].rstrip()
    rank = (
        prefix_values.get("rank")
        or prefix_values.get("mpi_rank")
        or prefix_values.get("local_rank")
    )
    if rank is None and (rank_match := _RANK_IN_MESSAGE.search(text)):
        rank = rank_match[1] or rank_match[2]
    host = prefix_values.get("host") or prefix_values.get("pod")
    if "NCCL " in text and (host_match := _NCCL_HOST.search(text)):
        host = host_match[1]
    return LogLine(
        text, " ".join(prefix_values.values()), None if rank is None else int(rank), host, prefix
    )


def split_lines(raw: bytes) -> list[LogLine]:
    return [line for raw_line in raw.splitlines() for line in parse_lines(decode_line(raw_line))]


def is_warning(text: str, column: int) -> bool:
    """Whether the error text that starts at `column` is only logged as a warning."""
    return _find_warning_column(text) <= column


@lru_cache(maxsize=1)  # called once for each signature on the line
def _find_warning_column(text: str) -> int:
    if _HANDLED.search(text) and not _RAISED.match(text):
        return 0
    warning_match = _WARNING.search(text)
    return warning_match.end() - 1 if warning_match else len(text)


def is_mention_only(text: str, column: int) -> bool:
    """Whether the error text at `column` is part of source code or advice, and not an error."""
    if _SOURCE_CODE.match(text):
        return not _CONCATENATED_ERROR.search(text)
    return bool(_ADVICE.search(text, max(0, column - 60), column)) and not _RAISED.match(text)


def find_progress_markers(raw: bytes, max_count: int) -> tuple[set[bytes], bool]:
    """Return the last distinct progress markers, and whether a line has both a step and a loss.

    A marker is a step counter, a loss or a progress bar's count. Ranks that print the same step,
    and a redrawn bar, produce the same marker.
    """
    markers: set[bytes] = set()
    has_trained = False
    for line in reversed(raw.lower().splitlines()):
        counters, loss = _COUNTER.findall(line, 0, 400), _LOSS.search(line, 0, 400)
        if (counters or loss) and not _NOT_PROGRESS.search(line):
            markers.add(b" ".join(counters) if counters or not loss else loss[0])
            has_trained = has_trained or bool(counters and loss)
            if len(markers) >= max_count:
                break
    return markers, has_trained
