"""Inspects source files and native libraries: their owner, and the variables that they use."""

from __future__ import annotations

import ast
import functools
import glob
import importlib.util
import json
import mmap
import os
import sys
from typing import Any, Container

from .. import frames


def get_stat_fingerprint(path: str) -> list[int] | None:
    """Return the inode, size, mtime and ctime, or None if `path` does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_user_package(name: str) -> bool:
    path = frames.get_module_file(name)
    if path is None:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return False
        if spec is None or spec.origin in ("built-in", "frozen"):
            return False
        locations = list(spec.submodule_search_locations or [""])
        path = spec.origin if spec.origin and spec.has_location else os.path.join(locations[0], "")
    # A build of torch from source is not the user's training code.
    return frames.is_user_file(path) or (
        name != "torch" and name in _list_locally_installed_packages()
    )


@functools.lru_cache(maxsize=None)
def _list_locally_installed_packages() -> frozenset[str]:
    """Return the packages from `pip install DIRECTORY`, which are user code in site-packages."""
    names: set[str] = set()
    for entry in sys.path:
        for origin in glob.glob(os.path.join(glob.escape(entry), "*.dist-info", "direct_url.json")):
            with open(origin, "rb") as file:
                if "dir_info" not in json.load(file) or _is_from_conda(os.path.dirname(origin)):
                    continue
            with open(os.path.join(os.path.dirname(origin), "RECORD"), encoding="utf-8") as record:
                names.update(line.split("/")[0].split(".")[0] for line in record)
    return frozenset(names)


@functools.lru_cache(maxsize=None)
def find_constant_variables(path: str) -> frozenset[tuple[str, str]]:
    """Return the literal values that the file assigns to `os.environ` unconditionally."""
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    pairs = (get_constant_assignment(statement) for statement in statements)
    return frozenset(pair for pair in pairs if pair is not None)


def get_constant_assignment(statement: ast.stmt) -> tuple[str, str] | None:
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
        target = statement.targets[0]
        mapping, nodes = target.value, [get_subscript(target), statement.value]
    elif (
        isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Call)
        and isinstance(statement.value.func, ast.Attribute)
        and statement.value.func.attr == "setdefault"
    ):
        mapping, nodes = statement.value.func.value, statement.value.args
    else:
        return None
    if getattr(mapping, "attr", getattr(mapping, "id", None)) != "environ":
        return None
    try:
        name, value = map(ast.literal_eval, nodes)
    except (TypeError, ValueError):
        return None
    return (name, value) if isinstance(name, str) and isinstance(value, str) else None


def get_subscript(node: ast.Subscript) -> ast.expr:
    """Return the subscript expression, which Python 3.8 and older wrap in an `Index`."""
    key: ast.expr = node.slice
    return vars(key)["value"] if type(key).__name__ == "Index" else key


def get_library_paths(search_path: list[str]) -> list[str]:
    entries = (os.path.join(entry, "") for entry in map(str, search_path))
    return list(dict.fromkeys(entry for entry in entries if not frames.is_user_file(entry)))


def find_module_in(directory: str, names: Container[str]) -> str | None:
    """Return the path of a module or package in `directory` that has one of `names`."""
    try:
        entries = os.listdir(directory)
    except OSError:
        return None
    for entry in entries:
        name, _, suffix = entry.partition(".")
        path = os.path.join(directory, entry)
        is_module = suffix == "py" or suffix.endswith("so")
        if name in names and (is_module or os.path.exists(f"{path}/__init__.py")):
            return path
    return None


def get_user_stack(cwd: str) -> list[list[Any]]:
    """Return the path, function name and line of this thread's frames in the user's code."""
    return [
        [os.path.join(cwd, frame.f_code.co_filename), frame.f_code.co_name, frame.f_lineno]
        for frame in frames.get_stack(sys._getframe())
        if frames.is_user_file(frame.f_code.co_filename)
    ]


def list_native_libraries() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = [line.rstrip("\n").split(None, 5) for line in maps]
    return {row[5] for row in rows if len(row) == 6 and "x" in row[1] and row[5][0] == "/"}


def find_variable_names(library: str, names: list[str]) -> list[str]:
    """Return the `names` that occur in `library`, whose `getenv` calls cannot be observed."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            return [name for name in names if code.find(os.fsencode(name) + b"\0") >= 0]
    except (OSError, ValueError):
        return names


def _is_from_conda(dist_info: str) -> bool:
    """Detect a conda package, whose `direct_url.json` names its build directory."""
    try:
        with open(os.path.join(dist_info, "INSTALLER"), "rb") as file:
            return file.read().strip() == b"conda"
    except OSError:
        return False
