"""Removes the `--notify` URLs from this process's command line, which every user can read."""

import os
import sys
from contextlib import suppress

lazy from launchpad.schedulers.node_command import hide_argument

_FLAG = "--notify"
_LONG_RUNNING_COMMANDS = ("run", "wrap", "resume")


def redact_notify_urls() -> None:
    """Re-execute with placeholders for the URLs, which move to the environment.

    Returns only if there is no URL, or if the exec fails.
    """
    program, *arguments = sys.argv
    url_indexes = [
        index
        for index, (previous, argument) in enumerate(zip(sys.argv, arguments, strict=False))
        if "://" in argument and (previous == _FLAG or argument.startswith(f"{_FLAG}="))
    ]
    if not url_indexes or arguments[0] not in _LONG_RUNNING_COMMANDS:
        return
    env = dict(os.environ)
    for index in reversed(url_indexes):
        argument = arguments[index]
        if (
            arguments[0] == "resume"
            and "--" not in arguments[:index]
            and argument.startswith(f"{_FLAG}=")
        ):
            arguments[index : index + 1] = _FLAG, hide_argument(argument.partition("=")[2], env)
        else:
            arguments[index] = hide_argument(argument, env)
    is_script = os.path.basename(program) == "launchpad"  # preserves the process name in `ps`
    command = [program] if is_script else [sys.executable, "-m", "launchpad"]
    with suppress(OSError):
        os.execve(command[0], [*command, *arguments], env)
