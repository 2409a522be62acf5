"""Converts a run's report to Prometheus metrics. No label holds a rank, to bound cardinality."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.registry import Collector

from launchpad.record.report import Report, build_report, count_restarts
from launchpad.record.run_directory import RunDirectory
from launchpad.watchdog.observations import RankState

_CACHE_TTL_S = 1.0

_Samples = float | dict[str, float] | None  # None while it is not known


class RunCollector(Collector):
    """Reads the run directory, as `status` does, and shares no state with the event loop."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._run_directory, self._lock = run_directory, threading.Lock()
        self._metrics: list[Metric] = []
        self._expires_at = 0.0

    def collect(self) -> list[Metric]:
        with self._lock:  # concurrent scrapers share one cached result
            if time.monotonic() >= self._expires_at:
                self._metrics = build_metrics(build_report(self._run_directory))
                self._expires_at = time.monotonic() + _CACHE_TTL_S
            return self._metrics


def build_metrics(report: Report) -> list[Metric]:
    metrics = []
    for declaration, help, samples in (
        *_iterate_run_metrics(report),
        *_iterate_rank_metrics(report),
    ):
        name, _, label = f"launchpad_{declaration}".partition(" by ")
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), help, kind)
        for key, value in (samples if isinstance(samples, dict) else {"": samples}).items():
            if value is not None:
                labels = {"run": report["id"]} | ({label: key} if label else {})
                metric.add_sample(name, labels, float(value))
        metrics.append(metric)
    return metrics


def _iterate_run_metrics(report: Report) -> Iterator[tuple[str, str, _Samples]]:
    attempts, checkpoint, goodput = (
        report["attempts"],
        report["checkpoint"] or {},
        report["goodput"],
    )
    attempt = attempts[-1] if attempts else {}
    causes = Counter(attempt["cause"] for attempt in attempts if attempt["cause"])
    is_ready = (attempt.get("standby") or {}).get("state") == "ready"
    yield "start_time_seconds", "When the run first started.", report["started"]
    yield "attempt", "The number of the present attempt, from 0.", attempt.get("number")
    yield "restarts_total", "Restarts and requeues.", count_restarts(report)
    yield "failures_total by cause", "Attempts that failed.", dict(causes)
    yield "standby_ready", "1 if a restart would need no imports.", is_ready
    yield (
        "checkpoint_time_seconds",
        "When the last valid checkpoint was saved.",
        checkpoint.get("time"),
    )
    yield "checkpoint_step", "The step of the last valid checkpoint.", checkpoint.get("step")
    yield "goodput_ratio", "The share of the run's time that was useful training.", goodput["share"]
    yield "spent_seconds by part", "The run's wall time, by part.", goodput["seconds"]


def _iterate_rank_metrics(report: Report) -> Iterator[tuple[str, str, _Samples]]:
    live = report["live"] or {}
    ranks = live.get("ranks", [])
    gpus = [rank["gpu"] for rank in ranks if rank.get("gpu")]
    states = Counter(rank["state"] for rank in ranks)
    by_state: dict[str, float] = {state: states[state] for state in get_args(RankState)}
    yield "sample_time_seconds", "When the ranks were last sampled.", live.get("time")
    yield "stalled", "1 while the job makes no progress.", bool(live.get("stall"))
    yield (
        "silent_nodes",
        "Nodes that are unreachable from node 0.",
        len(live.get("silent_nodes") or ()),
    )
    yield "ranks by state", "Ranks, by the state of their process.", by_state
    yield "ranks_waiting", "Ranks inside a collective.", sum(bool(r["waiting"]) for r in ranks)
    for name, help, source, key in (
        ("steps", "A rank's optimizer steps in this attempt.", ranks, "steps"),
        ("steps_per_second", "A rank's rate of optimizer steps.", ranks, "steps_per_s"),
        ("ram_bytes", "A rank's host RAM, with its workers'.", ranks, "ram_bytes"),
        ("gpu_busy_percent", "The load of a rank's GPU.", gpus, "percent"),
        ("gpu_memory_bytes", "The memory in use on a rank's GPU.", gpus, "used_bytes"),
    ):
        values = [value for entry in source if (value := entry.get(key)) is not None]
        yield f"rank_{name} by of", help, _summarize_values(values)


def _summarize_values(values: list[float]) -> _Samples:
    if not values:
        return None
    return {"min": min(values), "mean": sum(values) / len(values), "max": max(values)}
