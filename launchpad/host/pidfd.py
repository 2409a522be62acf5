"""Reads the exit code of a process that another process has reaped. Needs Linux 6.15."""

import fcntl
import os
import struct

# `struct pidfd_info` of <linux/pidfd.h>: the mask of valid fields first, the wait status last.
_PIDFD_INFO = struct.Struct("Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B  # _IOWR(0xFF, 11, struct pidfd_info)
_PIDFD_INFO_EXIT = 1 << 3


def open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except OSError, AttributeError:  # some builds of Python lack the function
        return None


def read_exit_code(pidfd: int) -> int | None:
    """Return None if the process has not been reaped, or if the kernel does not keep the code."""
    try:
        reply = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(reply)
    return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
