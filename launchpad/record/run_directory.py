"""RunDirectory: the layout of a run's files, read access to them, and requests to the leader."""

import fcntl
import heapq
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from launchpad.errors import LaunchpadError

Event = dict[str, Any]

FORMAT = 2  # 2 rotates logs, and stores output only in the ranks' logs
# These are most of a long run's events, and only the next supervisor reads them, so they have a
# separate file.
JOURNAL_EVENT = "checkpoint-journal"
HEARTBEAT_TIMEOUT_S = 90  # NFS may cache a file's mtime for up to 60 s


def read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file is missing or corrupt."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def event_log(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def journal_log(self) -> Path:
        return self.path / "checkpoints.jsonl"

    @property
    def live_file(self) -> Path:
        return self.path / "live.json"

    @property
    def lock_file(self) -> Path:
        return self.path / "lock"

    @property
    def request_directory(self) -> Path:
        return self.path / "requests"

    def get_attempt_directory(self, attempt_number: int) -> Path:
        return self.path / f"attempt-{attempt_number}"

    def get_rank_log(self, attempt: int, rank: int) -> Path:
        return self.get_attempt_directory(attempt) / f"rank-{rank}.log"

    def get_console_log(self, attempt: int, node: int = 0) -> Path:
        return self.get_attempt_directory(attempt) / f"console-{node}.log"

    def get_memory_file(self, attempt: int) -> Path:
        return self.get_attempt_directory(attempt) / "memory.json"

    def list_attempts(self) -> list[int]:
        suffixes = (name.removeprefix("attempt-") for name in os.listdir(self.path))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def read_events(self, *, with_key: str = "") -> Iterator[Event]:
        """Read the events without the save journal. `with_key` avoids parsing most lines."""
        events = self._read_log(self.event_log, with_key and f'"{with_key}"')
        return (event for event in events if not with_key or with_key in event)

    def read_all_events(self) -> list[Event]:
        """Include the save journal, which can reach gigabytes at a thousand ranks."""
        logs = [self.event_log, *filter(Path.exists, [self.journal_log])]
        streams = [self._read_log(log, "") for log in logs]
        return list(heapq.merge(*streams, key=itemgetter("time")))

    def _read_log(self, log: Path, substring: str) -> Iterator[Event]:
        """Skip lines that a kill or a full disk truncated."""
        try:
            file = log.open(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise LaunchpadError(
                f"cannot read {log}: {error.strerror}",
                fix="a run directory is private, so read it as the user who started it",
            ) from None
        with file:
            for line in file:
                if substring not in line:
                    continue
                try:
                    event = json.loads(line)
                except ValueError, RecursionError:
                    continue
                if not isinstance(event, dict) or "type" not in event or "time" not in event:
                    continue
                if event.get("format", FORMAT) not in range(1, FORMAT + 1):
                    raise LaunchpadError(
                        f"{self.path} has format {event['format']}; "
                        f"this release reads formats up to {FORMAT}",
                        fix="upgrade launchpad",
                    )
                yield event

    def read_live_status(self) -> Event:
        """Return live.json: the leader's latest sample of the ranks."""
        return read_json_object(self.live_file)

    def is_live(self) -> bool:
        """Whether a supervisor holds the lock.

        File locks may not be visible across hosts, so for another host the lock file's mtime is
        used as a heartbeat.
        """
        try:
            with self.lock_file.open("rb") as lock:
                host = lock.read().decode(errors="replace")
                age_s = time.time() - os.fstat(lock.fileno()).st_mtime
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                except OSError:  # a file system without locks
                    return bool(host) and age_s < HEARTBEAT_TIMEOUT_S
        except OSError:
            return False
        return host not in ("", socket.gethostname()) and age_s < HEARTBEAT_TIMEOUT_S

    def send_request(self, kind: str) -> None:
        """Create a request file for the leader, which may run on another host."""
        try:
            (self.request_directory / kind).touch(mode=0o600)
        except OSError as error:
            raise LaunchpadError(
                f"cannot write to {self.request_directory}: {error.strerror}",
                fix="free some space there, or signal launchpad's pid (see `launchpad status`)",
            ) from None
