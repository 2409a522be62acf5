"""Preserves a point-in-time version of a set of files, with a manifest that outlives the leader.

A hard link is instant and survives a delete or a rename. Only a copy survives a write in place, so
small files are copied immediately, and large ones in the background or before an announced write.
"""

import fcntl
import json
import os
import secrets
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from launchpad.checkpoints.storage.backup_store import BackupStore
from launchpad.checkpoints.storage.model_files import FileKind
from launchpad.host.disk_budget import ReleaseOrder, get_disk_budget
from launchpad.probe.checkpointing import names
from launchpad.serialization import Key, decode_record, encode_record

_STORE_NAME = "preserved"
_MAX_IMMEDIATE_BYTES = 32 * 1024**2  # the restart waits for these copies
_MAX_IMMEDIATE_FILES = 64
_COPY_CHUNK_BYTES = 8 * 1024**2
_DESTRUCTIVE_KINDS = ("checkpoint-begin", "checkpoint-displace", "checkpoint-rename")


@dataclass
class PreservedFile:
    path: Annotated[str, Key("path")]
    kind: Annotated[FileKind, Key("kind")]
    size: Annotated[int, Key("size")]
    mtime_ns: Annotated[int, Key("mtime_ns")]
    copy_path: Annotated[str, Key("copy_path")]  # exists once the copy is complete
    link_path: Annotated[str | None, Key("link_path")] = None
    symlink_target: Annotated[str | None, Key("symlink_target")] = None

    def matches(self, path: str) -> bool:
        """Return whether the file at `path` is the preserved version."""
        try:
            if self.symlink_target is not None:
                return os.readlink(path) == self.symlink_target
            status = os.lstat(path)
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size, self.mtime_ns)

    @property
    def is_changed(self) -> bool:
        return not self.matches(self.path)

    def has_other_contents(self) -> bool:
        """A restart that repeats a save may write the same bytes again."""
        if not self.is_changed:
            return False
        backup_path = self.find_backup()
        return backup_path is None or names.get_fingerprint(self.path) != names.get_fingerprint(
            backup_path
        )

    @property
    def needs_copy(self) -> bool:
        return self.symlink_target is None and not os.path.exists(self.copy_path)

    def find_backup(self) -> str | None:
        """Return None if there is no backup, or if a write in place changed the hard link."""
        return next(filter(self.matches, filter(None, (self.link_path, self.copy_path))), None)


@dataclass(eq=False)
class PreservedFiles:
    backup_store: BackupStore
    name: str
    files: dict[str, PreservedFile] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _copy_sizes: dict[str, int] = field(default_factory=dict)  # by preserved path

    @classmethod
    def load(cls, backup_store: BackupStore, name: str) -> PreservedFiles:
        """Return an empty set if the manifest is missing or corrupt."""
        preserved = cls(backup_store, name)
        with suppress(OSError, ValueError, TypeError, LookupError):
            manifest = json.loads(preserved._manifest_path.read_bytes())
            files = {
                fields["path"]: decode_record(PreservedFile, fields) for fields in manifest["files"]
            }
            preserved.files, preserved.metadata = files, dict(manifest["metadata"])
        return preserved

    @property
    def _manifest_path(self) -> Path:
        return self.backup_store.state_directory / f"{self.name}.json"

    def add(self, kinds_by_path: Mapping[str, FileKind]) -> None:
        """A path that is already in the set keeps its earlier version."""
        copied_bytes = copied_count = 0
        for path, kind in kinds_by_path.items():
            if path in self.files or (file := self._describe_file(path, kind)) is None:
                continue
            self.files[path] = file
            if file.symlink_target is not None:
                continue
            is_small = copied_bytes + file.size <= _MAX_IMMEDIATE_BYTES
            is_immediate = kind != "other" and is_small and copied_count < _MAX_IMMEDIATE_FILES
            if is_immediate or self._is_link_visible(file):
                copied_bytes, copied_count = copied_bytes + file.size, copied_count + 1
                if self._is_within_budget(file) and self._copy_file(file):
                    continue
            self._link_file(file)
        self.save_manifest()

    def _describe_file(self, path: str, kind: FileKind) -> PreservedFile | None:
        try:
            status = os.lstat(path)
            target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        except OSError:
            return None
        copy_path = str(
            self.backup_store.state_directory / _STORE_NAME / f"{secrets.token_hex(8)}.copy"
        )
        return PreservedFile(
            path, kind, status.st_size, status.st_mtime_ns, copy_path, None, target
        )

    def _is_link_visible(self, file: PreservedFile) -> bool:
        """On another file system, a link needs a directory that the script could list."""
        try:
            return self.backup_store.prefers_copy(file.path, file.size)
        except OSError:
            return False

    def _link_file(self, file: PreservedFile) -> bool:
        def create_link(directory: Path) -> str:
            os.link(file.path, link_path := directory / Path(file.copy_path).stem)
            return str(link_path)

        try:
            file.link_path = self.backup_store.run_in_private_directory(
                file.path, _STORE_NAME, create_link
            )
        except OSError:  # the file system has no hard links
            return False
        file.copy_path = f"{file.link_path}.copy"
        if file.kind != "other":
            self._copy_file(file, only_reflink=True)
        return True

    @staticmethod
    def _is_within_budget(file: PreservedFile) -> bool:
        return get_disk_budget(file.copy_path).can_hold(file.size)

    def is_endangered_by(self, message: Mapping[str, Any]) -> bool:
        """Return whether the write that a probe announces would destroy a file's only backup."""
        file = self.files.get(message.get("target") or message.get("path") or "")
        if file is None or file.kind == "other" or not file.needs_copy or file.is_changed:
            return False
        if message["kind"] not in _DESTRUCTIVE_KINDS or message.get("how") == "reserve":
            return False
        keeps_inode = "target" in message or message.get("how") in ("remove", "replace")
        return file.link_path is None or not keeps_inode

    def copy_before_write(self, path: str) -> bool:
        """Return whether `path` is safe from a write in place. May block for a long time."""
        file = self.files.get(path)
        if file is None or not file.needs_copy:
            return True
        # The script is about to write a file of this size too.
        has_space = get_disk_budget(file.copy_path).get_limit_bytes(pending_bytes=3 * file.size) > 0
        return has_space and self._copy_file(file)

    def copy_in_background(self, is_needed: Callable[[PreservedFile], bool]) -> None:
        """Protect the files against programs that write without announcing it."""
        pending = [file for file in self.files.values() if file.kind != "other" and file.needs_copy]

        def copy_pending_files() -> None:
            for file in pending:
                with suppress(OSError):
                    if is_needed(file) and self._is_within_budget(file):
                        self._copy_file(file, is_needed)

        if pending:
            threading.Thread(target=copy_pending_files, daemon=True).start()

    def _copy_file(
        self,
        file: PreservedFile,
        is_needed: Callable[[PreservedFile], bool] = lambda file: True,
        *,
        only_reflink: bool = False,
    ) -> bool:
        source_path = file.link_path or file.path
        partial_path = f"{file.copy_path}.{secrets.token_hex(4)}"

        def should_continue() -> bool:
            return file.needs_copy and self.files.get(file.path) is file and is_needed(file)

        try:
            self.backup_store.state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(partial_path).parent.mkdir(exist_ok=True)
            with open(source_path, "rb") as source, open(partial_path, "wb") as target:
                try:
                    fcntl.ioctl(target, fcntl.FICLONE, source.fileno())
                except OSError:
                    if only_reflink:
                        raise
                    while should_continue() and (chunk := source.read(_COPY_CHUNK_BYTES)):
                        target.write(chunk)
            shutil.copystat(source_path, partial_path)
            with self._lock:
                if should_continue() and file.matches(source_path) and file.matches(partial_path):
                    os.rename(partial_path, file.copy_path)
                    _remove_file(file.link_path)
                    self._copy_sizes[file.path] = 0 if only_reflink else file.size
                    get_disk_budget(file.copy_path).register(self, ReleaseOrder.BACKUPS)
        except OSError:
            pass
        finally:
            _remove_file(partial_path)
        return not file.needs_copy

    def get_held_bytes(self) -> int:
        return sum(list(self._copy_sizes.values()))

    def release_bytes(self, byte_count: int) -> None:
        """Replace the copies of unchanged files by hard links. The others have no other copy."""
        for path in list(self._copy_sizes):
            file = self.files[path]
            with self._lock:
                del self._copy_sizes[path]
                if file.is_changed:
                    continue
                _remove_file(file.copy_path)
            self._link_file(file)
        self.save_manifest()

    def restore(self, file: PreservedFile, target_path: str) -> None:
        """Move the preserved version to `target_path`, which must not exist. Raises OSError."""
        os.makedirs(os.path.dirname(target_path), exist_ok=True)
        with self._lock:
            if file.symlink_target is not None:
                os.symlink(file.symlink_target, target_path)
            elif backup_path := file.find_backup():
                shutil.move(backup_path, target_path)
            else:
                raise FileNotFoundError("it has no backup")
        self.discard([file.path])

    def discard(self, paths: Iterable[str]) -> None:
        """Call `save_manifest` afterwards."""
        with self._lock:
            for path in list(paths):
                self._copy_sizes.pop(path, None)
                if file := self.files.pop(path, None):
                    _remove_file(file.link_path)
                    _remove_file(file.copy_path)
                    store = Path(file.copy_path).parent
                    with suppress(OSError):  # each succeeds only once it is empty
                        store.rmdir()
                        store.parent.rmdir()

    def save_manifest(self) -> None:
        """A full disk leaves the set usable by this process."""
        with suppress(OSError):
            if not self.files:
                self._manifest_path.unlink(missing_ok=True)
                self.backup_store.state_directory.rmdir()
                return
            files = [encode_record(file) for file in self.files.values()]
            manifest = {"metadata": self.metadata, "files": files}
            self.backup_store.state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial_path = self._manifest_path.with_suffix(".partial")
            partial_path.write_text(json.dumps(manifest))
            partial_path.replace(self._manifest_path)


def _remove_file(path: str | None) -> None:
    if path is not None:
        with suppress(OSError):
            os.unlink(path)
