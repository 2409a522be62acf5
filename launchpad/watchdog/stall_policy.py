"""Pure policy: whether to report a stall, and whether the stall terminates the attempt."""

import math
from dataclasses import dataclass, field

from launchpad.diagnosis.evidence import TerminationReason
from launchpad.units import format_duration
from launchpad.watchdog.formatting import describe_stall, format_operation, format_stack_notes
from launchpad.watchdog.stall_analysis import StallAnalysis

FIRST_INSPECTION_S = 3.0
FIRST_INSPECTION_IF_ALL_WAIT_S = 1.0
REPORT_DELAY_S = 10.0
STARTUP_REPORT_DELAY_S = 60.0
STOPPED_TIMEOUT_S = 30.0
MIN_STARTUP_TIMEOUT_S = 120.0
_LARGE_JOB_RANK_COUNT = 64
_MAX_RECORDED_STALLS = 64


@dataclass
class StallHistory:
    """The stalls that the run has had so far. It persists across attempts."""

    longest_stall_s: float = 0.0
    has_trained: bool = False
    # The code locations and duration of each stall that ended without intervention.
    ended_stalls: list[tuple[frozenset[str], float]] = field(default_factory=list)
    suspected_locations: set[str | None] = field(default_factory=set)

    def record_stall(self, code_locations: frozenset[str], duration_s: float) -> None:
        self.ended_stalls = [
            *self.ended_stalls[-_MAX_RECORDED_STALLS:],
            (code_locations, duration_s),
        ]

    def get_longest_duration_s(self, code_locations: frozenset[str]) -> float:
        """Return the duration of the longest ended stall that covered `code_locations`."""
        return max(
            (
                ended_duration_s
                for locations, ended_duration_s in self.ended_stalls
                if code_locations <= locations
            ),
            default=0.0,
        )


@dataclass(frozen=True)
class StallLimits:
    idle_timeout_s: float
    hang_timeout_s: float | None = None
    may_end_suspected_hang: bool = True
    may_kill: bool = True


@dataclass(frozen=True)
class Stall:
    """A stall in progress, with the durations that the policy compares with its limits."""

    analysis: StallAnalysis
    no_progress_s: float  # since the last step or collective
    no_output_s: float  # since the last step, collective or output
    idle_s: float
    stopped_s: float
    median_gap_s: float
    has_trained: bool  # in this attempt
    has_communicated: bool
    can_resume: bool
    world_size: int


def get_report_delay_s(median_gap_s: float, limits: StallLimits) -> float:
    return max(min(REPORT_DELAY_S, limits.idle_timeout_s / 2), 5 * median_gap_s)


def should_report(stall: Stall, limits: StallLimits, history: StallHistory) -> bool:
    analysis = stall.analysis
    if stall.no_progress_s < get_report_delay_s(stall.median_gap_s, limits):
        return False
    if stall.no_progress_s < 3 * history.get_longest_duration_s(analysis.code_locations):
        return False
    if stall.has_trained or analysis.waiters:
        return True
    # Imports and data loading are slow, and in some jobs output is the only sign of progress.
    return stall.no_output_s >= STARTUP_REPORT_DELAY_S


def get_idle_timeout_s(rank_count: int, limits: StallLimits, history: StallHistory) -> float:
    """Return the idle timeout, extended for large jobs and for runs with long healthy stalls."""
    doubling_count = max(math.log2(max(rank_count, 1) / _LARGE_JOB_RANK_COUNT), 0)
    return max(limits.idle_timeout_s * (1 + doubling_count / 4), 4 * history.longest_stall_s)


def get_suspected_stop_timeout_s(limits: StallLimits) -> float:
    """A stopped rank cannot resume by itself, so its timeout is shorter than the idle timeout."""
    return limits.idle_timeout_s / 4


def evaluate_stall(
    stall: Stall, limits: StallLimits, history: StallHistory
) -> TerminationReason | None:
    """Return the reason to terminate the attempt, or None to keep waiting."""
    analysis = stall.analysis
    if analysis.in_debugger or not limits.may_kill:
        return None
    if analysis.deadlock:
        return make_termination_reason(stall, f"a deadlock: {analysis.deadlock.reason}")
    stopped_timeout_s = min(STOPPED_TIMEOUT_S, limits.idle_timeout_s)
    if analysis.stopped_ranks and analysis.waiters:
        reason = f"stopped by a signal for {format_duration(stall.stopped_s)}"
        if stall.stopped_s >= stopped_timeout_s:
            return make_termination_reason(stall, reason)
        if stall.stopped_s >= get_suspected_stop_timeout_s(limits) and not get_reason_to_wait(
            stall, limits, history
        ):
            return make_termination_reason(stall, reason, is_suspected=True)
    if limits.hang_timeout_s is not None:
        timeout_s = limits.hang_timeout_s
        if not stall.has_trained and stall.idle_s < timeout_s:  # still loading or compiling
            timeout_s = max(10 * timeout_s, MIN_STARTUP_TIMEOUT_S)
        if stall.no_output_s >= timeout_s:
            return make_termination_reason(
                stall, f"no progress for {format_duration(stall.no_progress_s)}"
            )
        return None
    if is_suspected_hang(stall, limits, history) and not get_reason_to_wait(stall, limits, history):
        reason = f"no activity for {format_duration(stall.idle_s)}"
        return make_termination_reason(stall, reason, is_suspected=True)
    return None


def is_suspected_hang(stall: Stall, limits: StallLimits, history: StallHistory) -> bool:
    has_timed_out = stall.idle_s >= get_idle_timeout_s(
        len(stall.analysis.activities), limits, history
    )
    return has_timed_out and limits.hang_timeout_s is None


def get_reason_to_wait(stall: Stall, limits: StallLimits, history: StallHistory) -> str | None:
    """Return why a suspected hang must not terminate the attempt, or None if it may.

    A false suspicion may cost one restart, but must never fail the job or lose its work.
    """
    has_no_work_to_lose = not (stall.has_communicated or stall.has_trained or history.has_trained)
    if not (limits.may_end_suspected_hang and limits.may_kill):
        return "this run may not restart"
    if not stall.analysis.waiters:
        return "no rank waits for another"
    if stall.analysis.location in history.suspected_locations:
        return "a restart did not fix the same stall before"
    if not stall.has_trained and not _are_all_in_same_call(stall):
        return "no step was taken yet, and the ranks are not all blocked in the same call"
    if not (stall.can_resume or has_no_work_to_lose):
        return "the script is not yet known to resume from a checkpoint"
    return None


def _are_all_in_same_call(stall: Stall) -> bool:
    """Whether every rank of the job is blocked in one initialization or collective call."""
    activities = stall.analysis.activities.values()
    return (
        len(stall.analysis.waiters) == len(activities) >= stall.world_size
        and all(
            activity.awaited_collectives or activity.call in ("setup", "collective")
            for activity in activities
        )
        and len(set(map(format_operation, activities))) == 1
    )


def get_cause(stall: Stall) -> str:
    analysis = stall.analysis
    if analysis.deadlock:
        return "collective-mismatch"
    live_ranks = {
        rank
        for rank, activity in analysis.activities.items()
        if activity.inspection.state != "exited"
    }
    if not analysis.waiters or analysis.waiters != live_ranks:
        return "rank-stalled"
    if not stall.has_communicated or all(
        analysis.activities[rank].call == "setup" for rank in live_ranks
    ):
        return "comms-init-hang"
    return "rank-stalled" if analysis.suspects else "collective-timeout"


def explain_collective_timeout(stall: Stall) -> TerminationReason:
    """Explain a timeout that torch raised. Only torch knows each operation's current timeout."""
    cause = get_cause(stall)
    reason = f"the process group's timeout expired after {format_duration(stall.no_progress_s)}"
    return make_termination_reason(
        stall, reason, "collective-timeout" if cause == "rank-stalled" else cause
    )


def make_termination_reason(
    stall: Stall, reason: str, cause: str | None = None, is_suspected: bool = False
) -> TerminationReason:
    analysis = stall.analysis
    return TerminationReason(
        cause=cause or get_cause(stall),
        ranks=analysis.suspects,
        summary=describe_stall(analysis),
        location=analysis.location,
        evidence=(reason, *format_stack_notes(analysis)),
        is_suspected=is_suspected,
    )
