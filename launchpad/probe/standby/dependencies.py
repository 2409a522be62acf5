"""Observes one preloaded import, to find the process state on which its result depends."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import Any, Iterable, Iterator

from .. import frames
from ..import_hook import ImportHook
from ..wire import Message
from . import sources, state

_active_observations: list[ImportDependencies] = []


class _ObservedArguments(list):  # type: ignore[type-arg]
    """Replaces `sys.argv`, and detects reads of anything but the program name."""

    is_read = False

    def __getitem__(self, index: Any) -> Any:
        self.is_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.is_read = True
        return super().__iter__()

    def __contains__(self, value: object) -> bool:
        self.is_read = True
        return super().__contains__(value)


def observe_opened_files() -> None:
    """Add a permanent audit hook that records opened files. Python 3.7 has no audit hooks."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            _active_observations
            and event == "open"
            and isinstance(arguments[0], (str, os.PathLike))
            # `gettempdir` creates a file to test TMPDIR, which may be the working directory.
            and sys._getframe(1).f_globals.get("__name__") != "tempfile"
        ):
            path = os.fsdecode(arguments[0])
            # importlib.metadata tries each entry of sys.path as a zip file.
            if os.path.abspath(path) not in map(os.path.abspath, sys.path):
                _active_observations[-1].opened_paths.append(path)

    if hasattr(sys, "addaudithook"):
        sys.addaudithook(audit)


class ImportDependencies:
    def __init__(self, step: Message) -> None:
        self.step = step
        self.environment: dict[str, str] = {}  # before the import
        self.package_names: set[str] = set()  # looked up, whether or not they exist
        self.shared_keys: set[str] = set()  # the `state.SHARED_READERS` keys that it changed
        self.opened_paths: list[str] = []
        self.reads_arguments = False
        self.is_repeatable = False  # the script can be re-executed when it reaches this import
        self._variable_names: set[str] = set()
        self._native_libraries: set[str] = set()
        self._native_readers: dict[str, str | None] = {}  # by variable name

    @contextlib.contextmanager
    def observe(self, import_hook: ImportHook) -> Iterator[None]:
        self.environment, libraries = dict(os.environ), sources.list_native_libraries()
        shared_values = {key: read() for key, read in state.SHARED_READERS.items()}

        def record_initial_state(module_name: str, is_loaded: bool) -> None:
            key = state.SHARED_KEY_BY_MODULE.get(module_name)
            if key and is_loaded:
                shared_values[key] = state.SHARED_READERS[key]()

        original_argv = sys.argv
        observed_argv = sys.argv = _ObservedArguments(sys.argv)
        import_hook.on_begin = lambda name: self.package_names.add(name.partition(".")[0])
        import_hook.on_end = record_initial_state
        stop_tracking = state.track_variable_reads(self._variable_names)
        _active_observations.append(self)
        try:
            yield
        finally:
            _active_observations.pop()
            stop_tracking()
            import_hook.on_begin = import_hook.on_end = None
            self.reads_arguments = observed_argv.is_read
            original_argv[:] = sys.argv
            sys.argv = original_argv
        # `from sys import argv` has bound a list that no longer follows `sys.argv`.
        reference = weakref.ref(observed_argv)
        del observed_argv
        self.reads_arguments |= reference() is not None
        self._variable_names.update(state.diff_variables(self.environment, dict(os.environ)))
        self._native_libraries = sources.list_native_libraries() - libraries
        self.shared_keys = {
            key for key, read in state.SHARED_READERS.items() if read() != shared_values[key]
        }

    def find_project_file(self, project_directories: Iterable[str]) -> str | None:
        """Return a data file that the import opened and the job may write before a restart."""
        for directory in project_directories:
            for path in map(os.path.abspath, self.opened_paths):
                relative_path = os.path.relpath(path, directory)
                parents = relative_path.split(os.sep)[:-1]
                is_excluded = any(name[0] == "." or name.endswith("-info") for name in parents)
                is_code = "__pycache__" in parents or path.endswith((".py", ".pyc"))
                if frames.is_user_file(path) and not (is_excluded or is_code or directory == "/"):
                    return relative_path
        return None

    def find_native_reader(self, variable_name: str) -> str | None:
        """Return a loaded native library that may read the variable. The first lookup is slow."""
        if variable_name not in self._native_readers:
            readers = (
                os.path.basename(path)
                for path in self._native_libraries
                if sources.find_variable_names(path, [variable_name])
            )
            self._native_readers[variable_name] = next(readers, None)
        return self._native_readers[variable_name]

    def find_conflict(self, changed_keys: Iterable[str]) -> str | None:
        """Return one of `changed_keys` (see `state`) on which the import depends."""
        return next(filter(self._depends_on, sorted(changed_keys)), None)

    def _depends_on(self, key: str) -> bool:
        name = state.parse_variable_key(key)
        if name is not None:
            return name in self._variable_names or self.find_native_reader(name) is not None
        if key in state.SHARED_READERS:
            return key in self.shared_keys
        if key == state.ARGUMENTS:
            return self.reads_arguments
        if not self.step["is_explicit"]:  # a library's own late import has no fixed position
            return False
        if key == state.ANY_VARIABLE:
            return bool(self._variable_names or self._native_libraries)
        packages = state.get_patchable_packages(self.step["module"])
        return key in (
            *state.INPUT_READERS,
            state.SEARCH_PATH,
            *map(state.format_attribute_key, packages),
        )
