"""Removes a run's record. Deletes only files that launchpad wrote, so never a checkpoint."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from launchpad.record.lookup import get_index_directory
from launchpad.record.run_directory import RunDirectory

_TOP_LEVEL_NAMES = (
    r"(events|checkpoints)\.jsonl|(live|report|pod-patch|snapshot)\.json|lock|\.reserve"
    r"|job\.sbatch|slurm\.out|slurm-job|\.slurm-(view|notice)\.json"
)
_ATTEMPT_NAMES = (
    r"((rank|console|command)-\d+\.log|console-\d+\.index)(\.\d{15})?"
    r"|torchrun-\d+\.txt|memory\.json"
    r"|stacks-\d+(\.txt|(-recorder-\d+)?\.json)"
)
_RECORD_FILE = re.compile(
    rf"{_TOP_LEVEL_NAMES}|\.\.?({_TOP_LEVEL_NAMES})\.draft|requests/(cancel|kill|stacks|checkpoint)"
    rf"|attempt-\d+/({_ATTEMPT_NAMES}|\.({_ATTEMPT_NAMES})\.draft)"
    r"|code/(.*/)?__pycache__/[^/]+\.pyc"
    r"|code-snapshot/(bundle\.json|\d+/written/[0-9a-f]{16}-\d+"
    r"|\d+/[0-9a-f]{8}(-node-\d+)?\.((json|pax)(\.\w+\.draft)?|lock|leader))"
)
_RECORD_DIRECTORY = re.compile(
    r"requests|attempt-\d+|code/(.*/)?__pycache__|code-snapshot(/\d+(/written)?)?"
)
# Removed last, so that an interrupted cleanup can be repeated.
_REMOVED_LAST = ("snapshot.json", "lock", "events.jsonl")


@dataclass
class CleanupResult:
    size_bytes: int = 0  # total size of the removable files
    retained_paths: list[str] = field(default_factory=list)


class _LegacyCodeSnapshot:
    """A Slurm code snapshot in the earlier format, under code/: file copies and symlinks."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self.files: set[str] = set()
        self.directories: set[str] = set()
        self._root, self._created_ns = Path("/"), 0
        self._mirror = run_directory.path.resolve() / "code"
        manifest = run_directory.path / "snapshot.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            metadata = json.loads(manifest.read_bytes())
            self._root, self._created_ns = Path(metadata["top"]), manifest.stat().st_mtime_ns
            project = "code" / Path(metadata["project"]).relative_to(self._root)
            self.files = {f"{project}/{name}" for name in metadata["files"]}
            leaf_directories = {project, *map(Path, set(map(os.path.dirname, self.files)))}
            self.directories = {
                str(path) for leaf in leaf_directories for path in (leaf, *leaf.parents)
            }

    def is_copy(self, name: str, file_stat: os.stat_result) -> bool:
        """A file that the script has overwritten is its output, and not a copy."""
        return name in self.files and file_stat.st_mtime_ns <= self._created_ns

    def is_link(self, name: str, target: str) -> bool:
        """Whether the link points to the original or, for a symlink, to its target's copy."""
        if os.path.dirname(name) not in self.directories or not name.startswith("code/"):
            return False
        original = self._root / name.removeprefix("code/")
        real = os.path.relpath(os.path.realpath(original), self._root)
        return target == str(original) or (
            original.is_symlink() and target == f"{self._mirror}/{real}"
        )


def plan_cleanup(run_directory: RunDirectory) -> CleanupResult:
    """Return what `remove_record` would remove and retain, without deleting anything."""
    return _walk_record(run_directory, remove=False)


def remove_record(run_directory: RunDirectory, written_at: float) -> CleanupResult:
    """Raise BlockingIOError if the run is live, or has been resumed since `written_at`."""
    with _lock_run(run_directory):
        if get_last_write_time(run_directory) != written_at:
            raise BlockingIOError
        result = _walk_record(run_directory, remove=True)
    link = get_index_directory() / run_directory.id
    with suppress(OSError):
        if link.is_symlink() and link.samefile(run_directory.path):
            link.unlink()
    with suppress(OSError):  # after unlocking: on NFS, the lock file persists until it is closed
        run_directory.path.rmdir()
    return result


def _walk_record(run_directory: RunDirectory, *, remove: bool) -> CleanupResult:
    """Never follows a symlink, even one that is created during the walk."""
    result, snapshot = CleanupResult(), _LegacyCodeSnapshot(run_directory)

    def visit_directory(parent_fd: int, prefix: str) -> bool:
        """Return whether everything in the directory is removable."""
        retained_count = len(result.retained_paths)
        for entry in sorted(
            os.listdir(parent_fd), key=lambda e: e in _REMOVED_LAST and 1 + _REMOVED_LAST.index(e)
        ):
            name, file_stat = prefix + entry, os.lstat(entry, dir_fd=parent_fd)
            delete: Callable[..., None] = os.unlink
            if stat.S_ISDIR(file_stat.st_mode):
                is_record = name in snapshot.directories or bool(_RECORD_DIRECTORY.fullmatch(name))
                if is_record:
                    with _open_directory(entry, parent_fd) as child_fd:
                        if not visit_directory(child_fd, f"{name}/"):
                            continue
                delete = os.rmdir
            elif stat.S_ISLNK(file_stat.st_mode):
                is_record = snapshot.is_link(name, os.readlink(entry, dir_fd=parent_fd))
            else:
                is_record = bool(_RECORD_FILE.fullmatch(name)) or snapshot.is_copy(name, file_stat)
                result.size_bytes += file_stat.st_size * is_record
            if not is_record:
                result.retained_paths.append(name)
            elif remove:
                delete(entry, dir_fd=parent_fd)
        return len(result.retained_paths) == retained_count

    with _open_directory(str(run_directory.path), None) as root_fd:
        visit_directory(root_fd, "")
    return result


@contextmanager
def _open_directory(name: str, parent_fd: int | None) -> Iterator[int]:
    directory_fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        yield directory_fd
    finally:
        os.close(directory_fd)


@contextmanager
def _lock_run(run_directory: RunDirectory) -> Iterator[None]:
    """Hold the run's lock, which blocks a concurrent `resume`."""
    lock = os.open(run_directory.lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # a file system without locks
        yield
    finally:
        os.close(lock)


def get_last_write_time(run_directory: RunDirectory) -> float:
    times = [0.0]
    for path in (run_directory.event_log, run_directory.live_file):
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


def list_dangling_links() -> list[Path]:
    """List the index links whose run directory is missing, and not merely unreadable."""
    links = []
    with suppress(OSError), os.scandir(get_index_directory()) as entries:
        for entry in filter(os.DirEntry.is_symlink, entries):
            try:
                os.stat(entry)
            except FileNotFoundError:
                links.append(Path(entry))
            except OSError:
                continue
    return sorted(links)
