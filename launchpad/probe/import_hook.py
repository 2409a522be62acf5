"""The single hook on Python's import machinery, which runs callbacks when modules are imported."""

from __future__ import annotations

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any, Callable, Iterator

# Compiled under importlib's file name, which tracebacks and `stacklevel` both skip.
_WRAPPER = """
def _find_and_load(name, *args, **kwargs):
    with observe(name):
        return original(name, *args, **kwargs)
"""


class _ImportContext:
    # A class, not a generator: a failing import's traceback must not gain frames.
    def __init__(self, hook: ImportHook, name: str) -> None:
        self._hook, self._name = hook, name
        self._is_new = name not in sys.modules

    def __enter__(self) -> None:
        if self._is_new and self._hook.on_begin:
            with contextlib.suppress(Exception):
                self._hook.on_begin(self._name)
        elif not self._is_new and sys.version_info[:2] < (3, 11):
            # Read `_initializing`, as `import` and newer versions of this function do. The
            # standby's import traps depend on it.
            with contextlib.suppress(Exception):
                sys.modules[self._name].__spec__._initializing  # type: ignore[union-attr]  # noqa: B018

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if not self._is_new:
            return
        # Python 3.15 looks for a lazy submodule without raising if there is none.
        is_loaded = error_type is None and self._name in sys.modules
        if is_loaded:
            self._hook.run_callbacks(self._name)
        if self._hook.on_end:
            with contextlib.suppress(Exception):
                self._hook.on_end(self._name, is_loaded)


class ImportHook:
    def __init__(self) -> None:
        self.on_begin: Callable[[str], None] | None = None
        self.on_end: Callable[[str, bool], None] | None = None
        self._callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}

    def install(self) -> None:
        machinery: Any = importlib._bootstrap
        scope = {
            "original": machinery._find_and_load,
            "observe": lambda name: _ImportContext(self, name),
        }
        exec(compile(_WRAPPER, "<frozen importlib._bootstrap>", "exec"), scope)
        machinery._find_and_load = scope["_find_and_load"]

    def after_import(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._callbacks.setdefault(name, []).append(callback)
        if name in sys.modules:
            self.run_callbacks(name)

    def run_callbacks(self, name: str) -> None:
        for callback in self._callbacks.pop(name, ()):
            with contextlib.suppress(Exception):
                callback(sys.modules[name])

    @contextlib.contextmanager
    def suspend_observers(self) -> Iterator[None]:
        observers = self.on_begin, self.on_end
        self.on_begin = self.on_end = None
        try:
            yield
        finally:
            self.on_begin, self.on_end = observers
