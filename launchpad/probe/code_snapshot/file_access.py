"""Tracks the job's reads and writes, and serves the code snapshot's version of changed files.

Functions of `os` and `io` are replaced only when a file has changed. Python 3.7 has no audit hooks,
so there the functions that write are always wrapped.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import sys
from typing import Any, Callable, Iterator

from .client import SnapshotClient, get_fingerprint
from .import_hooks import build_stat_result
from .protocol import CONFIG_SUFFIXES, create_anonymous_file

_SUFFIXES = (".py", ".json", ".sh", *CONFIG_SUFFIXES)
_EVENTS = frozenset({"open", "os.rename", "os.remove", "shutil.rmtree", "sys.excepthook"})


class _Replacement:
    """Like the builtin that it replaces, it pickles by name and does not bind as a method."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._function = original, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(self._original, *args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # from Python 3.11, this omits the wrapper's frames
            raise

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def _replace_function(module: Any, name: str, function: Callable[..., Any]) -> None:
    original = getattr(module, name)
    replacement = _Replacement(original, function)
    replacement.__module__ = module.__name__
    setattr(module, name, replacement)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:
            supported.add(replacement)


def _get_text_path(path: Any) -> str:
    """Return an empty string for a descriptor or an invalid path."""
    try:
        return os.fsdecode(path)
    except TypeError:
        return ""


def install_access_tracking(client: SnapshotClient) -> None:
    def handle_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":
            if sys.version_info[:2] < (3, 13):
                install_open_hook(client)
            return
        path_count = 2 if event == "os.rename" else 1
        if event != "open" and any(fd not in (None, -1) for fd in args[path_count:]):
            return  # relative to a directory descriptor, as inside `shutil.rmtree`
        for path in map(_get_text_path, args[:path_count]):
            if path.endswith("/."):  # this always fails, and is how a save tests a mount point
                continue
            is_tracked_type = path.endswith(_SUFFIXES)
            if event == "open" and not args[2] & os.O_ACCMODE:
                if is_tracked_type and "-packages/" not in path:
                    client.call_safely(client.record_read, path)
            elif is_tracked_type or (path and event in ("os.rename", "shutil.rmtree")):
                client.call_safely(client.record_write, path)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            with contextlib.suppress(Exception):
                handle_event(event, args)

    if hasattr(sys, "addaudithook"):
        sys.addaudithook(audit)
        return

    def open_with_audit(original: Any, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        audit("open", (file, mode, os.O_RDONLY if _is_read_only(mode) else os.O_WRONLY))
        return original(file, mode, *args, **kw)

    def call_with_audit(event: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        audit(event, (*args, *kwargs.values()))
        return original(*args, **kwargs)

    _replace_function(io, "open", open_with_audit)
    install_open_hook(client)
    for name in ("rename", "replace", "remove", "unlink"):
        event = "os.rename" if name in ("rename", "replace") else "os.remove"
        _replace_function(os, name, functools.partial(call_with_audit, event))


def _is_read_only(mode: Any) -> bool:
    return isinstance(mode, str) and set(mode) <= set("rbtU")


def install_open_hook(client: SnapshotClient) -> None:
    def open_copy(path: str) -> int | None:
        content = client.select_content(path)
        if content is None:
            return None
        descriptor = create_anonymous_file()
        os.pwrite(descriptor, content, 0)
        return descriptor

    def open_with_snapshot(original: Any, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        path = _get_text_path(file)
        if path.endswith(_SUFFIXES) and _is_read_only(mode) and len(args) < 6:
            is_candidate = client.added and client.may_be_indexed(path)
            if is_candidate and client.call_safely(lambda: client.is_hidden(client.get_key(path))):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            descriptor = client.call_safely(open_copy, path)
            if descriptor is not None:
                kw["opener"] = lambda *_: descriptor  # the file object keeps its name
        return original(file, mode, *args, **kw)

    _replace_function(io, "open", open_with_snapshot)
    builtins.open = io.open


class _SnapshotEntry:
    """An `os.DirEntry` for a file or directory that exists only in the snapshot."""

    def __init__(self, directory: str, name: str, status: os.stat_result, is_file: bool) -> None:
        self.name, self.path = name, os.path.join(directory, name)
        self.stat = lambda follow_symlinks=True: status
        self.is_file = lambda follow_symlinks=True: is_file
        self.is_dir = lambda follow_symlinks=True: not is_file
        self.is_symlink = self.is_junction = lambda: False
        self.inode = lambda: 0

    def __fspath__(self) -> str:
        return self.path


class _EntryIterator(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


class DirectoryView:
    """Lists deleted files and omits added ones, for code that imports whatever it finds."""

    def __init__(self, client: SnapshotClient) -> None:
        self._client = client
        self._deleted: dict[str, str] = {}  # each missing path, and a restored file at or below it
        for file in client.restored:
            path = file
            while get_fingerprint(path) is None:
                self._deleted[path], path = file, os.path.dirname(path)
        self._changes: dict[str, list[str]] = {}
        for path in (*self._deleted, *client.added):
            directory, name = os.path.split(path)
            self._changes.setdefault(directory, []).append(name)
        self._names = {name for names in self._changes.values() for name in names}

    def install(self) -> None:
        if self._changes:
            _replace_function(os, "stat", self._stat)
            _replace_function(os, "scandir", self._scandir)
            _replace_function(os, "listdir", self._listdir)

    def _is_deleted(self, key: str) -> bool:
        is_missing = key in self._deleted and get_fingerprint(key) is None
        return is_missing and self._client.is_restored(self._deleted[key])

    def _stat(self, original: Any, path: Any, **kwargs: Any) -> Any:
        client, text = self._client, _get_text_path(path)
        is_candidate = os.path.basename(text.rstrip("/")) in self._names
        if is_candidate and kwargs.get("dir_fd") is None:
            key = client.call_safely(client.get_key, text)
            if client.call_safely(self._is_deleted, key):
                return build_stat_result(client, key)
            if client.call_safely(client.is_hidden, key):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), text)
        return original(path, **kwargs)

    def _find_changed_directory(self, path: Any) -> str | None:
        if isinstance(path, (int, bytes)):
            return None
        directory = self._client.call_safely(os.path.realpath, _get_text_path(path) or ".")
        return directory if directory in self._changes else None

    def _list_entries(self, scandir: Any, path: Any, directory: str) -> list[Any]:
        client, entries = self._client, {}
        if not client.call_safely(self._is_deleted, directory):
            with scandir(path) as listing:
                entries = {entry.name: entry for entry in listing}
        for name in self._changes[directory]:
            key = os.path.join(directory, name)
            if client.call_safely(client.is_hidden, key):
                entries.pop(name, None)
            elif client.call_safely(self._is_deleted, key):
                status, parent = build_stat_result(client, key), _get_text_path(path) or "."
                entries[name] = _SnapshotEntry(parent, name, status, key in client.files)
        return list(entries.values())

    def _scandir(self, original: Any, path: Any = None) -> Any:
        directory = self._find_changed_directory(path)
        if directory is None:
            return original(path)
        return _EntryIterator(self._list_entries(original, path, directory))

    def _listdir(self, original: Any, path: Any = None) -> Any:
        if self._find_changed_directory(path) is None:
            return original(path)
        return [entry.name for entry in os.scandir(path)]
