"""The leader's interface to checkpoints: before an attempt, per probe message, and after it."""

import contextlib
import math
import os
import shlex
import time
from collections.abc import Callable
from typing import Any

from launchpad.checkpoints.formats.file_validation import CorruptCheckpointError
from launchpad.checkpoints.history.progress import is_progress
from launchpad.checkpoints.history.save_group import (
    MAX_GROUPS_IN_FLIGHT,
    Checkpoint,
    FileWrite,
    SaveGroup,
    StateLevel,
    build_checkpoints,
)
from launchpad.checkpoints.manager.restart_coordinator import RestartCoordinator
from launchpad.checkpoints.manager.save_message_handler import SaveMessageHandler
from launchpad.checkpoints.manager.save_requests import SaveRequests
from launchpad.checkpoints.resume import checkpoint_resume
from launchpad.checkpoints.resume.checkpoint_resume import CheckpointResume
from launchpad.checkpoints.resume.resume_verifier import NotResumedError
from launchpad.checkpoints.storage import discovery, unreported_writes
from launchpad.checkpoints.storage.backup_manager import BackupManager
from launchpad.checkpoints.storage.model_files import find_unwatched_checkpoint
from launchpad.checkpoints.storage.recovery import (
    CheckpointRecovery,
    NoSpaceError,
    validate_checkpoint,
)
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.checkpoints.storage.superseded_run import restore_superseded_files
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names
from launchpad.spec.job import JobSpec

_MAX_GAP_BETWEEN_WRITES_S = 0.25
_PEER_WRITE_TIMEOUT_S = 5
_STREAM_IDLE_TIMEOUT_S = 2
_SCAN_INTERVAL_S = 2
# By the kind of a probe message, without its "checkpoint-" prefix and with "_" for "-".
_MESSAGE_HANDLERS: dict[
    str, Callable[[SaveMessageHandler, int, dict[str, Any]], dict[str, Any] | None]
] = {
    "option": SaveMessageHandler.handle_option,
    "hint": SaveMessageHandler.handle_hint,
    "staging": SaveMessageHandler.handle_staging,
    "read": SaveMessageHandler.handle_read,
    "missing": SaveMessageHandler.handle_missing,
    "trained": SaveMessageHandler.handle_trained,
    "begin": SaveMessageHandler.handle_begin,
    "contents": SaveMessageHandler.handle_contents,
    "end": SaveMessageHandler.handle_end,
    "displace": SaveMessageHandler.handle_displace,
    "rename": SaveMessageHandler.handle_rename,
    "in_place": SaveMessageHandler.handle_in_place,
    "call": SaveMessageHandler.handle_call,
    "call_end": SaveMessageHandler.handle_call_end,
}


class CheckpointManager:
    def __init__(
        self,
        spec: JobSpec,
        past_events: list[dict[str, Any]],
        record_event: Callable[..., None],
        log: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._journal = SaveJournal(spec, past_events, record_event, log)
        self._history = self._journal.history
        self._recovery = CheckpointRecovery(self._journal)
        self._backup_manager = BackupManager(self._journal)
        self._requests = SaveRequests()
        self._message_handler = SaveMessageHandler(self._journal, self._backup_manager, None, None)
        self._exited_ranks: set[int] = set()
        self._valid_checkpoints: dict[SaveGroup, Checkpoint] = {}  # for the save groups in flight
        self._latest_valid_index = -1
        # (revision, retry time) of the last validation of each group.
        self._last_checks: dict[SaveGroup, tuple[int, float]] = {}
        self._started_at = 0.0
        self._next_scan_at = 0.0
        self._has_progressed = False  # this attempt saved a checkpoint later than all earlier ones
        self.restart = RestartCoordinator(self._journal, self._backup_manager)
        self.abort_error: LaunchpadError | None = None
        self.completed_save_count = 0

    def prepare_attempt(
        self,
        attempt_number: int,
        rank_count: int,
        use_older_checkpoint: bool,
        failed_path: str | None = None,
    ) -> CheckpointResume:
        """Select and restore the checkpoint for the next attempt.

        `rank_count` is 0 for a wrapped command, whose world size is passed to `record_rank_joined`.
        `use_older_checkpoint`: the last attempt rejected its checkpoint, or could not load
        `failed_path`.
        """
        journal = self._journal
        spec = self._spec
        rank_count = rank_count or self._history.rank_count
        selected = (
            None
            if spec.observe_only
            else self._select_checkpoint(rank_count, use_older_checkpoint, failed_path)
        )
        method = self.restart.resume_methods.select(journal, selected)
        evidence_request = self.restart.begin_attempt(selected)
        journal.write("attempt", number=attempt_number, ranks=rank_count, token=journal.token)
        self._message_handler = SaveMessageHandler(
            journal, self._backup_manager, selected, method.added_arguments
        )
        self._exited_ranks, self._valid_checkpoints, self.abort_error = set(), {}, None
        self._started_at, self._has_progressed = time.time(), False
        self._requests.cancel_request()
        preserved_paths = (p for files in self.restart.list_preserved_sets() for p in files.files)
        settings = checkpoint_resume.build_probe_settings(journal, selected, preserved_paths)
        settings["restart_evidence"] = evidence_request
        if selected is None:
            return CheckpointResume(None, None, spec.args, {}, settings)
        if spec.wrap:
            self._backup_manager.pin_checkpoint(selected)
        may_pass_checkpoint = spec.auto_resume or spec.resume_with or spec.checkpoint_dir
        env = {checkpoint_resume.CHECKPOINT_VARIABLE: selected.path} if may_pass_checkpoint else {}
        args = method.edit.apply(spec.args) if method.edit and not spec.wrap else spec.args
        return CheckpointResume(
            selected.path, selected.save_group.step, args, env, settings, method.edit
        )

    def _select_checkpoint(
        self, rank_count: int, use_older_checkpoint: bool, failed_path: str | None
    ) -> Checkpoint | None:
        journal, is_restart = self._journal, self._history.attempt_number >= 0
        self._recovery.remove_staging_directories()
        restore_superseded_files(journal)
        self._adopt_finished_writes(have_ranks_exited=True)
        if not self._history.save_groups:
            self._history.rank_count = rank_count
        if is_restart:
            self._check_untracked_saves()
            # Undo incomplete saves first, so that a rollback does not restore them.
            CheckpointRecovery(journal, keeps_final_model=True).undo_incomplete_saves()
            self.restart.transaction.begin(self.restart.verifier.start_time)
        if self._message_handler.missing_file:
            checkpoint, name = self._message_handler.missing_file
            self._recovery.discard_save_group(checkpoint, f"is part of a save that lacks {name}")
        untracked_reads = self._message_handler.untracked_reads
        if failed_path and (previous := self.restart.checkpoint):
            failed_path = os.path.realpath(failed_path)
            is_checkpoint = self._message_handler.resume_verifier.has_read(failed_path) or any(
                names.is_within(path, failed_path) for path in previous.files
            )
            untracked_reads = [] if is_checkpoint else [failed_path]
        selected = checkpoint_resume.select_checkpoint(
            journal,
            self._recovery,
            use_older_checkpoint=use_older_checkpoint,
            untracked_reads=untracked_reads,
        )
        self._backup_manager.begin_attempt(selected)
        if is_restart:
            self.restart.transaction.record_prepared_state()
        return selected

    def record_rank_joined(self, world_size: int | None) -> None:
        """A wrapped command's rank has joined. Restore the checkpoint if the command removed it."""
        if world_size and world_size != self._history.rank_count:
            self._journal.write("ranks", ranks=world_size)
        checkpoint = self.restart.checkpoint
        has_no_saves = len(self._history.save_groups) == self._history.attempt_start_index
        if checkpoint and has_no_saves and not all(map(os.path.exists, checkpoint.essential_files)):
            self._recovery.restore_newest_checkpoint(checkpoint.save_group.series)

    def _check_untracked_saves(self) -> None:
        """Refuse a restart that could overwrite the saves of a process without a probe."""
        spec = self._spec
        if self._history.save_groups or spec.checkpoint_dir or spec.restart_from_scratch:
            return
        if self._started_at and (path := find_unwatched_checkpoint(spec, self._started_at)):
            raise LaunchpadError(
                f"{path} was written during the last attempt, but not by a rank that launchpad "
                "monitors, and a restart from the beginning could overwrite it",
                fix="if this job wrote it, run `launchpad resume --checkpoint-dir "
                f"{shlex.quote(os.path.dirname(path))}`; otherwise run `launchpad resume`",
            )

    def handle_message(self, rank: int, message: dict[str, Any]) -> dict[str, Any] | None:
        kind = message["kind"].removeprefix("checkpoint-").replace("-", "_")
        self.restart.record_steps(rank, message["steps"], message["trained"])
        if kind in ("location_passed", "state_loaded"):
            self.restart.handle_message(kind, message, self._message_handler.resume_verifier)
            return None
        if kind == "offer":
            self._requests.record_offer(rank, message)
            return None
        if kind == "agreed":
            return self._requests.get_reply(message["request"])
        if self.abort_error and "question" in message and kind != "end":
            return {"stop": True}
        if kind in ("begin", "displace", "rename"):  # each may change the last save's files
            self._adopt_finished_writes(have_ranks_exited=False)
            self._report_new_checkpoints()
        try:
            reply = _MESSAGE_HANDLERS[kind](self._message_handler, rank, message)
        except LaunchpadError as error:
            self.abort_error = self.abort_error or error
            return {"stop": True}
        except OSError:
            return {}  # the script's own operation fails in the same way, and reports the error
        self.restart.handle_message(kind, message, self._message_handler.resume_verifier)
        if kind in ("end", "trained"):
            self._report_new_checkpoints()
        return reply or {}

    def poll(self) -> None:
        self._adopt_finished_writes(have_ranks_exited=False)
        if time.monotonic() >= self._next_scan_at:
            start_time = time.monotonic()
            self._scan_checkpoint_dir()
            self.restart.report_replaced_files()
            self._next_scan_at = time.monotonic() + max(
                _SCAN_INTERVAL_S, 50 * (time.monotonic() - start_time)
            )
        self._report_new_checkpoints()

    def _adopt_finished_writes(self, *, have_ranks_exited: bool) -> None:
        unreported_writes.adopt_finished_writes(self._journal, have_ranks_exited=have_ranks_exited)

    def _scan_checkpoint_dir(self) -> None:
        """Discover saves that no probe reports, such as those of another program."""
        directory = checkpoint_resume.resolve_checkpoint_dir(self._journal)
        newest = self._history.get_newest_checkpoint()
        if (
            directory
            and (newest is None or newest.save_group.is_discovered)
            and not self._history.open_writes
        ):
            progress_until = self._message_handler.fault_at or time.time()
            with contextlib.suppress(LaunchpadError, OSError):
                discovery.discover_new_checkpoints(
                    self._journal, directory, self._started_at, progress_until
                )

    def _report_new_checkpoints(self, *, is_final: bool = False) -> None:
        """Record a `checkpoint` event for each group that became the newest valid one."""
        now = time.monotonic()
        recent_groups = self._history.list_recent_groups(MAX_GROUPS_IN_FLIGHT)
        self._last_checks = {
            group: self._last_checks.get(group, (-1, 0.0)) for group in recent_groups
        }
        self._valid_checkpoints = {
            group: self._valid_checkpoints[group]
            for group in recent_groups
            if group in self._valid_checkpoints
        }
        for save_group in recent_groups:
            revision, retry_at = self._last_checks[save_group]
            if revision == save_group.revision and now < retry_at and not is_final:
                continue
            # The optimizer state often follows the weights, in a separate file.
            is_closed = save_group.advanced_ranks or save_group.is_final or is_final
            ready = [
                candidate
                for candidate in self._history.get_checkpoints(save_group)
                if is_closed or candidate.state_level > StateLevel.WEIGHTS
            ]
            checkpoint = next(filter(_is_complete_on_disk, ready), None)
            # A rename is reported before it happens, and NFS shows new files late.
            retry_in_s = 20 * (time.monotonic() - now) if ready and not checkpoint else math.inf
            self._last_checks[save_group] = (save_group.revision, now + retry_in_s)
            if checkpoint:
                self._record_valid_checkpoint(checkpoint)

    def _record_valid_checkpoint(self, checkpoint: Checkpoint) -> None:
        save_group = checkpoint.save_group
        newest = self._history.get_newest_checkpoint()
        if newest is None or not (
            newest.save_group is save_group or _is_earlier_of_same_kind(checkpoint, newest)
        ):
            return
        previous = self._valid_checkpoints.get(save_group)
        self._valid_checkpoints[save_group] = checkpoint
        if save_group.index >= self._latest_valid_index:
            self._latest_valid_index = save_group.index
            self._backup_manager.record_valid_checkpoint(checkpoint)
        if previous is None or (previous.path, previous.state_level) != (
            checkpoint.path,
            checkpoint.state_level,
        ):
            self.completed_save_count += 1
            duration_s = float(f"{checkpoint.duration_s:.3f}")
            history = self._history
            # Once true, it stays true: the comparison is too slow to repeat at every save.
            self._has_progressed = self._has_progressed or is_progress(
                history, checkpoint, history.attempt_start_index
            )
            self._journal.record_event(
                "checkpoint",
                path=checkpoint.path,
                step=save_group.step,
                seconds=duration_s,
                is_progress=self._has_progressed,
            )

    @property
    def is_saving(self) -> bool:
        if self.abort_error:
            return False
        now = time.time()
        open_writes = {write for _, write in self._history.open_writes.values()}
        for save_group in self._history.list_recent_groups(MAX_GROUPS_IN_FLIGHT):
            active_writes = [write for write in save_group.writes if write in open_writes]
            if any(write.rank in self._exited_ranks for write in active_writes):
                continue  # this save can no longer complete
            if any(self._can_finish(save_group, write, now) for write in active_writes):
                return True
            last_end_time = max(write.ended_at or 0 for write in save_group.writes)
            is_between_writes = (
                not active_writes
                and now - last_end_time < _MAX_GAP_BETWEEN_WRITES_S
                and not self._exited_ranks
            )
            if is_between_writes and any(
                checkpoint.incomplete_reason
                for checkpoint in build_checkpoints(save_group, self._history.rank_count)
            ):
                return True
        return False

    def _can_finish(self, save_group: SaveGroup, write: FileWrite, now: float) -> bool:
        if write.form == "stream":
            with contextlib.suppress(OSError):
                return now - os.stat(write.path).st_mtime < _STREAM_IDLE_TIMEOUT_S
            return False
        if write.form == "file":
            return True
        writing_ranks = {other.rank for other in save_group.writes}
        missing_ranks = set(range(self._history.rank_count)) - writing_ranks
        expected_ranks = {rank for rank, _ in save_group.expected_writes.get(write.family, ())}
        awaited_ranks = missing_ranks & expected_ranks if expected_ranks else missing_ranks
        return not awaited_ranks or not (
            awaited_ranks & self._exited_ranks or now - write.started_at > _PEER_WRITE_TIMEOUT_S
        )

    def record_rank_exit(self, rank: int) -> None:
        self._exited_ranks.add(rank)
        self._requests.cancel_request()

    def mark_fault(self) -> None:
        self._message_handler.mark_fault()

    @property
    def can_resume(self) -> bool:
        newest = self._history.get_newest_checkpoint()
        if newest is None or self._spec.observe_only:
            return False
        is_passed_to_trainer = newest.main_write.is_native and self._spec.auto_resume
        return self._journal.has_resumed or is_passed_to_trainer or bool(self._spec.resume_with)

    def request_save(self) -> dict[str, Any] | None:
        if (
            not self._message_handler.save_capable_ranks
            or self._spec.observe_only
            or self._exited_ranks
        ):
            return None
        return self._requests.open_request(self._history.rank_count)

    def close_attempt(self) -> bool:
        self._adopt_finished_writes(have_ranks_exited=True)
        self._scan_checkpoint_dir()
        self._report_new_checkpoints(is_final=True)
        self.restart.report_replaced_files()
        self.restart.verifier.progress.has_later_checkpoint = self._has_progressed
        return self._has_progressed

    def verify_success(self) -> bool:
        """Call it after `close_attempt` if every rank exited 0. Sets `abort_error` on False."""
        self.abort_error = self.abort_error or self.restart.verify_success()
        return self.abort_error is None

    def try_next_resume_method(self, error_text: str = "") -> str | None:
        """Return a reason to restart with other arguments, if the script did not resume.

        `error_text` is the attempt's exception. If it contains the passed path, the arguments are
        considered the cause.
        """
        methods = self.restart.resume_methods
        method = methods.current
        is_path_rejected = method.edit is not None and method.edit.path in error_text
        is_ignored = isinstance(self.abort_error, NotResumedError)
        if self.restart.verifier.progress.is_resumed or not (is_ignored or is_path_rejected):
            return None
        if next_method := methods.reject(self.abort_error):
            return f"the script did not resume {method.name}, so it is run {next_method.name}"
        self.abort_error = methods.first_error
        return None

    def finish(self, succeeded: bool) -> None:
        """Call it when the run ends. After a failure, restore the last valid checkpoint."""
        if succeeded:
            self._journal.write("over")
            self._report_new_checkpoints(is_final=True)
        self.restart.finish()
        if not self._spec.observe_only:
            self._recovery.remove_staging_directories()
            if not (succeeded or self._restore_last_checkpoint()):
                return  # the backup store may hold the only copy
            self._backup_manager.release_all()
        self._journal.backup_store.remove_empty_directories()

    def _restore_last_checkpoint(self) -> bool:
        """Return whether the newest checkpoint is complete at its path, or there is none."""
        recovery = CheckpointRecovery(self._journal, keeps_final_model=True)
        try:
            recovery.undo_incomplete_saves()
            is_restored = (
                recovery.kept_model_path
                or recovery.restore_newest_checkpoint()
                or not self._history.get_newest_checkpoint()
            )
        except (LaunchpadError, OSError) as error:
            if isinstance(error, NoSpaceError):
                self._journal.log(f"{error}\n  fix: {error.fix}")
            return False
        return bool(is_restored) and recovery.kept_model_path is None


def _is_complete_on_disk(checkpoint: Checkpoint) -> bool:
    has_shared_path = len({write.path for write in checkpoint.writes}) < len(checkpoint.writes)
    for path, fingerprint in checkpoint.essential_files.items():
        current_fingerprint = names.get_fingerprint(path)
        if current_fingerprint is None or (
            current_fingerprint != fingerprint and "-z" in fingerprint and not has_shared_path
        ):
            return False
    try:
        validate_checkpoint(checkpoint)
    except CorruptCheckpointError, OSError:
        return False
    return True


def _is_earlier_of_same_kind(checkpoint: Checkpoint, newest: Checkpoint) -> bool:
    is_earlier = checkpoint.save_group.index < newest.save_group.index
    return is_earlier and checkpoint.preference == newest.preference
