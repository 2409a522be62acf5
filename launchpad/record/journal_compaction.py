"""Builds the contents of a compacted save journal."""

import json
from collections.abc import Iterable
from typing import Any


def build_compacted_journal(lines: Iterable[bytes], event: dict[str, Any]) -> bytes:
    """Replace the lines of one job by the entries in `event["snapshot"]`; keep other jobs' lines.

    Each entry gets a line of its own, so that a truncated file loses only its last entries.
    """
    header = {key: value for key, value in event.items() if key != "snapshot"}
    job = event.get("job", 0)
    retained = [line for line in lines if _get_job(line) not in (job, None)]
    entries = [json.dumps({**header, "entry": entry}).encode() for entry in event["snapshot"]]
    return b"\n".join([*retained, *entries, b""])


def _get_job(line: bytes) -> int | None:
    """Return None for a truncated line."""
    if b'"job"' not in line:
        return 0
    try:
        return int(json.loads(line).get("job", 0))
    except ValueError:
        return None
