"""Routes imports, `runpy.run_path` and the source lines of tracebacks through the client."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import linecache
import os
import stat
import sys
from typing import Any

from .. import frames
from .client import SnapshotClient

# Compiled under importlib's file name, so that import errors keep their usual tracebacks.
_GET_CODE = """
def get_code(self, fullname):
    source = select_code(self, fullname)
    if source is None:
        return original(self, fullname)
    return self.source_to_code(source, self.path)
"""


def install_loader_hook(client: SnapshotClient) -> None:
    loader_class: Any = importlib._bootstrap_external.SourceFileLoader

    def select_code(loader: Any, module_name: str) -> Any:
        path = str(loader.path)
        # A build of torch from source is not the user's training code.
        if not frames.is_user_file(path) or str(module_name).partition(".")[0] == "torch":
            return None
        linecache.cache.pop(path, None)
        return client.call_safely(client.select_code, path)

    scope = {"original": loader_class.get_code, "select_code": select_code}
    exec(compile(_GET_CODE, "<frozen importlib._bootstrap_external>", "exec"), scope)
    loader_class.get_code = scope["get_code"]


def install_linecache_hook(client: SnapshotClient) -> None:
    update_cache = linecache.updatecache

    @functools.wraps(update_cache)
    def update_cache_from_snapshot(filename: Any, module_globals: Any = None) -> list[str]:
        is_user_file = isinstance(filename, str) and frames.is_user_file(filename)
        source = client.call_safely(client.get_executed_source, filename) if is_user_file else None
        text = None if source is None else client.call_safely(importlib.util.decode_source, source)
        if text is None:
            return update_cache(filename, module_globals)
        lines = io.StringIO(text if text.endswith("\n") else text + "\n").readlines()
        linecache.cache[filename] = (len(text), None, lines, filename)  # no mtime: never stale
        return lines

    linecache.updatecache = update_cache_from_snapshot


def install_finder_hooks(client: SnapshotClient) -> None:
    """Make path finders find deleted modules, and ignore added ones."""
    machinery: Any = importlib._bootstrap_external
    path_stat, fill_cache = machinery._path_stat, machinery.FileFinder._fill_cache

    def stat_missing_module(path: str) -> os.stat_result | None:
        key = client.get_key(path)
        return build_stat_result(client, key) if client.is_missing_module(key) else None

    def stat_with_snapshot(path: Any) -> Any:
        try:
            return path_stat(path)
        except OSError:
            is_user_file = frames.is_user_file(str(path))
            result = client.call_safely(stat_missing_module, path) if is_user_file else None
            if result is None:
                raise
            return result

    def adjust_names(finder: Any) -> None:
        directory = os.path.realpath(finder.path)
        names = finder._path_cache | client.names_by_directory.get(directory, set())
        finder._path_cache = {name for name in names if not client.is_hidden(f"{directory}/{name}")}

    def fill_cache_with_snapshot(finder: Any) -> None:
        fill_cache(finder)
        if frames.is_user_file(f"{finder.path}/"):
            # Not through `client.call`: an import by the client also fills these caches.
            with contextlib.suppress(Exception):
                adjust_names(finder)

    machinery._path_stat = stat_with_snapshot
    machinery.FileFinder._fill_cache = fill_cache_with_snapshot
    for path in list(sys.path_importer_cache):  # listed before these hooks existed
        if frames.is_user_file(f"{path}/"):
            del sys.path_importer_cache[path]


def install_run_path_hook(client: SnapshotClient) -> None:
    """A child of `multiprocessing` imports the main script with `runpy.run_path`."""
    import runpy

    open_code: Any = getattr(io, "open_code", None)

    def open_code_from_snapshot(path: str, mode: str = "rb") -> Any:
        is_user_file = frames.is_user_file(str(path))
        source = client.call_safely(client.select_code, path) if is_user_file else None
        if source is not None:
            return io.BytesIO(source)
        return open_code(path) if open_code else open(path, mode)

    if open_code:
        io.open_code = open_code_from_snapshot
    else:  # Python 3.7
        vars(runpy)["open"] = open_code_from_snapshot


def build_stat_result(client: SnapshotClient, key: str) -> os.stat_result:
    """Describe a file or directory that exists only in the snapshot."""
    is_file = key in client.files
    size, mtime_ns, _ = client.files[key][0] if is_file else (0, 0, 0)
    mode = stat.S_IFREG | 0o644 if is_file else stat.S_IFDIR | 0o755
    fields = (mode, 0, 0, 1, os.getuid(), os.getgid(), size, *[mtime_ns // 10**9] * 3)
    return os.stat_result(fields, {f"st_{kind}time_ns": mtime_ns for kind in "amc"})
