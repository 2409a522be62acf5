"""Tracks the failure point that the current attempt must pass, across attempts and leaders."""

import time
import zlib
from dataclasses import replace
from typing import Any

from launchpad.checkpoints.history.save_group import Checkpoint, SaveGroup
from launchpad.checkpoints.resume.failure_point import AttemptProgress, FailurePoint
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.serialization import decode_record, encode_record

_MAX_STORED_OFFSETS = 64
_TIMESTAMP_TOLERANCE_S = 0.05  # the kernel sets mtimes from a coarse clock
_CLOCK_REALTIME_COARSE = 5  # that clock's ID, for which `time` has no constant


class RestartVerifier:
    def __init__(self, journal: SaveJournal) -> None:
        self._journal, self._history = journal, journal.history
        state = journal.restart_state
        self.start_time: float = state.get("start_time") or time.time() - _TIMESTAMP_TOLERANCE_S
        self.progress = AttemptProgress()
        self.failure_point: FailurePoint | None = None
        self.has_child_saves: bool = state.get("has_child_saves", False)
        # The optimizer steps that preceded each attempt, by attempt number.
        self._step_offsets: dict[str, int] = dict(state.get("step_offsets", {}))
        self._arguments_digest = zlib.crc32(repr(journal.spec.args).encode(errors="replace"))
        self._is_attempt_unfinished: bool = state.get("is_attempt_unfinished", False)
        if point := state.get("failure_point"):
            self.failure_point = decode_record(FailurePoint, point)
        if state.get("arguments_digest", self._arguments_digest) != self._arguments_digest:
            self.clear_failure()

    def clear_failure(self) -> None:
        """The user changed the arguments or the code, so the run may now end elsewhere."""
        self.failure_point, self._is_attempt_unfinished = None, False

    def begin_attempt(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Return the evidence that the probe must collect. Call it before the attempt's entry."""
        if self._is_attempt_unfinished:  # its leader was killed
            last_step = (
                self._get_step(self._history.save_groups[-1]) if self._history.save_groups else 0
            )
            if self.failure_point is None or last_step > self.failure_point.step:
                self.failure_point = FailurePoint(self._history.attempt_number, None, last_step)
        self.progress = AttemptProgress(has_checkpoint=checkpoint is not None)
        self._is_attempt_unfinished = True
        self._save_state()
        point, request = self.failure_point, dict[str, Any]()
        if point is None:
            return request
        if checkpoint is None or self._estimate_resume_step(checkpoint) >= point.step:
            request |= {"stack": point.stack, "is_exception": point.is_exception}
            request["traces_training"] = point.was_never_passed
        if checkpoint is None or self._journal.spec.restart_from_scratch:
            end_time = time.clock_gettime(_CLOCK_REALTIME_COARSE)
            request["written_between"] = (self.start_time, end_time)
        return request

    def _get_step(self, save_group: SaveGroup) -> int:
        return self._step_offsets.get(str(save_group.attempt), 0) + save_group.trained_count

    def _estimate_resume_step(self, checkpoint: Checkpoint) -> int:
        """Only a rank counts its steps. For another writer, use the step stored in the file."""
        save_group, step = checkpoint.save_group, self._get_step(checkpoint.save_group)
        if self.failure_point and (save_group.is_discovered or self.has_child_saves):
            failure_step = self.failure_point.step
            named_step = checkpoint.main_write.position[2]
            return max(step, failure_step if named_step is None else min(named_step, failure_step))
        return step

    def record_resume(self, checkpoint: Checkpoint, trained_count: int) -> None:
        self.progress.is_resumed = True
        self._set_step_offset(self._estimate_resume_step(checkpoint) - trained_count)

    def _set_step_offset(self, step_offset: int) -> None:
        if step_offset > self.progress.step_offset:
            self.progress.step_offset = self._step_offsets[str(self._history.attempt_number)] = (
                step_offset
            )
            self._save_state()

    @property
    def has_passed_failure(self) -> bool:
        point, progress = self.failure_point, self.progress
        if point is None:
            return progress.trained_count > 0
        is_only_evidence = progress.has_unverified_load and not progress.has_checkpoint
        if is_only_evidence and progress.trained_count:
            self._set_step_offset(point.step)
        return progress.has_passed(point)

    def find_shortfall(self) -> str | None:
        return self.progress.find_shortfall(self.failure_point) if self.failure_point else None

    def record_success(self) -> None:
        self.clear_failure()
        self._save_state()

    def record_failure(self, failure: FailurePoint | None) -> None:
        """Sets the step of `failure`, which is None if launchpad rejected the attempt."""
        has_reached = self.has_passed_failure or (self.progress.step and not self.find_shortfall())
        if failure and (self.failure_point is None or has_reached):
            skip_count = self._count_skips(failure)
            self.failure_point = replace(failure, step=self.progress.step, skip_count=skip_count)
        self._is_attempt_unfinished = False
        self._save_state()

    def _count_skips(self, failure: FailurePoint) -> int:
        save_groups = self._history.save_groups[self._history.attempt_start_index :]
        first_save_step = next(
            (group.trained_count for group in save_groups if group.trained_count), None
        )
        if not failure.is_exception or first_save_step != self.progress.trained_count:
            return 0
        earlier = self.failure_point
        return 1 + (earlier.skip_count if earlier and earlier.stack == failure.stack else 0)

    def _save_state(self) -> None:
        self._step_offsets = dict(list(self._step_offsets.items())[-_MAX_STORED_OFFSETS:])
        state = {
            "start_time": self.start_time,
            "failure_point": self.failure_point and encode_record(self.failure_point),
            "step_offsets": dict(self._step_offsets),
            "has_child_saves": self.has_child_saves,
            "arguments_digest": self._arguments_digest,
            "is_attempt_unfinished": self._is_attempt_unfinished,
        }
        self._journal.write("restart_state", state=state)
