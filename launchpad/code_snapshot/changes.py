"""Compares a snapshot with the working tree."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launchpad.code_snapshot.archive import compute_digest
from launchpad.code_snapshot.selection import list_importable_names
from launchpad.code_snapshot.snapshot import CodeSnapshot
from launchpad.probe.code_snapshot.protocol import Fingerprint, get_fingerprint

_MAX_NAMES_RECORDED = 200
_MAX_LISTED_ENTRIES = 10_000  # this runs on the restart path

type Changes = dict[str, str]
"""For each file: `modified`, `deleted` or `added`."""


@dataclass
class Comparison:
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """The current fingerprint of each file of the snapshot."""
    changes: Changes = field(default_factory=dict)


def compare_with_working_tree(snapshot: CodeSnapshot) -> Comparison:
    """Find the changed files, reading only those whose fingerprint has changed."""
    comparison = Comparison()
    for path, file in snapshot.files.items():
        fingerprint = comparison.fingerprints[path] = get_fingerprint(path)
        if fingerprint is None:
            comparison.changes[path] = "deleted"
        elif fingerprint != file.fingerprint and not _has_content(snapshot, path, fingerprint[0]):
            comparison.changes[path] = "modified"
    comparison.changes |= dict.fromkeys(_find_added_modules(snapshot), "added")
    return comparison


def _has_content(snapshot: CodeSnapshot, path: str, size_bytes: int) -> bool:
    file = snapshot.files[path]
    if size_bytes != file.size or not (file.digest or file.content is not None):
        return False
    with suppress(OSError):
        content = Path(path).read_bytes()
        return content == file.content or compute_digest(content) == file.digest
    return False


def _find_added_modules(snapshot: CodeSnapshot) -> Iterator[str]:
    """Yield new modules, and the `__init__.py` of new packages, beside the snapshot's modules."""
    for directory, known_names in snapshot.listings.items():
        with suppress(OSError), os.scandir(directory) as entries:
            names = list_importable_names(list(islice(entries, _MAX_LISTED_ENTRIES)))
            for name in set(names).difference(known_names):
                path = f"{directory}/{name}" + "/__init__.py" * (not name.endswith(".py"))
                if path not in snapshot.files and os.path.isfile(path):
                    yield path


def compare_versions(before: Mapping[str, object], after: Mapping[str, object]) -> Changes:
    """Compare two mappings from file name to a value that identifies the file's content."""
    changes = {name: "modified" for name in before if after.get(name) != before[name]}
    changes |= dict.fromkeys(before.keys() - after.keys(), "deleted")
    return changes | dict.fromkeys(after.keys() - before.keys(), "added")


def limit_changes(changes: Changes) -> Changes:
    """Return the entries to record, Python files first."""
    names = sorted(changes, key=lambda name: (not name.endswith(".py"), name))
    return {name: changes[name] for name in names[:_MAX_NAMES_RECORDED]}
