"""Handles the audit events for opening, removing and renaming checkpoint files in a rank."""

from __future__ import annotations

import os
import re
import sys
from typing import Any, Callable

from ..frames import is_probe_file
from . import audit_shim, names
from .call_site import get_call_site
from .contents import Contents
from .save_protector import SaveProtector
from .save_reporter import WARM_UP_STEPS, SaveReporter, put_bounded

_MAX_UNTRACKED_READS = 200
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".txt", ".log", ".md", ".csv", ".lock")
_STEP_DIRECTORY = re.compile(r"(?i)(step|epoch|iter|iteration|ckpt|checkpoint)s?[-_=]?\d+$")
_COPYING_MODULES = ("shutil", "tarfile", "filecmp")
_OPAQUE_CONTENTS: Contents = {"holds": ["opaque"], "position": [None] * 3, "shape": 0}
_METADATA_CONTENTS: Contents = {**_OPAQUE_CONTENTS, "holds": ["note"]}


class FileEventHandler:
    def __init__(self, reporter: SaveReporter, protector: SaveProtector) -> None:
        self._reporter = reporter
        self._protector = protector
        self._remaining_read_count = _MAX_UNTRACKED_READS
        self.read_listeners: list[Callable[[str], None]] = []
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._handle_open,
            "os.remove": self._handle_remove,
            "os.rename": self._handle_rename,
            "os.truncate": self._handle_modify,
            "os.system": self._handle_process_start,
            "subprocess.Popen": self._handle_process_start,
            "shutil.rmtree": self._handle_remove,
            "shutil.copyfile": self._handle_copy,
        }

    def install(self) -> None:
        handlers, handle = self._handlers, self.handle_event

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handle(event, arguments)

        if hasattr(sys, "addaudithook"):
            sys.addaudithook(audit)
        else:
            audit_shim.install(self._reporter.probe, audit)

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        try:
            reporter = self._reporter
            path = arguments[0]
            if isinstance(path, str) and path.endswith((".pyc", ".py")):
                return
            if reporter.is_suppressing_events or not reporter.probe.settings:
                return
            if isinstance(path, (str, bytes, os.PathLike)):
                reporter.load_protected_files()
                with reporter.suppress_events():
                    self._handlers[event](os.fsdecode(path), *arguments[1:])
        except Exception:
            pass

    def _handle_open(self, raw_path: str, mode: str | None, flags: int) -> None:
        if flags & os.O_ACCMODE == os.O_RDONLY:
            self._handle_read(raw_path)
        elif flags & (os.O_TRUNC | os.O_EXCL):
            self._handle_overwrite(os.path.realpath(raw_path))
        else:
            self._handle_modify(raw_path, how="append" if flags & os.O_APPEND else "modify")

    def _handle_modify(self, raw_path: str, *_: Any, how: str = "modify") -> None:
        path = os.path.realpath(raw_path)
        if self._reporter.is_tracked(path) and os.path.isfile(path):
            reply = self._reporter.call_agent("displace", path=path, how=how)
            self._protector.prepare_write_in_place(path, reply, truncates=False)
        else:
            self._reserve_space(path)

    def _handle_process_start(self, *_: Any) -> None:
        self._reserve_space("")

    def _reserve_space(self, path: str) -> None:
        """Release the backups that exceed the disk budget before a write of unknown size."""
        if self._reporter.is_over_budget and not path.endswith(_TEXT_SUFFIXES):
            self._reporter.call_agent("displace", path=path, how="reserve")

    def _handle_read(self, raw_path: str) -> None:
        for listener in self.read_listeners:
            listener(raw_path)
        reporter = self._reporter
        is_child = reporter.probe.is_child_process  # such as a dataloader worker, which reads data
        is_resuming = (
            not is_child and reporter.protected_files and reporter.trained_steps < WARM_UP_STEPS
        )
        if is_resuming and os.path.islink(raw_path):
            raw_path = os.path.realpath(raw_path)
        is_checkpoint_file = raw_path.endswith(names.TENSOR_SUFFIXES) or (
            is_resuming and names.is_metadata_file(raw_path)
        )
        if is_resuming and is_checkpoint_file and not os.path.exists(raw_path):
            reporter.send("missing", path=os.path.realpath(raw_path))
        if os.path.basename(raw_path) not in reporter.protected_names:
            if is_child or not raw_path.endswith(names.TENSOR_SUFFIXES):
                return
            if not names.has_checkpoint_name(raw_path):
                if reporter.trained_steps or self._remaining_read_count <= 0:
                    return
                self._remaining_read_count -= 1
        path = os.path.realpath(raw_path)
        fingerprint = names.get_fingerprint(path)
        if fingerprint and not _is_caller_copying() and not reporter.find_directory_save(path):
            reporter.track_file(path)
            reporter.send("read", path=path, stamp=fingerprint, **get_call_site())
            reporter.schedule_progress_report()

    def _handle_overwrite(self, path: str) -> None:
        reporter = self._reporter
        if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK)):
            return
        directory_save = reporter.find_directory_save(path)
        contents = None if directory_save else self._infer_contents(path)
        reply: dict[str, Any] = {}
        if directory_save:
            directory_save.files.add(path)
            reporter.track_file(path)
        if contents and os.path.isdir(os.path.dirname(path)):
            save_id, wait_for_reply = reporter.begin_save(path, "stream", contents)
            reply = wait_for_reply()
            put_bounded(reporter.stream_save_ids, path, save_id)
        elif path in reporter.protected_files or (
            (reporter.is_tracked(path) or _may_be_model_file(path)) and os.path.exists(path)
        ):
            reply = reporter.call_agent("displace", path=path, how="truncate")
        elif not directory_save:
            self._reserve_space(path)
        self._protector.prepare_write_in_place(path, reply, truncates=True)

    def _infer_contents(self, path: str) -> Contents | None:
        """Return the probable contents of a new file, or None if it is not a checkpoint."""
        reporter = self._reporter
        stem, suffix = os.path.splitext(path)
        final_path = stem if names.is_temporary("x" + suffix) else path
        is_binary = final_path.endswith(names.TENSOR_SUFFIXES)
        if (
            reporter.buffered_save
            and reporter.buffered_save[0] == reporter.trained_steps
            and is_binary
        ):
            return reporter.buffered_save[1]
        similar_contents = reporter.contents_by_pattern.get(names.get_path_pattern(path))
        if similar_contents is not None:
            return (
                {**similar_contents, "position": [None] * 3} if similar_contents["holds"] else None
            )
        if (
            names.is_metadata_file(final_path)
            and reporter.last_save_step == reporter.trained_steps
            and self._is_beside_recent_checkpoint(path)
        ):
            return _METADATA_CONTENTS
        checkpoint_directory = reporter.probe.settings["checkpoint_dir"]
        is_checkpoint_path = names.has_checkpoint_name(final_path) or (
            checkpoint_directory
            and names.is_within(path, checkpoint_directory)
            and not names.has_data_name(path)
        )
        if is_checkpoint_path and (
            is_binary or (checkpoint_directory and final_path.endswith(".json"))
        ):
            return _OPAQUE_CONTENTS
        return _infer_step_directory_contents(final_path) if is_binary else None

    def _is_beside_recent_checkpoint(self, path: str) -> bool:
        directory = os.path.dirname(path)
        recent_files = self._reporter.list_recent_files(64)
        return any(names.is_within(recent_file, directory) for recent_file in recent_files)

    def _handle_copy(self, source: str, target: Any) -> None:
        reporter = self._reporter
        contents = reporter.known_files.get(os.path.realpath(source))
        if contents and reporter.last_save_step == reporter.trained_steps:
            reporter.buffered_save = (reporter.trained_steps, contents)

    def _handle_remove(self, raw_path: str, directory_descriptor: int | None = None) -> None:
        reporter = self._reporter
        if directory_descriptor in (None, -1):
            path = _resolve_parent(raw_path)
            needs_approval = self._affects_checkpoint(path) or _may_be_model_file(path)
        elif os.path.basename(raw_path) in reporter.protected_names:  # rmtree reported the rest
            path = _resolve_parent(raw_path, directory_descriptor)
            needs_approval = path in reporter.protected_files
        else:
            return
        if needs_approval:
            reporter.call_agent("displace", path=path, how="remove")

    def _handle_rename(
        self,
        raw_path: str,
        raw_target: Any,
        source_descriptor: int = -1,
        target_descriptor: int = -1,
    ) -> None:
        reporter = self._reporter
        source = _resolve_parent(raw_path, source_descriptor)
        target = _resolve_parent(os.fsdecode(raw_target), target_descriptor)
        directory_save = reporter.find_directory_save(target)
        if directory_save and not reporter.find_directory_save(source):
            directory_save.files.add(target)
        if not self._affects_checkpoint(source):
            is_new = os.path.isfile(source) and not (directory_save or os.path.islink(source))
            contents = self._infer_contents(target) if is_new else None
            if contents:
                _, wait_for_reply = reporter.begin_save(target, "stream", contents)
                wait_for_reply()
            elif self._affects_checkpoint(target) or _may_be_model_file(target):
                reporter.call_agent("displace", path=target, how="replace")
            return
        reporter.call_agent("rename", path=source, target=target)
        paths, prefix = [source], source + "/"
        if os.path.isdir(source):
            paths = [
                path
                for path in (*reporter.protected_files, *reporter.known_files)
                if path.startswith(prefix)
            ]
        for path in filter(reporter.is_tracked, paths):
            moved_path = target + path[len(source) :]
            reporter.track_file(moved_path, reporter.known_files.get(path))
            if directory_save:
                directory_save.files.add(moved_path)

    def _affects_checkpoint(self, path: str) -> bool:
        reporter = self._reporter
        if os.path.islink(path) or not os.path.exists(path):
            return False
        if reporter.is_tracked(path) or reporter.find_directory_save(path):
            return True
        is_directory = os.path.isdir(path)
        directory = path if is_directory else os.path.dirname(path)
        if directory in reporter.known_directories or directory in reporter.protected_directories:
            # Rank 0 often removes the files of other ranks too.
            return is_directory or path.endswith(names.TENSOR_SUFFIXES)
        directories = (
            (*reporter.protected_directories, *reporter.known_directories) if is_directory else ()
        )
        return any(other.startswith(path + "/") for other in directories)


def _infer_step_directory_contents(path: str) -> Contents | None:
    """Classify a file such as `checkpoint-10/model.pkl`, whose directory names a step."""
    if not _STEP_DIRECTORY.search(os.path.dirname(path)) or names.has_data_name(path):
        return None
    name = os.path.basename(path).lower()
    if "optim" in name:
        return {**_OPAQUE_CONTENTS, "holds": ["optimizer"]}
    if "model" in name or "weight" in name:
        return _OPAQUE_CONTENTS
    return {**_OPAQUE_CONTENTS, "holds": ["extra"]} if names.is_auxiliary_state(path) else None


def _may_be_model_file(path: str) -> bool:
    """Test the name, since a child process or another rank may have saved the file unobserved."""
    if not names.may_be_model(path) or os.path.islink(path):
        return False
    return os.path.isfile(path) if path.endswith(names.TENSOR_SUFFIXES) else os.path.isdir(path)


def _resolve_parent(path: str, directory_descriptor: int = -1) -> str:
    """Resolve symlinks except in the last component, which a remove or rename does not follow."""
    if directory_descriptor >= 0:
        path = os.path.join(f"/proc/self/fd/{directory_descriptor}", path)
    directory, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))


def _is_caller_copying() -> bool:
    frame = sys._getframe()
    while frame.f_back and is_probe_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in _COPYING_MODULES
