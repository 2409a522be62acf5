"""Streams a run's logs from a pod to the client, by offset, so that another pod can continue."""

import base64
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from launchpad.record.log_index import LogChunk, read_chunks
from launchpad.record.log_reader import find_tail_positions, list_logs
from launchpad.record.log_renderer import LogRenderer
from launchpad.record.run_directory import RunDirectory
from launchpad.serialization import decode_record, encode_record

_POLL_INTERVAL_S = 0.25
_MAX_FOLLOW_S = 120  # Kubernetes does not stop an exec command when its client disconnects


def send_logs(request: str) -> None:
    """Run in the pod. Print one JSON line per chunk, and an empty line after each batch."""
    query = json.loads(request)
    run_directory, offsets = RunDirectory(Path(query["folder"])), query["offsets"]
    deadline, is_first = time.monotonic() + _MAX_FOLLOW_S * query["follow"], True
    while True:
        logs = (
            list_logs(run_directory, query["rank"], query["attempt"])
            if run_directory.path.exists()
            else {}
        )
        logs = {
            p: d for p, d in logs.items() if _parse_attempt_number(p.parent.name) >= query["since"]
        }
        if is_first:
            positions = {} if query["tail"] is None else find_tail_positions(logs, query["tail"])
            offsets = {_get_log_name(path): 0 for path in logs} | offsets
            offsets |= {_get_log_name(path): offset for path, (offset, _) in positions.items()}
            skipped = {_get_log_name(path): count for path, (_, count) in positions.items()}
            print(json.dumps({"offsets": offsets, "skipped_lines": skipped}))
        for path, directory in logs.items():
            name = _get_log_name(path)
            for chunk in read_chunks(
                directory, path.name, offsets.get(name, 0), is_final=not query["follow"]
            ):
                offsets[name] = chunk.next_offset
                fields = {key: value for key, value in encode_record(chunk).items() if value}
                data = base64.b64encode(chunk.data).decode()
                print(json.dumps(fields | {"name": name, "data": data}))
        print(flush=True)
        if time.monotonic() >= deadline:
            return
        is_first = False
        time.sleep(_POLL_INTERVAL_S)


def _get_log_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _parse_attempt_number(name: str) -> int:
    return int(name.partition("/")[0].removeprefix("attempt-"))


class LogFeed:
    """The client side: tracks the offsets, and decodes the output of `send_logs`."""

    def __init__(
        self, run_path: str, rank: int | None, attempt: int | None, tail: int | None
    ) -> None:
        self._query: dict[str, Any] = {"folder": run_path, "rank": rank, "attempt": attempt}
        self._tail, self._min_attempt_number = tail, 0
        self._offsets: dict[str, int] = {}
        self._renderers: dict[str, LogRenderer] = {}

    @property
    def has_logs(self) -> bool:
        return bool(self._offsets)

    def build_request(self, follow: bool) -> str:
        offsets = {
            k: v
            for k, v in self._offsets.items()
            if _parse_attempt_number(k) >= self._min_attempt_number
        }
        position = {
            "offsets": offsets,
            "since": self._min_attempt_number,
            "tail": self._tail,
            "follow": follow,
        }
        return json.dumps(self._query | position, separators=(",", ":"))

    def decode_output(self, output: Iterable[bytes]) -> Iterator[str]:
        """Yield blocks of complete lines. The next request repeats a truncated message."""
        pending = b""
        for data in output:
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                yield from (
                    self._handle_message(json.loads(line)) if line else self._handle_end_of_batch()
                )

    def flush(self, before_attempt: float = float("inf")) -> Iterator[str]:
        for name in [
            name for name in self._renderers if _parse_attempt_number(name) < before_attempt
        ]:
            yield self._renderers.pop(name).flush()

    def _handle_message(self, message: dict[str, Any]) -> Iterator[str]:
        if "offsets" in message:
            self._offsets |= message["offsets"]
            for name, line_count in message.get("skipped_lines", {}).items():
                self._renderers[name] = LogRenderer(line_count)
            self._tail = None
            return
        name, data = message.pop("name"), base64.b64decode(message.pop("data"))
        yield from self.flush(before_attempt=_parse_attempt_number(name))
        # A pod that writes format 1 sends only the data.
        message.setdefault("next_offset", self._offsets.get(name, 0) + len(data))
        self._offsets[name] = message["next_offset"]
        chunk = decode_record(LogChunk, message | {"data": data})
        yield self._renderers.setdefault(name, LogRenderer()).feed(chunk)

    def _handle_end_of_batch(self) -> Iterator[str]:
        """Omit finished attempts from later requests, to keep the requests short."""
        self._min_attempt_number = max(
            max(map(_parse_attempt_number, self._offsets), default=0) - 1, 0
        )
        return self.flush(before_attempt=self._min_attempt_number)
