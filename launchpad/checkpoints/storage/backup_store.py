"""Stores backups of files that a script is about to destroy, and quarantined files.

Both are stored outside the checkpoint directory, so that they do not appear in the script's
directory listings.
"""

import contextlib
import errno
import hashlib
import itertools
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

from launchpad.host.disk_budget import get_disk_budget
from launchpad.probe.checkpointing import atomic, names, undo_log
from launchpad.serialization import Key

# Outside the run directory's file system, files up to this size are copied, not linked.
_MAX_COPY_BYTES = 32 * 1024**2
_MAX_NEAR_COPY_BYTES = 1024**3  # if the link's directory would be near the script's files
_MAX_SYNCHRONOUS_FREE_BYTES = 16 * 1024**2
_COPY_CHUNK_BYTES = 8 * 1024**2
_COPY_PREFIX = "launchpad-checkpoint-"


@dataclass(frozen=True)
class Backup:
    path: Annotated[str, Key("path")]
    fingerprint: Annotated[str, Key("stamp")]
    backup_path: Annotated[str, Key("link")]
    group_index: Annotated[int, Key("round")]  # the newest save group at backup time
    inode: Annotated[int | None, Key("inode")] = None  # of `path` at backup time

    @property
    def is_copy(self) -> bool:
        return Path(self.backup_path).parent.parent.name.startswith(_COPY_PREFIX)


class BackupStore:
    def __init__(self, base_directory: Path, token: str) -> None:
        self._base_directory = base_directory
        self._token = token
        self.state_directory = base_directory / f".checkpoints-{token}"
        self._is_on_base_mount = lru_cache(maxsize=16)(
            partial(_is_on_mount_of, str(base_directory))
        )
        self.backups: dict[tuple[str, str], Backup] = {}
        # Descriptors of quarantined files that the user has hard links to. `restore_backup` writes
        # through them.
        self._linked_descriptors: dict[str, int] = {}

    def link_backup(self, path: str, fingerprint: str, save_group: int) -> Backup:
        """Back up `path` as a hard link. Raises OSError if the file system has none."""

        def create_link(directory: Path) -> str:
            target = os.path.join(directory, _get_backup_name(path, fingerprint))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            os.link(path, target)
            return target

        if self.has_backup(path, fingerprint):  # another rank may be using this backup
            backup_path = self.backups[path, fingerprint].backup_path
        else:
            backup_path = self.run_in_private_directory(path, "kept", create_link)
        self.backups[path, fingerprint] = Backup(
            path, fingerprint, backup_path, save_group, os.stat(path).st_ino
        )
        return self.backups[path, fingerprint]

    def list_links(self, path: str) -> list[str]:
        """Return the backups that are hard links to the file at `path`."""
        status = _stat_or_none(path)
        if status is None or status.st_nlink == 1:
            return []
        candidates = (
            k.backup_path for k in self.backups.values() if k.inode in (None, status.st_ino)
        )
        return [link for link in candidates if _is_same_file(_stat_or_none(link), status)]

    def list_space_holders(self, device: int) -> list[Backup]:
        """Return the backups whose removal would free space on `device`."""
        statuses = (
            (backup, _stat_or_none(backup.backup_path)) for backup in list(self.backups.values())
        )
        return [k for k, s in statuses if s and (s.st_dev, s.st_nlink) == (device, 1)]

    def prefers_copy(self, path: str, size_bytes: int) -> bool:
        """Return whether to copy `path` into the state directory rather than link it.

        On another file system, a link needs a directory above `path`, which appears in listings.
        """
        if self._can_use_state_directory(path):
            return False
        root = next((root for root in self._iterate_store_roots(path) if _is_creatable(root)), None)
        is_near = root is None or root.parent in Path(path).parents[:2]
        return size_bytes <= (_MAX_NEAR_COPY_BYTES if is_near else _MAX_COPY_BYTES)

    def copy_to_other_file_system(
        self, file: Backup, deadline: float, *, is_durable: bool
    ) -> Backup | None:
        """Copy to another file system, within its disk budget and before `deadline`.

        `is_durable` rules out the temporary directory, which may be lost with the node.
        """
        for parent in (
            [str(self._base_directory)] if is_durable else self._iterate_copy_directories()
        ):
            with contextlib.suppress(OSError):
                os.makedirs(parent, exist_ok=True)
                is_other_mount = not atomic.is_same_mount(parent, os.path.dirname(file.backup_path))
                if is_other_mount and get_disk_budget(parent).can_hold(
                    get_fingerprint_size(file.fingerprint)
                ):
                    return replace(file, backup_path=_copy_backup_into(parent, file, deadline))
        return None

    def _iterate_copy_directories(self) -> Iterator[str]:
        yield str(self._base_directory)
        with contextlib.suppress(OSError):  # no temporary directory is writable
            yield tempfile.gettempdir()

    def has_backup(self, path: str, fingerprint: str) -> bool:
        backup = self.backups.get((path, fingerprint))
        return backup is not None and _has_same_size(
            names.get_fingerprint(backup.backup_path), fingerprint
        )

    def restore_backup(self, path: str, fingerprint: str) -> None:
        """Move a backup to `path`. The caller must first quarantine any file at `path`."""
        backup = self.backups[path, fingerprint]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if path in self._linked_descriptors:
            self._restore_through_links(backup, self._linked_descriptors.pop(path))
        if not os.path.lexists(path):
            if backup.is_copy:
                _copy_file(backup.backup_path, path)
            else:
                os.replace(backup.backup_path, path)
        del self.backups[path, fingerprint]
        self._remove_backup(backup)

    @staticmethod
    def _restore_through_links(backup: Backup, descriptor: int) -> None:
        """Write the backup to the original inode, and link that inode at its path again."""
        inode_path = f"/proc/self/fd/{descriptor}"
        with contextlib.suppress(OSError):  # on failure the caller restores only the path
            shutil.copyfile(backup.backup_path, inode_path)
            shutil.copystat(backup.backup_path, inode_path)
            os.link(inode_path, backup.path, follow_symlinks=True)
        os.close(descriptor)

    def remove_backups(
        self, should_remove: Callable[[Backup], bool], *, is_urgent: bool = True
    ) -> None:
        for key, backup in list(self.backups.items()):
            if should_remove(backup):
                del self.backups[key]
                self._remove_backup(backup, is_urgent)

    def _remove_backup(self, backup: Backup, is_urgent: bool = True) -> None:
        _remove_link(backup.backup_path, is_urgent)
        directory = os.path.dirname(backup.backup_path)
        # The state directory is reused at each save.
        if os.path.dirname(directory) != str(self.state_directory):
            _remove_empty_directory(Path(directory))

    def clear(self) -> None:
        """Remove all backups, including any that a truncated journal does not list."""
        self.remove_backups(lambda backup: True)
        shutil.rmtree(self.state_directory / "kept", ignore_errors=True)
        while self._linked_descriptors:
            os.close(self._linked_descriptors.popitem()[1])

    def remove_empty_directories(self) -> None:
        for name in ("kept", undo_log.DIRECTORY_NAME, ""):
            with contextlib.suppress(OSError):
                (self.state_directory / name).rmdir()

    def quarantine_path(self, path: str) -> str:
        """Move a file or directory into quarantine and return its new path. Raises OSError."""
        must_copy = is_written_through = self._is_written_through(path)

        def move_into(directory: Path, copies: bool = must_copy) -> str:
            candidates = (
                directory / f"{os.path.basename(path)}.{n}.aside" for n in itertools.count(1)
            )
            target = str(
                next(candidate for candidate in candidates if not os.path.lexists(candidate))
            )
            (_copy_tree if copies else os.rename)(path, target)
            return target

        target = None
        size_bytes = sum(map(os.path.getsize, names.list_files(path)))
        if self.prefers_copy(path, size_bytes):
            with contextlib.suppress(OSError):
                target = self._run_in_subdirectory(
                    self.state_directory, "aside", partial(move_into, copies=True)
                )
                must_copy = True
        target = target or self.run_in_private_directory(path, "aside", move_into)
        if is_written_through:
            self._linked_descriptors[path] = os.open(path, os.O_PATH)
        if must_copy:
            (shutil.rmtree if _is_directory(path) else os.unlink)(path)
        return target

    def _is_written_through(self, path: str) -> bool:
        """Return whether the file was overwritten in place to keep the user's hard links."""
        status = _stat_or_none(path)
        if status is None or status.st_nlink == 1 or path in self._linked_descriptors:
            return False
        backups = (k for k in self.backups.values() if (k.path, k.inode) == (path, status.st_ino))
        return any(
            not _is_same_file(_stat_or_none(backup.backup_path), status) for backup in backups
        )

    def run_in_private_directory(
        self, path: str, kind: str, operation: Callable[[Path], str]
    ) -> str:
        """Call `operation` with a directory named `kind` on the file system of `path`.

        Raises OSError.
        """
        last_error = OSError(errno.EXDEV, "no writable directory is on the same file system")
        for root in self._iterate_store_roots(path):
            try:
                return self._run_in_subdirectory(root, kind, operation)
            except OSError as error:
                last_error = error
        raise last_error

    @staticmethod
    def _run_in_subdirectory(root: Path, kind: str, operation: Callable[[Path], str]) -> str:
        directory = root / kind
        try:
            if not os.path.isdir(directory):
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                directory.mkdir(exist_ok=True)
            return operation(directory)
        except OSError:
            _remove_empty_directory(directory)
            raise

    def _can_use_state_directory(self, path: str) -> bool:
        is_inside_path = names.is_within(str(self._base_directory), path)
        return not is_inside_path and self._is_on_base_mount(os.path.dirname(path))

    def _iterate_store_roots(self, path: str) -> Iterator[Path]:
        """Yield the state directory if usable, then one in each parent, outermost first."""
        if self._can_use_state_directory(path):
            yield self.state_directory
        for directory in reversed(Path(path).parents):
            if directory != directory.parent and atomic.is_same_mount(
                str(directory), os.path.dirname(path)
            ):
                yield directory / f".launchpad-checkpoints-{self._token}"


def _is_on_mount_of(base_directory: str, directory: str) -> bool:
    while not os.path.exists(base_directory):
        base_directory = os.path.dirname(base_directory)
    return atomic.is_same_mount(base_directory, directory)


def _get_backup_name(path: str, fingerprint: str) -> str:
    """The name has no suffix, so that a script's recursive checkpoint search skips it."""
    return hashlib.sha256(os.fsencode(f"{path}\0{fingerprint}")).hexdigest()[:32]


def _stat_or_none(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _is_same_file(status: os.stat_result | None, other: os.stat_result) -> bool:
    return status is not None and os.path.samestat(status, other)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_creatable(root: Path) -> bool:
    return os.access(root.parent, os.W_OK)


def _copy_tree(source: str, target: str) -> None:
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
    elif not os.path.isdir(source):
        atomic.copy_file(source, target)
    else:
        try:
            shutil.copytree(source, target, symlinks=True)
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            raise


def get_free_bytes(path: str) -> int:
    try:
        return shutil.disk_usage(os.path.dirname(path)).free
    except OSError:
        return 0


def get_fingerprint_size(fingerprint: str) -> int:
    return int(fingerprint.partition("-")[0])


def _has_same_size(fingerprint: str | None, other: str) -> bool:
    return fingerprint is not None and get_fingerprint_size(fingerprint) == get_fingerprint_size(
        other
    )


def _copy_backup_into(parent: str, file: Backup, deadline: float) -> str:
    directory = tempfile.mkdtemp(prefix=_COPY_PREFIX, dir=parent)
    copy = os.path.join(directory, "kept", _get_backup_name(file.path, file.fingerprint))
    try:
        os.mkdir(os.path.dirname(copy))
        _copy_file(file.backup_path, copy, deadline)
    except OSError:
        shutil.rmtree(directory)
        raise
    return copy


def _copy_file(source: str, target: str, deadline: float = math.inf) -> None:
    """Copy the contents and the mtime, which a fingerprint may include.

    On failure, remove `target` and raise OSError.
    """
    try:
        with open(source, "rb") as reader, open(target, "wb") as writer:
            while data := reader.read(_COPY_CHUNK_BYTES):
                if time.monotonic() > deadline:
                    raise TimeoutError
                writer.write(data)
        shutil.copystat(source, target)
    except OSError:
        Path(target).unlink(missing_ok=True)
        raise


def _remove_link(backup_path: str, is_urgent: bool = True) -> None:
    """Freeing gigabytes would block a rank for seconds, so a thread does it if space allows."""
    with contextlib.suppress(OSError):
        size = os.path.getsize(backup_path)
        is_slow = size > _MAX_SYNCHRONOUS_FREE_BYTES and get_free_bytes(backup_path) > 2 * size
        descriptor = os.open(backup_path, os.O_RDONLY) if is_slow and not is_urgent else None
        os.unlink(backup_path)
        if descriptor is not None:
            threading.Thread(target=os.close, args=(descriptor,), daemon=True).start()


def _remove_empty_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
        directory.parent.rmdir()
