"""Protects the saves of an unfinished run from a new run of the same command."""

from collections.abc import Callable, Mapping
from typing import Any

from launchpad.checkpoints.history.save_group import StateLevel
from launchpad.checkpoints.storage.preserved_files import PreservedFiles
from launchpad.checkpoints.storage.rollback import restore_files
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.probe.checkpointing import names

_MANIFEST_NAME = "superseded"


class SupersededRun:
    """The backups are in the earlier run's store, where `launchpad resume` finds them."""

    def __init__(
        self, run_id: str, resume_command: str, journal: SaveJournal, log: Callable[[str], None]
    ) -> None:
        """`journal` is the earlier run's, and `log` the new run's."""
        self.run_id, self._journal, self._log = run_id, journal, log
        self.resume_command = resume_command
        self.preserved = PreservedFiles.load(journal.backup_store, _MANIFEST_NAME)
        self._unchanged_paths = dict.fromkeys(
            path
            for path, fingerprint in reversed(journal.history.group_by_file_version)
            if names.get_fingerprint(path) == fingerprint
        )
        self.preserved.add(dict.fromkeys(self._unchanged_paths, "own"))

    @property
    def is_at_risk(self) -> bool:
        return bool(self._unchanged_paths)

    def handle_read(self, message: Mapping[str, Any]) -> None:
        """A script that resumes from the earlier run's checkpoint continues its work."""
        if self.is_at_risk and not message["trained"]:
            newest = self._journal.history.get_newest_checkpoint()
            has_state = newest is not None and newest.state_level > StateLevel.WEIGHTS
            if newest and has_state and message["stamp"] in newest.essential_files.values():
                self.finish()

    def report_changes(self) -> None:
        files = self.preserved.files
        changed_paths = [p for p in self._unchanged_paths if p in files and files[p].is_changed]
        for path in changed_paths:
            del self._unchanged_paths[path]
            backup_path = files[path].find_backup()
            shown_path = f"{self._journal.format_path(path)} of run {self.run_id}"
            if backup_path is None:
                self._log(f"warning: {shown_path} was overwritten before it could be copied")
            else:
                self._log(
                    f"{shown_path} was replaced; `{self.resume_command}` restores it from "
                    f"{self._journal.format_path(backup_path)}"
                )

    def finish(self) -> None:
        """Keep the backups only of the files that were replaced."""
        self.report_changes()
        self.preserved.discard(self._unchanged_paths)
        self.preserved.save_manifest()
        self._unchanged_paths = {}


def restore_superseded_files(journal: SaveJournal) -> None:
    """On `launchpad resume`, restore the files that a later run of the command replaced."""
    preserved = PreservedFiles.load(journal.backup_store, _MANIFEST_NAME)
    if preserved.files:
        restore_files(journal, preserved, list(preserved.files.values()), "a later run")
        preserved.discard(preserved.files)
        preserved.save_manifest()
