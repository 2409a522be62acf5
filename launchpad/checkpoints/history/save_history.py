"""The in-memory history of a run's saves, built from journal entries. It performs no I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from launchpad.checkpoints.history.checkpoint_index import CheckpointIndex, get_kind
from launchpad.checkpoints.history.save_group import (
    UNKNOWN_POSITION,
    Checkpoint,
    FileWrite,
    Position,
    SaveGroup,
    StateLevel,
    compare_positions,
)
from launchpad.checkpoints.history.save_group_codec import decode_save_group, encode_save_group
from launchpad.probe.checkpointing import names

JournalEntry = dict[str, Any]
# The number of save groups by which one rank may lead another.
_MAX_GROUPS_AHEAD = 64
# Older saves are evicted, except the last few checkpoints of each series and family.
_RETAINED_WRITE_COUNT = 10_000
_RETAINED_CHECKPOINTS_PER_KIND = 8
_MAX_FAMILIES = 4096


class SaveHistory:
    def __init__(self) -> None:
        self.save_groups: list[SaveGroup] = []
        self._checkpoint_index = CheckpointIndex(rank_count=1)
        self.attempt_number = -1
        # By rank and save ID. A child process's save ID is a string that includes its pid.
        self.open_writes: dict[tuple[int, int | str], tuple[SaveGroup, FileWrite]] = {}
        self.group_by_file_version: dict[tuple[str, str], SaveGroup] = {}
        self.groups_by_fingerprint: dict[str, list[SaveGroup]] = defaultdict(list)
        self.last_group_by_path: dict[str, SaveGroup] = {}  # by the written path
        self.script_series_count = 1  # folds or stages observed in a script without a trainer
        self.attempt_start_index = 0
        self._current_groups: dict[int, SaveGroup] = {}
        self._expected_writes: dict[str, frozenset[tuple[int, str]]] = {}
        self._max_state_level, self._has_native = StateLevel.WEIGHTS, False
        self._first_index_by_family: dict[str, int] = {}  # in this attempt
        self._series_index = 0
        self._last_script_save: tuple[Position, int] | None = None  # with its optimizer count
        # A step, and the trained count at that step.
        self._step_origin: tuple[int | None, int] = (0, 0)
        # Replaces evicted groups, so that the other indexes stay valid.
        self._evicted_placeholder = SaveGroup(-1, -1, -1, is_dropped=True)
        self._writes_until_eviction = 2 * _RETAINED_WRITE_COUNT

    def apply_entry(self, entry: JournalEntry) -> None:
        _ENTRY_HANDLERS[entry["what"]](self, entry)

    def build_snapshot(self) -> list[JournalEntry]:
        """Return the entries that rebuild this history. Any prefix is a valid journal."""
        entries: list[JournalEntry] = []
        expected = None
        for save_group in self._list_retained_groups():
            if save_group.expected_writes is not expected:
                expected = save_group.expected_writes
                entries.append(_encode_expected_writes(expected))
            is_last = [
                self.last_group_by_path.get(write.path) is save_group for write in save_group.writes
            ]
            entries.append(
                {"what": "round", "round": encode_save_group(save_group), "is_last": is_last}
            )
        state = {
            "what": "ledger_state",
            "first_of_attempt": self.attempt_start_index,
            "plain_series": self.script_series_count,
            "open_parts": [
                (*key, save_group.index, save_group.writes.index(write))
                for key, (save_group, write) in self.open_writes.items()
            ],
            "current": [(rank, group.index) for rank, group in self._current_groups.items()],
            "strongest": int(self._max_state_level),
            "has_native": self._has_native,
            "families": dict(self._first_index_by_family),
            "series": self._series_index,
            "last_plain": self._last_script_save,
            "origin": self._step_origin,
            "parts_until_forgetting": self._writes_until_eviction,
        }
        return [*entries, _encode_expected_writes(self._expected_writes), state]

    def _apply_expected_writes(self, entry: JournalEntry) -> None:
        self._expected_writes = {
            family: frozenset(map(tuple, writes)) for family, writes in entry["families"].items()
        }

    def _apply_save_group(self, entry: JournalEntry) -> None:
        save_group = decode_save_group(entry["round"])
        self.save_groups += [self._evicted_placeholder] * (save_group.index - len(self.save_groups))
        self._append_group(save_group)
        for write, is_last in zip(save_group.writes, entry["is_last"], strict=True):
            if is_last:
                self.last_group_by_path[write.path] = save_group

    def _apply_adopted(self, entry: JournalEntry) -> None:
        """Add a checkpoint that was found on disk on resume, after its entries were lost."""
        save_group = decode_save_group({**entry["round"], "number": len(self.save_groups)})
        self._append_group(save_group)
        self.last_group_by_path |= dict.fromkeys(
            (write.path for write in save_group.writes), save_group
        )

    def _append_group(self, save_group: SaveGroup) -> None:
        save_group.expected_writes = self._expected_writes
        self.save_groups.append(save_group)
        for write in save_group.writes:
            self._record_state_level(write)
            self._index_write(save_group, write)

    def _apply_history_state(self, entry: JournalEntry) -> None:
        save_groups = self.save_groups
        self.attempt_start_index = entry["first_of_attempt"]
        self.script_series_count = entry["plain_series"]
        self.open_writes = {
            (rank, save_id): (
                save_groups[group_index],
                save_groups[group_index].writes[write_index],
            )
            for rank, save_id, group_index, write_index in entry["open_parts"]
        }
        self._current_groups = {
            rank: save_groups[group_index] for rank, group_index in entry["current"]
        }
        self._max_state_level = StateLevel(entry["strongest"])
        self._has_native = entry["has_native"]
        self._first_index_by_family, self._series_index = dict(entry["families"]), entry["series"]
        if last_script_save := entry["last_plain"]:
            self._last_script_save = (tuple(last_script_save[0]), last_script_save[1])
        self._step_origin = tuple(entry["origin"])
        self._writes_until_eviction = entry["parts_until_forgetting"]

    @property
    def rank_count(self) -> int:
        return self._checkpoint_index.rank_count

    @rank_count.setter
    def rank_count(self, rank_count: int) -> None:
        if rank_count != self.rank_count:
            self._checkpoint_index.rank_count = rank_count
            for save_group in self._list_retained_groups():
                self._mark_changed(save_group)

    def _list_retained_groups(self, start_index: int = 0) -> list[SaveGroup]:
        return [
            group
            for group in self.save_groups[start_index:]
            if group is not self._evicted_placeholder
        ]

    def _mark_changed(self, save_group: SaveGroup) -> None:
        save_group.revision += 1
        self._checkpoint_index.invalidate(save_group)

    def get_checkpoints(self, save_group: SaveGroup) -> list[Checkpoint]:
        return self._checkpoint_index.get_checkpoints(save_group)

    def is_incomplete(self, save_group: SaveGroup) -> bool:
        """Return whether one of the group's checkpoints lacks a write."""
        return self._checkpoint_index.is_incomplete(save_group)

    def iterate_newest_first(self, series: str | None = None) -> Iterator[Checkpoint]:
        """Yield the complete checkpoints of the preferred kind in `series`.

        `series` defaults to that of the newest checkpoint.
        """
        recent: list[Checkpoint] = []
        for save_group in self._checkpoint_index.list_newest_groups(series):
            checkpoints = self.get_checkpoints(save_group)
            recent += checkpoints
            if any(map(self._has_highest_preference, checkpoints)):
                break
        if not recent:
            return
        # A trainer resumes from its own checkpoints, not from files that a callback saves.
        if has_native := any(checkpoint.main_write.is_native for checkpoint in recent):
            recent = [
                checkpoint
                for checkpoint in recent
                if checkpoint.main_write.is_native or not checkpoint.main_write.in_call
            ]
        preferred = max(recent, key=lambda checkpoint: get_kind(checkpoint).preference)
        yield from self._checkpoint_index.iterate_same_kind(preferred, skip_callbacks=has_native)

    def _has_highest_preference(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.main_write.is_native or (checkpoint.main_write.in_call and self._has_native):
            return checkpoint.main_write.is_native
        return checkpoint.state_level >= self._max_state_level and not checkpoint.is_best

    def list_recent_groups(self, count: int) -> list[SaveGroup]:
        """Return the last `count` save groups of the current attempt."""
        return self.save_groups[max(self.attempt_start_index, len(self.save_groups) - count) :]

    def get_newest_checkpoint(self, series: str | None = None) -> Checkpoint | None:
        return next(self.iterate_newest_first(series), None)

    def _apply_attempt(self, entry: JournalEntry) -> None:
        self.attempt_number, self.rank_count = entry["number"], entry["ranks"]
        self.attempt_start_index = len(self.save_groups)
        self.open_writes, self._current_groups, self._first_index_by_family = {}, {}, {}
        self._series_index, self._last_script_save, self._step_origin = 0, None, (0, 0)

    def _apply_rank_count(self, entry: JournalEntry) -> None:
        self.rank_count = entry["ranks"]

    def _apply_resumed(self, entry: JournalEntry) -> None:
        save_group = self.save_groups[entry["round"]]
        self._step_origin = (save_group.step, entry["trained"])
        if save_group.series and save_group.series.startswith("script-"):
            self._series_index = int(save_group.series.removeprefix("script-"))
            self._last_script_save = (save_group.position, -1)

    def _apply_begin(self, entry: JournalEntry) -> None:
        write = FileWrite(
            rank=entry["rank"],
            path=entry["path"],
            form=entry["form"],
            contents=frozenset(entry["holds"]),
            position=tuple(entry["position"]),
            pid=entry.get("pid"),
            shape_digest=entry["shape"],
            framework=entry.get("framework", ""),
            call_id=entry["call"],
            in_call=entry["in_call"],
            counts_as_progress=entry["counts"],
            started_at=entry["at"],
            previous_state=entry["before"],
        )
        save_group = self._assign_group(write, entry["trained"])
        save_group.writes.append(write)
        self.open_writes[write.rank, entry["save"]] = save_group, write
        self.last_group_by_path[write.path] = save_group
        self._update_group_position(save_group, write, entry)
        self._writes_until_eviction -= 1
        if not self._writes_until_eviction:
            self._evict_old_groups()

    def _evict_old_groups(self) -> None:
        """Bound the leader's memory, which would otherwise grow with every write."""
        write_count, counts_by_kind = 0, Counter[object]()
        in_use = {
            *self._current_groups.values(),
            *(group for group, _ in self.open_writes.values()),
        }
        evicted = set()
        for save_group in reversed(self._list_retained_groups()):
            kinds = {
                (save_group.series, checkpoint.main_write.family, get_kind(checkpoint).preference)
                for checkpoint in self.get_checkpoints(save_group)
            }
            counts_by_kind.update(kinds)
            is_needed = save_group in in_use or any(
                counts_by_kind[kind] <= _RETAINED_CHECKPOINTS_PER_KIND for kind in kinds
            )
            if is_needed or write_count < _RETAINED_WRITE_COUNT:
                write_count += len(save_group.writes)
            else:
                evicted.add(save_group)
        for save_group in evicted:
            self.save_groups[save_group.index] = self._evicted_placeholder
            self._checkpoint_index.remove(save_group)
        self._first_index_by_family = dict(
            list(self._first_index_by_family.items())[-_MAX_FAMILIES:]
        )
        self.group_by_file_version = {
            key: group for key, group in self.group_by_file_version.items() if group not in evicted
        }
        self.last_group_by_path = {
            key: group for key, group in self.last_group_by_path.items() if group not in evicted
        }
        for fingerprint, save_groups in list(self.groups_by_fingerprint.items()):
            save_groups[:] = (group for group in save_groups if group not in evicted)
            if not save_groups:
                del self.groups_by_fingerprint[fingerprint]
        self._writes_until_eviction = max(write_count, _RETAINED_WRITE_COUNT)

    def _apply_contents(self, entry: JournalEntry) -> None:
        """The contents of a stream are known only once it is passed to torch.save."""
        if open_write := self.open_writes.get((entry["rank"], entry["save"])):
            save_group, write = open_write
            write.contents, write.shape_digest = frozenset(entry["holds"]), entry["shape"]
            write.position = tuple(entry["position"])
            self._update_group_position(save_group, write, entry)

    def _apply_end(self, entry: JournalEntry) -> None:
        if open_write := self.open_writes.pop((entry["rank"], entry["save"]), None):
            save_group, write = open_write
            write.ended_at = entry["at"]
            self._mark_changed(save_group)
            if entry["succeeded"]:
                write.files = entry["files"]
                if "opaque" in write.contents:
                    self._identify_copy(save_group, write, entry)
                self._index_write(save_group, write)

    def _identify_copy(self, save_group: SaveGroup, write: FileWrite, entry: JournalEntry) -> None:
        """A copy inherits its source's contents. A later copy, such as a mirror, is not a save."""
        for fingerprint in entry["files"].values():
            for source_group in self.groups_by_fingerprint.get(fingerprint, ())[-1:]:
                for source in source_group.writes:
                    if source is write or fingerprint not in (source.files or {}).values():
                        continue
                    if source_group is save_group:
                        write.contents, write.shape_digest = source.contents, source.shape_digest
                        write.position = source.position
                    elif not names.is_temporary(source.path):
                        write.files = {}

    def _apply_rename(self, entry: JournalEntry) -> None:
        source, target = entry["path"], entry["target"]

        def rename_path(path: str) -> str:
            return target + path[len(source) :] if names.is_within(path, source) else path

        save_group = self.save_groups[entry["round"]]
        for write in save_group.writes:
            if names.is_within(write.path, source):
                write.previous_state = entry["before"]
            write.path = rename_path(write.path)
            if write.files:
                write.files = {
                    rename_path(path): fingerprint for path, fingerprint in write.files.items()
                }
            self.last_group_by_path[write.path] = save_group
            self._index_write(save_group, write)

    def _apply_trained(self, entry: JournalEntry) -> None:
        save_group = self._current_groups.get(entry["rank"])
        if save_group and entry["trained"] > save_group.trained_count:
            save_group.advanced_ranks.add(entry["rank"])
            self._mark_changed(save_group)

    def _apply_run_succeeded(self, entry: JournalEntry) -> None:
        for save_group in self._list_retained_groups(self.attempt_start_index):
            save_group.is_final = True
            self._mark_changed(save_group)

    def _apply_drop(self, entry: JournalEntry) -> None:
        save_group = self.save_groups[entry["round"]]
        save_group.is_dropped, save_group.is_undone = True, entry.get("undone", False)
        self._mark_changed(save_group)
        if save_group.is_undone:
            for write in save_group.writes:
                if self.last_group_by_path.get(write.path) is save_group:
                    del self.last_group_by_path[write.path]

    def _apply_rollback(self, entry: JournalEntry) -> None:
        """Undo all groups from index `first_round` on, and reinstate the `revived` ones."""
        for save_group in self._list_retained_groups(entry["first_round"]):
            save_group.is_dropped = save_group.is_undone = True
            self._mark_changed(save_group)
        for index in entry["revived"]:
            save_group = self.save_groups[index]
            if save_group is not self._evicted_placeholder:
                save_group.is_dropped = save_group.is_undone = False
                save_group.verified_fingerprints.clear()
                self._mark_changed(save_group)
        self.last_group_by_path = {
            write.path: save_group
            for save_group in self.save_groups
            if not (save_group.is_undone or save_group.is_discovered)
            for write in save_group.writes
        }

    def _apply_discovered(self, entry: JournalEntry) -> None:
        position = (None, None, entry["step"])
        contents = frozenset({"weights", "optimizer"} if entry["is_full"] else {"opaque"})
        save_group = SaveGroup(
            len(self.save_groups), self.attempt_number, 0, is_discovered=True, series="script-0"
        )
        save_group.position, save_group.step = position, entry["step"]
        write = FileWrite(
            rank=0,
            path=entry["path"],
            form="folder",
            contents=contents,
            position=position,
            framework=entry["framework"],
            counts_as_progress=entry["counts"],
            started_at=entry["at"],
            files=entry["files"],
        )
        self._record_state_level(write)
        save_group.writes.append(write)
        self.save_groups.append(save_group)
        self._index_write(save_group, write)

    def _index_write(self, save_group: SaveGroup, write: FileWrite) -> None:
        self._mark_changed(save_group)
        for path, fingerprint in (write.files or {}).items():
            self.group_by_file_version[path, fingerprint] = save_group
            if self.groups_by_fingerprint[fingerprint][-1:] != [save_group]:
                self.groups_by_fingerprint[fingerprint].append(save_group)

    def get_current_group(self, rank: int) -> SaveGroup | None:
        return self._current_groups.get(rank)

    def _assign_group(self, write: FileWrite, trained_count: int) -> SaveGroup:
        """Return the save group of `write`, creating one if no existing group matches."""
        current = self._current_groups.get(write.rank)
        if (
            current
            and write.rank not in current.advanced_ranks
            and _continues_group(current, write, trained_count)
        ):
            return current
        if current:
            current.advanced_ranks.add(write.rank)
            self._mark_changed(current)
        start_index = current.index + 1 if current else self.attempt_start_index
        start_index = max(start_index, len(self.save_groups) - _MAX_GROUPS_AHEAD)
        for save_group in self.save_groups[start_index:]:
            if not save_group.is_discovered and _is_same_save(save_group, write, trained_count):
                break
        else:
            save_group = SaveGroup(len(self.save_groups), self.attempt_number, trained_count)
            self._update_expected_writes()
            save_group.expected_writes = self._expected_writes
            self.save_groups.append(save_group)
        self._current_groups[write.rank] = save_group
        return save_group

    def _update_expected_writes(self) -> None:
        observed = {}
        for save_group in self.save_groups[-2:]:
            if save_group.is_discovered:
                continue
            for checkpoint in self.get_checkpoints(save_group):
                writer_counts = Counter(
                    write.path for write in checkpoint.writes if write.form != "folder"
                )
                exclusive_writes = [
                    write for write in checkpoint.writes if writer_counts[write.path] < 2
                ]
                observed[checkpoint.main_write.family] = frozenset(
                    (write.rank, write.family) for write in exclusive_writes
                )
        if any(self._expected_writes.get(family) != writes for family, writes in observed.items()):
            recent = list({**self._expected_writes, **observed}.items())[-256:]
            self._expected_writes = dict(recent)

    def _update_group_position(
        self, save_group: SaveGroup, write: FileWrite, entry: JournalEntry
    ) -> None:
        """Set the position, series and step of `save_group` from `write`."""
        self._mark_changed(save_group)
        if "note" in write.contents:
            self._max_state_level = max(self._max_state_level, StateLevel.PROGRESS)
            return
        self._record_state_level(write)
        # A script may repeatedly save its best state, with that state's old epoch.
        is_stale = names.is_best(write.path) and not write.is_native
        follows_best = (
            not is_stale
            and names.is_best(save_group.writes[0].path)
            and write.position != UNKNOWN_POSITION
        )
        if write.is_native or follows_best or save_group.position == UNKNOWN_POSITION:
            save_group.position = write.position
        if write.is_native:
            save_group.series = f"call-{write.call_id}"
        save_group.is_startup = not save_group.trained_count and not any(save_group.position[1:])
        save_group.is_startup |= entry.get("is_conversion", False)
        # Lightning's tuner saves at step 0.
        save_group.is_startup |= write.is_native and write.position[2] == 0
        # A compiled optimizer's steps are not counted, and the state may have no step.
        first_index = self._first_index_by_family.setdefault(write.family, save_group.index)
        is_repeated_save = first_index != save_group.index
        if save_group.position == UNKNOWN_POSITION and (is_repeated_save or entry.get("is_named")):
            save_group.is_startup = False
        if is_stale and self._max_state_level > StateLevel.WEIGHTS:
            save_group.series = save_group.series or f"script-{self._series_index}"
        elif (save_group.series is None or follows_best) and not (
            save_group.is_startup or write.is_native
        ):
            save_group.series = self._assign_script_series(save_group, entry["optimizers"])
        origin_step, origin_trained_count = self._step_origin
        if save_group.position[2] is not None:
            save_group.step = save_group.position[2]
        elif origin_step is not None and save_group.trained_count:
            save_group.step = origin_step + save_group.trained_count - origin_trained_count

    def _record_state_level(self, write: FileWrite) -> None:
        self._has_native |= write.is_native
        if write.contents & {"optimizer", "progress", "opaque"} and not names.is_best(write.path):
            state_level = StateLevel.FULL if "optimizer" in write.contents else StateLevel.PROGRESS
            self._max_state_level = max(self._max_state_level, state_level)

    def _assign_script_series(self, save_group: SaveGroup, optimizer_count: int) -> str:
        """Return the series of a save that is not a trainer's own.

        A new series starts when a counter decreases, or when an optimizer is created and no counter
        increases.
        """
        if self._last_script_save:
            position, previous_optimizer_count = self._last_script_save
            order = compare_positions(save_group.position, position)
            has_new_optimizer = previous_optimizer_count not in (-1, optimizer_count)
            in_call = any(write.in_call for write in save_group.writes)
            if not in_call and ((order or 0) < 0 or (has_new_optimizer and not order)):
                self._series_index += 1
                self.script_series_count = max(self.script_series_count, self._series_index + 1)
        has_position = save_group.position != UNKNOWN_POSITION or not self._last_script_save
        self._last_script_save = (
            save_group.position if has_position else position,
            optimizer_count,
        )
        return f"script-{self._series_index}"


# The keys are stored in run directories.
_ENTRY_HANDLERS = {
    "expected_parts": SaveHistory._apply_expected_writes,
    "round": SaveHistory._apply_save_group,
    "adopted": SaveHistory._apply_adopted,
    "ledger_state": SaveHistory._apply_history_state,
    "attempt": SaveHistory._apply_attempt,
    "ranks": SaveHistory._apply_rank_count,
    "resumed": SaveHistory._apply_resumed,
    "begin": SaveHistory._apply_begin,
    "contents": SaveHistory._apply_contents,
    "end": SaveHistory._apply_end,
    "rename": SaveHistory._apply_rename,
    "trained": SaveHistory._apply_trained,
    "over": SaveHistory._apply_run_succeeded,
    "drop": SaveHistory._apply_drop,
    "rollback": SaveHistory._apply_rollback,
    "found": SaveHistory._apply_discovered,
}


def _encode_expected_writes(expected: dict[str, frozenset[tuple[int, str]]]) -> JournalEntry:
    families = {family: sorted(writes) for family, writes in expected.items()}
    return {"what": "expected_parts", "families": families}


def _continues_group(save_group: SaveGroup, write: FileWrite, trained_count: int) -> bool:
    rank_writes = [other for other in save_group.writes if other.rank == write.rank]
    if trained_count != save_group.trained_count or any(
        other.path == write.path for other in rank_writes
    ):
        return False
    pids = {other.pid for other in (*rank_writes, write)} - {None}  # a child process has none
    if len(pids) > 1 or any(other.call_id != write.call_id for other in rank_writes):
        return False
    same_family = [other for other in rank_writes if other.family == write.family]
    if not trained_count:
        return not same_family and not compare_positions(write.position, save_group.position)
    return not any(compare_positions(write.position, other.position) for other in same_family)


def _is_same_save(save_group: SaveGroup, write: FileWrite, trained_count: int) -> bool:
    """Ranks with uneven inputs have different step counts, but save the same position."""
    if write.form == "folder" and any(
        other.path == write.path and not other.ended_at for other in save_group.writes
    ):
        return True  # an asynchronous save begins at a different step on each rank
    order = compare_positions(write.position, save_group.position)
    if trained_count == save_group.trained_count:
        return bool(trained_count) or not order
    return order == 0 and any(other.family == write.family for other in save_group.writes)
