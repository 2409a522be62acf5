"""Shortens the interpreter shutdown of a rank that has raised, which delays the restart.

Python's shutdown mostly consists of repeated garbage collections of torch's objects. This module
collects the script's objects once, and then freezes the collector. A standby freezes the libraries'
objects while it is idle, so that even this single collection is short.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
import weakref
from itertools import compress
from types import ModuleType
from typing import Any

from . import frames

_IO_BASE_CLASS = io.IOBase.__mro__[1]  # the native base of the abstract class
_PLAIN_FILE_TYPES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_retained_modules: list[ModuleType] = []
_frozen_files: list[weakref.ref[Any]] = []
_is_frozen = False


class _FinalizerSentinel:
    """Lives as long as a module's globals, which any of the module's functions can keep alive."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module


def freeze_libraries() -> None:
    """Freeze all current objects. Call it before user code runs: they are never collected."""
    global _is_frozen
    gc.collect()
    _frozen_files.extend(map(weakref.ref, _list_file_objects()))
    gc.freeze()
    _is_frozen = True


def unfreeze_libraries() -> None:
    """Undo `freeze_libraries`, so that a normal exit finalizes every object."""
    if _is_frozen:
        gc.unfreeze()


def run_fast_teardown() -> None:
    """Finalize the script's objects and freeze the rest. Call it from the last exit handler."""
    if _is_frozen:
        _unfreeze_main()
    # The collector finalizes in list order, in which a file may precede the ZipFile that still has
    # to write to it. Merge the young generations in order of age, and close plain files last.
    gc.collect(1)
    plain_files = [file for file in _flush_all_files() if type(file) in _PLAIN_FILE_TYPES]
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    user_modules = [
        name
        for name in list(sys.modules)
        if name in ("__main__", "__mp_main__")
        or frames.is_user_file(frames.get_module_file(name) or "<")
    ]
    released = {name: _release_module(name) for name in user_modules}
    gc.collect()
    _flush_files(plain_files)
    del plain_files
    # A library still references these modules. Python clears the modules that outlive `sys.modules`
    # in reverse order, which finalizes their objects.
    for name, reference in released.items():
        sentinel = reference()
        if sentinel is not None:
            sys.modules[name] = sentinel.module
            _retained_modules.append(sentinel.module)
    gc.freeze()
    with contextlib.suppress(Exception):
        _silence_leak_reports()


def _silence_leak_reports() -> None:
    """nanobind reports frozen objects as leaks, from `Py_AtExit`, and has no switch in Python.

    So stderr is /dev/null from the end of finalization until the C library's exit handlers start.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    register_exit_handler = libc["__cxa_atexit"]
    register_exit_handler.argtypes = [ctypes.c_void_p] * 3
    # They run in reverse order, and `dup` takes the lowest free descriptor.
    for function, descriptor in ((libc.dup, os.dup(2)), (libc.close, 2)):
        register_exit_handler(ctypes.cast(function, ctypes.c_void_p), descriptor, None)
    silence = functools.partial(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)
    # The interpreter releases its fork handlers after all modules. `bool` is implemented in C.
    sentinel = type("FinalizerSentinel", (), {"__del__": staticmethod(silence)})()
    os.register_at_fork(before=functools.partial(bool, sentinel))


def _release_module(name: str) -> weakref.ref[_FinalizerSentinel]:
    sentinel = _FinalizerSentinel(sys.modules.pop(name))
    vars(sentinel.module)["_launchpad_sentinel"] = sentinel
    return weakref.ref(sentinel)


def _flush_all_files() -> list[Any]:
    files = [*_list_file_objects(), *(reference() for reference in _frozen_files)]
    _flush_files(files)
    return files


def _flush_files(files: list[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # it may be closed or already collected
            file.flush()


def _list_file_objects() -> list[Any]:
    """Match by exact type, because `isinstance` would initialize lazy objects."""
    file_types = [_IO_BASE_CLASS]
    for file_type in file_types:
        file_types += type.__subclasses__(file_type)
    objects = gc.get_objects()
    return list(compress(objects, map(set(file_types).__contains__, map(type, objects))))


def _unfreeze_main() -> None:
    """Unfreeze `__main__`, which predates the script, by untracking it and tracking it again."""
    try:
        from ctypes import py_object, pythonapi

        main = sys.modules["__main__"]
        for instance in filter(gc.is_tracked, (main, vars(main))):
            pythonapi.PyObject_GC_UnTrack(py_object(instance))
            pythonapi.PyObject_GC_Track(py_object(instance))
    except Exception:
        gc.unfreeze()
