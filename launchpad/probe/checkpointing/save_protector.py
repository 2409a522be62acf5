"""Protects the previous contents of a file during a save, transparently to the script.

A save by path is staged in the backup store and renamed, unless a hard link or an open descriptor
would keep the old inode. Every other save is written in place, after a backup.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import os
import time
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from ..wire import Message
from . import atomic, file_references, names, undo_log
from .contents import Contents
from .patching import Call, Interceptor, get_local_path
from .save_reporter import PendingReply, SaveId, SaveReporter, put_bounded


class _FileSave(NamedTuple):
    call: Call
    parameter: str  # the parameter of `call` that holds the script's original path
    path: str
    replaces: bool
    is_data: bool
    wait_for_reply: PendingReply


class SaveProtector:
    def __init__(self, reporter: SaveReporter) -> None:
        self._reporter = reporter
        self._probe = reporter.probe
        self._library_saves: list[tuple[int, str]] = []  # in progress, by thread and path
        self._last_stream: Callable[[], Any] = lambda: None
        self._reported_roots: dict[str, None] = {}
        self._unstageable_directories: dict[str, None] = {}

    def intercept_file_save(
        self,
        call: Call,
        saved_object: Any,
        parameter: str,
        *,
        framework: str = "",
        replaces: bool = False,
    ) -> Interceptor:
        """Intercept a save by path. With `replaces`, the writer creates a new inode itself."""
        reporter = self._reporter
        original_path = get_local_path(call[parameter]) if self._probe.settings else None
        if original_path is None or names.STAGING_PREFIX in original_path:
            return
        directory, name = os.path.split(original_path)
        path = os.path.join(os.path.realpath(directory), name)
        is_symlink = os.path.islink(path)
        target = os.path.realpath(path) if is_symlink else path
        if not atomic.is_writable_regular_file(original_path, target):
            return
        path = path if replaces else target
        if (_thread.get_ident(), path) in self._library_saves:
            return  # a library's writer passed the path on to torch.save
        with reporter.suppress_events(), self._track_library_save(path if parameter != "f" else ""):
            directory_save = reporter.find_directory_save(path)
            contents = {} if directory_save else reporter.classify_save(saved_object, path)
            is_data = not (directory_save or contents["holds"])
            if is_data and self._probe.is_child_process and not reporter.is_tracked(path):
                return  # such as a dataloader worker's cache
            is_protected = self._probe.settings["atomic"] and not (replaces and is_symlink)
            # Fast path: the file is staged while the launcher makes its backup.
            is_fast_path = is_protected and file_references.is_unshared(path)
            save_id, wait_for_reply = self._report_save_start(path, contents, framework)
            if is_protected:
                save = _FileSave(call, parameter, path, replaces, is_data, wait_for_reply)
                error = yield from self._write_protected(
                    save, is_fast_path and atomic.has_space_for_copy(path)
                )
            else:
                wait_for_reply()
                error = yield
            if save_id is not None:
                reporter.send(
                    "end",
                    save=save_id,
                    files=names.get_fingerprints([path]),
                    succeeded=error is None,
                )

    @contextlib.contextmanager
    def _track_library_save(self, path: str) -> Iterator[None]:
        key = (_thread.get_ident(), path)
        self._library_saves.append(key)
        try:
            yield
        finally:
            self._library_saves.remove(key)

    def _report_save_start(
        self, path: str, contents: Contents, framework: str
    ) -> tuple[SaveId | None, PendingReply]:
        reporter = self._reporter
        if contents.get("holds"):
            return reporter.begin_save(path, "file", contents, framework=framework)
        directory_save = reporter.find_directory_save(path)
        if directory_save:
            directory_save.files.add(path)
            reporter.track_file(path)
        if reporter.is_tracked(path) and os.path.exists(path):
            return None, reporter.send_request("displace", path=path, how="truncate")
        return None, dict

    def _write_protected(self, save: _FileSave, is_fast_path: bool) -> Any:
        """Run the writer, and retry if launchpad's own files made it fail. Return its error."""
        path, store = save.path, self._probe.settings["store"]
        staged = self._create_staged_file(save, store) if is_fast_path else None
        failure: BaseException | None = None
        if staged is None:
            links = save.wait_for_reply().get("links", ())
            # On another file system, only a backup's directory is used, since it already exists.
            roots = [store, *(os.path.dirname(os.path.dirname(link)) for link in links)]
            for root in () if self._has_other_references(path, save.wait_for_reply()) else roots:
                staged = staged or self._create_staged_file(save, root)
            if (staged or links) and not atomic.has_space_for_copy(path):
                staged, failure = None, atomic.make_disk_full_error()
        if staged:
            error, failure = yield from self._write_staged(save, staged)
            if failure is None:
                return error
        if not atomic.is_disk_full_error(failure):
            if getattr(failure, "errno", None) == errno.EXDEV:  # a project quota forbids renames
                put_bounded(self._unstageable_directories, os.path.dirname(path), None)
            self.prepare_write_in_place(path, save.wait_for_reply(), truncates=True)
            failure = yield from self._write_in_place(save)
            if not atomic.is_disk_full_error(failure):
                return failure
        self._release_backups(path, failure)
        return (yield)

    def _create_staged_file(self, save: _FileSave, root: str) -> atomic.StagedFile | None:
        """Return None if a file staged below `root` would differ from one created at the target."""
        directory, settings = os.path.dirname(save.path), self._probe.settings
        try:
            if not os.path.isdir(root):
                os.makedirs(root, 0o700, exist_ok=True)
            if directory in self._unstageable_directories or not atomic.can_stage(root, directory):
                return None
        except OSError:
            return None
        if root not in self._reported_roots:  # for the cleanup after a kill
            put_bounded(self._reported_roots, root, None)
            self._reporter.send("staging", folder=root)
        owner = f"{settings['token']}-{self._probe.rank}-{os.getpid()}"
        return atomic.StagedFile(
            os.path.join(root, names.STAGING_PREFIX + owner),
            os.fspath(save.call[save.parameter]),
            save.path,
            keeps_directory=root == settings["store"] and not self._probe.is_child_process,
        )

    def _write_staged(self, save: _FileSave, staged: atomic.StagedFile) -> Any:
        """Return the writer's error, and the staging error that prevented the replacement."""
        original_path = save.call[save.parameter]
        try:
            save.call[save.parameter] = staged.prepare()
            error = yield
            save.wait_for_reply()
            if error is None:
                staged.commit(keep_access=not save.replaces)
            elif atomic.is_disk_full_error(error) or not staged.has_directory():
                return None, error
            return error, None
        except Exception as failure:
            return None, failure
        finally:
            save.call[save.parameter] = original_path
            staged.discard()

    def _write_in_place(self, save: _FileSave) -> Any:
        record_id = f"{self._probe.rank}-{os.getpid()}-{time.time_ns()}"
        store = self._probe.settings["store"]
        record = undo_log.add_record(store, record_id, save.path) if save.is_data else None
        error = yield
        if record and (error is None or atomic.is_disk_full_error(error)):
            undo_log.remove_record(record)
        return error

    def prepare_write_in_place(self, path: str, reply: Message, *, truncates: bool) -> None:
        """Detach `path` from the backups that are hard links to it, which `reply` lists."""
        links = reply.get("links")
        if not links:
            return
        if truncates and not self._has_other_references(path, reply):
            with contextlib.suppress(OSError):
                atomic.replace_with_empty_file(path, os.path.dirname(links[0]))
                return
        try:
            if not atomic.has_space_for_copy(path):
                raise atomic.make_disk_full_error()
            for link in links:
                atomic.copy_file(link, link)
        except OSError as error:
            self._release_backups(path, error)

    def _has_other_references(self, path: str, reply: Message) -> bool:
        return file_references.has_other_references(
            path, len(reply.get("links", ())), self._probe.agent_pid
        )

    def _release_backups(self, path: str, failure: BaseException | None) -> None:
        import traceback

        is_disk_full = atomic.is_disk_full_error(failure)
        reason = "no room" if is_disk_full else getattr(failure, "strerror", None)
        # The traceback keeps a failed writer open. It would hold the space of its partial file,
        # and flush stale bytes into the repeated save when it is finally destroyed.
        while failure is not None:
            traceback.clear_frames(failure.__traceback__)
            failure = failure.__context__
        self._reporter.call_agent("in-place", path=path, reason=reason, out_of_room=is_disk_full)

    def intercept_stream_save(self, saved_object: Any, stream: Any) -> Interceptor:
        """Intercept a save to memory, or to a file object that the script opened."""
        reporter = self._reporter
        is_pickling_a_tensor = type(saved_object).__name__.endswith("Storage")
        if reporter.is_suppressing_events or is_pickling_a_tensor or not self._probe.settings:
            return
        name = get_local_path(getattr(stream, "name", None))
        path = os.path.realpath(name) if name and os.path.isfile(name) else ""
        if reporter.find_directory_save(path) or (reporter.directory_saves and not path):
            return
        contents = reporter.classify_save(saved_object, path)
        save_id = reporter.stream_save_ids.pop(path, None)
        if not path:
            reporter.buffered_save = (
                (reporter.trained_steps, contents) if contents["holds"] else None
            )
            return
        if save_id is None and contents["holds"]:
            with reporter.suppress_events():
                save_id, wait_for_reply = reporter.begin_save(path, "stream", contents, opened=True)
                self.prepare_write_in_place(path, wait_for_reply(), truncates=False)
        if save_id is None:
            return
        reporter.send("contents", save=save_id, **contents)
        reporter.track_file(path, contents)
        offset = stream.tell()
        error = yield
        if atomic.is_disk_full_error(error) and self._probe.settings["atomic"]:
            self._release_backups(path, error)
            stream.seek(offset)
            stream.truncate()
            error = yield
        if error is None:
            stream.flush()
        # After an error, torch still closes the zip, which then appears complete.
        with reporter.suppress_events():
            reporter.send(
                "end", save=save_id, files=names.get_fingerprints([path]), succeeded=error is None
            )
            if error is None and self._may_be_reused(stream, path):
                reply = reporter.call_agent("displace", path=path, how="modify")
                self.prepare_write_in_place(path, reply, truncates=False)

    def _may_be_reused(self, stream: Any, path: str) -> bool:
        """Return whether to back up after a save: no hook sees an open file's truncation."""
        is_repeated = self._last_stream() is stream
        with contextlib.suppress(TypeError):
            self._last_stream = weakref.ref(stream)
        is_for_update = "+" in str(getattr(stream, "mode", "")) and not names.is_temporary(path)
        return is_repeated or is_for_update
