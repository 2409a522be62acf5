"""Runs the snapshot's version of a command's shell script, with its original `$0`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SHELL_FLAGS = re.compile(r"-[euxvl]+")
# `eval` leaves BASH_SOURCE unset. In a script that is run, its first element equals `$0`.
_BASH_SOURCE = re.compile(rb"(?<=\$\{)BASH_SOURCE(?:\[0\])?(?![\w\[])|(?<=\$)BASH_SOURCE\b")


@dataclass(frozen=True)
class CommandRewrite:
    """Replaces the first `token_count` tokens of a command."""

    token_count: int = 0
    replacement: tuple[str, ...] = ()

    def apply(self, command: Sequence[str]) -> list[str]:
        return [*self.replacement, *command[self.token_count :]]


def has_shell(command: Sequence[str]) -> bool:
    """Return whether `command` visibly runs a shell."""
    return any(
        token.endswith((".sh", ".bash")) or os.path.basename(token) in _SHELLS for token in command
    )


def find_shell_tokens(command: Sequence[str], index: int, source: bytes) -> list[str] | None:
    """Return the shell and its flags that run the script `command[index]`, if it has that form."""
    tokens = list(command[:index])
    if not tokens and source.startswith(b"#!"):
        tokens = os.fsdecode(source[2:].partition(b"\n")[0]).split()
    shell, *flags = (tokens[1:] if tokens and os.path.basename(tokens[0]) == "env" else tokens) or [
        ""
    ]
    is_shell = os.path.basename(shell) in _SHELLS
    return tokens if is_shell and all(map(_SHELL_FLAGS.fullmatch, flags)) else None


def adapt_source(source: bytes) -> bytes:
    return _BASH_SOURCE.sub(b"0", source)


def build_rewrite(
    shell_tokens: Sequence[str], index: int, script: str, copy_path: str
) -> CommandRewrite:
    """Build a rewrite that runs the adapted source in `copy_path`, with `script` as `$0`."""
    program = f'eval "$(cat {shlex.quote(copy_path)})"'
    return CommandRewrite(index + 1, (*shell_tokens, "-c", program, script))
