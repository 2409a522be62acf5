"""Monitors one attempt: samples the ranks, inspects and reports stalls, and detects hangs."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from launchpad.diagnosis.evidence import TerminationReason
from launchpad.units import format_duration
from launchpad.watchdog import stall_policy
from launchpad.watchdog.formatting import describe_stall, format_stack_notes
from launchpad.watchdog.observations import Inspection, Sample
from launchpad.watchdog.progress_tracker import ProgressTracker
from launchpad.watchdog.stall_analysis import StallAnalysis, analyze_stall
from launchpad.watchdog.stall_policy import Stall, StallHistory, StallLimits
from launchpad.watchdog.step_rate import StepRate
from launchpad.watchdog.straggler_detector import StragglerDetector

_MIN_INSPECTION_INTERVAL_S = 1.0
_MAX_INSPECTION_INTERVAL_S = 30.0
_SUSPENDED_AFTER_S = 2.0


class RankSource(Protocol):
    """Provides samples and inspections of all ranks of the attempt."""

    @property
    def sample_interval_s(self) -> float: ...

    @property
    def world_size(self) -> int: ...

    async def sample(self) -> list[Sample]: ...

    async def inspect(self, with_children: bool) -> Inspection: ...


class StallReporter(Protocol):
    """Receives the watchdog's console messages, warnings, stacks and stall events."""

    def log(self, text: str) -> None: ...

    def warn(self, topic: str, ranks: Sequence[int], text: str) -> None: ...

    def save_stacks(self, analysis: StallAnalysis) -> str: ...

    def record_stall(self, termination: TerminationReason, text: str, stacks_path: str) -> None: ...


@dataclass
class _OngoingStall:
    """The state of the current stall, from its first inspection until progress resumes."""

    inspection: Inspection
    next_inspection_at: float
    stall: Stall | None = None
    idle_since: float | None = None
    stopped_since: float | None = None
    code_locations: frozenset[str] = field(default_factory=frozenset)
    was_reported: bool = False
    was_wait_explained: bool = False


class Watchdog:
    def __init__(
        self,
        ranks: RankSource,
        reporter: StallReporter,
        limits: StallLimits,
        history: StallHistory,
        can_resume: Callable[[], bool],
    ) -> None:
        self.samples: list[Sample] = []
        self.progress = ProgressTracker(time.monotonic())
        self.step_rate = StepRate(time.time())
        self._ranks, self._reporter, self._can_resume = ranks, reporter, can_resume
        self._limits, self._history = limits, history
        self._straggler_detector = StragglerDetector()
        self._ongoing: _OngoingStall | None = None
        self._inspection_lock = asyncio.Lock()
        # The start time and the stall. It outlives the stall, because a collective timeout itself
        # advances the counters.
        self._last_stall: tuple[float, Stall] | None = None
        self._last_stall_ended_at = 0.0

    @property
    def reported_stall(self) -> str | None:
        """A description of the current stall, if it has been reported."""
        ongoing = self._ongoing
        return (
            describe_stall(ongoing.stall.analysis)
            if ongoing and ongoing.stall and ongoing.was_reported
            else None
        )

    @property
    def analysis(self) -> StallAnalysis | None:
        """The analysis of the current stall, which may still turn out to be harmless."""
        return self._ongoing.stall.analysis if self._ongoing and self._ongoing.stall else None

    @property
    def is_stuck(self) -> bool:
        """Whether the current stall has been reported and all ranks are idle."""
        ongoing = self._ongoing
        return bool(ongoing and ongoing.was_reported and ongoing.idle_since)

    async def wait_for_hang(self) -> TerminationReason:
        """Sample the ranks until a stall must terminate the attempt, and return the reason."""
        while True:
            sleep_started_at = time.monotonic()
            await asyncio.sleep(self._ranks.sample_interval_s)
            was_suspended = (
                time.monotonic() - sleep_started_at
                > _SUSPENDED_AFTER_S + self._ranks.sample_interval_s
            )
            await self._sample_ranks(was_suspended)
            if termination := await self._inspect_if_due():
                return termination

    async def analyze_now(self) -> StallAnalysis:
        async with self._inspection_lock:
            before = await self._ranks.inspect(with_children=False)
            await asyncio.sleep(_MIN_INSPECTION_INTERVAL_S / 2)
            return analyze_stall(before, await self._ranks.inspect(with_children=True))

    def explain_timeout(self, failed_at: float) -> TerminationReason | None:
        """If a rank failed when its process group timed out, describe the preceding stall."""
        last_stall, timeout_s = self._last_stall, self._get_collective_timeout_s()
        if last_stall is None or timeout_s is None or not last_stall[1].analysis.waiters:
            return None
        began_at, stall = last_stall
        if not timeout_s * 0.9 - 2 * self._ranks.sample_interval_s <= failed_at - began_at:
            return None
        return self._attach_stacks(
            stall_policy.explain_collective_timeout(replace(stall, no_progress_s=timeout_s)), stall
        )

    def _get_collective_timeout_s(self) -> float | None:
        return min(filter(None, (sample.timeout_s for sample in self.samples)), default=None)

    async def _sample_ranks(self, was_suspended: bool) -> None:
        self.samples = await self._ranks.sample()
        now = time.monotonic()
        live_samples = [sample for sample in self.samples if sample.state != "exited"]
        is_output_blocked = any(sample.is_output_blocked for sample in self.samples)
        if (
            was_suspended
            or is_output_blocked
            or all(sample.state == "stopped" for sample in live_samples)
        ):
            self.progress.reset_timers(now)
            self._ongoing = None
        had_progressed, had_trained = self.progress.has_progressed, self.progress.has_trained
        gap_s = self.progress.update(self.samples, now)
        self.step_rate.update(self.samples, time.time(), self.progress.has_trained)
        self._history.has_trained |= self.progress.has_trained
        if gap_s is not None:
            self._end_stall(gap_s, is_during_training=had_progressed and had_trained)
        if self._last_stall and self._ongoing is None and now - self._last_stall_ended_at > 5:
            self._last_stall = None
        if not is_output_blocked and (straggler := self._straggler_detector.update(live_samples)):
            self._reporter.warn("straggler", [straggler[0]], straggler[1])

    def _end_stall(self, gap_s: float, is_during_training: bool) -> None:
        ongoing, self._ongoing, history = self._ongoing, None, self._history
        if ongoing is None:
            return
        self._last_stall_ended_at = time.monotonic()
        if is_during_training:
            history.longest_stall_s = max(history.longest_stall_s, gap_s)
        if ongoing.stall:
            history.record_stall(ongoing.code_locations, gap_s)
        if ongoing.was_reported:
            self._reporter.log(f"the stall ended after {format_duration(gap_s)}")

    def _get_first_inspection_delay_s(self) -> float:
        # In a healthy stall, some rank is active outside any collective.
        are_all_waiting = all(sample.waiting or sample.state == "exited" for sample in self.samples)
        min_delay_s = (
            stall_policy.FIRST_INSPECTION_IF_ALL_WAIT_S
            if are_all_waiting
            else stall_policy.FIRST_INSPECTION_S
        )
        delay_s = max(min_delay_s, 2 * self.progress.median_gap_s)
        if not self.progress.has_progressed:
            delay_s = stall_policy.get_report_delay_s(0, self._limits) - _MIN_INSPECTION_INTERVAL_S
        limits = (self._limits.hang_timeout_s, self._get_collective_timeout_s())
        return min([delay_s, *(limit / 3 for limit in limits if limit)])

    async def _inspect_if_due(self) -> TerminationReason | None:
        now, ongoing = time.monotonic(), self._ongoing
        no_progress_s = now - self.progress.last_progress_at
        if not self.samples or (
            now < ongoing.next_inspection_at
            if ongoing
            else no_progress_s < self._get_first_inspection_delay_s()
        ):
            return None
        async with self._inspection_lock:
            is_report_due = no_progress_s >= stall_policy.get_report_delay_s(
                self.progress.median_gap_s, self._limits
            )
            inspection = await self._ranks.inspect(
                is_report_due and not (ongoing and ongoing.was_reported)
            )
        if ongoing is None:
            self._ongoing = _OngoingStall(inspection, time.monotonic() + _MIN_INSPECTION_INTERVAL_S)
            return None
        await self._sample_ranks(was_suspended=False)
        if self._ongoing is not ongoing:  # the stall ended during the inspection
            return None
        stall = self._update_stall(ongoing, inspection)
        if stall.analysis.in_debugger:
            self.progress.reset_timers(time.monotonic())
            self._ongoing = None
            return None
        if termination := stall_policy.evaluate_stall(stall, self._limits, self._history):
            return self._attach_stacks(termination, stall)
        if not ongoing.was_reported and stall_policy.should_report(
            stall, self._limits, self._history
        ):
            ongoing.was_reported = True
            self._report_stall(stall)
        if (
            ongoing.was_reported
            and not ongoing.was_wait_explained
            and stall_policy.is_suspected_hang(stall, self._limits, self._history)
        ):
            ongoing.was_wait_explained = True
            reason = stall_policy.get_reason_to_wait(stall, self._limits, self._history)
            self._reporter.log(
                f"no activity for {format_duration(stall.idle_s)}. launchpad waits, as "
                f"{reason}; --hang-timeout would restart it"
            )
        ongoing.next_inspection_at = time.monotonic() + self._get_next_inspection_delay_s(stall)
        return None

    def _update_stall(self, ongoing: _OngoingStall, inspection: Inspection) -> Stall:
        analysis, now = analyze_stall(ongoing.inspection, inspection), time.monotonic()
        began_at = self.progress.last_progress_at
        # Assume that the state at the first inspection has held since the last progress.
        since = (
            ongoing.inspection.at if ongoing.stall or not self.progress.has_progressed else began_at
        )
        ongoing.idle_since = (ongoing.idle_since or since) if analysis.is_idle else None
        stopped_since = inspection.at if ongoing.stall else since
        ongoing.stopped_since = (
            (ongoing.stopped_since or stopped_since) if analysis.stopped_ranks else None
        )
        ongoing.inspection = inspection
        ongoing.code_locations |= analysis.code_locations
        ongoing.stall = Stall(
            analysis=analysis,
            no_progress_s=now - began_at,
            no_output_s=now - max(began_at, self.progress.last_output_at),
            idle_s=now - (ongoing.idle_since or now),
            stopped_s=now - (ongoing.stopped_since or now),
            median_gap_s=self.progress.median_gap_s,
            has_trained=self.progress.has_trained,
            has_communicated=self.progress.has_communicated,
            can_resume=self._can_resume(),
            world_size=self._ranks.world_size,
        )
        if analysis.waiters:
            self._last_stall = (began_at, ongoing.stall)
        return ongoing.stall

    def _get_next_inspection_delay_s(self, stall: Stall) -> float:
        """Back off as the stall continues, but inspect again no later than any limit."""
        limits = self._limits
        idle_timeout_s = stall_policy.get_idle_timeout_s(len(self.samples), limits, self._history)
        remaining_times_s = [
            stall_policy.get_report_delay_s(stall.median_gap_s, limits) - stall.no_progress_s,
            idle_timeout_s - stall.idle_s,
            min(stall_policy.STOPPED_TIMEOUT_S, limits.idle_timeout_s) - stall.stopped_s,
            stall_policy.get_suspected_stop_timeout_s(limits) - stall.stopped_s
            if stall.stopped_s
            else 0,
            (limits.hang_timeout_s or 0) - stall.no_output_s,
            (self._get_collective_timeout_s() or 0)
            - 3 * _MIN_INSPECTION_INTERVAL_S
            - stall.no_progress_s,
        ]
        delay_s = min(
            max(stall.no_progress_s / 4, _MIN_INSPECTION_INTERVAL_S), _MAX_INSPECTION_INTERVAL_S
        )
        return min([delay_s, *(seconds for seconds in remaining_times_s if seconds > 0)])

    def _report_stall(self, stall: Stall) -> None:
        stacks_path = self._reporter.save_stacks(stall.analysis)
        duration = format_duration(stall.no_progress_s)
        text = f"no progress for {duration}: {describe_stall(stall.analysis)}"
        self._reporter.record_stall(
            stall_policy.make_termination_reason(stall, text), text, stacks_path
        )
        self._reporter.log(
            "\n  ".join([text, *format_stack_notes(stall.analysis), f"stacks: {stacks_path}"])
        )

    def _attach_stacks(self, termination: TerminationReason, stall: Stall) -> TerminationReason:
        stacks_path = self._reporter.save_stacks(stall.analysis)
        self._reporter.record_stall(
            termination, f"{termination.evidence[0]}: {termination.summary}", stacks_path
        )
        return replace(termination, evidence=(*termination.evidence, f"stacks: {stacks_path}"))
