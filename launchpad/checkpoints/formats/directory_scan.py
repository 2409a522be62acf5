"""Lists and validates the checkpoints in a directory by file name, for --checkpoint-dir."""

import contextlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from launchpad.checkpoints.formats import layouts
from launchpad.checkpoints.formats.file_validation import (
    CorruptCheckpointError,
    check_file,
    read_state_summary,
)
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names

MAX_ENTRIES = 200_000
_MAX_DEPTH = 4
_SEARCH_TIMEOUT_S = 1.0
_NUMBERED_NAME_PATTERN = r"(?i)(step|epoch|iter|iteration|ckpt|checkpoint)s?[-_=]?\d+$|^\d+$"
_RANK_PATTERN = re.compile(r"(?i)(rank|shard)([-_=]?)(\d+)")


@dataclass(frozen=True)
class Candidate:
    paths: tuple[str, ...]  # several if each rank writes a file
    written_at: float

    @property
    def path(self) -> str:
        return os.path.commonpath(self.paths)


def is_numbered(path: str) -> bool:
    return bool(re.search(_NUMBERED_NAME_PATTERN, os.path.basename(path)))


def list_candidates(directory: str) -> list[Candidate]:
    """Return unvalidated candidates, newest first.

    Names with the same pattern are ordered by their counters, and different patterns by mtime.
    """
    if layouts.detect_layout(directory) and not any(map(is_numbered, os.listdir(directory))):
        return [Candidate((directory,), os.stat(directory).st_mtime)]
    entries_by_name: dict[str, list[os.DirEntry[str]]] = defaultdict(list)
    for entry_count, entry in enumerate(_walk_candidates(directory, _MAX_DEPTH)):
        if entry_count >= MAX_ENTRIES:
            raise LaunchpadError(
                f"{directory} has more than {MAX_ENTRIES} files that may be checkpoints",
                fix="set --checkpoint-dir to a directory that contains only checkpoints",
            )
        name = entry.name if entry.is_dir() else _RANK_PATTERN.sub(r"\1\2", entry.name)
        entries_by_name[os.path.join(os.path.dirname(entry.path), name)].append(entry)
    candidates_by_pattern: dict[str, list[Candidate]] = defaultdict(list)
    for name, entries in entries_by_name.items():
        paths = tuple(sorted(entry.path for entry in entries))
        written_at = max(entry.stat().st_mtime for entry in entries)
        pattern = os.path.join(
            os.path.dirname(name), names.get_path_pattern(os.path.basename(name))
        )
        candidates_by_pattern[pattern].append(Candidate(paths, written_at))
    # Copying a directory reorders mtimes, so reassign each pattern's mtimes in counter order.
    ordered: list[tuple[float, int, Candidate]] = []
    for similar in candidates_by_pattern.values():
        mtimes = sorted(candidate.written_at for candidate in similar)
        similar.sort(
            key=lambda candidate: (_parse_counters(candidate.paths[0]), candidate.written_at)
        )
        ordered += zip(mtimes, range(len(similar)), similar, strict=True)
    return [candidate for *_, candidate in sorted(ordered, key=lambda item: item[:2], reverse=True)]


def _parse_counters(path: str) -> list[int]:
    name = os.path.basename(path)
    labelled_counters = re.findall(r"(?i)(?:epoch|step|iter|iteration)[-_=]?(\d+)", name)
    if labelled_counters or re.search(r"\d\.\d", name):  # a loss value is not a counter
        return [int(number) for number in labelled_counters]
    return names.extract_numbers(name)


def find_checkpoint_since(
    directory: str, start_time: float, timeout_s: float = _SEARCH_TIMEOUT_S
) -> str | None:
    """Return a checkpoint modified since `start_time`.

    The search ends after `timeout_s`, because `directory` may be arbitrarily large.
    """
    for entry in _walk_candidates(directory, _MAX_DEPTH, time.monotonic() + timeout_s):
        with contextlib.suppress(CorruptCheckpointError, OSError):
            if entry.stat().st_mtime < start_time:
                continue
            has_checkpoint_name = names.has_checkpoint_name(entry.name)
            if has_checkpoint_name or (
                layouts.detect_layout(entry.path)
                if entry.is_dir()
                else read_state_summary(entry.path)[0]
            ):
                return entry.path
    return None


def _walk_candidates(
    directory: str, depth: int, deadline: float = math.inf
) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as listing:
            entries = list(takewhile(lambda _: time.monotonic() < deadline, listing))
    except OSError:
        return
    for entry in entries:
        path = entry.path
        if entry.name.startswith(".") or entry.is_symlink():
            continue
        if names.is_best(path) or names.is_temporary(path) or names.has_data_name(path):
            continue
        if entry.is_dir():
            if is_numbered(path) or layouts.detect_layout(path):
                yield entry
            elif depth > 1:
                yield from _walk_candidates(path, depth - 1, deadline)
        elif entry.is_file() and _may_be_checkpoint(path):
            yield entry


def _may_be_checkpoint(path: str) -> bool:
    if path.endswith(".json"):
        return names.has_checkpoint_name(path) and "latest" not in os.path.basename(path)
    is_auxiliary = re.search(r"args|optim|rng|random|sched|scaler", os.path.basename(path))
    return path.endswith(names.TENSOR_SUFFIXES) and not is_auxiliary


def validate_candidate(
    candidate: Candidate, previous: Candidate | None, rank_count: int
) -> tuple[bool, int | None]:
    """Return whether `candidate` contains optimizer state, and its step.

    Raises CorruptCheckpointError. `previous` is the next older candidate.
    """
    path = candidate.paths[0]
    if previous and names.get_path_pattern(previous.paths[0]) != names.get_path_pattern(path):
        previous = None
    if os.path.isdir(path):
        layouts.check_path(path)
        if previous and len(os.listdir(path)) < len(_list_state_entries(previous.path)):
            missing_entries = sorted(
                set(_list_state_entries(previous.path)) - set(os.listdir(path))
            )
            raise CorruptCheckpointError(
                f"lacks {missing_entries[0]}, which the previous checkpoint has"
            )
        has_counter = is_numbered(path) and "epoch" not in os.path.basename(path)
        is_step = has_counter and layouts.detect_layout(path) != "accelerate"
        return True, names.extract_numbers(os.path.basename(path))[-1] if is_step else None
    for file in candidate.paths:
        check_file(file)
    if _RANK_PATTERN.search(os.path.basename(path)):
        present_ranks = {
            int(match[3])
            for file in candidate.paths
            if (match := _RANK_PATTERN.search(os.path.basename(file)))
        }
        expected_count = (
            len(previous.paths) if previous else rank_count if len(present_ranks) > 1 else 1
        )
        if missing_ranks := set(range(max(expected_count, max(present_ranks) + 1))) - present_ranks:
            raise CorruptCheckpointError(f"lacks rank {min(missing_ranks)}'s file")
    summaries = [read_state_summary(file) for file in candidate.paths]
    if len({step for _, step in summaries}) > 1:
        raise CorruptCheckpointError("has files from different steps")
    return summaries[0]


def _list_state_entries(directory: str) -> list[str]:
    """Exclude files added to a checkpoint after its save, such as evaluation results."""
    entries = os.listdir(directory) if os.path.isdir(directory) else []
    return [
        entry
        for entry in entries
        if entry.endswith(names.TENSOR_SUFFIXES) or entry.startswith("mp_rank_")
    ]
