"""Locates the py-spy executable."""

import os
import shutil
import sysconfig


def find_py_spy() -> str | None:
    """Return the path of py-spy, searching the launcher's script directories before PATH.

    LAUNCHPAD_PY_SPY can name another copy, such as one with permission to use ptrace.
    """
    directories = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    program = os.environ.get("LAUNCHPAD_PY_SPY") or "py-spy"
    return shutil.which(program, path=os.pathsep.join([*directories, *os.get_exec_path()]))
