"""The ways to make a script load a checkpoint, in the order in which they are tried."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

from launchpad.checkpoints.history.save_group import Checkpoint, StateLevel
from launchpad.checkpoints.resume import argument_edit
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names
from launchpad.redaction import redact_arguments

_DISABLING_VALUES = ("", "0", "false", "no", "none", "null", "off", "never")


@dataclass(frozen=True)
class ResumeMethod:
    name: str  # stable across checkpoints
    edit: argument_edit.ArgumentEdit | None = None
    added_arguments: str | None = None  # for messages


_UNCHANGED = ResumeMethod("with its arguments unchanged")


class ResumeMethodSelector:
    """An option's name does not reveal its value type, so methods are tried in sequence."""

    def __init__(self) -> None:
        self.current = _UNCHANGED
        self.first_error: LaunchpadError | None = None
        self._untried: list[ResumeMethod] = []
        self._rejected_names: set[str] = set()
        self._confirmed_name: str | None = None

    def select(self, journal: SaveJournal, checkpoint: Checkpoint | None) -> ResumeMethod:
        methods = _list_resume_methods(journal, checkpoint) if checkpoint else [_UNCHANGED]
        confirmed = [method for method in methods if method.name == self._confirmed_name]
        untried = [method for method in methods if method.name not in self._rejected_names]
        self.current, *self._untried = confirmed or untried or methods[:1]
        return self.current

    def confirm(self) -> None:
        self._confirmed_name, self._untried = self.current.name, []

    def reject(self, error: LaunchpadError | None) -> ResumeMethod | None:
        """Return the method that the next attempt will use, if one is left."""
        self.first_error = self.first_error or error
        self._rejected_names.add(self.current.name)
        return next(iter(self._untried), None)


def _list_resume_methods(journal: SaveJournal, checkpoint: Checkpoint) -> list[ResumeMethod]:
    spec = journal.spec
    if checkpoint.main_write.is_native and spec.auto_resume and len(journal.calls.calls_by_id) > 1:
        # Each call receives its own checkpoint, whereas an argument would apply to all.
        return [_UNCHANGED]
    if spec.resume_with:
        uses_hydra = journal.uses_hydra or _mentions_hydra(journal)
        edit = argument_edit.ArgumentEdit(
            checkpoint.path, template=spec.resume_with, uses_hydra=uses_hydra
        )
        shown_path = journal.format_path(checkpoint.path)
        arguments = (
            argument.replace(argument_edit.PLACEHOLDER, shown_path) for argument in spec.resume_with
        )
        added_arguments = shlex.join(redact_arguments(list(arguments)))
        return [ResumeMethod("with --resume-with", edit, added_arguments)]
    is_plain_state = (
        checkpoint.state_level > StateLevel.WEIGHTS and not checkpoint.main_write.is_native
    )
    # With several folds, the script would pass the same value to all of them.
    is_single_series = journal.history.script_series_count == 1
    if not (spec.auto_resume and is_plain_state and journal.options and is_single_series):
        return [_UNCHANGED]
    options, flags = tuple(journal.options.values()), " and ".join(journal.options)
    edit = argument_edit.ArgumentEdit(checkpoint.path, options=options)
    methods = [ResumeMethod(f"with {flags}", edit, flags)]
    if os.path.isfile(checkpoint.path) and any(option["takes"] == "path" for option in options):
        edit = argument_edit.ArgumentEdit(os.path.dirname(checkpoint.path), options=options)
        methods.append(ResumeMethod(f"with the checkpoint's directory for {flags}", edit, flags))
    if any(_already_resumes(journal, checkpoint, option) for option in options):
        return [_UNCHANGED, *methods]
    return [*methods, _UNCHANGED]


def _already_resumes(journal: SaveJournal, checkpoint: Checkpoint, option: dict[str, Any]) -> bool:
    """Return whether `option` is enabled, a keyword such as `auto`, or a matching path.

    A matching path is the checkpoint or a directory that contains it.
    """
    value = argument_edit.get_option_value(journal.spec.args, option)
    if not isinstance(value, str):
        return bool(value)
    if value.lower() in _DISABLING_VALUES:
        return False
    path = os.path.realpath(journal.spec.cwd / value)
    if option["takes"] == "truth" or (value.isalpha() and not os.path.exists(path)):
        return True
    copies = journal.history.get_checkpoints(checkpoint.save_group)
    return any(names.is_within(copy.path, path) for copy in copies)


def _mentions_hydra(journal: SaveJournal) -> bool:
    try:
        with open(journal.spec.cwd / journal.spec.script, "rb") as script:
            return b"hydra" in script.read(1024**2)
    except OSError:
        return False
