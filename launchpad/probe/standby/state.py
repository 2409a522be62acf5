"""Reads and compares the process state that both a script and its imports can use or change."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from typing import Any, Callable, Iterable

from .. import frames, torch_internals

# The keys, which also appear in messages.
WORKING_DIRECTORY = "the working directory"
STANDARD_STREAMS = "sys.stdout or sys.stderr"
ARGUMENTS = "sys.argv"
MODULE_TABLE = "sys.modules"
IMPORT_HOOKS = "sys.meta_path"
SEARCH_PATH = "sys.path"
TENSOR_DEFAULTS = "torch's default dtype or device"
PYTHON_RANDOM = "the state of random"
NUMPY_RANDOM = "NumPy's random state"
TORCH_RANDOM = "torch's random state"
ROOT_LOGGER = "the root logger"
SIGNAL_HANDLERS = "a signal handler"
START_METHOD = "the start method of multiprocessing"
ANY_VARIABLE = "a variable with a computed name"
_VARIABLE_PREFIX = "the variable "

# Scripts patch these, and other libraries bind their names at import.
_OFTEN_PATCHED_PACKAGES = ("torch", "numpy")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _make_module_reader(module: str, read: Callable[[Any], object]) -> Callable[[], object]:
    return lambda: read(sys.modules[module]) if sys.modules.get(module) else None


def _get_numpy_state(random: Any) -> object:
    state = random.get_state(legacy=False)["state"]
    return [value.tobytes() if hasattr(value, "tobytes") else value for value in state.values()]


def _get_stub_module_names() -> object:
    return {
        name
        for name, module in list(sys.modules.items())
        if "." not in name and (module is None or not _has_spec(module))
    }


def _has_spec(module: object) -> bool:
    # A lazy module loads itself on any ordinary attribute access.
    try:
        return object.__getattribute__(module, "__dict__").get("__spec__") is not None
    except AttributeError:
        return False


# Once the script has changed one of these, no later import can be preloaded.
INPUT_READERS: dict[str, Callable[[], object]] = {
    WORKING_DIRECTORY: os.getcwd,
    STANDARD_STREAMS: lambda: (id(sys.stdout), id(sys.stderr)),
    ARGUMENTS: lambda: sys.argv[1:],
    MODULE_TABLE: _get_stub_module_names,
    IMPORT_HOOKS: lambda: [id(finder) for finder in sys.meta_path],
    TENSOR_DEFAULTS: torch_internals.get_tensor_defaults,
}

# If the script and then an import change one of these, their order matters.
SHARED_READERS: dict[str, Callable[[], object]] = {
    PYTHON_RANDOM: _make_module_reader("random", lambda random: random.getstate()),
    NUMPY_RANDOM: _make_module_reader("numpy.random", _get_numpy_state),
    TORCH_RANDOM: torch_internals.get_random_state,
    ROOT_LOGGER: _make_module_reader("logging", lambda log: (log.root.level, log.root.handlers[:])),
    SIGNAL_HANDLERS: lambda: [signal.getsignal(signal_number) for signal_number in _SIGNALS],
    START_METHOD: _make_module_reader(
        "multiprocessing", lambda module: module.get_start_method(allow_none=True)
    ),
}

# Before its module is imported, a key has no value to compare with.
SHARED_KEY_BY_MODULE = {
    "random": PYTHON_RANDOM,
    "numpy.random": NUMPY_RANDOM,
    "torch": TORCH_RANDOM,
    "logging": ROOT_LOGGER,
}


def read_value(key: str) -> object:
    return (INPUT_READERS.get(key) or SHARED_READERS[key])()


def read_all_values() -> dict[str, object]:
    return {key: read_value(key) for key in (*INPUT_READERS, *SHARED_READERS)}


def format_variable_key(name: str) -> str:
    return _VARIABLE_PREFIX + name


def parse_variable_key(key: str) -> str | None:
    return key[len(_VARIABLE_PREFIX) :] if key.startswith(_VARIABLE_PREFIX) else None


def format_attribute_key(package: str) -> str:
    return f"an attribute of {package}"


def get_patchable_packages(module_name: str) -> tuple[str, ...]:
    """Return the packages whose attributes matter to the import of `module_name`."""
    return (*_OFTEN_PATCHED_PACKAGES, module_name.partition(".")[0])


class PackageAttributes:
    """The public attributes of installed packages, as they were at `capture`."""

    def __init__(self) -> None:
        self._attributes: dict[str, dict[str, Any]] = {}
        # A reference that outlives `sys.modules` changes the order in which modules are finalized.
        atexit.register(self._attributes.clear)

    def capture(self, packages: Iterable[str]) -> None:
        for package in packages:
            if "-packages/" in (frames.get_module_file(package) or ""):
                self._attributes[package] = {
                    name: value
                    for name, value in vars(sys.modules[package]).copy().items()
                    # Python 3.15 replaces a lazy import by its module on first use.
                    if name[:1] != "_" and type(value).__name__ != "lazy_import"
                }

    def find_change(self, package: str) -> str | None:
        captured = self._attributes.get(package, {})
        current = getattr(sys.modules.get(package), "__dict__", {}) if captured else {}
        return next((name for name in captured if current.get(name) is not captured[name]), None)


def track_variable_reads(names: set[str]) -> Callable[[], None]:
    """Add each name read from `os.environ` to `names`. Return a function that stops tracking."""
    original_class: Any = type(os.environ)

    def get_and_record(environ: Any, name: str) -> Any:
        names.add(name)
        return original_class.__getitem__(environ, name)

    os.environ.__class__ = type("_Environ", (original_class,), {"__getitem__": get_and_record})
    return lambda: setattr(os.environ, "__class__", original_class)


def diff_variables(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name, _ in before.items() ^ after.items()}


def apply_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def get_private_bytes() -> int:
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
