"""Resolves the arguments of `diagnose` to log files, and reads those in blocks."""

import glob
import gzip
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import cast

from launchpad.diagnosis.log_scanner import BLOCK_BYTES
from launchpad.errors import LaunchpadError

STDIN = Path("-")
MAX_FILES = 20_000
_LOG_NAME = re.compile(
    r"(?i)(?:\.(?:log|out|err|txt|stdout|stderr|[oe]\d+)|^(?:std(?:out|err)|log|dmesg|syslog)[^.]*"
    r"|^error\.json)(?:\.\d+)?(?:\.gz)?$"
)
_SEGMENT_GLOB = "." + "[0-9]" * 15  # launchpad continues a rotated log in NAME.OFFSET
_ATTEMPT = re.compile(r"attempt[-_]?(\d{1,9})$")
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})\D*$|attempt_\d+/(\d{1,7})/[^/]+$")
_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}


def find_logs(paths: Sequence[Path]) -> list[Path]:
    logs = []
    for path in paths:
        log_paths = _find_logs_under(path) if path != STDIN and os.path.isdir(path) else [path]
        if not log_paths:
            raise LaunchpadError(
                f"{path} holds no log (*.log, *.out, *.err or *.txt, plain or .gz)",
                fix="pass the log files explicitly",
            )
        logs += log_paths
    return list(dict.fromkeys(logs))


def _find_logs_under(directory: Path) -> list[Path]:
    logs: list[Path] = []
    for parent, subdirectories, names in os.walk(directory):
        # Only the last attempt shows how the job ended.
        attempts = {
            name: int(match[1]) for name in subdirectories if (match := _ATTEMPT.match(name))
        }
        last_attempt = max(attempts.values(), default=0)
        subdirectories[:] = sorted(
            name for name in subdirectories if attempts.get(name, last_attempt) == last_attempt
        )
        paths = (Path(parent, name) for name in sorted(names) if _LOG_NAME.search(name))
        logs += (p for p in paths if os.path.isfile(p) and not p.match(f"*{_SEGMENT_GLOB}"))
        if len(logs) > MAX_FILES:
            raise LaunchpadError(
                f"{directory} holds more than {MAX_FILES} logs", fix="pass the directory of one job"
            )
    return logs


def parse_rank_from_path(path: Path) -> int | None:
    match = _RANK_IN_NAME.search(path.as_posix())
    return int(match[1] or match[2]) if match else None


def read_blocks(path: Path) -> Iterator[bytes]:
    """Read a log; the segments of a rotated log are concatenated."""
    is_rotatable = re.fullmatch(r"(rank|console|command)-\d+\.log", path.name)
    segments = path.parent.glob(glob.escape(path.name) + _SEGMENT_GLOB) if is_rotatable else ()
    for file in (path, *sorted(segments)):
        yield from _read_file_blocks(file)


def _read_file_blocks(path: Path) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            file = cast(BufferedReader, raw)
            start = file.peek(8)
            for magic, kind in _ARCHIVES.items():
                if start.startswith(magic):
                    raise LaunchpadError(
                        f"{path} is a {kind} file, not a log",
                        fix="extract it, or pipe its text to stdin; only gzip is read directly",
                    )
            is_gzip = start.startswith(b"\x1f\x8b")
            yield from _split_into_blocks(gzip.GzipFile(fileobj=file) if is_gzip else file)
    except (OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise LaunchpadError(
            f"cannot read {path}: {reason}",
            fix="pass a log file, a directory of logs, or - for stdin",
        ) from None


def _split_into_blocks(file: BufferedIOBase) -> Iterator[bytes]:
    """Yield blocks that end at a line boundary, unless the line is very long."""
    pending = b""
    while chunk := _read_available(file):
        pending += chunk
        if len(pending) >= BLOCK_BYTES:
            min_offset = len(pending) - BLOCK_BYTES // 4
            split_offset = max(
                pending.rfind(b"\n", min_offset), pending.rfind(b"\r", min_offset)
            ) + 1 or len(pending)
            yield pending[:split_offset]
            pending = pending[split_offset:]
    if pending:
        yield pending


def _read_available(file: BufferedIOBase) -> bytes:
    try:
        return file.read1(BLOCK_BYTES)
    except EOFError:  # a job that is killed leaves its gzip stream unfinished
        return b""
