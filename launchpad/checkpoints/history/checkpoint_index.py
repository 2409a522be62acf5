"""Indexes complete checkpoints by series and kind, so that finding the newest needs no scan."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from launchpad.checkpoints.history.save_group import (
    Checkpoint,
    SaveGroup,
    StateLevel,
    build_checkpoints,
)


class CheckpointKind(NamedTuple):
    preference: tuple[bool, bool, StateLevel]  # a larger one is preferred for resuming
    is_native: bool
    in_call: bool


def get_kind(checkpoint: Checkpoint) -> CheckpointKind:
    is_state, state_level, is_latest = checkpoint.preference
    return CheckpointKind(
        (is_state, is_latest, state_level),
        checkpoint.main_write.is_native,
        checkpoint.main_write.in_call,
    )


def _get_group_index(save_group: SaveGroup) -> int:
    return save_group.index


class CheckpointIndex:
    """Updated lazily: a save group that changed is evaluated again at the next query."""

    def __init__(self, rank_count: int) -> None:
        self.rank_count = rank_count
        self._changed: set[SaveGroup] = set()
        self._checkpoints: dict[SaveGroup, list[Checkpoint]] = {}
        self._incomplete: set[SaveGroup] = set()
        self._keys: dict[SaveGroup, set[tuple[str | None, CheckpointKind]]] = {}
        # By series, with None for all series. Each list is sorted by group index.
        self._save_groups: dict[str | None, dict[CheckpointKind, list[SaveGroup]]] = defaultdict(
            dict
        )

    def invalidate(self, save_group: SaveGroup) -> None:
        self._changed.add(save_group)

    def remove(self, save_group: SaveGroup) -> None:
        self._changed.discard(save_group)
        self._incomplete.discard(save_group)
        self._checkpoints.pop(save_group, None)
        for series, kind in self._keys.pop(save_group, ()):
            save_groups = self._save_groups[series][kind]
            del save_groups[bisect.bisect_left(save_groups, save_group.index, key=_get_group_index)]

    def get_checkpoints(self, save_group: SaveGroup) -> list[Checkpoint]:
        if save_group in self._changed:
            self._reindex_group(save_group)
        return self._checkpoints.get(save_group, [])

    def is_incomplete(self, save_group: SaveGroup) -> bool:
        if save_group in self._changed:
            self._reindex_group(save_group)
        return save_group in self._incomplete

    def list_newest_groups(self, series: str | None) -> list[SaveGroup]:
        """Return the newest save group of each kind, newest first."""
        for save_group in sorted(self._changed, key=_get_group_index):
            self._reindex_group(save_group)
        newest = {
            save_groups[-1] for save_groups in self._save_groups[series].values() if save_groups
        }
        return sorted(newest, key=_get_group_index, reverse=True)

    def iterate_same_kind(
        self, checkpoint: Checkpoint, *, skip_callbacks: bool
    ) -> Iterator[Checkpoint]:
        """Yield the checkpoints of the same series and preference, newest first.

        `skip_callbacks` omits what was saved inside a trainer's call, but not by the trainer.
        """
        groups_by_kind = self._save_groups[checkpoint.save_group.series]
        kinds = [
            kind
            for kind in groups_by_kind
            if kind.preference == get_kind(checkpoint).preference
            and not (skip_callbacks and kind.in_call and not kind.is_native)
        ]
        streams = (reversed(groups_by_kind[kind]) for kind in kinds)
        previous = None
        for save_group in heapq.merge(*streams, key=_get_group_index, reverse=True):
            if save_group is not previous and save_group.series == checkpoint.save_group.series:
                yield from (
                    other for other in self.get_checkpoints(save_group) if get_kind(other) in kinds
                )
            previous = save_group

    def _reindex_group(self, save_group: SaveGroup) -> None:
        self.remove(save_group)
        candidates = build_checkpoints(save_group, self.rank_count)
        complete = [checkpoint for checkpoint in candidates if checkpoint.incomplete_reason is None]
        if len(complete) < len(candidates):
            self._incomplete.add(save_group)
        self._checkpoints[save_group] = complete
        self._keys[save_group] = {
            (series, get_kind(checkpoint))
            for checkpoint in complete
            for series in (None, save_group.series)
        }
        for series, kind in self._keys[save_group]:
            bisect.insort(
                self._save_groups[series].setdefault(kind, []), save_group, key=_get_group_index
            )
