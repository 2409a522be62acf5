"""Emulates the audit events that the probe needs on Python 3.7, which has no audit hooks."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
from typing import Any, Callable

from ..rank import Probe

_ACCESSOR_FUNCTIONS = ("open", "unlink", "rename", "replace")


class _AuditedFunction:
    """Emits an event before each call. Like a builtin, it pickles by name and does not bind."""

    def __init__(self, original: Any, emit_event: Callable[..., None]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._emit_event = original, emit_event

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            self._emit_event(*args, **kwargs)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def _get_open_arguments(file: Any = None, mode: str = "r", *_: Any, **kwargs: Any) -> Any:
    flags = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
    for letter, flag in (("w", os.O_TRUNC), ("x", os.O_EXCL), ("a", os.O_APPEND)):
        flags |= flag if letter in mode else 0
    return file, mode, flags


def install(probe: Probe, audit: Callable[[str, tuple[Any, ...]], None]) -> None:
    def add_audit_event(
        owner: Any, name: str, event: str, get_arguments: Callable[..., Any]
    ) -> None:
        original = getattr(owner, name)

        def emit_event(*args: Any, **kwargs: Any) -> None:
            audit(event, get_arguments(*args, **kwargs))

        replacement = _AuditedFunction(original, emit_event)
        replacement.__module__ = owner.__name__
        setattr(owner, name, replacement)
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(replacement)

    add_audit_event(io, "open", "open", _get_open_arguments)
    builtins.open = io.open
    add_audit_event(os, "open", "open", lambda path, flags, mode=0: (path, None, flags))
    add_audit_event(os, "truncate", "os.truncate", lambda path, length: (path, length))
    add_audit_event(os, "system", "os.system", lambda command: (command,))
    for name in ("remove", "unlink"):
        add_audit_event(os, name, "os.remove", lambda path, dir_fd=None: (path, dir_fd))
    for name in ("rename", "replace"):
        add_audit_event(os, name, "os.rename", lambda src, dst: (src, dst))

    def patch_shutil(shutil: Any) -> None:
        add_audit_event(shutil, "rmtree", "shutil.rmtree", lambda path, *_, **__: (path,))
        add_audit_event(shutil, "copyfile", "shutil.copyfile", lambda src, dst, **_: (src, dst))

    def patch_pathlib(pathlib: Any) -> None:
        """pathlib binds the functions of `os` at import, which may precede the shim."""
        for name in _ACCESSOR_FUNCTIONS:
            setattr(pathlib._NormalAccessor, name, getattr(os, name))

    probe.after_import("shutil", patch_shutil, "file-events")
    probe.after_import("pathlib", patch_pathlib, "file-events")
