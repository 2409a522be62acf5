"""Sanitizes the output of other programs for the terminal and for logs."""

import os
import re

REDACTED = "<hidden>"

_COLOR = r"\x1b\[[0-9;:]*m"
_CONTROL = (
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # cursor movement, erasing, colour
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # window title, clipboard
    r"|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_ANY_CONTROL = re.compile(_CONTROL)
_CONTROL_EXCEPT_COLOR = re.compile(f"(?!{_COLOR})(?:{_CONTROL})")


def strip_control_codes(text: str, *, keep_color: bool = False) -> str:
    """Remove terminal escape sequences and control characters, except newlines and tabs."""
    return (_CONTROL_EXCEPT_COLOR if keep_color else _ANY_CONTROL).sub("", text)


def should_use_color(is_terminal: bool) -> bool:
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
