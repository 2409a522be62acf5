"""Stack frame helpers, and the distinction between user code and libraries by file path."""

from __future__ import annotations

import os
import re
import sys
from types import FrameType

_PROBE_DIRECTORY = os.path.dirname(os.path.abspath(__file__)) + os.sep
_LIBRARY_PATH_PATTERN = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python3\.?\d+t?(?:/|\.zip)"
)


def get_module_file(module_name: str) -> str | None:
    try:
        path = object.__getattribute__(sys.modules.get(module_name), "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) else None


def is_probe_file(path: str) -> bool:
    return path.startswith(_PROBE_DIRECTORY)


def is_user_file(path: str) -> bool:
    return not (path.startswith("<") or is_probe_file(path) or _LIBRARY_PATH_PATTERN.search(path))


def format_location(path: str, line: int | None, cwd: str) -> str:
    return f"{path[len(cwd) + 1 :] if path.startswith(cwd + os.sep) else path}:{line}"


def get_stack(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, innermost first."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack
