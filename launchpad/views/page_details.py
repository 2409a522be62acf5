"""Reads the memory histories, stacks and log tails for the HTML report, with bounded size."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from launchpad.record.fingerprints import read_fingerprints
from launchpad.record.line_splitter import LineSplitter
from launchpad.record.log_reader import read_tail_bytes
from launchpad.record.report import Report
from launchpad.record.run_directory import RunDirectory, read_json_object
from launchpad.redaction import redact_data

_MAX_DETAILED_ATTEMPTS = 12
_LATEST_ATTEMPT_COUNT = 3
_LOG_LINES = 30
_TAIL_BYTES = 32 * 1024


def gather_details(run_directory: RunDirectory) -> dict[str, Any]:
    attempts = _read_attempts(run_directory)
    memory = (
        read_json_object(run_directory.get_memory_file(attempt["number"])) for attempt in attempts
    )
    return {
        "fingerprints": read_fingerprints(run_directory),
        "memory": list(filter(None, memory)),
        "attempts": [
            {
                "number": attempt["number"],
                **_read_stacks(run_directory, attempt),
                **_read_log_tail(run_directory, attempt),
            }
            for attempt in _select_attempts(attempts)
        ],
    }


def _read_attempts(run_directory: RunDirectory) -> list[Report]:
    """Read only the fields needed here, at a tenth of the cost of `build_report`."""
    diagnoses = {
        e["attempt"]: e["diagnosis"] for e in run_directory.read_events(with_key="diagnosis")
    }
    stalls = {e["attempt"]: e["stacks"] for e in run_directory.read_events(with_key="stacks")}
    return [
        {
            "number": attempt_number,
            "stacks": stalls.get(attempt_number),
            **(diagnoses.get(attempt_number) or {}),
        }
        for attempt_number in run_directory.list_attempts()
    ]


def _select_attempts(attempts: list[Report]) -> list[Report]:
    """Select the latest attempts, and the latest one for each cause and location."""
    selected: dict[object, Report] = {}
    for age, attempt in enumerate(reversed(attempts)):
        kind = attempt.get("cause"), attempt.get("place")
        selected.setdefault(age if age < _LATEST_ATTEMPT_COUNT else kind, attempt)
    return list(selected.values())[:_MAX_DETAILED_ATTEMPTS]


def _read_stacks(run_directory: RunDirectory, attempt: Report) -> dict[str, Any]:
    """Read the stacks of the last stall, or else the last requested stacks.

    On a full disk, only the text file may exist.
    """
    attempt_directory = run_directory.get_attempt_directory(attempt["number"])
    with suppress(OSError, ValueError):
        if attempt["stacks"]:
            file = attempt_directory / Path(attempt["stacks"]).name  # the run may have been moved
        else:
            file = max(attempt_directory.glob("stacks-*.txt"), key=os.path.getmtime)
        if stacks := read_json_object(file.with_suffix(".json")):
            return {"stacks": stacks}
        with file.open(errors="replace") as text:
            return {"stacks_text": text.read(_TAIL_BYTES).rpartition("\n")[0]}
    return {}


def _read_log_tail(run_directory: RunDirectory, attempt: Report) -> dict[str, Any]:
    rank = next(iter(attempt.get("ranks", ())), 0)
    with suppress(OSError):
        start, content = read_tail_bytes(
            run_directory.get_rank_log(attempt["number"], rank), _TAIL_BYTES
        )
        splitter = LineSplitter()
        text = splitter.feed(content) + splitter.flush()
        # Drop a partial first line: it may hold a secret without the name that identifies it.
        complete_lines = text.partition("\n")[2] if start else text
        lines = redact_data(complete_lines).splitlines()  # in a pod, with the job's own variables
        return {"log_rank": rank, "log": "\n".join(lines[-_LOG_LINES:])}
    return {}
