"""Errors that the command line prints without a traceback, and launchpad's exit codes."""

from enum import IntEnum


class ExitCode(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    USAGE = 2
    PREFLIGHT_FAILED = 3


class LaunchpadError(Exception):
    """The message states the actual and the expected value; `fix` suggests a correction."""

    exit_code = ExitCode.USAGE

    def __init__(self, message: str, *, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


class PreflightError(LaunchpadError):
    """A preflight check found a condition that is certain to fail the job."""

    exit_code = ExitCode.PREFLIGHT_FAILED
