"""Lists the files that a restart could destroy: the run's saves, and the files near them."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal

from launchpad.checkpoints.formats import directory_scan
from launchpad.checkpoints.history.save_history import SaveHistory
from launchpad.checkpoints.storage.backup_store import get_fingerprint_size
from launchpad.probe.checkpointing import names
from launchpad.spec.job import JobSpec

# `own`: the run saved it. The others were written during the run, possibly by another job that
# shares the directory, so a rollback never replaces them.
type FileKind = Literal["own", "model", "other"]

_MODEL_SUFFIXES = (*names.TENSOR_SUFFIXES, ".onnx", ".pt2", ".h5", ".gguf", ".joblib", ".msgpack")
_MAX_DEPTH = 4
_MAX_OUTPUT_ENTRIES = 200_000
_MAX_GUESSED_ENTRIES = 2_000  # in a directory that may contain a dataset
_MAX_OTHER_FILES = 1_000
_GUESS_TIMEOUT_S = 0.05


def find_model_files(history: SaveHistory, spec: JobSpec, start_time: float) -> dict[str, FileKind]:
    """Return paths with the newest saves first. `start_time` is when the run began."""
    files: dict[str, FileKind] = {}
    output_directories: dict[str, None] = {}
    for save_group in reversed(history.save_groups):
        for write in save_group.writes:
            output_directories[os.path.dirname(write.path)] = None
            for path in write.files or ():
                if os.path.isfile(path):
                    files.setdefault(path, "own")
    if output_directories:
        entries = _list_recent_entries(output_directories, start_time, _MAX_OUTPUT_ENTRIES)
    else:
        directories = [*_find_argument_directories(spec), os.path.realpath(spec.cwd)]
        entries = _list_recent_entries(directories, start_time, _MAX_GUESSED_ENTRIES)
    saved_sizes = set(map(get_fingerprint_size, filter(None, history.groups_by_fingerprint)))
    other_count = 0
    for entry in entries:
        with suppress(OSError):
            if entry.path in files or not (output_directories or _has_model_suffix(entry)):
                continue
            status = entry.stat(follow_symlinks=False)
            if status.st_mtime < start_time:
                continue
            # A script may rename or copy a save to any name, such as `checkpoint.pt.previous`.
            if _has_model_suffix(entry) or entry.is_symlink() or status.st_size in saved_sizes:
                files[entry.path] = _classify_model(entry, history)
            elif other_count < _MAX_OTHER_FILES:
                files[entry.path], other_count = "other", other_count + 1
    return files


def find_unwatched_checkpoint(spec: JobSpec, start_time: float) -> str | None:
    """Return a checkpoint written since `start_time` in a likely output directory."""
    directories = _find_argument_directories(spec)
    searches = (
        *(
            directory_scan.find_checkpoint_since(
                path, start_time, _GUESS_TIMEOUT_S / len(directories)
            )
            for path in directories
        ),
        directory_scan.find_checkpoint_since(str(spec.cwd), start_time),
    )
    return next(filter(None, searches), None)


def _find_argument_directories(spec: JobSpec) -> list[str]:
    """Return the existing directories that the script's arguments name."""
    values = (argument.rpartition("=")[2] for argument in spec.args)
    paths = (os.path.join(spec.cwd, value) for value in values if value)
    return [os.path.realpath(path) for path in dict.fromkeys(paths) if os.path.isdir(path)]


def _has_model_suffix(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(_MODEL_SUFFIXES)


def _classify_model(entry: os.DirEntry[str], history: SaveHistory) -> FileKind:
    """A link to one of the run's saves, or a copy of one, belongs to the run too."""
    is_link_to_save = (
        entry.is_symlink() and os.path.realpath(entry.path) in history.last_group_by_path
    )
    is_own = is_link_to_save or names.get_fingerprint(entry.path) in history.groups_by_fingerprint
    return "own" if is_own else "model"


def _list_recent_entries(
    roots: Iterable[str], start_time: float, max_entry_count: int
) -> Iterator[os.DirEntry[str]]:
    """Yield files and symlinks, entering only subdirectories modified since `start_time`."""
    pending = deque((root, 1) for root in roots)
    visited = {root for root, _ in pending}
    while pending and max_entry_count > 0:
        directory, depth = pending.popleft()
        with suppress(OSError), os.scandir(directory) as listing:
            for entry in islice(listing, max_entry_count):
                max_entry_count -= 1
                if entry.is_symlink() or entry.is_file():
                    yield entry
                elif entry.path in visited or depth >= _MAX_DEPTH or entry.name.startswith("."):
                    continue
                elif entry.is_dir() and entry.stat().st_mtime >= start_time:
                    visited.add(entry.path)
                    pending.append((entry.path, depth + 1))
