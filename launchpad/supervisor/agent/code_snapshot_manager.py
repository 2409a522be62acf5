"""Manages a node's code snapshot during a run: takes it once, and restores it for each restart."""

import asyncio
import linecache
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path

from launchpad.code_snapshot import store
from launchpad.code_snapshot.changes import (
    Changes,
    compare_with_working_tree,
    limit_changes,
)
from launchpad.code_snapshot.project import contains_home, find_project, normalize_path
from launchpad.code_snapshot.selection import HOME_LAUNCH_LIMITS, LAUNCH_LIMITS
from launchpad.code_snapshot.server import AttemptCode, SnapshotServer
from launchpad.code_snapshot.shell_script import CommandRewrite
from launchpad.code_snapshot.snapshot import (
    CodeSnapshot,
    load_files,
    load_snapshot,
    read_source_files,
    save_snapshot,
    take_snapshot,
)
from launchpad.code_snapshot.store import CodeVersion, SnapshotStore
from launchpad.errors import LaunchpadError
from launchpad.host.disk_budget import get_disk_budget
from launchpad.probe.code_snapshot.protocol import VARIABLE, get_fingerprint
from launchpad.record.formatting import format_changes
from launchpad.record.run_directory import RunDirectory
from launchpad.spec.job import JobSpec
from launchpad.supervisor.runtime.console import Console
from launchpad.supervisor.runtime.run_reporter import RunReporter
from launchpad.supervisor.runtime.threads import run_in_thread

_LOAD_LOG_INTERVAL_S = 1.0
_OTHER_NODE_TIMEOUT_S = 15.0
_CLOSE_TIMEOUT_S = 10.0
_NOT_RESTORED = "changed since the code snapshot, and read as they are now"


@dataclass(frozen=True)
class AttemptSetup:
    env: dict[str, str] = field(default_factory=dict)
    rewrite: CommandRewrite = field(default_factory=CommandRewrite)


class CodeSnapshotManager:
    def __init__(self, spec: JobSpec, console: Console, warn: Callable[[str], None]) -> None:
        self._spec, self._console, self._warn = spec, console, warn
        self._reporter: RunReporter | None = None
        self._next_version = CodeVersion()
        self._store: SnapshotStore
        self._server: SnapshotServer | None = None
        self._generation: int | None = None
        self._project = spec.cwd
        self._node_rank = 0
        self._is_event_due = self._is_owner = self._has_unsaved_files = False
        self._is_ready = threading.Event()
        self._lock, self._save_lock = threading.Lock(), threading.Lock()
        self._snapshot_task: asyncio.Task[None] | None = None
        self._load_log_task: asyncio.Task[None] | None = None

    def attach_reporter(self, reporter: RunReporter) -> bool:
        """On the leader, once its start is recorded. Return whether a resume changes the code."""
        generation = store.read_generation(reporter.run_directory)
        snapshot_store = SnapshotStore(reporter.run_directory, self._spec, generation.number)
        is_restoring = generation.has_started or snapshot_store.manifest_path.exists()
        if self._spec.code_snapshot and self._spec.nodes > 1:
            snapshot_store.mark_used_by_leader()
        self._reporter, self._is_event_due = reporter, generation.event is None
        self._next_version = CodeVersion(generation.number, is_restoring)
        if generation.has_started:
            return False
        if generation.event:
            return bool(generation.event.get("changes"))
        previous = snapshot_store.load_previous_snapshot()
        return previous is not None and bool(store.find_changes_since(previous))

    def pop_version(self) -> CodeVersion:
        """On the leader: return the version that all nodes use for the next attempt."""
        version = self._next_version
        self._next_version = replace(version, is_restoring=True)
        return version

    def prepare_attempt(
        self, run_directory: RunDirectory, version: CodeVersion, node_rank: int, attempt_number: int
    ) -> AttemptSetup:
        """A first attempt reads the working tree, so it does not wait for the snapshot."""
        is_restoring = version.is_restoring
        if version.generation != self._generation:
            self._generation, self._node_rank = version.generation, node_rank
            self._store = SnapshotStore(run_directory, self._spec, version.generation)
            is_restoring = self._begin_generation(is_restoring)
        if self._server is None:
            return AttemptSetup()
        code = AttemptCode()
        if is_restoring:
            self._is_ready.wait()
            with self._lock, self._console.suppress_errors("the code snapshot"):
                self._has_unsaved_files |= self._server.merge_load_log()
                code = self._server.prepare_restoring_attempt()
            self._report_changes(code)
        config = self._server.build_config(self._project, attempt_number, is_restoring)
        return AttemptSetup({VARIABLE: config}, code.rewrite)

    def _begin_generation(self, is_restoring: bool) -> bool:
        """Return whether there is a snapshot to restore."""
        spec, stored_snapshot = self._spec, None
        self._project, self._server = find_project(spec), None
        self._is_ready.clear()
        if spec.code_snapshot and (is_restoring or not spec.observe_only):
            self._server = SnapshotServer(spec, self._store)
            with suppress(OSError):
                self._store.create_directories()
            stored_snapshot = load_snapshot(self._store.manifest_path) if is_restoring else None
            if stored_snapshot:
                self._adopt_stored_snapshot(self._server, stored_snapshot)
                self._is_ready.set()
            elif is_restoring:
                self._warn("no code snapshot is stored, so this attempt runs the current code")
            self._load_log_task = self._load_log_task or asyncio.ensure_future(
                self._process_load_log_periodically()
            )
        # Eagerly, as a restart may wait for its thread without yielding to the event loop.
        self._snapshot_task = asyncio.create_task(self._take_and_record(), eager_start=True)
        return stored_snapshot is not None

    def _adopt_stored_snapshot(self, server: SnapshotServer, snapshot: CodeSnapshot) -> None:
        server.snapshot = snapshot
        server.add_files(load_files(self._store.get_node_manifest_path(self._node_rank)))
        secret_paths = (
            path
            for path, file in snapshot.files.items()
            if file.is_secret and file.fingerprint == get_fingerprint(path)
        )
        snapshot.files |= read_source_files(list(secret_paths))

    async def _take_and_record(self) -> None:
        server, changes = self._server, None
        with self._console.suppress_errors("the code snapshot"):
            if server and not self._is_ready.is_set():
                changes = await run_in_thread(lambda: self._take_snapshot(server))
            if self._reporter is None or not self._is_event_due:
                return
            if changes is not None:
                self._reporter.log(store.format_resume_message(changes))
            if server:
                snapshot = replace(server.snapshot, files=dict(server.snapshot.files))
                event = await run_in_thread(lambda: store.build_event(snapshot, changes))
            else:
                event = await run_in_thread(lambda: store.build_git_event(self._project))
            self._reporter.record(store.EVENT_TYPE, **event)

    def _take_snapshot(self, server: SnapshotServer) -> Changes | None:
        """Return the changes since the previous generation, if there is one."""
        try:
            with self._lock:
                if shared_snapshot := self._wait_for_other_node():
                    server.snapshot = shared_snapshot
                    self._add_local_differences(server)
                else:
                    is_home = contains_home(self._project)
                    limits = HOME_LAUNCH_LIMITS if is_home else LAUNCH_LIMITS
                    server.snapshot = take_snapshot(self._spec, limits)
                    if self._is_owner:
                        self._store_snapshot(server)
                server.publish_first_index()
                snapshot = replace(server.snapshot, files=dict(server.snapshot.files))
        finally:
            self._is_ready.set()
        previous = self._store.load_previous_snapshot() if self._reporter else None
        return store.compare_generations(previous, snapshot)

    def _wait_for_other_node(self) -> CodeSnapshot | None:
        """On a shared file system, only the first node takes the snapshot."""
        deadline = time.monotonic() + _OTHER_NODE_TIMEOUT_S
        with suppress(OSError, LaunchpadError):
            while not (snapshot := load_snapshot(self._store.manifest_path)):
                self._is_owner = self._store.claim()
                if self._is_owner or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            return snapshot
        return None

    def _add_local_differences(self, server: SnapshotServer) -> None:
        """Nodes that share the run directory may still have different files at the same path."""
        snapshot = server.snapshot
        changes = compare_with_working_tree(snapshot).changes
        secret_paths = [path for path, file in snapshot.files.items() if file.is_secret]
        snapshot.files |= read_source_files(secret_paths)
        server.add_files(read_source_files(changes))
        self._has_unsaved_files = bool(changes)

    def _store_snapshot(self, server: SnapshotServer) -> None:
        if saved_snapshot := self._save_within_budget(server.snapshot, self._store.manifest_path):
            server.snapshot = saved_snapshot
        else:
            self._store.release_claim()

    @staticmethod
    def _save_within_budget(snapshot: CodeSnapshot, manifest_path: Path) -> CodeSnapshot | None:
        """A snapshot that is not stored still serves restarts from memory."""
        with suppress(OSError):
            if get_disk_budget(manifest_path).can_hold(snapshot.estimate_disk_bytes()):
                return save_snapshot(snapshot, manifest_path)
        return None

    async def _process_load_log_periodically(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_LOG_INTERVAL_S)
            server = self._server
            if server and (self._has_unsaved_files or server.has_new_loads()):
                with self._console.suppress_errors("the code snapshot"):
                    await self._process_load_log()

    async def _process_load_log(self) -> None:
        await run_in_thread(self._save_loaded_files)
        if self._server and (changes := self._server.pop_late_changes()):
            text = f"{_NOT_RESTORED}: {format_changes(changes)}"
            if self._reporter:
                self._reporter.warn("code-snapshot", (), text)
            else:
                self._warn(text)

    def _save_loaded_files(self) -> None:
        if self._server is None or not self._is_ready.is_set():
            return
        with self._lock:
            is_due = self._server.merge_load_log() or self._has_unsaved_files
            self._has_unsaved_files = False
            snapshot = replace(self._server.snapshot, files=dict(self._server.node_files))
        if is_due:
            with self._save_lock:
                manifest_path = self._store.get_node_manifest_path(self._node_rank)
                self._save_within_budget(replace(snapshot, listings={}), manifest_path)

    def _report_changes(self, code: AttemptCode) -> None:
        messages = []
        if code.restored:
            messages.append(
                "using the code snapshot, and not these later changes: "
                f"{format_changes(code.restored)}"
            )
        if code.not_restored:
            messages.append(f"{_NOT_RESTORED}: {format_changes(code.not_restored)}")
        if self._reporter and messages:
            restored, not_restored = limit_changes(code.restored), limit_changes(code.not_restored)
            self._reporter.record("code-changed", restored=restored, not_restored=not_restored)
        for message in messages:
            if self._reporter:
                self._reporter.log(message)
            elif not self._store.is_used_by_leader():
                self._warn(message)

    def read_original_source(self, path: str) -> bytes | None:
        """Return the source that every attempt runs for `path`, if that file has been changed."""
        if self._server is None:
            return None
        key, snapshot = str(normalize_path(Path(path))), self._server.snapshot
        file = snapshot.files.get(key)
        if file and file.is_restorable and not file.is_generated:
            with suppress(OSError):
                if get_fingerprint(key) != file.fingerprint:
                    return snapshot.read_content(key)
        return None

    def read_source_line(self, path: str, line_number: int) -> str:
        """Return the line that the job runs, even if the file has been edited."""
        with suppress(ValueError, SyntaxError):
            if (source := self.read_original_source(path)) is not None:
                lines = decode_source(source).split("\n")
                return "".join(lines[max(line_number - 1, 0) : line_number])
        return linecache.getline(path, line_number)

    async def close(self) -> None:
        """Wait for the `code-snapshot` event, and store what the last attempt loaded."""
        if self._load_log_task:
            self._load_log_task.cancel()
        if self._snapshot_task:
            with self._console.suppress_errors("the code snapshot"), suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._snapshot_task
                    await self._process_load_log()
