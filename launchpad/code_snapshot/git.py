"""Reads the state of a git repository, without modifying its index."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from launchpad.code_snapshot.project import find_repository
from launchpad.serialization import Key

_TIMEOUT_S = 20


@dataclass(frozen=True)
class GitState:
    git_commit: Annotated[str | None, Key("git_commit")] = None
    git_dirty: Annotated[bool | None, Key("git_dirty")] = None


def list_tracked_files(directory: Path, *patterns: str) -> list[Path]:
    """Return nothing outside a repository, or if git fails."""
    if not any(os.path.exists(parent / ".git") for parent in (directory, *directory.parents)):
        return []
    names = _run_git(directory, "ls-files", "-z", "--recurse-submodules", "--", *patterns)
    return [directory / name for name in names or ()]


def read_git_state(project: Path, files: Iterable[str]) -> GitState:
    """The tree is dirty if a tracked file is modified, or a Python file in `files` is untracked."""
    repository = find_repository(project)
    if repository is None:
        return GitState()
    options = ("--porcelain=v2", "--branch", "-z", "--untracked-files=normal", "--no-renames")
    lines = _run_git(repository, "status", *options, "--ignore-submodules=untracked")
    if lines is None:
        return GitState()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "")
    untracked = {repository / line[2:] for line in lines if line.startswith("? ")}
    sources = {Path(file) for file in files if file.endswith(".py")}
    directories = {source.parent for source in sources}
    ancestors = {ancestor for directory in directories for ancestor in directory.parents}
    is_modified = any(not line.startswith(("#", "?")) for line in lines)
    is_dirty = is_modified or not untracked.isdisjoint(sources | directories | ancestors)
    return GitState(commit if commit.isalnum() else None, is_dirty)  # else "(initial)"


def _run_git(directory: Path, *arguments: str) -> list[str] | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        result = subprocess.run(
            command,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=True,
        )
    except OSError, subprocess.SubprocessError:
        return None
    return os.fsdecode(result.stdout).split("\0")[:-1]
