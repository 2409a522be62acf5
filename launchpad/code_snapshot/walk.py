"""The directory walk that code snapshots and Kubernetes archives share, with git's ignore rules."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

lazy from pathspec import GitIgnoreSpec

from launchpad.errors import LaunchpadError

type Entry = os.DirEntry[str]

_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class IgnoreRules:
    """Patterns in git's syntax, each with the directory that it applies to. A later one wins."""

    patterns: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    def add_lines(self, directory: Path, lines: Iterable[str]) -> IgnoreRules:
        return IgnoreRules((*self.patterns, (directory, GitIgnoreSpec.from_lines(lines))))

    def add_file(self, directory: Path, name: str) -> IgnoreRules:
        path = directory / name
        if not os.path.isfile(path):
            return self
        try:
            return self.add_lines(directory, path.read_text(encoding="utf-8-sig").splitlines())
        except (OSError, ValueError) as error:
            raise LaunchpadError(
                f"cannot read the ignore patterns in {path}: {error}",
                fix="save it as UTF-8, with one git pattern on each line",
            ) from None

    def match(self, path: str | Path, is_directory: bool) -> bool | None:
        """Return True if `path` is ignored, False if a `!` pattern includes it, and else None."""
        for directory, patterns in reversed(self.patterns):
            name = str(path).removeprefix(str(directory)).lstrip("/") + "/" * is_directory
            if (is_ignored := patterns.check_file(name).include) is not None:
                return is_ignored
        return None


class Selector(Protocol):
    def list_entries(self, directory: Path) -> list[Entry]:
        """Return the entries to consider. An empty list skips `directory`."""

    def should_enter(self, entry: Entry, rules: IgnoreRules) -> bool: ...

    def should_include(self, entry: Entry, rules: IgnoreRules) -> bool: ...

    def handle_invalid_rules(self, error: LaunchpadError) -> None: ...


def walk_directory(root: Path, selector: Selector) -> Iterator[Entry]:
    """Yield the selected files, shallowest first. Links to directories are not followed."""
    pending = deque([(root, _read_inherited_rules(root, selector))])
    while pending:
        directory, rules = pending.popleft()
        entries = sorted(selector.list_entries(directory), key=lambda entry: entry.name)
        if any(entry.name == ".gitignore" for entry in entries):
            rules = _add_rules(rules, directory, ".gitignore", selector)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                if selector.should_include(entry, rules):
                    yield entry
            elif selector.should_enter(entry, rules):
                pending.append((Path(entry), rules))


def is_environment(directory: Path) -> bool:
    return any(os.path.exists(directory / name) for name in _ENVIRONMENT_MARKERS)


def collect_directories(files: Iterable[Path]) -> set[Path]:
    """Return every ancestor of `files`."""
    parents = {file.parent for file in files}
    return parents | {ancestor for parent in parents for ancestor in parent.parents}


def _add_rules(rules: IgnoreRules, directory: Path, name: str, selector: Selector) -> IgnoreRules:
    try:
        return rules.add_file(directory, name)
    except LaunchpadError as error:
        selector.handle_invalid_rules(error)
        return rules


def _read_inherited_rules(root: Path, selector: Selector) -> IgnoreRules:
    """A repository's rules also apply to a directory in it, unless they ignore that directory."""
    top = next((path for path in (root, *root.parents) if os.path.exists(path / ".git")), None)
    if top is None:
        return IgnoreRules()
    rules = _add_rules(IgnoreRules(), top, ".git/info/exclude", selector)
    for directory in reversed(root.parents):
        if directory.is_relative_to(top):
            rules = _add_rules(rules, directory, ".gitignore", selector)
    return IgnoreRules() if root != top and rules.match(root, True) else rules
