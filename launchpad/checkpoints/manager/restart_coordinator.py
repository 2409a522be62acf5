"""Commits or rolls back the restart transaction, according to the attempt's progress."""

from collections.abc import Callable
from typing import Any

from launchpad.checkpoints.history.progress import is_progress
from launchpad.checkpoints.history.save_group import Checkpoint
from launchpad.checkpoints.resume.failure_point import FailurePoint
from launchpad.checkpoints.resume.restart_verifier import RestartVerifier
from launchpad.checkpoints.resume.resume_methods import ResumeMethodSelector
from launchpad.checkpoints.resume.resume_verifier import NotResumedError, ResumeVerifier
from launchpad.checkpoints.storage.backup_manager import BackupManager
from launchpad.checkpoints.storage.preserved_files import PreservedFiles
from launchpad.checkpoints.storage.restart_transaction import RestartTransaction
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.checkpoints.storage.superseded_run import SupersededRun
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names

type Message = dict[str, Any]


class RestartCoordinator:
    def __init__(self, journal: SaveJournal, backup_manager: BackupManager) -> None:
        self._journal, self._backup_manager = journal, backup_manager
        self.verifier = RestartVerifier(journal)
        self.transaction = RestartTransaction(journal)
        self.resume_methods = ResumeMethodSelector()
        self.superseded_runs: list[SupersededRun] = []
        self.checkpoint: Checkpoint | None = None  # selected for the current attempt
        self._has_exited_early = False

    def begin_attempt(self, checkpoint: Checkpoint | None) -> Message:
        """Return the evidence that the probe must collect."""
        self.checkpoint, self._has_exited_early = checkpoint, False
        return self.verifier.begin_attempt(checkpoint)

    def list_preserved_sets(self) -> list[PreservedFiles]:
        return [self.transaction.preserved, *(run.preserved for run in self.superseded_runs)]

    def record_steps(self, rank: int, step_count: int, trained_count: int | None = None) -> None:
        progress = self.verifier.progress
        progress.record_steps(rank, step_count, trained_count)
        self.transaction.has_resumed_training |= progress.is_resumed and progress.trained_count > 0

    def handle_message(self, kind: str, message: Message, resume_verifier: ResumeVerifier) -> None:
        """Call it after `resume_verifier` has accepted `message`, and before the reply."""
        verifier, progress = self.verifier, self.verifier.progress
        if kind == "location_passed":
            progress.has_passed_location = True
        elif kind == "state_loaded":
            progress.has_unverified_load = True
            resume_verifier.record_unrecorded_load(message["path"])
        elif kind == "read":
            progress.has_unverified_load |= resume_verifier.loaded_weights_path is not None
            if checkpoint := resume_verifier.pop_resumed_checkpoint():
                verifier.record_resume(checkpoint, message["trained"])
                self.resume_methods.confirm()
            for run in self.superseded_runs:
                run.handle_read(message)
        elif kind in ("begin", "displace", "rename") and message.get("how") != "reserve":
            verifier.has_child_saves |= message.get("is_child", False)
            file = self.transaction.preserved.files.get(_get_target_path(message))
            if file and file.kind == "model":
                file.kind = "own"  # a rank of this run writes it
            # Commit no earlier: only a save shows that the script kept the checkpoint's position.
            if self.transaction.is_open and verifier.has_passed_failure:
                self.transaction.commit()
            if (copy_file := self.prepare_copy(message)) and not copy_file():
                self._abandon_backups(_get_target_path(message))

    def prepare_copy(self, message: Message) -> Callable[[], bool] | None:
        """Return a slow, thread-safe copy that must precede the announced write, or None."""
        path = _get_target_path(message)
        sets = [files for files in self.list_preserved_sets() if files.is_endangered_by(message)]
        if sets and self.verifier.has_passed_failure and not names.is_best(path):
            sets = [files for files in sets if files is not self.transaction.preserved]
        return (lambda: all(files.copy_before_write(path) for files in sets)) if sets else None

    def _abandon_backups(self, path: str) -> None:
        for files in self.list_preserved_sets():
            files.discard([path])
        self._journal.log(
            f"warning: no disk space for a backup of {self._journal.format_path(path)}"
        )

    def report_replaced_files(self) -> None:
        self.transaction.quarantine_replaced_best_files()
        for run in self.superseded_runs:
            run.report_changes()

    def verify_success(self) -> LaunchpadError | None:
        """Commit after every rank exited 0, or return an error if the work is incomplete."""
        shortfall = None if self._journal.spec.observe_only else self.verifier.find_shortfall()
        if shortfall is None:
            self.transaction.commit()
            self.verifier.record_success()
            return None
        self._has_exited_early = True
        error_type = LaunchpadError if self.verifier.progress.is_resumed else NotResumedError
        return error_type(
            f"the restart exited with code 0, but it {shortfall}",
            fix="if the script skips work whose output exists, make it resume that work, or move "
            "the output away and start a new run",
        )

    def record_failure(self, failure: FailurePoint | None) -> None:
        """`failure` is None if launchpad rejected the attempt."""
        if failure and self.transaction.is_open and self.verifier.has_passed_failure:
            self.transaction.restore_script_changes()
            self.transaction.commit()
        self.verifier.record_failure(failure)

    def roll_back(self) -> bool:
        """Restore the files of an uncommitted restart. Return whether it had changed none."""
        transaction, history = self.transaction, self._journal.history
        if not transaction.is_open:
            return False
        newest = None if self._has_exited_early else history.get_newest_checkpoint()
        is_later = newest and is_progress(history, newest, transaction.first_group_index)
        if self.checkpoint and transaction.has_moved(self.checkpoint):
            self._backup_manager.pin_checkpoint(self.checkpoint)  # for `launchpad resume`
        return transaction.roll_back(newest if is_later else None)

    def finish(self) -> None:
        """An open transaction stays on disk, for the leader of a requeued job."""
        if self.transaction.is_open:
            self.transaction.restore_script_changes()
        self.transaction.finish()
        for run in self.superseded_runs:
            run.finish()


def _get_target_path(message: Message) -> str:
    return str(message.get("target") or message.get("path") or "")
