"""Serves a snapshot to the processes of one node, and adds to it the other code that they load."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from launchpad.code_snapshot import shell_script
from launchpad.code_snapshot.changes import Changes, Comparison, compare_with_working_tree
from launchpad.code_snapshot.project import find_script
from launchpad.code_snapshot.selection import HOME_LAUNCH_LIMITS, select_files
from launchpad.code_snapshot.snapshot import (
    CodeSnapshot,
    SourceFile,
    build_source_file,
    read_source_files,
)
from launchpad.code_snapshot.store import SnapshotStore
from launchpad.probe.code_snapshot import protocol
from launchpad.probe.code_snapshot.protocol import CONFIG_SUFFIXES, IndexEntry, LoadRecord
from launchpad.spec.job import JobSpec
from launchpad.spec.script import find_script_index, get_script_argument

_SERVED_SUFFIXES = (".py", ".json", *CONFIG_SUFFIXES)


class AnonymousFile:
    """A file in memory, which the job's processes open through /proc."""

    def __init__(self) -> None:
        self._descriptor = protocol.create_anonymous_file()
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.address = (self.path, os.fstat(self._descriptor).st_ino)

    def append(self, content: bytes) -> int:
        """Return the offset of `content`."""
        with open(self.path, "ab") as file:
            offset = file.tell()
            file.write(content)
        return offset

    def replace(self, content: bytes) -> None:
        Path(self.path).write_bytes(content)


@dataclass
class AttemptCode:
    """The changed files, grouped by whether an attempt reads the snapshot's version."""

    restored: Changes = field(default_factory=dict)
    not_restored: Changes = field(default_factory=dict)
    rewrite: shell_script.CommandRewrite = field(default_factory=shell_script.CommandRewrite)


class SnapshotServer:
    def __init__(self, spec: JobSpec, store: SnapshotStore) -> None:
        self._spec, self._store = spec, store
        script = find_script(spec)
        self._script = script and str(script)
        self._index, self._load_log = AnonymousFile(), AnonymousFile()
        self._contents, self._shell_script = AnonymousFile(), AnonymousFile()
        self._content_offsets: dict[bytes, int] = {}
        self._log_offset = 0
        self._is_restoring = False
        self._late_changes: Changes = {}
        self._loaded: set[str] = set()
        self.snapshot = CodeSnapshot("", {})
        self.node_files: dict[str, SourceFile] = {}
        """The files in which this node's snapshot differs from the shared one."""

    def build_config(self, project: Path, attempt: int, is_restoring: bool) -> str:
        """Return the value of `protocol.VARIABLE`."""
        spec, self._is_restoring = self._spec, is_restoring
        config = {
            "index": self._index.address,
            "load_log": self._load_log.address,
            "markers": str(self._store.marker_directory),
            "project": str(project),
            "attempt": attempt,
            "is_restoring": is_restoring,
            "has_shell": spec.no_python and shell_script.has_shell([spec.script, *spec.args]),
        }
        return json.dumps(config)

    def add_files(self, files: dict[str, SourceFile]) -> None:
        self.node_files |= files
        self.snapshot.files |= files

    def publish_first_index(self) -> None:
        """Publish the index for a first attempt, which reads the working tree."""
        fingerprints = {path: file.fingerprint for path, file in self.snapshot.files.items()}
        self._publish_index(Comparison(fingerprints), {})

    def prepare_restoring_attempt(self) -> AttemptCode:
        snapshot, code, restored = self.snapshot, AttemptCode(), {}
        comparison = compare_with_working_tree(snapshot)
        marked_names = self._store.read_marked_names() if comparison.changes else set()
        for path, kind in comparison.changes.items():
            is_written = protocol.get_marker_name(path, 0) in marked_names
            is_temporary = kind == "deleted" and snapshot.files[path].is_generated
            if is_temporary or (is_written and kind == "added"):
                continue
            if kind == "added" or self._can_serve(path):
                is_restored = path.endswith(".py") or path == self._script or not is_written
                if not is_written:
                    restored[path] = kind
            elif path == self._script and (rewrite := self._prepare_shell_script(path)):
                is_restored, code.rewrite = True, rewrite
            else:
                is_restored = False
            (code.restored if is_restored else code.not_restored)[snapshot.get_name(path)] = kind
        self._publish_index(comparison, restored)
        return code

    def _can_serve(self, path: str) -> bool:
        is_python_script = path == self._script and not self._spec.no_python
        is_served = is_python_script or path.endswith(_SERVED_SUFFIXES)
        return is_served and self.snapshot.files[path].is_restorable

    def _prepare_shell_script(self, path: str) -> shell_script.CommandRewrite | None:
        if not self.snapshot.files[path].is_restorable:
            return None
        spec, source = self._spec, self.snapshot.read_content(path)
        index = find_script_index(spec)
        shell_tokens = shell_script.find_shell_tokens([spec.script, *spec.args], index, source)
        if shell_tokens is None:
            return None
        self._shell_script.replace(shell_script.adapt_source(source))
        copy_path = self._shell_script.path
        return shell_script.build_rewrite(shell_tokens, index, get_script_argument(spec), copy_path)

    def _publish_index(self, comparison: Comparison, restored: Changes) -> None:
        files, archive_path = {}, str(self.snapshot.archive_path)
        for path, file in self.snapshot.files.items():
            if self._can_serve(path):
                container, offset = archive_path, file.offset or 0
                if file.content is not None:
                    container, offset = self._contents.path, self._get_content_offset(file.content)
                fingerprints = file.fingerprint, comparison.fingerprints[path]
                files[path] = IndexEntry(
                    *fingerprints, container, offset, file.size, file.is_generated
                )
        added = {
            self._get_import_path(path): protocol.get_fingerprint(path)
            for path, kind in restored.items()
            if kind == "added"
        }
        restored_paths = [path for path in restored if path in files]
        index = {"files": files, "restored": restored_paths, "added": added}
        self._index.replace(f"{json.dumps(index)}\n".encode())

    def _get_import_path(self, path: str) -> str:
        """Return the directory of a new package, and otherwise `path`."""
        directory = os.path.dirname(path)
        return path if directory in self.snapshot.listings else directory

    def _get_content_offset(self, content: bytes) -> int:
        if content not in self._content_offsets:
            self._content_offsets[content] = self._contents.append(content)
        return self._content_offsets[content]

    def pop_late_changes(self) -> Changes:
        """Return the files that changed after a restart began, and that the job then read."""
        changes, self._late_changes = self._late_changes, {}
        return changes

    def has_new_loads(self) -> bool:
        return os.path.getsize(self._load_log.path) > self._log_offset

    def merge_load_log(self) -> bool:
        """Add the first version that the job loaded of each file. Return whether any is new."""
        has_changed = False
        for record in self._read_new_records():
            if record.path not in self._loaded:
                self._loaded.add(record.path)
                has_changed |= self._merge_load_record(record)
        return has_changed

    def _read_new_records(self) -> Iterator[LoadRecord]:
        with open(self._load_log.path, "rb") as log:
            log.seek(self._log_offset)
            yield from protocol.read_load_records(log)
            self._log_offset = log.tell()

    def _merge_load_record(self, record: LoadRecord) -> bool:
        path, content, snapshot = record.path, record.content, self.snapshot
        known = snapshot.files.get(path)
        is_copied = known is not None and known.is_restorable
        if content is None or (is_copied and snapshot.read_content(path) == content):
            return False
        changed_ns = record.fingerprint[2]
        if known and is_copied and self._is_edited_module(path, record):
            # An editor's change is undone, but a generator that is not Python may run again.
            self.add_files({path: replace(known, is_generated=True)})
            return True
        if known and self._is_restoring and not self._is_written_by_job(path):
            self._late_changes[snapshot.get_name(path)] = "modified"
        file = build_source_file(path, record.fingerprint, content)
        self.add_files({path: replace(file, is_generated=changed_ns > snapshot.created_ns)})
        if known is None and path.endswith("/__init__.py") and changed_ns < snapshot.created_ns:
            self._add_package(Path(path).parent)
        return True

    def _is_edited_module(self, path: str, record: LoadRecord) -> bool:
        """Return whether another program changed the module while the loading process ran."""
        if not path.endswith(".py") or record.fingerprint[2] <= record.process_start_ns:
            return False
        return not self._is_written_by_job(path)

    def _is_written_by_job(self, path: str) -> bool:
        return protocol.get_marker_name(path, 0) in self._store.read_marked_names()

    def _add_package(self, directory: Path) -> None:
        """Add the rest of a package outside the project, as its modules may be imported late."""
        if len(self.node_files) < HOME_LAUNCH_LIMITS.file_count:
            paths = map(str, select_files(directory, (), HOME_LAUNCH_LIMITS).files)
            files = read_source_files(path for path in paths if path not in self.snapshot.files)
            self.add_files(
                {
                    path: file
                    for path, file in files.items()
                    if file.fingerprint and file.fingerprint[2] < self.snapshot.created_ns
                }
            )
