"""Reads the fault benchmark's results, and formats them as Markdown tables."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from statistics import mean, median
from typing import Any

from faults_plan import CRASHES, HANGS, PAUSES, TITLES
from faults_score import (
    FAULT_INTERVAL_S,
    Bounds,
    Score,
    compute_advantage,
    compute_goodput,
    compute_time_lost,
)
from launchers import LAUNCHERS

Row = dict[str, Any]

NOT_RUN = "not run"
PLAIN_PEERS, TUNED_PEERS = ("torchrun", "ft_launcher"), ("torchrun-tuned", "ft_launcher-tuned")
# A heading, launchpad's variant, the peers, and the target ratio of their time lost to its own.
CRASH_GOALS = (
    ("Against plain peers", "launchpad", PLAIN_PEERS, 10),
    ("Against all peers", "launchpad", PLAIN_PEERS + TUNED_PEERS, 10),
)
HANG_GOALS = (
    ("Plain against plain", "launchpad", PLAIN_PEERS, 10),
    ("Tuned against tuned", "launchpad-tuned", TUNED_PEERS, 2),
)


class Results:
    def __init__(self, path: Path) -> None:
        rows = map(json.loads, filter(str.strip, path.read_text().splitlines()))
        self._rows = {(row["launcher"], row["kind"], row["seed"]): row for row in rows}.values()
        self.launchers = [name for name in LAUNCHERS if self.get_rows(name, TITLES)]

    def list_kinds(self, requested_kinds: Iterable[str]) -> list[str]:
        return [kind for kind in requested_kinds if any(row["kind"] == kind for row in self._rows)]

    def get_rows(self, launcher: str, kinds: Collection[str]) -> list[Row]:
        return [row for row in self._rows if row["launcher"] == launcher and row["kind"] in kinds]

    def list_restarts(self, launcher: str) -> set[tuple[str, int]]:
        rows = self.get_rows(launcher, TITLES)
        return {(row["kind"], row["seed"]) for row in rows if row["outcome"] == "restarted"}

    def get_scores(self, launcher: str, kind: str) -> list[Score]:
        names = [field.name for field in fields(Score)]
        return [Score(*(row[name] for name in names)) for row in self.get_rows(launcher, [kind])]

    def get_time_lost(self, launcher: str, kind: str) -> Bounds | None:
        scores = self.get_scores(launcher, kind)
        return compute_time_lost(scores) if scores else None


def format_title(launcher: str) -> str:
    return launcher.replace("-tuned", ", tuned")


def format_time(bounds: Bounds | None) -> str:
    if bounds is None:
        return NOT_RUN
    if bounds.low == math.inf:
        return "job lost"
    digits = 2 if bounds.low < 1 else 1 if bounds.low < 100 else 0
    return f"{'' if bounds.is_exact else 'more than '}{bounds.low:.{digits}f} s"


def format_advantage(bounds: Bounds, goal: float) -> str:
    if bounds.low == math.inf:
        return "no peer recovers"
    verdict = "" if bounds.low >= goal else ", **missed**" if bounds.high < goal else ", not shown"
    # Rounded down, so that a miss never reads as the goal.
    digits = 0 if bounds.low >= 10 else 1 if bounds.low >= 1 else 2
    times = f"{math.floor(bounds.low * 10**digits) / 10**digits:.{digits}f}"
    return f"{'' if bounds.is_exact else 'more than '}{times}x{verdict}"


def format_tables(results: Results) -> str:
    parts = [
        _format_time_lost_table(results, "Time lost to a crash", CRASHES, CRASH_GOALS),
        _format_time_lost_table(results, "Time lost to a hang", HANGS, HANG_GOALS),
        _format_table(["", *map(format_title, results.launchers)], _build_summary_rows(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _format_time_lost_table(
    results: Results,
    title: str,
    kinds: Iterable[str],
    goals: Sequence[tuple[str, str, tuple[str, ...], int]],
) -> str:
    rows = []
    for kind in results.list_kinds(kinds):
        row = [
            TITLES[kind],
            *(format_time(results.get_time_lost(n, kind)) for n in results.launchers),
        ]
        for _, launcher_name, peers, goal in goals:
            own_bounds = results.get_time_lost(launcher_name, kind)
            peer_bounds = [
                bounds for peer in peers if (bounds := results.get_time_lost(peer, kind))
            ]
            row += [
                format_advantage(compute_advantage(own_bounds, peer_bounds), goal)
                if own_bounds and peer_bounds
                else NOT_RUN
            ]
        rows.append(row)
    headings = [f"{heading} (goal {goal}x)" for heading, _, _, goal in goals]
    return _format_table([title, *map(format_title, results.launchers), *headings], rows)


def _build_summary_rows(results: Results) -> list[list[str]]:
    def build_row(
        title: str, kinds: Collection[str], format_cell: Callable[[list[Row]], str]
    ) -> list[str]:
        rows_by_launcher = (results.get_rows(launcher, kinds) for launcher in results.launchers)
        return [title, *(format_cell(rows) if rows else NOT_RUN for rows in rows_by_launcher)]

    def make_goodput_formatter(kinds: Iterable[str]) -> Callable[[list[Row]], str]:
        def format_cell(rows: list[Row]) -> str:
            scores = [
                results.get_scores(rows[0]["launcher"], kind) for kind in results.list_kinds(kinds)
            ]
            if not all(scores):
                return NOT_RUN
            share = compute_goodput(scores)
            return f"{'' if share.is_exact else 'at most '}{share.high:.1%}"

        return format_cell

    def format_steps_redone(rows: list[Row]) -> str:
        """Use only faults after which every launcher restarted, so the means are comparable."""
        shared = set.intersection(
            *(results.list_restarts(launcher) for launcher in results.launchers)
        )
        counts = [row["steps_redone"] for row in rows if (row["kind"], row["seed"]) in shared]
        return f"{mean(counts):.1f}" if counts else NOT_RUN

    faults, rate = CRASHES | HANGS, f"every {FAULT_INTERVAL_S // 60} min"
    lines = [
        build_row("Correct rank blamed: crashes", CRASHES, _format_blame),
        build_row("Correct rank blamed: hangs", HANGS, _format_blame),
        build_row("Work lost: steps redone, mean", faults, format_steps_redone),
        build_row("Work lost: the entire job", faults, _format_jobs_lost),
        *(build_row(f"Healthy: {PAUSES[kind]}", [kind], _format_false_alarms) for kind in PAUSES),
        build_row(f"Goodput, a crash {rate}", CRASHES, make_goodput_formatter(CRASHES)),
        build_row(f"Goodput, a hang {rate}", HANGS, make_goodput_formatter(HANGS)),
        build_row(
            "Launch to the first step", CRASHES, _make_median_formatter("launch_s", 1, "{:.1f} s")
        ),
        build_row(
            "Host memory", CRASHES, _make_median_formatter("memory_bytes", 2**20, "{:.0f} MB")
        ),
        build_row(
            "Version", TITLES, lambda rows: ", ".join(sorted({row["version"] for row in rows}))
        ),
    ]
    return [cells for cells in lines if set(cells[1:]) - {NOT_RUN}]


def _format_blame(rows: list[Row]) -> str:
    return f"{sum(row['blamed'] == [row['rank']] for row in rows)} of {len(rows)}"


def _format_jobs_lost(rows: list[Row]) -> str:
    return f"{sum(row['outcome'] == 'job-lost' for row in rows)} of {len(rows)}"


def _format_false_alarms(rows: list[Row]) -> str:
    return (
        "not interrupted" if all(row["outcome"] == "went-on" for row in rows) else "**false alarm**"
    )


def _make_median_formatter(key: str, unit: float, template: str) -> Callable[[list[Row]], str]:
    def format_cell(rows: list[Row]) -> str:
        values = [row[key] for row in rows if row[key]]
        return template.format(median(values) / unit) if values else NOT_RUN

    return format_cell


def _format_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if rows else ""
