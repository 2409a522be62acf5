"""The data formats that the agent and the job's processes share for a code snapshot.

The agent owns two anonymous files, which a process opens through /proc. The index describes the
snapshot for one attempt. The load log receives one line for each file that the job loads. Marker
files in the run directory tell every node which files the job itself has written.
"""

from __future__ import annotations

import binascii
import json
import os
from typing import Any, BinaryIO, Iterator, List, NamedTuple, Optional

VARIABLE = "LAUNCHPAD_CODE_SNAPSHOT"
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")
MAX_FILE_BYTES = 16 * 1024**2
MAX_LOAD_LOG_BYTES = 64 * 1024**2

Fingerprint = Optional[List[int]]  # None for a missing file


class IndexEntry(NamedTuple):
    fingerprint: Fingerprint  # of the file when it was copied
    start_fingerprint: Fingerprint  # of the file when the attempt started
    container: str  # the file that holds the copy
    offset: int
    size: int
    is_generated: bool  # it changed during an attempt, so a tool of the job may write it


class LoadRecord(NamedTuple):
    path: str
    fingerprint: list[int]
    process_start_ns: int
    content: bytes | None  # None if the fingerprint equals the one in the index


def get_fingerprint(path: str, stat: Any = os.stat) -> Fingerprint:
    """Return size, mtime and ctime. No tool can preserve the ctime across an edit."""
    try:
        status = stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def get_marker_name(path: str, attempt: int) -> str:
    """Use two checksums, because `hashlib` would load OpenSSL into every process."""
    encoded = os.fsencode(path)
    return f"{binascii.crc32(encoded):08x}{binascii.crc32(encoded[::-1]):08x}-{attempt}"


def encode_load_record(record: LoadRecord) -> bytes:
    """The leading newline terminates a line whose writer was killed."""
    content = None if record.content is None else binascii.b2a_base64(record.content).decode()
    return f"\n{json.dumps([*record[:3], content])}\n".encode()


def read_load_records(log: BinaryIO) -> Iterator[LoadRecord]:
    """Read from the current position, and leave it before a line that is still incomplete."""
    for line in iter(log.readline, b""):
        if not line.endswith(b"\n"):
            log.seek(-len(line), os.SEEK_CUR)
            return
        try:
            path, fingerprint, process_start_ns, encoded = json.loads(line)
        except ValueError:
            continue
        content = None if encoded is None else binascii.a2b_base64(encoded)
        yield LoadRecord(path, fingerprint, process_start_ns, content)


def create_anonymous_file() -> int:
    """Return the descriptor of a new file that has no name and, if possible, uses no disk."""
    try:
        import ctypes

        # Portable builds of Python lack `os.memfd_create`. The flag is MFD_CLOEXEC.
        descriptor = int(ctypes.CDLL(None).memfd_create(b"launchpad-code", 1))
    except (ImportError, AttributeError):
        descriptor = -1
    if descriptor >= 0:
        return descriptor
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
