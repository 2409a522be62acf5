"""The one secret detector, and the functions through which every output passes.

`names`, `values` and `formats` hold the rules, `detector` applies them to a text or to a command's
arguments, and `Redactor` adds the values that are known to be secret. The functions here use one
`Redactor` per process, which knows the secrets in `sys.argv` and `os.environ`.
"""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from launchpad.redaction.redactor import Redactor

_READ_BACK_FIELDS = frozenset({"spec", "options", "setup", "fingerprints"})
_MESSAGE_FIELDS = frozenset({"text", "reason", "command"})


@cache
def get_redactor() -> Redactor:
    redactor = Redactor(os.environ)
    redactor.add_arguments(sys.argv[1:])
    return redactor


def redact_text(text: str) -> str:
    return get_redactor().redact_text(text)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    return get_redactor().redact_arguments(arguments)


def redact_output(lines: bytes) -> bytes:
    return get_redactor().redact_output(lines)


def redact_data[T](data: T) -> T:
    """Redact JSON-like data for display. A secret that one string names is hidden in all."""
    return get_redactor().extend_with(data).redact_data(data)


def redact_event(event: Mapping[str, Any]) -> dict[str, Any]:
    """Redact an event for the run record, except for the values that a resume reads back.

    Those are absolute paths, which name files on the same disk, and the recorded options, which
    `spec.load.for_the_record` has redacted argument by argument.
    """
    redactor = get_redactor()
    return {
        key: value
        if key in _READ_BACK_FIELDS
        else redactor.redact_data(value, keep_paths=key not in _MESSAGE_FIELDS)
        for key, value in event.items()
    }


def contains_secret(arguments: Sequence[str]) -> bool:
    return redact_arguments(arguments) != list(arguments)


def text_contains_secret(text: str) -> bool:
    """For shell code, in which `TOKEN="$(cat file)"` only refers to a secret."""
    return get_redactor().contains_secret(text)


def format_command(arguments: Sequence[str]) -> str:
    """Quote `arguments` for a shell, with their secrets hidden."""
    return shlex.join(redact_arguments(arguments))
