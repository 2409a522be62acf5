"""Tests whether py-spy can capture the stack of a process that runs the job's Python."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from launchpad.host.py_spy import find_py_spy
from launchpad.preflight.helper_process import PROGRAMS_DIRECTORY, HelperProcess, read_until

TIMEOUT_S = 10


class PySpyStatus(NamedTuple):
    path: str | None
    was_tested: bool = False
    error: str = ""


def read_py_spy_status(python: str, env: Mapping[str, str], should_test: bool) -> PySpyStatus:
    py_spy = find_py_spy()
    if not (py_spy and should_test):
        return PySpyStatus(py_spy)
    with ExitStack() as cleanup:
        target = HelperProcess(
            [python, str(PROGRAMS_DIRECTORY / "await_spy.py"), str(os.getpid())], env, None
        )
        cleanup.callback(target.close)
        read_until([target], lambda: bool(target.reports) or target.is_at_eof, TIMEOUT_S)
        if not target.reports:
            return PySpyStatus(py_spy)
        py_spy_process = HelperProcess([py_spy, "dump", "--pid", str(target.pid)], env, None)
        cleanup.callback(py_spy_process.close)
        if not read_until([py_spy_process], lambda: py_spy_process.is_at_eof, TIMEOUT_S):
            return PySpyStatus(py_spy)
    if "wait_for_py_spy" in py_spy_process.output:
        return PySpyStatus(py_spy, was_tested=True)
    return PySpyStatus(
        py_spy,
        True,
        py_spy_process.output.strip().partition("\n")[0][:200] or py_spy_process.get_last_line(),
    )
