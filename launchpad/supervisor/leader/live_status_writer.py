"""Writes an attempt's live rank status, memory history and timing, for `top` and `report`."""

import json
import time
from typing import Any

from launchpad.probe.wire import Message
from launchpad.record.memory_history import MemoryHistory
from launchpad.record.writer import write_private
from launchpad.redaction import get_redactor
from launchpad.serialization import encode_record
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.watchdog.formatting import describe_stall, get_rank_statuses
from launchpad.watchdog.observations import Sample
from launchpad.watchdog.step_rate import SaveTimer
from launchpad.watchdog.watchdog import Watchdog

_MEMORY_WRITE_INTERVAL_S = 30.0


class LiveStatusWriter:
    def __init__(self, context: RunContext) -> None:
        self._agent_group, self._reporter = context.agent_group, context.reporter
        # The HTML report may be generated in a shell that does not have the job's secrets.
        if fingerprints := get_redactor().list_fingerprints():
            context.reporter.writer.record("secrets", fingerprints=fingerprints)
        self._save_timer = SaveTimer()
        self._ram_history, self._gpu_history = MemoryHistory(), MemoryHistory()
        self._started_at = self._next_memory_write_at = time.time()
        self._last_step_at, self._step_count = 0.0, 0
        self._progress_at_stop: dict[str, Any] | None = None

    def handle_message(self, rank: int, message: Message) -> None:
        kind, now = message["kind"], time.time()
        save_key = (rank, message.get("pid"), message.get("save"))
        if kind == "first-step" and not self._step_count:
            self._save_timer = SaveTimer()  # a save before the first step counts as startup time
            self._step_count = 1
        elif kind == "checkpoint-begin":
            self._save_timer.begin_save(save_key, message["steps"], now)
        elif kind == "checkpoint-end":
            self._save_timer.end_save(save_key, message["steps"], now)
        elif kind == "exiting" and message.get("stepped_at"):  # the last steps are never sampled
            self._last_step_at = max(self._last_step_at, min(message["stepped_at"], now))
            self._step_count = max(self._step_count, message["steps"])

    def write_live_status(self, watchdog: Watchdog, pids: dict[int, int]) -> None:
        with self._reporter.console.suppress_errors("the live status writer"):
            self._write_live_status(watchdog, pids)

    def _write_live_status(self, watchdog: Watchdog, pids: dict[int, int]) -> None:
        now, samples = time.time(), sorted(watchdog.samples, key=lambda sample: sample.rank)
        ranks = [
            {"pid": pids.get(sample.rank), **_build_rank_status(sample, watchdog)}
            for sample in samples
        ]
        stall_summary = None
        if analysis := watchdog.analysis:
            stall_summary = {"text": describe_stall(analysis), "suspects": analysis.suspects}
            statuses = get_rank_statuses(analysis)
            ranks = [rank | statuses.get(rank["rank"], {}) for rank in ranks]
        progress = self._progress_at_stop or self._compute_progress(watchdog)
        if watchdog.is_stuck and not self._progress_at_stop:
            progress["until"] = progress["worked"]
        self._reporter.writer.write_live_status(
            attempt=self._reporter.writer.attempt,
            progress=progress,
            stall=watchdog.reported_stall,
            pause=stall_summary,
            ranks=ranks,
            silent_nodes=self._agent_group.unreachable_nodes,
        )
        if not self._progress_at_stop:
            self._record_memory(watchdog, now)
        if now >= self._next_memory_write_at:
            self._next_memory_write_at = now + min(
                (now - self._started_at) / 4, _MEMORY_WRITE_INTERVAL_S
            )
            self._write_memory_history()

    def record_stop(self, watchdog: Watchdog) -> None:
        """Record the time at which the leader detected the end of the attempt."""
        now = time.time()
        self._progress_at_stop = self._compute_progress(watchdog) | {"noticed": round(now, 3)}
        self._progress_at_stop["until"] = self._progress_at_stop[
            "worked" if watchdog.is_stuck else "noticed"
        ]
        self._record_memory(watchdog, now)

    def close(
        self,
        watchdog: Watchdog,
        first_failure: tuple[int, float] | None,
        has_hung: bool,
        is_stop_requested: bool,
    ) -> None:
        """Record the attempt's `progress` event and its memory history.

        `first_failure` is a rank and a monotonic time. If there is no failure, hang or stop
        request, the ranks finished normally.
        """
        progress = self._progress_at_stop or self._compute_progress(watchdog)
        if has_hung or not (first_failure or is_stop_requested):
            progress["until"] = progress["worked"]
        if first_failure and not is_stop_requested:
            failed_at = round(time.time() - (time.monotonic() - first_failure[1]), 3)
            progress["until"] = min(progress["until"], failed_at)
        # Training continued after the stop request, until a final save.
        elif is_stop_requested and self._save_timer.ended_at > progress["noticed"]:
            progress |= self._compute_progress(watchdog) | {"has_last_save": True}
            progress["until"] = progress["noticed"] = progress["worked"]
        self._reporter.record("progress", **progress)
        self._write_memory_history()

    def _compute_progress(self, watchdog: Watchdog) -> dict[str, Any]:
        step_rate = watchdog.step_rate
        return {
            "trained_from": step_rate.training_started_at
            and round(step_rate.training_started_at, 3),
            "worked": round(
                max(step_rate.last_work_at, self._last_step_at, self._save_timer.ended_at), 3
            ),
            "steps": max([self._step_count, *(sample.step_count for sample in watchdog.samples)]),
            "saving_s": round(self._save_timer.seconds, 3),
        }

    def _record_memory(self, watchdog: Watchdog, now: float) -> None:
        self._ram_history.add(now, {sample.rank: sample.ram_bytes for sample in watchdog.samples})
        self._gpu_history.add(now, {s.rank: s.gpu.used_bytes for s in watchdog.samples if s.gpu})

    def _write_memory_history(self) -> None:
        histories = {"ram": self._ram_history.to_json(), "gpu": self._gpu_history.to_json()}
        if histories["ram"]:
            path = self._reporter.run_directory.get_memory_file(self._reporter.writer.attempt or 0)
            write_private(path, json.dumps(histories, separators=(",", ":")).encode())


def _build_rank_status(sample: Sample, watchdog: Watchdog) -> dict[str, Any]:
    rate, gpu = watchdog.step_rate.get_steps_per_s(sample.rank), sample.gpu
    return {
        "rank": sample.rank,
        "state": sample.state,
        "steps": sample.step_count,
        "where": sample.function,
        "place": sample.location,
        "waiting": sample.waiting,
        "ram_bytes": sample.ram_bytes,
        "steps_per_s": rate and float(f"{rate:.4g}"),
        "waiting_share": watchdog.step_rate.get_waiting_share(sample.rank),
        "gpu": gpu and encode_record(gpu),
    }
