"""The state that all checkpoint components share. Each change is recorded as a journal entry."""

import math
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from launchpad.checkpoints.history.save_group import Checkpoint
from launchpad.checkpoints.history.save_history import JournalEntry, SaveHistory
from launchpad.checkpoints.history.training_calls import TrainingCallRegistry
from launchpad.checkpoints.storage.backup_store import Backup, BackupStore
from launchpad.serialization import decode_record, encode_record
from launchpad.spec.job import JobSpec

JOURNAL_EVENT = "checkpoint-journal"
# The other run events that a journal reads.
CONTEXT_EVENTS = ("run-started", "run-resumed", "run-ended", "checkpoint")
MIN_ENTRIES_BETWEEN_COMPACTIONS = 10_000


class SaveJournal:
    def __init__(
        self,
        spec: JobSpec,
        past_events: list[dict[str, Any]],
        record_event: Callable[..., None],
        log: Callable[[str], None],
    ) -> None:
        self.spec = spec
        self.record_event = record_event
        self.log = log
        self.history = SaveHistory()
        self.calls = TrainingCallRegistry()
        self.options: dict[str, JournalEntry] = {}  # the script's resume options, by flag
        self.staging_directories: dict[str, None] = {}
        self.uses_hydra = False
        self.has_resumed = False
        self.restart_state: dict[str, Any] = {}
        self._logged_topics: set[str] = set()
        # From the run's other events, to check a reloaded journal against the disk.
        self.needs_reconciliation = False
        self.run_started_at, self.run_ended_at = 0.0, math.inf
        self.last_announced_path: str | None = None
        self._retained: dict[object, JournalEntry] = {}  # copied into each snapshot unchanged
        entries = self._read_events(past_events)
        tokens = (entry["token"] for entry in entries if entry["what"] == "attempt")
        self.token: str = next(tokens, None) or secrets.token_hex(4)
        self.backup_store = BackupStore(spec.cwd / (spec.run_dir or ".launchpad"), self.token)
        for entry in entries:
            try:
                self._apply_entry(entry)
            except LookupError:
                continue  # a full disk can leave gaps in the log
        self.backup_store.remove_backups(lambda backup: not os.path.exists(backup.backup_path))
        appended_count = sum(entry["what"] != "round" for entry in entries)
        self._entries_until_compaction = MIN_ENTRIES_BETWEEN_COMPACTIONS - appended_count

    def _read_events(self, events: list[dict[str, Any]]) -> list[JournalEntry]:
        entries: list[JournalEntry] = []
        for event in events:
            kind = event.get("type")
            if kind == JOURNAL_EVENT and "snapshot" in event:
                entries = list(event["snapshot"])
            elif kind == JOURNAL_EVENT:
                entries.append(event["entry"])
            elif kind == "checkpoint":
                self.last_announced_path = event["path"]
            elif kind in ("run-started", "run-resumed"):
                self.run_started_at = self.run_started_at or event["time"]
                self.run_ended_at = math.inf
            elif kind == "run-ended":
                self.run_ended_at = event["time"]
        self.needs_reconciliation = bool(entries or self.last_announced_path)
        return entries

    def write(self, what: str, **fields: Any) -> None:
        entry = {"what": what, "at": round(time.time(), 4), **fields}
        self._apply_entry(entry)
        self.record_event(JOURNAL_EVENT, entry=entry)
        self._entries_until_compaction -= 1
        if self._entries_until_compaction <= 0:
            self.compact()

    def compact(self) -> None:
        """Record a snapshot of the state, which replaces all earlier entries."""
        history = self.history
        attempt = {
            "number": history.attempt_number,
            "ranks": history.rank_count,
            "token": self.token,
        }
        entries = [
            {"what": "attempt", **attempt, "hydra": self.uses_hydra, "resumed": self.has_resumed},
            *self._retained.values(),
            *({"what": "staging", "folder": directory} for directory in self.staging_directories),
            *(
                {"what": "kept", **encode_record(backup)}
                for backup in self.backup_store.backups.values()
            ),
            *history.build_snapshot(),
        ]
        self.record_event(JOURNAL_EVENT, snapshot=entries)
        # In proportion to the snapshot, so that the cost per save stays constant.
        self._entries_until_compaction = max(MIN_ENTRIES_BETWEEN_COMPACTIONS, 2 * len(entries))

    def _apply_entry(self, entry: JournalEntry) -> None:
        match entry["what"]:
            case "kept":
                backup = decode_record(Backup, entry)
                self.backup_store.backups[backup.path, backup.fingerprint] = backup
            case "call" | "call_end":
                self.calls.apply_entry(entry)
                self._retained[entry["what"], entry["id"]] = entry
            case "option":
                self.options[entry["flags"][0]] = entry
                self._retained["option", entry["flags"][0]] = entry
            case "restart_state":
                self.restart_state = entry["state"]
                self._retained["restart_state"] = entry
            case "staging":
                self.staging_directories[entry["folder"]] = None
            case what:
                self.uses_hydra |= entry.get("hydra", False)
                self.has_resumed |= what == "resumed" or entry.get("resumed", False)
                if what == "attempt":
                    self.staging_directories.clear()  # they were removed before the attempt
                self.history.apply_entry(entry)

    def log_once(self, topic: str, text: str) -> None:
        if topic not in self._logged_topics:
            self._logged_topics.add(topic)
            self.log(text)

    def format_path(self, path: str) -> str:
        return path.removeprefix(os.path.realpath(self.spec.cwd) + os.sep)

    def format_checkpoint(self, checkpoint: Checkpoint) -> str:
        step = checkpoint.save_group.step
        return self.format_path(checkpoint.path) + ("" if step is None else f" (step {step})")
