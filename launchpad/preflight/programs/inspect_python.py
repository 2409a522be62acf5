"""Describes the job's Python and compiles the script, without importing torch or the script.

Usage: inspect_python.py [file PATH | module NAME]
It is on the launch path, so it imports only modules that Python loads at startup.
"""

from __future__ import annotations

import os
import sys

MAX_SCRIPT_BYTES = 4 * 1024 * 1024


class ScriptError(Exception):
    """The arguments are a fault code, the details and, optionally, whether it is uncertain."""


def find_module(
    name: str, search_path: list[str] | None
) -> tuple[str | None, list[str] | None] | None:
    """Return the module's file and, if it is a package, its search locations."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, search_path) if hasattr(finder, "find_spec") else None
        if spec is not None:
            locations = spec.submodule_search_locations
            if locations is not None:
                # Iterating a namespace package's path looks up its parent, which is not imported.
                locations = list(getattr(locations, "_path", locations))
            return (spec.origin if spec.has_location else None), locations
    return None


def find_module_file(name: str) -> str | None:
    """Return the file that `python -m` would run, or None if that depends on package code."""
    search_path: list[str] | None = None
    parent_file, package_source = None, b""
    parts = name.split(".")
    for depth in range(1, len(parts) + 2):
        if depth > len(parts) and search_path is None:
            break
        module_name = ".".join([*parts, "__main__"][:depth])
        module_info = (
            find_module(module_name, search_path) if depth == 1 or search_path is not None else None
        )
        if module_info is None:
            if b"__path__" in package_source or b"sys." in package_source:
                return None
            # A package's imports may make the module importable.
            raise ScriptError("no-module", module_name, b"import" in package_source)
        parent_file, search_path = module_info
        package_source += read_source(parent_file) if parent_file else b""
    return parent_file


def find_script_file(path: str) -> str | None:
    """Return the file that `python PATH` would run. A zip app is not compiled, and gives None."""
    if os.path.isdir(path):
        for name in ("__main__.py", "__main__.pyc"):
            if os.path.exists(os.path.join(path, name)):
                return os.path.join(path, name)
        raise ScriptError("no-main", path)
    import zipimport

    try:
        archive = zipimport.zipimporter(path)
    except ImportError:
        if not os.path.exists(path):
            raise ScriptError("missing", path) from None
        return path
    try:
        archive.get_source("__main__")
    except ImportError:
        raise ScriptError("no-main", path) from None
    return None


def read_source(path: str) -> bytes:
    """Return no bytes for a pipe, which can be read only once, or for an oversized file."""
    if not os.path.isfile(path) or os.path.getsize(path) > MAX_SCRIPT_BYTES:
        return b""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise ScriptError("unreadable", f"{path}: {error.strerror}") from None


def verify_syntax(path: str) -> bool:
    """Return True if the file compiles, and False if that is unknown. Raise ScriptError if not."""
    source = b"" if path.endswith((".pyc", ".so")) else read_source(path)
    if b"\0" in source:  # bytecode, or source that each Python version handles differently
        return False
    try:
        compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = (error.text or "").strip()[:120]
        location = f"{path}, line {error.lineno}" if error.lineno else path
        raise ScriptError("syntax", f"{location}: {error.msg}" + (line and f": {line}")) from None
    except (RecursionError, MemoryError, ValueError):
        return False
    return bool(source)


def inspect_script(kind: str, target: str) -> dict[str, object]:
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            path = find_module_file(target)
        else:
            path = find_script_file(target)
        return {"file": os.path.abspath(path)} if path and verify_syntax(path) else {}
    except ScriptError as error:
        return {"fault": error.args[0], "detail": error.args[1], "doubtful": any(error.args[2:])}


def main() -> None:
    program_directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [directory for directory in sys.path if directory != program_directory]
    torch = find_module("torch", None)
    report = {
        "version": tuple(sys.version_info[:3]),
        "torch": torch and torch[0] and os.path.dirname(torch[0]),
        "path": list(sys.path),
        "script": inspect_script(*sys.argv[1:]) if sys.argv[1:] else {},
    }
    print("launchpad-report", ascii(report), flush=True)


if __name__ == "__main__":
    main()
