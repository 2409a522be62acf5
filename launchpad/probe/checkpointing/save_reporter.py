"""Reports a rank's saves to the launcher, and waits for approval before a file is changed."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import sys
import time
from typing import Any, Callable, Iterator, Union

from ..rank import Probe
from ..wire import Message
from . import names
from .contents import Contents, classify_contents
from .patching import Interceptor, get_local_path

_REPLY_TIMEOUT_S = 10**6  # the launcher may first copy a file of any size
_KILL_WAIT_S = 10
_CHILD_KILL_WAIT_S = 1  # shorter, because a child may outlive a run that succeeded
# Scripts may warm up a compiler or an optimizer with a few steps before they load.
WARM_UP_STEPS = 20
_MAX_CACHE_ENTRIES = 4096
_MAX_SAVES_PER_STEP = 256
_MAX_SHARED_FILES = 64
_SHARED_ATTRIBUTES = (
    "optimizer_count",
    "init_step_count",
    "call_index",
    "is_in_training_call",
    "last_save_step",
)

SaveId = Union[int, str]
PendingReply = Callable[[], Message]  # blocks for the reply on its first call


class DirectorySave:
    """A library's save of many files, which are tracked as parts and not as separate saves."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files: set[str] = set()


class SaveReporter:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.optimizer_count = 0  # a new optimizer may mean a new fold or stage
        self.init_step_count = 0  # steps that a library takes only to create optimizer state
        self.call_index: int | None = None  # of the latest fit or train call
        self.is_in_training_call = False
        self.directory_saves: list[DirectorySave] = []
        self.known_files: dict[str, Contents | None] = {}  # checkpoint files, saved or read
        self.known_directories: dict[str, None] = {}
        self.contents_by_pattern: dict[str, Contents] = {}
        self.stream_save_ids: dict[str, SaveId] = {}  # saves begun by the script's `open`
        # The step and contents of a save to memory.
        self.buffered_save: tuple[int, Contents] | None = None
        self.last_save_step: int | None = None
        # Files of earlier attempts, listed by the leader. Unlike `known_files`, never evicted.
        self.protected_files: set[str] = set()
        self.protected_names: set[str] = set()
        self.protected_directories: set[str] = set()
        self.is_over_budget = False  # the backups must be released before an unrelated write
        self._protected_setting: list[str] | None = None
        self._has_backups = True
        self._approved_series: dict[tuple[str, int | None, int], None] = {}
        self._suppressed_threads: set[int] = set()
        self._step_save_count = 0
        self._has_waited_for_kill = False
        self._save_ids = itertools.count()
        self._report_steps: list[int] = []

    @property
    def trained_steps(self) -> int:
        return self.probe.step_count - self.init_step_count

    @property
    def is_suppressing_events(self) -> bool:
        return _thread.get_ident() in self._suppressed_threads

    @contextlib.contextmanager
    def suppress_events(self) -> Iterator[None]:
        """Ignore this thread's file events, which are the probe's own or already reported."""
        thread_id = _thread.get_ident()
        was_suppressed = thread_id in self._suppressed_threads
        self._suppressed_threads.add(thread_id)
        try:
            yield
        finally:
            if not was_suppressed:
                self._suppressed_threads.discard(thread_id)

    def send(self, kind: str, **fields: Any) -> None:
        probe = self.probe
        send = probe.send_from_child if probe.is_child_process and probe.settings else probe.send
        send(f"checkpoint-{kind}", **{**fields, **self._get_progress_fields()})

    def call_agent(self, kind: str, **fields: Any) -> Message:
        return self.send_request(kind, **fields)()

    def send_request(self, kind: str, **fields: Any) -> PendingReply:
        probe = self.probe
        if probe.observe_only:
            self.send(kind, **fields)
            return dict
        kind, fields = f"checkpoint-{kind}", {**fields, **self._get_progress_fields()}
        if probe.is_child_process:
            reply = self._handle_reply(probe.call_from_child(kind, _REPLY_TIMEOUT_S, **fields))
            return lambda: reply
        wait_for_reply = probe.send_request(kind, _REPLY_TIMEOUT_S, **fields)
        replies: list[Message] = []

        def get_reply() -> Message:
            if not replies:
                replies.append(self._handle_reply(wait_for_reply()))
            return replies[0]

        return get_reply

    def _handle_reply(self, reply: Message | None) -> Message:
        probe = self.probe
        if reply is None:
            # A killed agent's socket closes shortly before its ranks are killed. Wait for the kill,
            # or this process would overwrite a file that has no backup.
            if not self._has_waited_for_kill:
                time.sleep(_CHILD_KILL_WAIT_S if probe.is_child_process else _KILL_WAIT_S)
                self._has_waited_for_kill = True
            return {}
        while reply.get("stop"):  # block until killed: no signal handler may save meanwhile
            with contextlib.suppress(BaseException):
                time.sleep(60)
        self._has_backups = reply.get("has_backups", self._has_backups)
        self.is_over_budget = reply.get("is_over_budget", self.is_over_budget)
        return reply

    def get_shared_state(self) -> dict[str, Any]:
        """Return the state that a child process needs to report its saves as this rank's."""
        state = {name: getattr(self, name) for name in _SHARED_ATTRIBUTES}
        state["known_files"] = self.list_recent_files(_MAX_SHARED_FILES)
        state["directory_saves"] = [save.path for save in self.directory_saves]
        return state

    def set_shared_state(self, state: dict[str, Any]) -> None:
        for name in _SHARED_ATTRIBUTES:
            setattr(self, name, state[name])
        for path in state["known_files"]:
            self.track_file(path)
        self.directory_saves = [DirectorySave(path) for path in state["directory_saves"]]

    def _get_progress_fields(self) -> dict[str, Any]:
        return {"trained": self.trained_steps, "optimizers": self.optimizer_count}

    def schedule_progress_report(self, after_steps: int = 1) -> None:
        """Send `checkpoint-trained` once the rank has trained for `after_steps` more steps."""
        if self.probe.is_child_process and self.probe.settings:
            return  # a child's own optimizer steps are not the rank's
        due_step = self.trained_steps + after_steps
        if due_step not in self._report_steps:
            self._report_steps.append(due_step)
            if len(self._report_steps) == 1:
                self.probe.on_next_step(self._on_step)

    def _on_step(self) -> None:
        pending_steps = [
            due_step for due_step in self._report_steps if due_step > self.trained_steps
        ]
        if len(pending_steps) < len(self._report_steps):
            self.send("trained")
        self._report_steps = pending_steps
        if pending_steps:
            self.probe.on_next_step(self._on_step)

    def track_file(self, path: str, contents: Contents | None = None) -> None:
        put_bounded(self.known_files, path, contents or self.known_files.get(path))
        put_bounded(self.known_directories, os.path.dirname(path), None)

    def find_directory_save(self, path: str) -> DirectorySave | None:
        return next(
            (save for save in self.directory_saves if names.is_within(path, save.path)), None
        )

    def list_recent_files(self, count: int) -> list[str]:
        return list(self.known_files)[-count:]

    def load_protected_files(self) -> None:
        protected_paths = self.probe.settings["guarded"]
        if protected_paths is not self._protected_setting:
            self._protected_setting, self.protected_files = protected_paths, set(protected_paths)
            self.protected_names = {os.path.basename(path) for path in protected_paths}
            self.protected_directories = {os.path.dirname(path) for path in protected_paths}

    def is_tracked(self, path: str) -> bool:
        """Return whether a change to `path` needs the launcher's approval."""
        self.load_protected_files()
        return path in self.known_files or path in self.protected_files

    def begin_save(
        self, path: str, form: str, contents: Contents, **fields: Any
    ) -> tuple[SaveId, PendingReply]:
        """Report the start of a save. The caller must change no file before the reply arrives."""
        save_id: SaveId = next(self._save_ids)
        if self.probe.is_child_process:
            save_id = f"{os.getpid()}-{save_id}"
        # Lightning's ddp_spawn calls `fit` in the process that then spawns the ranks.
        spawner_call_index = self.probe.settings.get("call")
        fields.update(
            contents,
            save=save_id,
            path=path,
            form=form,
            call=spawner_call_index if self.call_index is None else self.call_index,
            in_call=self.is_in_training_call or spawner_call_index is not None,
            in_error=isinstance(sys.exc_info()[1], (Exception, KeyboardInterrupt)),
            hydra="hydra" in sys.modules,
        )
        # A new file in an approved series overwrites nothing, so it needs no round trip.
        series = (names.get_path_pattern(path), self.call_index, self.optimizer_count)
        is_preapproved = (
            form == "file" and series in self._approved_series and not self._has_backups
        )
        if is_preapproved and not os.path.lexists(path):
            wait_for_reply: PendingReply = dict
            self.send("begin", is_new=True, **fields)
        else:
            wait_for_reply = self.send_request("begin", **fields)
            if self.trained_steps:
                put_bounded(self._approved_series, series, None)
        self.track_file(path, contents)
        self.last_save_step = self.trained_steps
        self.schedule_progress_report()
        return save_id, wait_for_reply

    def classify_save(self, saved_object: Any, path: str) -> Contents:
        contents = classify_contents(saved_object, path)
        if contents["holds"] and "progress" not in contents["holds"]:
            self._step_save_count = (
                self._step_save_count + 1 if self.last_save_step == self.trained_steps else 0
            )
            if self._step_save_count > _MAX_SAVES_PER_STEP and path not in self.known_files:
                contents["holds"] = []  # so many files in one step are a data dump
        put_bounded(self.contents_by_pattern, names.get_path_pattern(path), contents)
        return contents

    def intercept_directory_save(
        self, directory: Any, contents: Contents, framework: str
    ) -> Interceptor:
        raw_path = get_local_path(directory) if self.probe.settings else None
        if raw_path is None or self.find_directory_save(os.path.realpath(raw_path)):
            return
        save = DirectorySave(os.path.realpath(raw_path))
        with self.suppress_events():
            save_id, wait_for_reply = self.begin_save(
                save.path, "folder", contents, framework=framework
            )
            wait_for_reply()
        self.directory_saves.append(save)
        try:
            error = yield
        finally:
            self.directory_saves.remove(save)
        with self.suppress_events():
            # The files do not show that the save is complete, so wait until it is journaled.
            self.call_agent(
                "end",
                save=save_id,
                files=names.get_fingerprints(save.files),
                succeeded=error is None,
            )


def put_bounded(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Store `value` as the newest entry, and evict the oldest beyond `_MAX_CACHE_ENTRIES`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MAX_CACHE_ENTRIES:
        del cache[next(iter(cache))]
