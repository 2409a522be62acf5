"""Scores a fault from the job's events, and aggregates scores. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from running_job import SAVE_EVERY, JobEvent

FAULT_INTERVAL_S = 600


@dataclass(frozen=True)
class Score:
    outcome: str  # "restarted", "went-on", "capped", or "job-lost"
    lost_s: float | None = None  # from the fault to the end of the next step; if capped, the cap
    steps_redone: int | None = None
    setback_s: float | None = None  # the delay against an uninterrupted job, after recovery


@dataclass(frozen=True)
class Bounds:
    """`low` and `high` are equal unless a cap or a lost job leaves only a bound."""

    low: float
    high: float

    @property
    def is_exact(self) -> bool:
        return self.low == self.high


def get_outcome(before: Sequence[JobEvent], after: Sequence[JobEvent]) -> str | None:
    """Return the outcome that the events after an injection show, or None if it is pending."""
    if any(event.kind == "corrupt" for event in after):
        return "job-lost"
    fault = _find_last_fault(after)
    later_steps = [
        event for event in after if fault and event.kind == "step" and event.at > fault.at
    ]
    if any(event.pid != before[-1].pid for event in later_steps):
        return "restarted"
    # The surviving ranks may still finish the current step.
    return "went-on" if len(later_steps) > 1 else None


def score_fault(
    before: Sequence[JobEvent], after: Sequence[JobEvent], cap_s: float, has_ended: bool
) -> Score:
    outcome = get_outcome(before, after) or ("job-lost" if has_ended else "capped")
    if outcome != "restarted":
        return Score(outcome, lost_s=cap_s if outcome == "capped" else None)
    fault = _find_last_fault(after)
    assert fault is not None
    steps = [event for event in (*before, *after) if event.kind == "step"]
    old_steps = [event for event in steps if event.pid == before[-1].pid]
    new_steps = [event for event in steps if event.pid != before[-1].pid and event.at > fault.at]
    period = old_steps[-SAVE_EVERY - 1 :]
    step_s = (period[-1].at - period[0].at) / (len(period) - 1)
    return Score(
        outcome,
        lost_s=new_steps[0].at - fault.at,
        steps_redone=old_steps[-1].step - (new_steps[0].step - 1),
        setback_s=new_steps[-1].at - fault.at - (new_steps[-1].step - old_steps[-1].step) * step_s,
    )


def _find_last_fault(events: Sequence[JobEvent]) -> JobEvent | None:
    return next((event for event in reversed(events) if event.kind == "fault"), None)


def compute_time_lost(scores: Sequence[Score]) -> Bounds:
    """Return the median. A lost job never takes its next step."""
    lows = [math.inf if score.lost_s is None else score.lost_s for score in scores]
    highs = [score.lost_s if score.outcome == "restarted" else math.inf for score in scores]
    return Bounds(median(lows), median(highs))


def compute_advantage(launchpad_bounds: Bounds, peers: Sequence[Bounds]) -> Bounds:
    """Return the best peer's time lost, divided by launchpad's."""
    low, high = min(peer.low for peer in peers), min(peer.high for peer in peers)
    if launchpad_bounds.high == math.inf:
        return Bounds(0, 0 if launchpad_bounds.low == math.inf else high / launchpad_bounds.low)
    return Bounds(low / launchpad_bounds.high, high / launchpad_bounds.low)


def compute_goodput(scores_by_kind: Sequence[Sequence[Score]]) -> Bounds:
    """Return the share of time spent training, with one fault per FAULT_INTERVAL_S of training.

    The kinds are equally likely. A lost job has lost at least one such interval.
    """

    def get_min_setback_s(score: Score) -> float:
        if score.outcome == "restarted":
            return max(score.setback_s or 0, score.lost_s or 0)
        return score.lost_s or FAULT_INTERVAL_S

    setback_s = mean(median(map(get_min_setback_s, scores)) for scores in scores_by_kind)
    share = FAULT_INTERVAL_S / (FAULT_INTERVAL_S + setback_s)
    is_exact = all(score.outcome == "restarted" for scores in scores_by_kind for score in scores)
    return Bounds(share if is_exact else 0, share)
