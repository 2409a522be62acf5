"""Selects a project's source and configuration files, without walking through a data set."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launchpad.code_snapshot.git import list_tracked_files
from launchpad.code_snapshot.project import contains_home
from launchpad.code_snapshot.walk import (
    Entry,
    IgnoreRules,
    collect_directories,
    is_environment,
    walk_directory,
)
from launchpad.errors import LaunchpadError
from launchpad.probe.code_snapshot.protocol import CONFIG_SUFFIXES, MAX_FILE_BYTES
from launchpad.spec.load import is_config
from launchpad.units import format_size

DATA_ENTRY_COUNT = 2_000
"""A subtree with no source file among this many entries is treated as data."""
_LARGE_DIRECTORY_COST = 100  # so that one flat data set does not hide the code beside it
_MAX_CONFIG_BYTES = 1024**2
_SOURCE_SUFFIXES = (".py", ".pyx", ".sh", ".bash", ".cu", ".cuh", ".cpp", ".h")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp")
_SKIPPED_DIRECTORIES = {"__pycache__", "node_modules", "site-packages", "dist-packages"}


@dataclass(frozen=True)
class SelectionLimits:
    file_count: int
    size_bytes: int
    entry_count: int  # directory entries that the walk may read


LAUNCH_LIMITS = SelectionLimits(10_000, 64 * 1024**2, 200_000)
HOME_LAUNCH_LIMITS = SelectionLimits(2_000, 16 * 1024**2, 50_000)
SUBMIT_LIMITS = SelectionLimits(50_000, 512 * 1024**2, 2_000_000)


@dataclass
class Selection:
    files: list[Path] = field(default_factory=list)
    listings: dict[str, list[str]] = field(default_factory=dict)
    """The names that Python could import from each directory that has a module or package."""
    exceeded_limit: str | None = None


def select_files(
    project: Path, named_files: Collection[Path], limits: SelectionLimits
) -> Selection:
    """Stop at the first of `limits` that is exceeded. `named_files` are always selected."""
    tracked = [] if contains_home(project) else list_tracked_files(project, "*.py")
    selector = _SourceSelector(project, collect_directories([*named_files, *tracked]), limits)
    selection, size_bytes = selector.selection, 0
    paths = dict.fromkeys(sorted(named_files))
    for entry in walk_directory(project, selector):
        with suppress(OSError):
            size_bytes += entry.stat().st_size * is_copied(entry.path, entry.stat().st_size)
            if len(paths) >= limits.file_count:
                selection.exceeded_limit = f"{limits.file_count} files"
            elif size_bytes > limits.size_bytes:
                selection.exceeded_limit = f"{format_size(limits.size_bytes)} of code"
            else:
                paths[Path(entry)] = None
                continue
            break
    selection.files = [
        path
        for path in paths
        if not is_config(path) and (path in named_files or not selector.is_data(path.parent))
    ]
    parents = {path.parent for path in selection.files if path.suffix == ".py"}
    search_paths = set(map(str, parents | {parent.parent for parent in parents}))
    selection.listings = {
        directory: names
        for directory, names in selection.listings.items()
        if directory in search_paths
    }
    return selection


def is_copied(path: str, size_bytes: int) -> bool:
    """Return whether a selected file is copied. For the others, changes are only detected."""
    is_config_file = path.endswith((".json", *CONFIG_SUFFIXES))
    max_bytes = _MAX_CONFIG_BYTES if is_config_file else MAX_FILE_BYTES
    return size_bytes <= max_bytes and not path.endswith(".so")


def list_importable_names(entries: Collection[Entry]) -> list[str]:
    return [entry.name for entry in entries if entry.name.endswith(".py") or "." not in entry.name]


@dataclass
class _Subtree:
    """A tree of directories without source files, below a source or required directory."""

    entry_count: int = 0

    @property
    def is_data(self) -> bool:
        return self.entry_count >= DATA_ENTRY_COUNT


class _SourceSelector:
    def __init__(
        self, project: Path, required_directories: set[Path], limits: SelectionLimits
    ) -> None:
        self.selection = Selection()
        self._project, self._required = project, required_directories | {project}
        self._is_home = contains_home(project)
        self._remaining_entry_count = limits.entry_count
        self._limit_text = f"{limits.entry_count} directory entries"
        self._subtrees: dict[Path, _Subtree] = {}

    def is_data(self, directory: Path) -> bool:
        return directory in self._subtrees and self._subtrees[directory].is_data

    def list_entries(self, directory: Path) -> list[Entry]:
        is_required = directory in self._required
        if not is_required and (self.is_data(directory.parent) or self._is_foreign(directory)):
            return []
        if self.selection.exceeded_limit:
            return []
        try:
            with os.scandir(directory) as listing:
                entries = list(islice(listing, DATA_ENTRY_COUNT))
                has_source = any(entry.name.endswith(_SOURCE_SUFFIXES) for entry in entries)
                if is_required or has_source:
                    entries += islice(listing, self._remaining_entry_count)
        except OSError:
            return []
        self._remaining_entry_count -= len(entries)
        if self._remaining_entry_count <= 0:
            self.selection.exceeded_limit = self._limit_text
        elif len(names := list_importable_names(entries)) < DATA_ENTRY_COUNT:
            self.selection.listings[str(directory)] = names
        if is_required or has_source:
            return entries
        subtree = self._subtrees[directory] = self._subtrees.get(directory.parent) or _Subtree()
        if len(entries) == DATA_ENTRY_COUNT:
            subtree.entry_count += _LARGE_DIRECTORY_COST
            return []
        subtree.entry_count += len(entries)
        # Configuration files beside weights belong to a checkpoint.
        return [] if any(entry.name.endswith(_WEIGHT_SUFFIXES) for entry in entries) else entries

    def _is_foreign(self, directory: Path) -> bool:
        """Return whether it is an environment, a run directory, or a repository under $HOME."""
        markers = ("events.jsonl", ".git") if self._is_home else ("events.jsonl",)
        has_marker = any(os.path.exists(directory / marker) for marker in markers)
        return has_marker or is_environment(directory)

    def should_enter(self, entry: Entry, rules: IgnoreRules) -> bool:
        if Path(entry) in self._required:
            return True
        is_skipped = entry.name.startswith(".") or entry.name in _SKIPPED_DIRECTORIES
        return not is_skipped and not rules.match(entry.path, True)

    def should_include(self, entry: Entry, rules: IgnoreRules) -> bool:
        """A file that git ignores, such as local_settings.py, is still code."""
        if entry.name.endswith(".json"):
            directories = Path(entry).parent.relative_to(self._project).parts
            is_selected = any(name.lower().startswith(("conf", "cfg")) for name in directories)
        else:
            is_selected = entry.name.endswith((*_SOURCE_SUFFIXES, *CONFIG_SUFFIXES, ".so"))
        with suppress(OSError):
            return is_selected and entry.is_file()
        return False

    def handle_invalid_rules(self, error: LaunchpadError) -> None:
        """Ignore `error`: without the rules, the snapshot is only larger."""
