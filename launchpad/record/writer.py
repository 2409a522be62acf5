"""Writes a run's events and live status. Disk errors are suppressed, so that training continues."""

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_run_command
from launchpad.record.disk_reservation import DiskReservation
from launchpad.record.journal_compaction import build_compacted_journal
from launchpad.record.run_directory import JOURNAL_EVENT, RunDirectory
from launchpad.redaction import redact_event

_MAX_BACKLOG_BYTES = 16 * 1024 * 1024
_LOCK_TRIES = 20


def _open_private(path: Path, flags: int) -> int:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    return os.open(path, flags | os.O_CREAT, 0o600)


def write_private(path: Path, content: bytes, *, sync: bool = False) -> bool:
    """Replace a file atomically, with mode 0600. On failure, keep it and return False."""
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        with open(_open_private(temporary_path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
        return False
    return True


class LogFile:
    """Appends as many bytes as fit, and returns their count."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error_number: int | None = None  # of the last failed write
        self._file: int | None = None

    def append(self, data: bytes) -> int:
        try:
            if self._file is None:
                self._file = _open_private(self.path, os.O_WRONLY | os.O_APPEND)
            return os.write(self._file, data)
        except OSError as error:
            self.error_number = error.errno
            return 0

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.close(self._file)
            self._file = None


class _EventLog:
    """A JSON Lines file. Events that fit neither on disk nor in the reservation stay in memory."""

    def __init__(self, path: Path, reservation: DiskReservation) -> None:
        self.file, self._reservation = LogFile(path), reservation
        # After a kill, the log may end in a partial line.
        self.backlog = bytearray(b"\n" if path.exists() else b"")
        self.flush()

    def add(self, event: dict[str, Any]) -> None:
        if len(self.backlog) < _MAX_BACKLOG_BYTES or event["type"] == "run-ended":
            self.backlog += json.dumps(event, default=str).encode() + b"\n"
        self.flush()

    def compact(self, event: dict[str, Any]) -> None:
        """If the compacted journal cannot be written, the old one stays valid and grows on."""
        with suppress(OSError):
            lines = (self.file.path.read_bytes() + self.backlog).splitlines()
            if write_private(self.file.path, build_compacted_journal(lines, event), sync=True):
                self.file.close()
                self.backlog.clear()

    def flush(self) -> None:
        while self.backlog:
            del self.backlog[: self.file.append(bytes(self.backlog))]
            if self.backlog and not self._reservation.shrink(len(self.backlog)):
                return


class RunWriter:
    """The single writer of a run's events. It holds the run's lock until `close`."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.attempt: int | None = None
        self._lock = _acquire_lock(run_directory)
        self._reservation = DiskReservation(run_directory.path / ".reserve")
        self._events = _EventLog(run_directory.event_log, self._reservation)
        self._journal = _EventLog(run_directory.journal_log, self._reservation)
        with suppress(OSError):
            run_directory.request_directory.mkdir(mode=0o700, exist_ok=True)
        self.pop_requests()  # discard requests to an earlier supervisor
        # If that supervisor was killed, only its live status records the attempt's progress.
        if progress := (live := run_directory.read_live_status()).get("progress"):
            self.record("last-seen", attempt=live["attempt"], seen=live["time"], progress=progress)

    @property
    def has_backlog(self) -> bool:
        return bool(self._events.backlog or self._journal.backlog)

    def record(self, type: str, **fields: Any) -> None:
        event = {"type": type, "time": round(time.time(), 3), "attempt": self.attempt, **fields}
        if type != JOURNAL_EVENT:
            self._events.add(redact_event(event))
        elif "snapshot" in event:
            self._journal.compact(event)
        else:  # only paths and numbers, which a resume reads back
            self._journal.add(event)

    def write_live_status(self, **fields: Any) -> None:
        status = redact_event({"time": time.time(), **fields})
        write_private(self.run_directory.live_file, json.dumps(status).encode())

    def send_heartbeat(self) -> None:
        self._flush()
        self._reservation.resize()
        with suppress(OSError):
            os.utime(self._lock)

    def pop_requests(self) -> list[str]:
        requests = []
        with suppress(OSError):
            for name in os.listdir(self.run_directory.request_directory):
                os.unlink(self.run_directory.request_directory / name)
                requests.append(name)
        return requests

    def close(self) -> None:
        """Release the reservation first, so that the run's end is recorded on a full disk too."""
        self._reservation.remove()
        self._flush()
        self._events.file.close()
        self._journal.file.close()
        with suppress(OSError):
            os.ftruncate(self._lock, 0)
        os.close(self._lock)

    def _flush(self) -> None:
        self._events.flush()
        self._journal.flush()


def _acquire_lock(run_directory: RunDirectory) -> int:
    try:
        lock = _open_private(run_directory.lock_file, os.O_RDWR)
    except OSError as error:
        raise LaunchpadError(
            f"cannot write to {run_directory.path}: {error.strerror}", fix="free some space there"
        ) from None
    for _ in range(_LOCK_TRIES):  # a reader holds the lock for an instant
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
            continue
        except OSError:
            pass  # a file system without locks: readers use the file's mtime
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, socket.gethostname().encode())
        return lock
    os.close(lock)
    raise LaunchpadError(
        f"run {run_directory.id} is running", fix=format_run_command("status", run_directory)
    )
