"""Divides a run's wall time into the parts that docs/reports.md defines. Pure."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from launchpad.record.checkpoint_interval import advise_interval
from launchpad.record.lineage import SavePoint

Report = dict[str, Any]

PARTS = (
    *("training", "saving", "redone", "detection", "restart"),
    *("startup", "finishing", "queueing", "stopped"),
)


class Span(NamedTuple):
    start: float
    end: float
    part: str  # never `saving`: saves are many, and lie within `training` and `redone`
    attempt: int | None


# The start time of a part, the part, and the attempt number.
_Transition = tuple[float, str, int | None]


def compute_goodput(report: Report, now: float) -> Report:
    """Return the seconds of each part, which sum to the wall time, and the training share."""
    retained_points = _find_retained_points(report)
    attempts = {attempt["number"]: attempt for attempt in report["attempts"]}
    seconds = dict.fromkeys(PARTS, 0.0)
    for start, end, part, attempt_number in _build_spans(report, now, retained_points):
        saving_s = 0.0
        if attempt_number is not None and part in ("training", "redone"):
            saving_s = min(
                _get_saving_s(attempts[attempt_number], retained_points.get(attempt_number), part),
                end - start,
            )
        seconds[part] += end - start - saving_s
        seconds["saving"] += saving_s
    wall_s = sum(seconds.values())
    running_s = wall_s - seconds["queueing"] - seconds["stopped"]
    trained_attempts = [attempt for attempt in attempts.values() if _get_training_start(attempt)]
    is_known = bool(trained_attempts) and running_s > 0
    return {
        "share": round(seconds["training"] / wall_s, 6) if is_known else None,
        "share_while_running": round(seconds["training"] / running_s, 6) if is_known else None,
        "wall_s": round(wall_s, 3),
        "seconds": {part: round(part_s, 3) for part, part_s in seconds.items()},
        "is_exact": all(
            attempt.get("progress") for attempt in trained_attempts if attempt["ended"]
        ),
        "checkpoint_interval": advise_interval(trained_attempts, seconds),
    }


def build_timeline(report: Report, now: float) -> list[Span]:
    """Return contiguous spans from the first submission or start to the end of the run."""
    return _build_spans(report, now, _find_retained_points(report))


def _build_spans(report: Report, now: float, retained_points: dict[int, SavePoint]) -> list[Span]:
    end = report["ended"] or now
    # Among simultaneous transitions the last wins, so a supervisor's end also ends its attempt.
    transitions = [
        *_iterate_attempt_transitions(report, end, retained_points),
        *_iterate_run_transitions(report),
    ]
    transitions.sort(key=lambda transition: transition[0])
    transitions = [
        *(transition for transition in transitions if transition[0] < end),
        (end, "", None),
    ]
    return [
        Span(start, until, part, attempt)
        for (start, part, attempt), (until, _, _) in pairwise(transitions)
        if until > start
    ]


def _iterate_run_transitions(report: Report) -> Iterator[_Transition]:
    history = report["history"]
    first_attempt = min((attempt["started"] for attempt in report["attempts"]), default=None)
    for time, state in history:
        if state == "running":
            is_first = first_attempt is None or time <= first_attempt
            yield time, "startup" if is_first else "restart", None
        else:
            yield time, "queueing" if state == "queued" else "stopped", None
    for time in report["submissions"]:  # a laptop's clock may be ahead of the cluster's
        if (
            next((state for changed_at, state in reversed(history) if changed_at <= time), None)
            != "running"
        ):
            yield time, "queueing", None


def _iterate_attempt_transitions(
    report: Report, end: float, retained_points: dict[int, SavePoint]
) -> Iterator[_Transition]:
    attempts = report["attempts"]
    for attempt, is_retained in zip(attempts, _list_fully_retained(report), strict=True):
        attempt_number, progress = attempt["number"], attempt.get("progress") or {}
        is_running = (
            is_retained and attempt is attempts[-1] and not (attempt["ended"] or report["ended"])
        )
        ended_at = end if is_running else attempt.get("seen") or attempt["ended"] or end
        detected_at = min(progress.get("noticed", ended_at), ended_at)
        until = min(progress.get("until", detected_at), detected_at)
        is_new = attempt is attempts[0] or attempt.get("continued")
        yield attempt["started"], "startup" if is_new else "restart", attempt_number
        if training_start := _get_training_start(attempt):
            point = retained_points.get(attempt_number)
            until = max(until, training_start)
            retained_until = (
                min(max(point["time"], training_start), until) if point else training_start
            )
            yield from (
                (training_start, "training", attempt_number),
                (retained_until, "redone", attempt_number),
            )
        until = max(until, attempt["started"])
        has_finished = is_retained and (not is_running or "noticed" in progress)
        yield until, "finishing" if has_finished else "detection", attempt_number
        is_restarted = (attempt["decision"] or {}).get("action") == "restart"
        yield max(detected_at, until), "restart" if is_restarted else "finishing", attempt_number


def _list_fully_retained(report: Report) -> list[bool]:
    """Return, per attempt, whether all of its work is retained, saved or not.

    A wrapped command may run several jobs, so this can be true of several attempts.
    """
    attempts = report["attempts"]
    continued_flags = [attempt.get("continued") for attempt in attempts[1:]]
    continued_flags += [report["state"] in ("running", "succeeded")] * bool(attempts)
    return [
        bool(was_continued and not attempt["cause"])
        for attempt, was_continued in zip(attempts, continued_flags, strict=True)
    ]


def _find_retained_points(report: Report) -> dict[int, SavePoint]:
    """For each attempt that the current state descends from, return its last retained point."""
    attempts = {attempt["number"]: attempt for attempt in report["attempts"]}
    last_points: dict[int | None, SavePoint | None] = {}  # by job
    for attempt, is_retained in zip(report["attempts"], _list_fully_retained(report), strict=True):
        end_point = {"attempt": attempt["number"], "time": math.inf, "save_s": 0}
        saved_point = attempt.get("saved_until") or attempt.get("origin")
        last_points[attempt.get("job")] = end_point if is_retained else saved_point
    retained_points: dict[int, SavePoint] = {}
    for point in last_points.values():
        while point and point["time"] > retained_points.get(point["attempt"], {"time": 0})["time"]:
            retained_points[point["attempt"]] = point
            point = attempts[point["attempt"]].get("origin")
    return retained_points


def _get_training_start(attempt: Report) -> float | None:
    """Estimate when the first step began: only its end is reported, so assume the mean duration."""
    progress, first_step = attempt.get("progress") or {}, attempt["first_step"]
    if not first_step:
        return progress.get("trained_from")
    step_s = 0.0
    if progress.get("steps", 0) > 1:
        step_s = (progress["worked"] - first_step - progress["saving_s"]) / (progress["steps"] - 1)
    return float(max(first_step - max(step_s, 0), attempt["started"]))


def _get_saving_s(attempt: Report, retained_point: SavePoint | None, part: str) -> float:
    """Return the part's share of the time blocked by saves, in proportion to save durations."""
    save_durations_s = attempt.get("save_s", 0)
    progress = attempt.get("progress") or {}
    total_s = float(progress.get("saving_s", save_durations_s) or 0)
    retained_share = 1.0 if retained_point else 0.0
    if (
        retained_point
        and save_durations_s
        and retained_point["time"] < progress.get("until", math.inf)
    ):
        retained_share = retained_point["save_s"] / save_durations_s
    return total_s * (retained_share if part == "training" else 1 - retained_share)
