"""Verifies that an attempt has loaded its checkpoint before it may overwrite or remove one."""

import os
from typing import Any

from launchpad.checkpoints.formats.file_validation import is_pickled_state_dict
from launchpad.checkpoints.history.save_group import (
    Checkpoint,
    SaveGroup,
    StateLevel,
    compare_positions,
)
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names
from launchpad.probe.checkpointing.save_reporter import WARM_UP_STEPS

Message = dict[str, Any]
RESTART_FROM_SCRATCH_HINT = (
    "or pass --restart-from-scratch to restart from the beginning and overwrite its saves"
)


class NotResumedError(LaunchpadError):
    """The attempt did not load its checkpoint. It might do so with other arguments."""


class ResumeVerifier:
    """Verifies one attempt. Each `handle_` method raises LaunchpadError to abort the attempt."""

    def __init__(
        self,
        journal: SaveJournal,
        selected_checkpoint: Checkpoint | None,
        *,
        added_arguments: str | None,
        is_enforced: bool,
    ) -> None:
        """`added_arguments` describes the arguments added to pass `selected_checkpoint`."""
        self._journal = journal
        self._history = journal.history
        self._selected_checkpoint = selected_checkpoint
        self._added_arguments = added_arguments
        self._is_enforced = is_enforced
        self.suggested_option = "--resume"
        # A trainer's checkpoint is required only once its training call has begun.
        self._required_checkpoint = (
            selected_checkpoint
            if selected_checkpoint and not selected_checkpoint.main_write.is_native
            else None
        )
        self._required_since_step = 0
        self._resumed_groups: dict[str | None, SaveGroup] = {}
        self._unverified_checkpoint: Checkpoint | None = (
            None  # loaded, but not yet compared with a later save
        )
        self._newly_resumed: Checkpoint | None = None
        self._read_at_step = 0
        self._outdated_checkpoint: Checkpoint | None = None
        self._first_reads: dict[tuple[int, str], Message] = {}
        self._optimizers_in_training: dict[int, int] = {}
        self._rereads: dict[int, Message] = {}
        self._weights_read: Message | None = None
        self._has_read_sidecar = False
        # Files that earlier attempts wrote outside any save, and this one read before training.
        self._unrecorded_loads: set[str] = set()

    def require_checkpoint(self, checkpoint: Checkpoint | None, trained_count: int) -> None:
        if (
            checkpoint
            or self._required_checkpoint is None
            or self._required_checkpoint.main_write.is_native
        ):
            is_read = (
                checkpoint is not None and checkpoint.save_group in self._resumed_groups.values()
            )
            self._required_checkpoint = None if is_read else checkpoint
            self._required_since_step = trained_count

    def handle_read(self, rank: int, message: Message) -> Checkpoint | None:
        """Return the checkpoint if this read is the first evidence of a resume from it."""
        self._record_reread(rank, message)
        if (
            self._selected_checkpoint
            and message["path"]
            in self._selected_checkpoint.files.keys()
            - self._selected_checkpoint.essential_files.keys()
        ):
            self._has_read_sidecar = True
            message = self._weights_read or message
        checkpoint = self._identify_checkpoint(message["path"], message["stamp"])
        is_weights_only = checkpoint is None or self._is_weights_only(checkpoint)
        if is_weights_only and not (checkpoint and self._journal.spec.resume_with):
            self._record_weights_read(message)
            return None
        if checkpoint is None or checkpoint.save_group.index >= self._history.attempt_start_index:
            return None
        series = checkpoint.save_group.series
        if self._resumed_groups.get(series) is checkpoint.save_group:
            return None
        if not self._is_recent_enough(checkpoint):
            self._outdated_checkpoint = self._outdated_checkpoint or checkpoint
            return None
        if (
            series in self._resumed_groups
            and self._resumed_groups[series].index > checkpoint.save_group.index
        ):
            return None
        self._resumed_groups[series] = checkpoint.save_group
        self._newly_resumed = checkpoint
        self._unverified_checkpoint, self._read_at_step = checkpoint, message["trained"]
        if self._required_checkpoint and (
            series == self._required_checkpoint.save_group.series
            or not self._required_checkpoint.main_write.is_native
        ):
            self._required_checkpoint = None
        return checkpoint

    def pop_resumed_checkpoint(self) -> Checkpoint | None:
        checkpoint, self._newly_resumed = self._newly_resumed, None
        return checkpoint

    def has_read(self, path: str) -> bool:
        """Return whether `path` is a checkpoint that this attempt loaded, or a copy of one."""
        checkpoint = self._identify_checkpoint(path, names.get_fingerprint(path) or "")
        return checkpoint is not None and checkpoint.save_group in self._resumed_groups.values()

    def _record_weights_read(self, message: Message) -> None:
        """Training from these weights would apply the failed attempt's steps twice."""
        if message["trained"] or (
            self._selected_checkpoint and not self._is_weights_only(self._selected_checkpoint)
        ):
            return
        for save_group in self._history.groups_by_fingerprint.get(message["stamp"], ()):
            if save_group.index < self._history.attempt_start_index and save_group.trained_count:
                self._weights_read = message

    def record_unrecorded_load(self, path: str) -> None:
        if path and not self._selected_checkpoint and not self._journal.spec.resume_with:
            self._unrecorded_loads.add(path)

    def _is_weights_only(self, checkpoint: Checkpoint) -> bool:
        """A metadata file provides a position for the weights only if the script reads it."""
        has_state = any(
            write.contents & {"optimizer", "progress"}
            or ("opaque" in write.contents and not is_pickled_state_dict(write.path))
            for write in checkpoint.writes
        )
        return checkpoint.state_level is StateLevel.WEIGHTS or not (
            has_state or self._has_read_sidecar
        )

    @property
    def loaded_weights_path(self) -> str | None:
        """A file of this run with trained weights but no position, read before the first step."""
        if self._weights_read:
            return str(self._weights_read["path"])
        if len(self._unrecorded_loads) != 1:  # a second file may have the position
            return None
        return next(filter(is_pickled_state_dict, self._unrecorded_loads), None)

    def _identify_checkpoint(self, path: str, fingerprint: str) -> Checkpoint | None:
        """Match by fingerprint, so that a link to a checkpoint or a copy of it matches too."""
        history, selected = self._history, self._selected_checkpoint
        if (
            selected
            and selected.main_write.form != "folder"
            and fingerprint in selected.essential_files.values()
        ):
            return selected  # even if a mirror of it was saved later
        save_groups = history.groups_by_fingerprint.get(fingerprint, [])[::-1][:8]
        for save_group in save_groups or filter(None, [history.last_group_by_path.get(path)]):
            matches = [
                candidate
                for candidate in history.get_checkpoints(save_group)
                for write in candidate.writes
                if not write.contents <= {"note", "extra"}
                and _contains_file(write.files or {}, path, fingerprint, bool(save_groups))
            ]
            if matches:
                return next(
                    (candidate for candidate in matches if path in candidate.files), matches[0]
                )
        for candidate in filter(None, [self._required_checkpoint]):
            if path in candidate.files and not names.is_metadata_file(path):
                return candidate
        return None

    def _is_recent_enough(self, checkpoint: Checkpoint) -> bool:
        newest = self._history.get_newest_checkpoint(checkpoint.save_group.series)
        if (
            checkpoint is self._selected_checkpoint
            or newest is None
            or newest.save_group.index <= checkpoint.save_group.index
        ):
            return True
        if (
            checkpoint.is_best
            or checkpoint.main_write.is_native
            or checkpoint.state_level < newest.state_level
        ):
            return False
        later = [
            candidate
            for save_group in self._history.save_groups[
                checkpoint.save_group.index + 1 : self._history.attempt_start_index
            ]
            for candidate in self._history.get_checkpoints(save_group)
            if candidate.main_write.family == checkpoint.main_write.family
            and save_group.series == checkpoint.save_group.series
        ]
        # A script killed just after a save may not have updated its `latest` link.
        return all(
            candidate.save_group is newest.save_group and not candidate.save_group.advanced_ranks
            for candidate in later
        )

    def _record_reread(self, rank: int, message: Message) -> None:
        """K-fold and two-stage scripts may pass their --resume value to every fold or stage."""
        if not (self._is_enforced and self._added_arguments and self._selected_checkpoint):
            return
        if message["path"] not in self._selected_checkpoint.files:
            return
        first_read = self._first_reads.setdefault((rank, message["path"]), message)
        if message["site"] == first_read["site"]:
            has_advanced = any(message[key] > first_read[key] for key in ("optimizers", "trained"))
            if message["loops"] != first_read["loops"] and has_advanced:
                raise self._build_reread_error(self._selected_checkpoint, message)
        elif message["site"][:1] == first_read["site"][:1]:
            self._rereads[rank] = message  # an evaluation, unless a new optimizer follows
            self._check_reread(rank, message)

    def _check_reread(self, rank: int, message: Message) -> None:
        optimizer_count = self._optimizers_in_training.get(rank, message["optimizers"])
        if (
            rank in self._rereads
            and self._selected_checkpoint
            and message["optimizers"] > optimizer_count
        ):
            raise self._build_reread_error(self._selected_checkpoint, self._rereads[rank])

    def handle_trained(self, rank: int, message: Message) -> None:
        if not self._is_enforced:
            return
        if self.loaded_weights_path and message["trained"] and not self._resumed_groups:
            raise NotResumedError(
                "the script began training from "
                f"{self._journal.format_path(self.loaded_weights_path)}, "
                "which an earlier attempt saved with weights only: no optimizer and no step",
                fix="have the script save its optimizer and step too, or confirm that loading the "
                f"file resumes it: {self._format_resume_command()}; {RESTART_FROM_SCRATCH_HINT}",
            )
        if (
            self._required_checkpoint
            and message["trained"] - self._required_since_step >= WARM_UP_STEPS
        ):
            raise self._build_not_resumed_error(self._required_checkpoint)
        self._check_reread(rank, message)
        self._rereads.pop(rank, None)
        self._optimizers_in_training.setdefault(rank, message["optimizers"])

    def handle_save(self, rank: int, message: Message) -> None:
        if not self._is_enforced:
            return
        is_state = bool({"weights", "optimizer", "progress"} & set(message["holds"]))
        position = tuple(message["position"])
        if self.loaded_weights_path:
            self.handle_trained(rank, message)
        has_trained = message["trained"] > self._required_since_step or any(position[1:])
        if self._required_checkpoint and is_state and has_trained:
            raise self._build_not_resumed_error(self._required_checkpoint)
        if message["trained"] > self._read_at_step:
            self.handle_trained(rank, message)
        checkpoint = self._unverified_checkpoint
        if (
            checkpoint
            and is_state
            and names.get_path_pattern(message["path"]) == checkpoint.main_write.family
        ):
            order = compare_positions(position, checkpoint.main_write.position)
            # An opaque file may contain a step, and its name may be a reused rotation slot.
            is_overwrite = (
                message["path"] in self._history.last_group_by_path
                and "opaque" not in checkpoint.main_write.contents
            )
            if order is None and is_overwrite and message["trained"] > self._read_at_step:
                order = _compare_numbered_paths(message["path"], checkpoint.main_write.path) or None
            if order is not None and (message["trained"] > self._read_at_step or order):
                self._unverified_checkpoint = None
                if self._is_position_regressed(checkpoint, message, order):
                    raise self._build_regression_error(checkpoint, message)

    def _is_position_regressed(self, checkpoint: Checkpoint, message: Message, order: int) -> bool:
        step = message["position"][2]
        if order == 0:
            # Repeating the saved step is a common off-by-one error; repeating all steps is not.
            return step is not None and 1 < step <= message["trained"] - self._read_at_step
        path = message["path"]
        if order > 0 or (
            checkpoint.main_write.is_native and message["call_id"] != checkpoint.main_write.call_id
        ):
            return False
        if path in self._history.last_group_by_path or path == checkpoint.main_write.path:
            return True
        # Either `ckpt_30` is followed by `ckpt_10`, or `fold1/last` by `fold2/last`.
        return _compare_numbered_paths(path, checkpoint.main_write.path) < 0

    def handle_displace(self, path: str, trained_count: int) -> None:
        selected = self._selected_checkpoint
        if (
            not self._is_enforced
            or selected is None
            or selected.save_group.series in self._resumed_groups
        ):
            return
        if any(names.is_within(file, path) for file in selected.essential_files):
            raise self._build_not_resumed_error(selected, is_destroying=True)
        is_saved = path in self._history.last_group_by_path and not names.is_metadata_file(path)
        if self._required_checkpoint and is_saved and trained_count > self._required_since_step:
            raise self._build_not_resumed_error(self._required_checkpoint)

    def _build_not_resumed_error(
        self, checkpoint: Checkpoint, *, is_destroying: bool = False
    ) -> LaunchpadError:
        spec, format_checkpoint = self._journal.spec, self._journal.format_checkpoint
        action = "was about to destroy" if is_destroying else "began training without"
        message = f"the script {action} {format_checkpoint(checkpoint)}"
        message += " without having read it" if is_destroying else ""
        fix = f"name the script's own option for resuming: {self._format_resume_command()}"
        if self._outdated_checkpoint:
            message += f"; it read the older {format_checkpoint(self._outdated_checkpoint)}"
        elif self._added_arguments:
            message += f", although it was passed {self._added_arguments}"
        elif not spec.auto_resume:
            fix = "remove --no-auto-resume, or " + fix
        elif checkpoint.state_level is StateLevel.WEIGHTS:
            message += ", which holds only weights: no optimizer and no step"
            fix = "have the script save its optimizer and step too, or " + fix
        elif self._history.script_series_count > 1:
            message += (
                f", which belongs to one of its {self._history.script_series_count} folds or stages"
            )
            fix = "have each fold look for its own checkpoint, or " + fix
        return NotResumedError(message, fix=f"{fix}; {RESTART_FROM_SCRATCH_HINT}")

    def _format_resume_command(self) -> str:
        return f"launchpad resume --resume-with '{self.suggested_option} {{checkpoint}}'"

    def _build_reread_error(self, checkpoint: Checkpoint, message: Message) -> LaunchpadError:
        location = "".join(message["site"][:1])
        return LaunchpadError(
            f"the script read {self._journal.format_path(checkpoint.path)} again at {location}, to "
            "start another fold or stage from it; "
            f"it was passed {self._added_arguments} for one only",
            fix="have each fold or stage look for its own checkpoint, and pass --no-auto-resume",
        )

    def _build_regression_error(self, checkpoint: Checkpoint, message: Message) -> LaunchpadError:
        _, epoch, step = message["position"]
        position_text = f"step {step}" if step is not None else f"epoch {epoch}"
        position_text = "an earlier state" if step is None and epoch is None else position_text
        return LaunchpadError(
            f"the script read {self._journal.format_checkpoint(checkpoint)} "
            "but did not continue from it: it was "
            f"about to save {position_text} as {os.path.basename(message['path'])}",
            fix="if it loads only the weights, name its option for a full resume: "
            f"{self._format_resume_command()}; {RESTART_FROM_SCRATCH_HINT}",
        )


def _compare_numbered_paths(path: str, other: str) -> int:
    """Return a negative number if the first differing number is lower in `path`."""
    pairs = zip(names.extract_numbers(path), names.extract_numbers(other), strict=False)
    return next(
        (number - other_number for number, other_number in pairs if number != other_number), 0
    )


def _contains_file(
    files: dict[str, str], path: str, fingerprint: str, by_fingerprint: bool
) -> bool:
    return fingerprint in files.values() if by_fingerprint else path in files
