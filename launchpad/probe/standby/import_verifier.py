"""Verifies, when the script reaches a preloaded import, that a cold import would be identical."""

from __future__ import annotations

import os
import sys
from typing import Container, Iterator, Sequence

from ..wire import Message
from . import sources, state
from .dependencies import ImportDependencies

# These keys need a slow scan, or affect only some imports, so they have separate checks.
_SEPARATELY_CHECKED_KEYS = (state.MODULE_TABLE, state.ARGUMENTS)


def _get_module_id(name: str) -> int:
    """Return the id, because a reference to the module would delay its finalization."""
    return id(sys.modules.get(name, False))


class ImportVerifier:
    """Create it after the last import, and call `capture_state` just before the script starts."""

    def __init__(
        self,
        imports: Sequence[ImportDependencies],
        plan: Message,
        ignored_variables: Container[str],
    ) -> None:
        self._imports, self._ignored_variables = imports, ignored_variables
        self._recorded_directories = set(plan["user_folders"])
        self._final_environment, self._arguments = dict(os.environ), sys.argv[1:]

    def capture_state(self) -> None:
        keys = {key for preload in self._imports for key in preload.shared_keys}
        keys.update(key for key in state.INPUT_READERS if key not in _SEPARATELY_CHECKED_KEYS)
        self._state = {key: state.read_value(key) for key in keys}
        self._path = sys.path[:]
        names = {name for preload in self._imports for name in preload.package_names}
        self._module_ids = {name: _get_module_id(name) for name in names}
        self._attributes = state.PackageAttributes()
        self._attributes.capture(
            {
                package
                for preload in self._imports
                for package in state.get_patchable_packages(preload.step["module"])
            }
        )

    def find_conflict(
        self, index: int, includes_later: bool, has_script_started: bool
    ) -> str | None:
        """Return why import `index`, or with `includes_later` any later import, is now invalid."""
        imports = self._imports[index:] if includes_later else self._imports[index : index + 1]
        changed_keys = set(self._find_changes(imports))
        if not has_script_started:  # the script has not yet set the replayed variables
            changed_keys -= set(map(state.format_variable_key, imports[0].step["env"]))
        for preload in imports if changed_keys else ():
            key = preload.find_conflict(changed_keys)
            if key:
                return f"{preload.step['module']} depends on {key}, which has changed"
        return None

    def _find_changes(self, imports: Sequence[ImportDependencies]) -> Iterator[str]:
        for name, value in state.diff_variables(imports[0].environment, dict(os.environ)).items():
            is_preloaded = value is not None and value == self._final_environment.get(name)
            is_expected = is_preloaded or name in imports[0].step["must_not_read"]
            if not (
                is_expected or name in self._ignored_variables or name.startswith("LAUNCHPAD_")
            ):
                yield state.format_variable_key(name)
        if sys.argv[1:] != self._arguments:
            yield state.ARGUMENTS
        keys = {key for preload in imports for key in preload.shared_keys}
        explicit_steps = [preload for preload in imports if preload.step["is_explicit"]]
        if explicit_steps:
            keys.update(key for key in self._state if key in state.INPUT_READERS)
            yield from self._find_import_changes(explicit_steps)
        yield from (key for key in keys if state.read_value(key) != self._state[key])

    def _find_import_changes(self, imports: Sequence[ImportDependencies]) -> Iterator[str]:
        names = {name for preload in imports for name in preload.package_names}
        if any(_get_module_id(name) != self._module_ids[name] for name in names):
            yield state.MODULE_TABLE
        new_directories = {os.path.abspath(entry) for entry in sys.path if entry not in self._path}
        if sources.get_library_paths(sys.path) != sources.get_library_paths(self._path) or any(
            sources.find_module_in(directory, names)
            for directory in new_directories - self._recorded_directories
        ):
            yield state.SEARCH_PATH
        modules = (preload.step["module"] for preload in imports)
        for package in {
            name for module in modules for name in state.get_patchable_packages(module)
        }:
            if self._attributes.find_change(package):
                yield state.format_attribute_key(package)
