"""Reports a run's events: to the console, to the run record, and to monitoring listeners."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from launchpad.diagnosis.evidence import TerminationReason
from launchpad.record.run_directory import Event
from launchpad.record.writer import RunWriter, write_private
from launchpad.redaction import redact_data, redact_text
from launchpad.supervisor.runtime.console import Console
from launchpad.watchdog.formatting import format_stacks, merge_stacks
from launchpad.watchdog.stall_analysis import StallAnalysis

_MAX_STACK_FILES = 50


class RunReporter:
    def __init__(self, writer: RunWriter, console: Console) -> None:
        self.writer, self.console, self.run_directory = writer, console, writer.run_directory
        self.on_event: Callable[[str, dict[str, Any]], None] = lambda type, fields: None
        self.listeners: list[Callable[[Event], None]] = []
        self.save_recorder_dumps: Callable[[int, str], None] = lambda attempt_number, name: None
        self._stack_file_count = 0

    def begin_attempt(self, attempt_number: int) -> None:
        self.writer.attempt, self._stack_file_count = attempt_number, 0
        self.console.logs.begin_attempt(self.run_directory, attempt_number, node=0)

    def log(self, text: str) -> None:
        self.console.log(text)

    def record(self, type: str, **fields: Any) -> None:
        self.writer.record(type, **fields)
        self.on_event(type, fields)
        for listener in self.listeners:
            with self.console.suppress_errors("monitoring"):
                listener(
                    {"type": type, "time": time.time(), "attempt": self.writer.attempt, **fields}
                )

    def warn(self, topic: str, ranks: Sequence[int], text: str) -> None:
        self.record("warning", topic=topic, ranks=list(ranks), text=text)
        self.log(f"warning: {text}")

    def record_stall(self, reason: TerminationReason, text: str, stacks: str) -> None:
        fields = {"cause": reason.cause, "ranks": reason.ranks, "place": reason.location}
        self.record("stall", text=text, stacks=stacks, **fields)

    def save_stacks(self, analysis: StallAnalysis) -> str:
        attempt_number = self.writer.attempt or 0
        name = f"stacks-{self._stack_file_count % _MAX_STACK_FILES}"
        self._stack_file_count += 1
        path = self.run_directory.get_attempt_directory(attempt_number) / f"{name}.txt"
        self.save_recorder_dumps(attempt_number, name)
        stacks, text = redact_data(merge_stacks(analysis)), redact_text(format_stacks(analysis))
        write_private(path.with_suffix(".json"), json.dumps(stacks).encode())
        is_saved = write_private(path, text.encode(errors="replace"))
        return str(path) if is_saved else "not saved, as the run directory is not writable"
