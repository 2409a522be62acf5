"""Defers the side effects of preloaded imports until the script reaches those imports."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable, Iterator

from . import state


class _ImportEffects:
    def __init__(self) -> None:
        self.variables: dict[str, tuple[str | None, str | None]] = {}  # before and after
        self.exit_handlers: list[tuple[Any, Any, Any]] = []
        self.specs: list[ModuleSpec] = []
        self.top_level_spec: ModuleSpec | None = None  # of the module that the script imports

    def apply(self) -> None:
        for spec in self.specs:
            if spec is not self.top_level_spec:
                spec.__class__ = ModuleSpec
        state.apply_variables(
            {
                name: new_value
                for name, (old_value, new_value) in self.variables.items()
                if os.environ.get(name) == old_value
            }
        )
        # The handlers are already registered, in case the script never reaches the import. Register
        # them again to get the order of a cold import.
        for function, _, _ in self.exit_handlers:
            atexit.unregister(function)
        for function, args, kwargs in self.exit_handlers:
            atexit.register(function, *args, **kwargs)
        self.exit_handlers.clear()


class DeferredSideEffects:
    def __init__(self) -> None:
        self._steps: list[_ImportEffects] = []
        self._applied_count = 0
        self._current: _ImportEffects | None = None

    @contextlib.contextmanager
    def record_import(self, module_name: str) -> Iterator[None]:
        effects = self._current = _ImportEffects()
        env, modules, register = dict(os.environ), set(sys.modules), atexit.register

        def record_and_register(function: Any, *args: Any, **kwargs: Any) -> Any:
            if self._current is not None:  # a library may keep this wrapper
                self._current.exit_handlers.append((function, args, kwargs))
            return register(function, *args, **kwargs)

        atexit.register = record_and_register  # type: ignore[assignment]
        try:
            yield
        finally:
            atexit.register, self._current = register, None
        for name, value in state.diff_variables(env, dict(os.environ)).items():
            effects.variables[name] = (env.get(name), value)
        for name in set(sys.modules) - modules:
            with contextlib.suppress(AttributeError):
                spec = object.__getattribute__(sys.modules[name], "__dict__").get("__spec__")
                if type(spec) is ModuleSpec and spec.name == name:
                    effects.specs.append(spec)
                    effects.top_level_spec = spec if name == module_name else effects.top_level_spec
        self._steps.append(effects)

    def revert_variables(self) -> None:
        for effects in reversed(self._steps):
            state.apply_variables(
                {name: old_value for name, (old_value, _) in effects.variables.items()}
            )

    def is_import_observable(self, index: int) -> bool:
        """Return False for a submodule: `from package import module` does not read its spec."""
        spec = self._steps[index].top_level_spec
        return spec is not None and "." not in spec.name

    def install_import_traps(self, verify: Callable[[int], None]) -> None:
        """Call `verify` with a step's index when the script first imports that step's module."""
        for count, effects in enumerate(self._steps, 1):
            trap_class = self._make_trap_class(count, verify)
            for spec in effects.specs:
                spec.__class__ = trap_class

    def apply_pending(self, count: int | None = None) -> None:
        while self._applied_count < (len(self._steps) if count is None else count):
            self._applied_count += 1
            self._steps[self._applied_count - 1].apply()

    def _make_trap_class(self, count: int, verify: Callable[[int], None]) -> type[ModuleSpec]:
        """Trap the read of `_initializing`, the only hook that importing a loaded module offers."""

        def get_initializing(spec: ModuleSpec) -> bool:
            with contextlib.suppress(Exception):
                if spec is self._steps[count - 1].top_level_spec:
                    spec.__class__ = ModuleSpec
                    self.apply_pending(count - 1)
                    verify(count - 1)
                self.apply_pending(count)
            return bool(vars(spec).get("_initializing"))

        def set_initializing(spec: ModuleSpec, value: bool) -> None:
            vars(spec)["_initializing"] = value

        return type(
            "ModuleSpec",
            (ModuleSpec,),
            {"_initializing": property(get_initializing, set_initializing)},
        )
