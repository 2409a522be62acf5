"""Computes the optimal checkpoint interval from the failure rate and the save duration. Pure.

The model and the estimate are those of J. T. Daly, "A higher order estimate of the optimum
checkpoint interval for restart dumps" (2006), which refines Young's sqrt(2 x save x MTBF).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_MIN_FAILURE_COUNT = 3
_BACKGROUND_SHARE = 0.1  # saves that block for less of their duration are asynchronous


def compute_optimal_interval_s(save_s: float, between_failures_s: float) -> float:
    """Return the optimal training time between two saves."""
    ratio = save_s / (2 * between_failures_s)
    if ratio >= 1:
        return between_failures_s
    young_s = math.sqrt(2 * save_s * between_failures_s)
    return young_s * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_s


def compute_expected_loss(interval_s: float, save_s: float, between_failures_s: float) -> float:
    """Return the share of time lost to saves and redone work, assuming Poisson failures."""
    exposure = min((interval_s + save_s) / between_failures_s, 100)
    return 1 - interval_s / (between_failures_s * math.expm1(exposure))


def advise_interval(
    trained_attempts: Sequence[Mapping[str, Any]], seconds: Mapping[str, float]
) -> dict[str, Any]:
    """`basis` is `enough` or `few-failures` if `best_s` is set, or else names what is missing."""
    working_s = seconds["training"] + seconds["redone"]
    save_count = sum(attempt.get("saves", 0) for attempt in trained_attempts)
    progress = [attempt.get("progress") or {} for attempt in trained_attempts]
    step_count = sum(
        a["steps"] or p.get("steps", 0) for a, p in zip(trained_attempts, progress, strict=True)
    )
    # A termination notice with a final save loses no work at any interval.
    failure_count = sum(
        bool(attempt["cause"]) and not attempt_progress.get("has_last_save")
        for attempt, attempt_progress in zip(trained_attempts, progress, strict=True)
    )
    advice: dict[str, Any] = {
        "failures": failure_count,
        "saves": save_count,
        "between_failures_s": (working_s + seconds["saving"]) / failure_count
        if failure_count
        else None,
        "save_s": seconds["saving"] / save_count if save_count else None,
        "current_s": working_s / save_count if save_count else None,
        **dict.fromkeys(("best_s", "best_steps", "current_loss", "best_loss")),
    }
    if not save_count or not working_s:
        advice["basis"] = "no-saves"
    elif not failure_count:
        advice["basis"] = "no-failures"
    elif seconds["saving"] <= _BACKGROUND_SHARE * sum(
        attempt["save_s"] for attempt in trained_attempts
    ):
        advice["basis"] = "unmeasured-saves"
    else:
        model_inputs = advice["save_s"], advice["between_failures_s"]
        step_s = working_s / step_count if step_count else 0
        best_s = max(compute_optimal_interval_s(*model_inputs), step_s)
        advice.update(
            basis="enough" if failure_count >= _MIN_FAILURE_COUNT else "few-failures",
            best_s=best_s,
            best_steps=round(best_s / step_s) if step_s else None,
            current_loss=compute_expected_loss(advice["current_s"], *model_inputs),
            best_loss=compute_expected_loss(best_s, *model_inputs),
        )
    return {
        key: round(value, 4) if isinstance(value, float) else value for key, value in advice.items()
    }
