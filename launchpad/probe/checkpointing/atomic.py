"""Atomic file operations, which leave no partial file if the process is killed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import stat
from typing import Iterator

_FICLONE = 0x40049409
# Attributes that a new file inherits from its directory: ACLs, security labels, Lustre striping.
_INHERITED_ATTRIBUTES = ("system.posix_acl_default", "system.nfs4_acl", "security.", "lustre.lov")
# torch's and safetensors' writers report a failed write only in the error's text.
_WRITE_FAILURE_MESSAGES = (
    "file write failed",
    "unexpected pos",
    "iostream error",
    "No space left",
    "quota exceeded",
)
_staged_file_ids = itertools.count()


class StagedFile:
    """A file in a private directory, which is renamed to `target` once it is complete."""

    def __init__(
        self, directory: str, original_path: str, target: str, *, keeps_directory: bool
    ) -> None:
        self._directory, self._original_path, self._target = directory, original_path, target
        self._keeps_directory = keeps_directory
        self._descriptor: int | None = None
        # torch stores the file name, without its last suffix, in the zip. A different suffix keeps
        # the staged file out of the script's recursive search for checkpoints.
        name = os.path.basename(original_path)
        self._name = (
            f"{name.rpartition('.')[0] if '.' in name else name}.staged{next(_staged_file_ids)}"
        )
        if not original_path.isascii():  # torch then names the zip's directory "archive"
            self._name += "\N{MIDDLE DOT}"
        self._path = os.path.join(directory, self._name)

    def prepare(self) -> str:
        """Create the staging directory, and return the path that the writer must use."""
        if not self.has_directory():
            os.mkdir(self._directory, 0o700)
        if self._original_path.isascii() and not self._path.isascii():
            root, name = os.path.split(self._directory)
            self._descriptor = os.open(root, os.O_PATH)
            return f"/proc/{os.getpid()}/fd/{self._descriptor}/{name}/{self._name}"
        return self._path

    def has_directory(self) -> bool:
        return os.path.isdir(self._directory)

    def commit(self, *, keep_access: bool) -> None:
        if keep_access and os.path.exists(self._target):
            copy_access(self._target, self._path)
        os.replace(self._path, self._target)

    def discard(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        if not self._keeps_directory:
            with contextlib.suppress(OSError):
                os.rmdir(self._directory)


def is_same_mount(directory: str, other_directory: str) -> bool:
    """Compare mounts: two bind mounts share a device, but allow no rename or link between them."""
    if os.stat(directory).st_dev != os.stat(other_directory).st_dev:
        return False
    try:  # the kernel compares the mounts before it rejects renaming "."
        os.rename(directory + "/.", other_directory + "/.")
    except OSError as error:
        return error.errno != errno.EXDEV
    return True


def can_stage(root: str, directory: str) -> bool:
    """Return whether a file created below `root` and renamed equals one created in `directory`."""
    return is_same_mount(root, directory) and _get_inherited_attributes(
        root
    ) == _get_inherited_attributes(directory)


def _get_inherited_attributes(directory: str) -> tuple[int | None, dict[str, bytes]]:
    status, attributes = os.stat(directory), {}
    with contextlib.suppress(OSError):
        for name in os.listxattr(directory):
            if name.startswith(_INHERITED_ATTRIBUTES):
                attributes[name] = os.getxattr(directory, name)
    return status.st_gid if status.st_mode & stat.S_ISGID else None, attributes


def has_space_for_copy(path: str) -> bool:
    """Check the free space: a trial copy that fills the disk would fail the job's other writes."""
    try:
        size, usage = os.path.getsize(path), os.statvfs(path)
    except OSError:
        return True
    return not usage.f_blocks or usage.f_bavail * usage.f_frsize >= size


def make_disk_full_error() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_writable_regular_file(original_path: str, resolved_path: str) -> bool:
    """Return False for a special file, and for a path at which the save will fail anyway."""
    if resolved_path.startswith("/proc/") or original_path.startswith(
        ("/proc/", "/dev/fd/", "/dev/std")
    ):
        return False
    try:
        return stat.S_ISREG(os.stat(original_path).st_mode) and os.access(original_path, os.W_OK)
    except FileNotFoundError:
        return not original_path.endswith("/") and os.access(
            os.path.dirname(resolved_path), os.W_OK
        )
    except OSError:
        return False


def is_disk_full_error(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        if isinstance(error, Exception) and any(
            message in str(error) for message in _WRITE_FAILURE_MESSAGES
        ):
            return True
        error = error.__context__
    return False


def copy_access(source: str, target: str) -> None:
    source_status, target_status = os.stat(source), os.stat(target)
    if (source_status.st_uid, source_status.st_gid) != (target_status.st_uid, target_status.st_gid):
        os.chown(target, source_status.st_uid, source_status.st_gid)
    if source_status.st_mode != target_status.st_mode:
        os.chmod(target, stat.S_IMODE(source_status.st_mode))
    with contextlib.suppress(OSError):
        for attribute in os.listxattr(source):  # includes ACLs
            os.setxattr(target, attribute, os.getxattr(source, attribute))


def replace_with_empty_file(path: str, private_directory: str) -> None:
    """Give `path` a new inode, so that an in-place write does not change its hard links."""
    temporary_path = _make_temporary_path(os.path.join(private_directory, "empty"))
    os.close(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    with _remove_on_error(temporary_path):
        copy_access(path, temporary_path)
        os.replace(temporary_path, path)


def copy_file(source: str, target: str) -> None:
    """Reflink or copy `source`, with its mode and mtime. `target` appears atomically."""
    temporary_path = _make_temporary_path(target)
    with _remove_on_error(temporary_path):
        try:
            with open(source, "rb") as reader, open(temporary_path, "wb") as writer:
                fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            shutil.copyfile(source, temporary_path)
        shutil.copystat(source, temporary_path)
        os.replace(temporary_path, target)


def _make_temporary_path(path: str) -> str:
    return f"{path}.draft-{os.urandom(4).hex()}"


@contextlib.contextmanager
def _remove_on_error(path: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise
