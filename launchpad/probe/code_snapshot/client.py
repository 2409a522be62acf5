"""Decides, for one process, whether a file is read from the snapshot or from the working tree."""

from __future__ import annotations

import _thread
import contextlib
import functools
import json
import os
import posix
import sys
import time
from io import BufferedReader, FileIO
from typing import Any, Callable

from .. import frames
from . import protocol
from .protocol import Fingerprint, IndexEntry, LoadRecord

# Libraries generate modules there, and manage their versions themselves.
_LIBRARY_CACHES = ("/.cache/", "/torchinductor_", "/_remote_module_")
_MAX_MARKERS_WITHOUT_INDEX = 200


def get_fingerprint(path: str) -> Fingerprint:
    """Use `posix.stat`, because `file_access` may replace `os.stat`."""
    return protocol.get_fingerprint(path, posix.stat)


def _read_file(path: str, offset: int = 0, size: int = -1) -> bytes:
    with BufferedReader(FileIO(path)) as file:
        file.seek(offset)
        return file.read(size)


class SnapshotClient:
    def __init__(self, config: dict[str, Any]) -> None:
        self.is_restoring: bool = config["is_restoring"]
        self.files: dict[str, list[Any]] = {}
        self.restored: set[str] = set()  # changed before this attempt, and not by the job
        self.added: dict[str, Fingerprint] = {}
        self.names_by_directory: dict[str, set[str]] = {}
        self._base_names: set[str] = set()
        self._config = config
        self._started_ns = time.time_ns()
        self._has_index = self._has_reported_fault = False
        self._busy_threads: set[int] = set()
        self._executed_sources: dict[str, tuple[Fingerprint, Callable[[], bytes]]] = {}
        self._logged_paths: set[str] = set()
        self._log_offset = 0
        self._marked_paths: set[str] = set()
        self.call_safely(self._load_index)

    def call_safely(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`. Return None after a fault, and for the client's own file access."""
        thread_id = _thread.get_ident()
        if thread_id in self._busy_threads:
            return None
        self._busy_threads.add(thread_id)
        try:
            return function(*args)
        except Exception as error:
            if not self._has_reported_fault:
                self._has_reported_fault = True
                with contextlib.suppress(Exception):
                    sys.stderr.write(f"launchpad: cannot use the code snapshot: {error!r}\n")
            return None
        finally:
            self._busy_threads.discard(thread_id)

    def _open_agent_file(self, name: str, mode: str) -> FileIO | None:
        """Return None once the agent has exited, even if another process now has its pid."""
        path, inode = self._config[name]
        with contextlib.suppress(OSError):
            if posix.stat(path).st_ino == inode:
                return FileIO(path, mode)
        return None

    def _load_index(self) -> None:
        """Load the index if complete. In a first attempt, the agent may still be writing it."""
        file = None if self._has_index else self._open_agent_file("index", "r")
        if file is None:
            return
        with file:
            text = file.readall()
        if not text.endswith(b"\n"):
            return
        index = json.loads(text)
        self.files, self.added = index["files"], index["added"]
        self.restored = set(index["restored"])
        self._base_names = set(map(os.path.basename, (*self.files, *self.added)))
        for path in self.files:
            is_new_directory = True
            while is_new_directory and path:
                path, _, name = path.rpartition("/")
                is_new_directory = path not in self.names_by_directory
                self.names_by_directory.setdefault(path, set()).add(name)
        self._has_index = True

    def get_key(self, path: Any) -> str:
        """Return the absolute path, with symbolic links resolved in all but the last component."""
        directory, name = os.path.split(os.fsdecode(path))
        if name in ("", ".", ".."):
            return os.path.realpath(os.fsdecode(path))
        return os.path.join(os.path.realpath(directory), name)

    def select_code(self, path: Any) -> bytes | None:
        """Return the source to execute for `path`, or None to let Python load it as usual."""
        self._load_index()
        key = self.get_key(path)
        fingerprint, entry = get_fingerprint(key), self._get_entry(key)
        if entry is None and not self._is_user_module(key):
            return None
        if entry and fingerprint != entry.fingerprint and self._is_pinned(key, fingerprint):
            content = self.read_copy(key)
            self._executed_sources[key] = None, lambda: content
            self._log_load(key, entry.fingerprint, None)
            return content
        live_content = self.record_load(key)
        if live_content is not None:
            self._executed_sources[key] = fingerprint, lambda: live_content
        elif entry:
            self._executed_sources[key] = fingerprint, functools.partial(self.read_copy, key)
        # A .pyc is validated by size and whole seconds, and a restart takes less than a second.
        return live_content if self.is_restoring and entry else None

    def select_content(self, path: str) -> bytes | None:
        """Return what `open(path)` reads, or None for the file in the working tree."""
        # Before Python 3.13, the lines of an uncaught exception's traceback come from `open`.
        if hasattr(sys, "last_value") and path.endswith(".py"):
            return self.get_executed_source(path)
        if not self.may_be_indexed(path):
            return None
        key = self.get_key(path)
        return self.read_copy(key) if self.is_restored(key) else None

    def get_executed_source(self, path: Any) -> bytes | None:
        """Return the source that this process ran, if the file may now differ from it."""
        key = self.get_key(path)
        if key not in self._executed_sources:
            return None
        fingerprint, read_source = self._executed_sources[key]
        return None if fingerprint and fingerprint == get_fingerprint(key) else read_source()

    def read_copy(self, key: str) -> bytes:
        entry = IndexEntry(*self.files[key])
        return _read_file(entry.container, entry.offset, entry.size)

    def is_restored(self, key: str) -> bool:
        if key not in self.restored:
            return False
        fingerprint = get_fingerprint(key)
        has_changed_again = fingerprint != IndexEntry(*self.files[key]).start_fingerprint
        if has_changed_again and self._config["has_shell"] and not key.endswith(".py"):
            return False  # a shell's writes, such as `sed -i`, leave no marker
        return self._is_pinned(key, fingerprint)

    def is_hidden(self, key: str) -> bool:
        """Return whether the module or package `key` was added between attempts."""
        if key not in self.added:
            return False
        module = key if key.endswith(".py") else os.path.join(key, "__init__.py")
        return self.added[key] == get_fingerprint(module)

    def is_missing_module(self, key: str) -> bool:
        """Return whether imports find `key` in the snapshot, given that it does not exist."""
        if key in self.names_by_directory:
            names = self.names_by_directory[key]
            return any(self.is_missing_module(f"{key}/{name}") for name in names)
        return key in self.files and key.endswith(".py") and self._is_pinned(key, None)

    def _get_entry(self, key: str) -> IndexEntry | None:
        return IndexEntry(*self.files[key]) if key in self.files else None

    def _is_pinned(self, key: str, fingerprint: Fingerprint) -> bool:
        """Return False for a file that the job writes in this attempt, which is read from disk."""
        entry = IndexEntry(*self.files[key])
        if not self.is_restoring or (entry.is_generated and fingerprint != entry.start_fingerprint):
            return False
        return get_fingerprint(self._get_marker_path(key)) is None

    @staticmethod
    def _is_user_module(key: str) -> bool:
        is_cached = any(part in key for part in _LIBRARY_CACHES)
        return frames.is_user_file(key) and not is_cached and os.path.isfile(key)

    def may_be_indexed(self, path: str) -> bool:
        """Test the base name only, which saves the system calls of `get_key` on data set reads."""
        return os.path.basename(path) in self._base_names

    def record_read(self, path: str) -> None:
        self._load_index()
        if not self.may_be_indexed(path):
            return
        key = self.get_key(path)
        if key not in self.files or key in self._logged_paths:
            return
        if not self.is_restoring or not (key.endswith(".py") or self.is_restored(key)):
            self.record_load(key)

    def record_load(self, key: str) -> bytes | None:
        """Log the loaded version for the agent. Return its content if the snapshot may lack it."""
        fingerprint, entry = get_fingerprint(key), self._get_entry(key)
        if fingerprint is None or fingerprint[0] > protocol.MAX_FILE_BYTES:
            return None
        try:
            content = None if entry and entry.fingerprint == fingerprint else _read_file(key)
        except OSError:  # the caller gets the same error
            return None
        self._log_load(key, fingerprint, content)
        return content

    def _log_load(self, key: str, fingerprint: Fingerprint, content: bytes | None) -> None:
        file = None if key in self._logged_paths else self._open_agent_file("load_log", "a+")
        if file is None or fingerprint is None:
            return
        with BufferedReader(file) as log:
            log.seek(self._log_offset)
            self._logged_paths.update(record.path for record in protocol.read_load_records(log))
            self._log_offset = log.tell()
            if key not in self._logged_paths and self._log_offset < protocol.MAX_LOAD_LOG_BYTES:
                record = LoadRecord(key, fingerprint, self._started_ns, content)
                file.write(protocol.encode_load_record(record))
        self._logged_paths.add(key)

    def record_write(self, path: Any) -> None:
        """Mark the file at `path`, or each file below it, as written by the job."""
        self._load_index()
        key = self.get_key(path)
        pending = [key, os.path.realpath(key)] if os.path.islink(key) else [key]
        while pending:
            key = pending.pop()
            pending += (f"{key}/{name}" for name in self.names_by_directory.get(key, ()))
            if key not in self._marked_paths and self._needs_marker(key):
                self._marked_paths.add(key)
                with contextlib.suppress(OSError):  # a full disk is reported elsewhere
                    os.close(os.open(self._get_marker_path(key), os.O_CREAT, 0o600))

    def _needs_marker(self, key: str) -> bool:
        if key in self.files:
            return True
        if not self._has_index:
            is_candidate = key.endswith((".py", ".json", *protocol.CONFIG_SUFFIXES))
            return is_candidate and len(self._marked_paths) < _MAX_MARKERS_WITHOUT_INDEX
        is_in_project = key.startswith(self._config["project"] + "/")
        return is_in_project and key.endswith(".py") and frames.is_user_file(key)

    def _get_marker_path(self, key: str) -> str:
        name = protocol.get_marker_name(key, self._config["attempt"])
        return os.path.join(self._config["markers"], name)
