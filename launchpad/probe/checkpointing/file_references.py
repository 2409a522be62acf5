"""Detects hard links and open descriptors, which would keep the old contents after a rename."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal

_F_SETSIG, _F_SETLEASE = 10, 1024
# These file systems reject a lease with EAGAIN whenever the server has not delegated the file.
_DELEGATING_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3")


def is_unshared(path: str) -> bool:
    """Return True only if the file has no other references. Faster than `has_other_references`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        return error.errno == errno.ENOENT
    try:
        return os.fstat(descriptor).st_nlink == 1 and _try_write_lease(descriptor) == 0
    finally:
        os.close(descriptor)


def has_other_references(path: str, backup_link_count: int, agent_pid: int) -> bool:
    """Return whether anything but `path` and launchpad's own backups refers to the file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    try:
        status = os.fstat(descriptor)
        if status.st_nlink > 1 + backup_link_count:
            return True
        if _try_write_lease(descriptor) == 0:
            return False
        holder_pids = _find_pids_with_open_file(path, status, descriptor)
        if holder_pids:
            return holder_pids != {agent_pid}
        # Another user's descriptors are not visible in /proc, and neither are a container's.
        is_refused = _try_write_lease(descriptor) == errno.EAGAIN
        return is_refused and _get_file_system_type(status.st_dev) not in _DELEGATING_FILE_SYSTEMS
    finally:
        os.close(descriptor)


def _try_write_lease(descriptor: int) -> int:
    """Return 0 or an errno. A write lease is granted only if the file is not open elsewhere."""
    try:
        # An open during the lease signals its holder; the default, SIGIO, would kill the rank.
        fcntl.fcntl(descriptor, _F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, _F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(descriptor, _F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def _find_pids_with_open_file(path: str, status: os.stat_result, own_descriptor: int) -> set[int]:
    """Return the pids that have the file open, ignoring `own_descriptor` in this process."""
    own_entry = f"/proc/{os.getpid()}/fd/{own_descriptor}"
    holder_pids = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            entries = [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
        except OSError:
            continue
        for entry in entries:
            with contextlib.suppress(OSError):
                # The name is compared first: a stat would block on an unresponsive mount.
                is_match = entry != own_entry and os.readlink(entry) == path
                if is_match and os.path.samestat(os.stat(entry), status):
                    holder_pids.add(int(pid))
    return holder_pids


def _get_file_system_type(device: int) -> str | None:
    device_id = f"{os.major(device)}:{os.minor(device)}".encode()
    with open("/proc/self/mountinfo", "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == device_id:
                return os.fsdecode(fields[fields.index(b"-") + 1])
    return None
