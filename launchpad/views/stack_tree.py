"""Merges the ranks' stacks into a prefix tree, which branches where they differ. Pure."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

Frame = tuple[str, str, bool]  # the function, its location, and whether it is user code
_Path = tuple[list[int], tuple[Frame, ...]]  # ranks, and their frames from the outermost

_MAX_CONSECUTIVE_FRAMES = {True: 16, False: 4}  # by whether the frames are user code
_MAX_ROWS = 40


@dataclass(frozen=True)
class Branch:
    ranks: list[int]
    is_suspect: bool
    rows: list[Frame | int]  # an int is a count of omitted frames
    branches: list[Branch]


def build_stack_tree(stacks: Sequence[dict[str, Any]], suspects: Collection[int]) -> list[Branch]:
    paths = [(stack["ranks"], tuple(map(tuple, reversed(stack["frames"])))) for stack in stacks]
    return _build_branches(paths, set(suspects))


def _build_branches(paths: list[_Path], suspects: set[int]) -> list[Branch]:
    paths_by_first_frame: dict[tuple[Frame, ...], list[_Path]] = defaultdict(list)
    for path in paths:
        paths_by_first_frame[path[1][:1]].append(path)
    branches = [_build_branch(group, suspects) for group in paths_by_first_frame.values()]
    return sorted(
        branches, key=lambda branch: (suspects.isdisjoint(branch.ranks), -len(branch.ranks))
    )


def _build_branch(paths: list[_Path], suspects: set[int]) -> Branch:
    shared_count = 0
    for frames in zip(*(frames for _, frames in paths), strict=False):
        if len(set(frames)) > 1:
            break
        shared_count += 1
    suffixes = [(ranks, frames[shared_count:]) for ranks, frames in paths]
    ranks = sorted({rank for ranks, _ in paths for rank in ranks})
    return Branch(
        ranks=ranks,
        is_suspect=suspects.issuperset(ranks),
        rows=_collapse_frames(paths[0][1][:shared_count]),
        branches=_build_branches(suffixes, suspects)
        if any(frames for _, frames in suffixes)
        else [],
    )


def _collapse_frames(frames: Sequence[Frame]) -> list[Frame | int]:
    rows: list[Frame | int] = []
    for is_user_code, group in groupby(frames, key=lambda frame: frame[2]):
        rows += _elide_middle(list(group), _MAX_CONSECUTIVE_FRAMES[is_user_code])
    return rows if len(rows) <= _MAX_ROWS else _elide_middle(frames, _MAX_ROWS)


def _elide_middle(frames: Sequence[Frame], max_count: int) -> list[Frame | int]:
    if len(frames) <= max_count + 1:
        return list(frames)
    return [*frames[: max_count // 2], len(frames) - max_count, *frames[-max_count // 2 :]]
