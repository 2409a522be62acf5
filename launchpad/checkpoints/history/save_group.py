"""The data model of saves: file writes, their save groups, and the checkpoints in a group."""

import functools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from launchpad.probe.checkpointing import names

# The stage, epoch and step recorded in the saved state.
Position = tuple[int | None, int | None, int | None]
MAX_GROUPS_IN_FLIGHT = 4  # the newest groups, in which a rank may still be writing
UNKNOWN_POSITION: Position = (None, None, None)
_get_cached_family = functools.lru_cache(maxsize=16384)(names.get_path_pattern)
TRAINER_FRAMEWORKS = ("lightning", "transformers", "mmengine")


def compare_positions(position: Position, other: Position) -> int | None:
    """Return a negative number if `position` is earlier, or None if no counter is shared."""
    pairs = [
        (a, b) for a, b in zip(position, other, strict=True) if a is not None and b is not None
    ]
    return next((a - b for a, b in pairs if a != b), 0) if pairs else None


class StateLevel(IntEnum):
    """How much of the training state a checkpoint contains."""

    WEIGHTS = 1  # backed up, but a resume from it would reset every schedule
    PROGRESS = 2
    FULL = 3


@dataclass(eq=False)
class FileWrite:
    """One rank's write of one file, or of its files in a library's checkpoint directory."""

    rank: int
    path: str
    form: Literal["file", "stream", "folder"]
    contents: frozenset[str]
    position: Position
    framework: str
    counts_as_progress: bool
    started_at: float
    pid: int | None = None  # a launch script may run several Python processes in sequence
    shape_digest: int = 0
    call_id: int | None = None
    in_call: bool = False
    # Before the write: a file's fingerprint, a directory's latest mtime in ns, or None if the path
    # did not exist.
    previous_state: str | int | None = None
    files: dict[str, str] | None = None  # fingerprints by path, once the write has succeeded
    ended_at: float | None = None

    @property
    def family(self) -> str:
        """The path with its counters removed, which successive saves have in common."""
        return _get_cached_family(self.path)

    @property
    def is_native(self) -> bool:
        """Whether it is a trainer's own checkpoint, which launchpad can pass to that trainer."""
        return (
            self.framework in TRAINER_FRAMEWORKS
            and self.call_id is not None
            and "optimizer" in self.contents
        )


@dataclass(eq=False)
class SaveGroup:
    """All writes by all ranks between two consecutive optimizer steps."""

    index: int
    attempt: int
    trained_count: int
    writes: list[FileWrite] = field(default_factory=list)
    series: str | None = None  # the fit call, fold or stage
    position: Position = UNKNOWN_POSITION
    step: int | None = None
    is_startup: bool = False
    advanced_ranks: set[int] = field(default_factory=set)  # ranks that moved past this group
    is_final: bool = False  # the script succeeded, so no further write is expected
    is_discovered: bool = False  # found in --checkpoint-dir, not reported by a probe
    revision: int = 0
    # By path, for the files that passed validation.
    verified_fingerprints: dict[str, str] = field(default_factory=dict)
    is_dropped: bool = False
    is_undone: bool = False  # dropped because it is incomplete
    # The writes of the last checkpoint of each family, as (rank, family).
    expected_writes: dict[str, frozenset[tuple[int, str]]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The writes of one save group that a script needs together in order to resume."""

    path: str
    save_group: SaveGroup
    writes: tuple[FileWrite, ...]  # the main write comes first
    state_level: StateLevel
    incomplete_reason: str | None

    @property
    def main_write(self) -> FileWrite:
        return self.writes[0]

    @property
    def files(self) -> dict[str, str]:
        writes = sorted(self.writes, key=lambda write: write.ended_at or 0)
        return {
            path: fingerprint
            for write in writes
            for path, fingerprint in (write.files or {}).items()
        }

    @property
    def essential_files(self) -> dict[str, str]:
        """Excludes metadata and auxiliary files, which a script may change between saves."""
        auxiliary_paths = {
            write.path for write in self.writes[1:] if write.contents <= {"note", "extra"}
        }
        return {
            path: fingerprint
            for path, fingerprint in self.files.items()
            if path not in auxiliary_paths
        }

    @property
    def preference(self) -> tuple[bool, StateLevel, bool]:
        return self.state_level > StateLevel.WEIGHTS, self.state_level, not self.is_best

    @property
    def is_best(self) -> bool:
        return names.is_best(self.main_write.path) and not self.main_write.is_native

    @property
    def duration_s(self) -> float:
        end_times = (write.ended_at or write.started_at for write in self.writes)
        return max(end_times) - min(write.started_at for write in self.writes)


def build_checkpoints(save_group: SaveGroup, rank_count: int) -> list[Checkpoint]:
    """Return the complete and incomplete checkpoints of `save_group`, the preferred first.

    There are several if the script saves the same state under several names.
    """
    if save_group.is_startup or save_group.is_dropped:
        return []
    writes_by_family: dict[str, list[FileWrite]] = defaultdict(list)
    for write in save_group.writes:
        if write.files != {} or write.form == "folder":
            writes_by_family[write.family].append(write)
    main_families = (
        [main_writes for main_writes in writes_by_family.values() if main_writes[0].is_native][::-1]
        or [
            main_writes
            for main_writes in writes_by_family.values()
            if main_writes[0].contents & {"weights", "opaque"}
        ]
        or [
            main_writes
            for main_writes in writes_by_family.values()
            if main_writes[0].contents & {"optimizer", "progress"}
        ]
    )
    checkpoints: dict[frozenset[FileWrite], Checkpoint] = {}
    for main_writes in main_families:
        companions = [
            other for other in writes_by_family.values() if _is_companion(other[0], main_writes[0])
        ]
        writes = (
            *main_writes,
            *(write for other in companions if other is not main_writes for write in other),
        )
        state_level = _get_state_level(writes)
        if state_level > StateLevel.WEIGHTS or not names.is_best(main_writes[0].path):
            incomplete_reason = _find_incomplete_reason(save_group, writes, rank_count)
            checkpoint = Checkpoint(
                _get_checkpoint_path(main_writes, writes),
                save_group,
                writes,
                state_level,
                incomplete_reason,
            )
            checkpoints.setdefault(frozenset(writes), checkpoint)
    return sorted(checkpoints.values(), key=lambda candidate: candidate.preference, reverse=True)


def _is_companion(other: FileWrite, main_write: FileWrite) -> bool:
    """Return whether `other` belongs to the same checkpoint as `main_write`."""
    if main_write.is_native or (names.is_best(other.path) != names.is_best(main_write.path)):
        return False
    if not other.contents & {"weights", "opaque"}:
        return True
    if "opaque" in other.contents | main_write.contents:
        return False
    if "optimizer" in main_write.contents and "optimizer" not in other.contents:
        return False  # an export of weights that the main file also contains
    if "optimizer" in other.contents and "optimizer" not in main_write.contents:
        return False
    return other.shape_digest != main_write.shape_digest  # such as a generator and a discriminator


def _get_state_level(writes: tuple[FileWrite, ...]) -> StateLevel:
    contents = {content for write in writes for content in write.contents}
    if writes[0].framework in TRAINER_FRAMEWORKS and "optimizer" not in writes[0].contents:
        return StateLevel.WEIGHTS
    if "optimizer" in contents:
        return StateLevel.FULL
    return StateLevel.PROGRESS if contents & {"progress", "opaque", "note"} else StateLevel.WEIGHTS


def _get_checkpoint_path(main_writes: list[FileWrite], writes: tuple[FileWrite, ...]) -> str:
    """Return the main file if it is self-contained, or else the writes' common directory."""
    is_self_contained = "optimizer" in main_writes[0].contents or main_writes[0].form == "folder"
    required_writes = (
        main_writes
        if is_self_contained
        else [write for write in writes if write.contents & {"weights", "optimizer"}]
    )
    return os.path.commonpath([write.path for write in (*main_writes, *required_writes)])


def _is_sharded(write: FileWrite) -> bool:
    return write.form == "folder" or names.is_named_for_rank(write.path, write.rank)


def _find_incomplete_reason(
    save_group: SaveGroup, writes: tuple[FileWrite, ...], rank_count: int
) -> str | None:
    main_write = writes[0]
    # Often every rank writes the same file. One successful write is sufficient.
    written_paths = {write.path for write in writes if write.files and write.form != "folder"}
    for write in writes:
        if write.files is None and write.path not in written_paths:
            return f"was not finished by rank {write.rank}"
    if save_group.is_final or save_group.is_discovered:
        return None
    if names.is_temporary(main_write.path) and main_write.rank not in save_group.advanced_ranks:
        return "was not renamed"
    present_writes = {(write.rank, write.family) for write in writes}
    if main_write.family in save_group.expected_writes:
        for rank, family in sorted(save_group.expected_writes[main_write.family] - present_writes):
            if rank not in save_group.advanced_ranks:
                return f"lacks rank {rank}'s {os.path.basename(family)}"
    elif not save_group.advanced_ranks and _is_sharded(main_write):
        for rank in sorted(set(range(rank_count)) - {rank for rank, _ in present_writes}):
            return f"lacks rank {rank}'s part"
    return None
