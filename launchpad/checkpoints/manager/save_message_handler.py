"""Handles one attempt's probe messages about saves, loads and training calls."""

import os
import time
from collections import Counter
from typing import Any

from launchpad.checkpoints.history.save_group import MAX_GROUPS_IN_FLIGHT, Checkpoint
from launchpad.checkpoints.history.training_calls import AmbiguousCallError, TrainingCall
from launchpad.checkpoints.resume.resume_verifier import RESTART_FROM_SCRATCH_HINT, ResumeVerifier
from launchpad.checkpoints.storage.backup_manager import BackupManager
from launchpad.checkpoints.storage.recovery import CheckpointRecovery, read_path_state
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names
from launchpad.serialization import encode_record

Message = dict[str, Any]
_MAX_STAGING_DIRECTORIES = 1000
_BEGIN_FIELDS = ("save", "path", "form", "holds", "position", "shape", "in_call", "trained")


class SaveMessageHandler:
    """Each `handle_` method takes one message kind, and raises LaunchpadError to abort."""

    def __init__(
        self,
        journal: SaveJournal,
        backup_manager: BackupManager,
        selected: Checkpoint | None,
        added_arguments: str | None,
    ) -> None:
        self._journal = journal
        self._history = journal.history
        self._backup_manager = backup_manager
        self._selected_checkpoint = selected
        spec = journal.spec
        self._is_resume_enforced = not (spec.restart_from_scratch or spec.observe_only)
        self._is_backup_enabled = spec.atomic_saves and not spec.observe_only
        self.resume_verifier = ResumeVerifier(
            journal, selected, added_arguments=added_arguments, is_enforced=self._is_resume_enforced
        )
        # The nth call from one call site is the same call on every rank. Values are (ID, reply).
        self._calls: dict[tuple[tuple[str, ...], int], tuple[int, Message]] = {}
        self._call_counts: Counter[tuple[int, tuple[str, ...]]] = Counter()
        self._call_ids: dict[tuple[int, int], int] = {}  # by rank and the probe's ordinal
        self.save_capable_ranks: set[int] = set()
        self.untracked_reads: list[str] = []
        self.missing_file: tuple[Checkpoint, str] | None = None
        self.fault_at: float | None = None

    def handle_option(self, rank: int, message: Message) -> None:
        option = {key: message[key] for key in ("flags", "takes", "at_front")}
        option["default"] = message.get("default")
        spec = self._journal.spec
        if spec.no_python and not spec.wrap:  # the arguments belong to a launch script
            self.resume_verifier.suggested_option = option["flags"][0]
            return
        if not option.items() <= self._journal.options.get(option["flags"][0], {}).items():
            self._journal.write("option", **option)

    def handle_hint(self, rank: int, message: Message) -> None:
        self.resume_verifier.suggested_option = message["flag"]

    def handle_staging(self, rank: int, message: Message) -> None:
        directories, directory = self._journal.staging_directories, message["folder"]
        if directory not in directories:
            if len(directories) >= _MAX_STAGING_DIRECTORIES:
                del directories[next(iter(directories))]
            self._journal.write("staging", folder=directory)

    def handle_read(self, rank: int, message: Message) -> None:
        if checkpoint := self.resume_verifier.handle_read(rank, message):
            self._journal.write(
                "resumed", round=checkpoint.save_group.index, trained=message["trained"]
            )
            # The script may have read a copy of the checkpoint.
            path = checkpoint.path if message["path"] in checkpoint.files else message["path"]
            self._journal.record_event(
                "checkpoint-resumed", path=path, step=checkpoint.save_group.step
            )
            self.untracked_reads = []
        elif not message["trained"] and message["stamp"] not in self._history.groups_by_fingerprint:
            self.untracked_reads = [*self.untracked_reads[-15:], message["path"]]

    def handle_missing(self, rank: int, message: Message) -> None:
        """A first save is known to be incomplete only when the script opens a missing file."""
        selected, path = self._selected_checkpoint, message["path"]
        if selected and not (
            selected.save_group.advanced_ranks
            or selected.save_group.is_discovered
            or selected.save_group.expected_writes
        ):
            directories = {os.path.dirname(file) for file in selected.files}
            if os.path.dirname(path) in directories and not message["trained"]:
                self.missing_file = (selected, os.path.basename(path))

    def handle_trained(self, rank: int, message: Message) -> None:
        self.missing_file = None
        save_group = self._history.get_current_group(rank)
        if save_group and rank not in save_group.advanced_ranks:
            self._journal.write("trained", rank=rank, trained=message["trained"])
        self.resume_verifier.handle_trained(rank, message)

    def handle_begin(self, rank: int, message: Message) -> Message:
        path, form = message["path"], message["form"]
        call_id = self._call_ids.get((rank, message["call"]))
        self.resume_verifier.handle_save(rank, {**message, "call_id": call_id})
        # With `is_new` the rank has not waited, so the file may exist by now.
        previous_state = None if message.get("is_new") else read_path_state(path)
        if previous_state is not None and "note" not in message["holds"] and form != "folder":
            self.resume_verifier.handle_displace(path, message["trained"])
        is_idle = not message["trained"] and not message["optimizers"]
        fields = {key: message[key] for key in _BEGIN_FIELDS}
        fields |= {key: message[key] for key in ("framework", "hydra", "pid") if message.get(key)}
        if message.get("is_child"):  # its files belong to the same save as its parent's
            fields.pop("pid", None)
        # A conversion or evaluation script saves the state that it loaded, with its step.
        if is_idle and self.untracked_reads and not self._history.save_groups:
            fields["is_conversion"] = True
        if "opaque" in message["holds"] and self._journal.spec.checkpoint_dir:
            fields["is_named"] = True
        group_count = len(self._history.save_groups)
        self._journal.write(
            "begin",
            rank=rank,
            call=call_id,
            before=previous_state,
            optimizers=message["optimizers"],
            counts=self.fault_at is None and not message["in_error"],
            **fields,
        )
        if len(self._history.save_groups) > group_count:
            self._backup_manager.begin_save_group(path)
        # A file that is already open has been truncated, unless the script rewrites it in place.
        is_intact = (
            not message.get("opened")
            or (path, previous_state) in self._history.group_by_file_version
        )
        if (
            self._is_backup_enabled
            and form != "folder"
            and previous_state is not None
            and is_intact
        ):
            self._backup_manager.back_up_path(
                path, frees_space=form == "stream", includes_untracked=True
            )
        return {} if message.get("is_new") else self._describe_backups(path)

    def handle_contents(self, rank: int, message: Message) -> None:
        keys = ("save", "holds", "position", "shape", "optimizers")
        self._journal.write("contents", rank=rank, **{key: message[key] for key in keys})
        if open_write := self._history.open_writes.get((rank, message["save"])):
            write = open_write[1]
            self.resume_verifier.handle_save(
                rank, {**message, "path": write.path, "call_id": write.call_id}
            )

    def handle_end(self, rank: int, message: Message) -> None:
        fields = {key: message[key] for key in ("save", "files", "succeeded")}
        self._journal.write("end", rank=rank, **fields)

    def handle_displace(self, rank: int, message: Message) -> Message:
        """`how` is truncate, modify or append (in place), or replace, remove or reserve."""
        path, operation = message["path"], message["how"]
        if operation == "reserve":  # an unrelated write follows
            return {"is_over_budget": self._backup_manager.reserve_space()}
        if operation in (
            "modify",
            "append",
        ):  # the script may have opened it only to read or lock it
            if operation == "modify":
                self._back_up_path(rank, path, message, frees_space=False)
            return self._describe_backups(path)
        self.resume_verifier.handle_displace(path, message["trained"])
        self._back_up_path(rank, path, message, frees_space=operation != "replace")
        return self._describe_backups(path)

    def _describe_backups(self, path: str) -> Message:
        """Return the reply to a request about `path`. `links` share the inode of that file."""
        backup_store = self._journal.backup_store
        return {
            "links": backup_store.list_links(path),
            "has_backups": bool(backup_store.backups),
            "is_over_budget": self._backup_manager.is_over_budget(path),
        }

    def _back_up_path(self, rank: int, path: str, message: Message, *, frees_space: bool) -> None:
        is_saving = any(rank == writer_rank for writer_rank, _ in self._history.open_writes)
        is_first = (
            self._history.get_newest_checkpoint() is None
            if message["trained"] and not is_saving
            else False
        )
        includes_untracked = is_saving or is_first or message.get("how") != "remove"
        if self._is_backup_enabled:
            self._backup_manager.back_up_path(
                path, frees_space=frees_space, includes_untracked=includes_untracked
            )

    def handle_rename(self, rank: int, message: Message) -> Message:
        source, target = message["path"], message["target"]
        if os.path.exists(target):
            self.resume_verifier.handle_displace(target, message["trained"])
            self._back_up_path(rank, target, message, frees_space=False)
        for save_group in reversed(self._history.list_recent_groups(MAX_GROUPS_IN_FLIGHT)):
            is_fresh = rank not in save_group.advanced_ranks or names.is_temporary(source)
            if is_fresh and any(names.is_within(write.path, source) for write in save_group.writes):
                previous_state = read_path_state(target)
                self._journal.write(
                    "rename",
                    round=save_group.index,
                    path=source,
                    target=target,
                    before=previous_state,
                )
                break
        else:
            self._back_up_path(rank, source, {**message, "how": "remove"}, frees_space=False)
        return self._describe_backups(target)

    def handle_in_place(self, rank: int, message: Message) -> None:
        path, reason = message["path"], message["reason"]
        is_safe = self._backup_manager.release_space(
            path, backups_under=os.sep if message["out_of_room"] else path
        )
        self._journal.record_event("checkpoint-in-place", path=path, reason=reason)
        text = f"saving {self._journal.format_path(path)} in place ({reason})"
        if is_safe:
            self._journal.log_once(
                "copied", f"{text}, with a backup of the last checkpoint on another disk"
            )
        else:
            self._journal.log_once("in place", f"{text}: a kill during that save would corrupt it")

    def handle_call(self, rank: int, message: Message) -> Message:
        if message["askable"]:
            self.save_capable_ranks.add(rank)
        call_site = tuple(message["site"])
        self._call_counts[rank, call_site] += 1
        key = (call_site, self._call_counts[rank, call_site])
        if key not in self._calls:
            self._calls[key] = self._register_call({**message, "ordinal": len(self._calls)})
        self._call_ids[rank, message["ordinal"]], reply = self._calls[key]
        return reply

    def _register_call(self, message: Message) -> tuple[int, Message]:
        calls, new_call = self._journal.calls, TrainingCall.from_fields(message)
        claimed_ids = {call_id for call_id, _ in self._calls.values()}
        try:
            call_id = calls.find_repeated_call(
                new_call,
                claimed_ids,
                lambda call_id: bool(self._history.get_newest_checkpoint(f"call-{call_id}")),
            )
        except AmbiguousCallError as error:
            call_id = None
            if self._is_resume_enforced:
                location = new_call.call_site[0] if new_call.call_site else "the script"
                raise LaunchpadError(
                    f"cannot tell which checkpoint belongs to the call at {location}: {error}",
                    fix="give each call its own fixed output directory, "
                    + RESTART_FROM_SCRATCH_HINT,
                ) from None
        final_step = None if call_id is None else calls.calls_by_id[call_id].finished_at_step
        checkpoint = self._select_call_checkpoint(call_id, new_call)
        call_id = len(calls.calls_by_id) if call_id is None else call_id
        self._journal.write("call", id=call_id, **encode_record(new_call))
        self.resume_verifier.require_checkpoint(checkpoint, message["trained"])
        spec = self._journal.spec
        if checkpoint is None or not (spec.auto_resume or spec.checkpoint_dir):
            return call_id, {}
        is_done = final_step is not None and final_step == checkpoint.save_group.step
        return call_id, {
            "path": checkpoint.path,
            "own": not checkpoint.save_group.is_discovered,
            "done": is_done,
        }

    def _select_call_checkpoint(
        self, call_id: int | None, new_call: TrainingCall
    ) -> Checkpoint | None:
        selected = self._selected_checkpoint
        if selected is None or self._journal.spec.observe_only:
            return None
        if call_id is not None and selected.save_group.series == f"call-{call_id}":
            return selected
        if call_id is not None and (
            checkpoint_of_call := CheckpointRecovery(self._journal).restore_newest_checkpoint(
                f"call-{call_id}"
            )
        ):
            return checkpoint_of_call
        is_for_first_call = selected.save_group.is_discovered and not self._calls
        return (
            selected
            if is_for_first_call and selected.main_write.framework == new_call.framework
            else None
        )

    def handle_call_end(self, rank: int, message: Message) -> None:
        self.save_capable_ranks.discard(rank)
        call_id = self._call_ids.get((rank, message["ordinal"]))
        if call_id is None or not message["finished"] or self.fault_at:
            return
        if self._journal.calls.calls_by_id[call_id].finished_at_step != message["step"]:
            self._journal.write("call_end", id=call_id, step=message["step"])

    def mark_fault(self) -> None:
        self.fault_at = self.fault_at or time.time()
        self._backup_manager.pin_backups()
