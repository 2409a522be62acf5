"""Records the imports of a running rank that give the same result if run before the script.

A step is one import of a library, including its transitive imports. The list ends at the first step
that depends on a change by the script, unless that change can be replayed exactly.
"""

from __future__ import annotations

import _thread
import opcode
import os
import sys
from typing import Any, Callable

from .. import frames, torch_internals
from ..rank import Probe
from ..wire import Message
from . import sources, state

# Older torch generates this module in a new temporary directory in each process, and imports it.
_TORCH_GENERATED_MODULE = "_remote_module_non_scriptable"


class _ImportStep:
    def __init__(self, name: str, depth: int) -> None:
        self.name, self.depth = name, depth
        self.state = state.read_all_values()
        self.env = dict(os.environ)
        self.first_path_entry = sys.path[:1]
        self.runtime_status = _get_runtime_status()
        self.private_bytes = state.get_private_bytes()
        self.imported_names = [name]
        self.variables_read: set[str] = set()
        self.stop_tracking: Callable[[], None] = lambda: None


def _get_runtime_status() -> tuple[bool, bool]:
    return torch_internals.has_cuda_context(), torch_internals.has_process_group()


def _get_top_level_name(name: str) -> str:
    return name.partition(".")[0]


def _is_imported_by_user_code() -> bool:
    """Return whether user code requested this import, and not a library function that it called."""
    is_direct = True
    for frame in frames.get_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if frames.is_user_file(path):
            return is_direct or opcode.opname[frame.f_code.co_code[frame.f_lasti]][:7] == "IMPORT_"
        is_direct &= "-packages/" not in path or frames.is_probe_file(path)
    return False


class ImportRecorder:
    def __init__(self, probe: Probe, own_package: str | None) -> None:
        self._probe = probe
        self._is_user_package: dict[str, bool] = {own_package: True} if own_package else {}
        self._depth = 0
        self._step: _ImportStep | None = None

        # The state after the last step. Any difference at the next step was caused by the script.
        self._state = state.read_all_values()
        self._env = dict(os.environ)
        self._path = sys.path[:]
        self._attributes = state.PackageAttributes()
        self._has_extended_path = False
        self._script_changed_keys: set[str] = set()
        self._script_variables: dict[str, str | None] = {}

        self._steps: list[Message] = []
        self._main_script: Message = {}
        self._private_bytes = state.get_private_bytes()
        self._user_files: dict[str, list[int] | None] = {}
        self._user_directories: set[str] = set()
        self._library_files: list[str] = []
        self._top_level_names: set[str] = set()
        self._stop_reason: str | None = None

        probe.import_hook.on_begin, probe.import_hook.on_end = (
            self._handle_import_begin,
            self._handle_import_end,
        )
        probe.register_handler("imports", self._send_plan)

    def _send_plan(self, request: Message) -> None:
        version = len(self._steps) + bool(self._stop_reason)
        if version == request["known"]:
            return
        self._probe.send(
            "imports",
            plan={
                "version": version,
                "steps": self._steps[:],
                "main": self._main_script,
                "bytes": self._private_bytes,
                "user_files": self._user_files.copy(),
                "user_folders": list(self._user_directories),
                "library_files": self._library_files[:],
                "top_names": list(self._top_level_names),
                "stopped": self._stop_reason,
            },
        )

    def _stop_recording(self, reason: str) -> None:
        self._stop_reason = reason
        self._probe.import_hook.on_begin = self._probe.import_hook.on_end = None

    def _handle_import_begin(self, name: str) -> None:
        if _thread.get_ident() != self._probe.main_thread_id:
            return
        self._depth += 1
        if self._step is None:
            self._run_check(name, lambda: self._begin_step(name))
        elif name != _TORCH_GENERATED_MODULE:
            self._step.imported_names.append(name)

    def _handle_import_end(self, name: str, succeeded: bool) -> None:
        if _thread.get_ident() != self._probe.main_thread_id:
            return
        step, depth = self._step, self._depth
        self._depth -= 1
        if step is None:
            self._record_user_file(
                frames.get_module_file(name)
                if self._is_user_package.get(_get_top_level_name(name))
                else None
            )
        elif step.depth == depth:
            self._step = None
            step.stop_tracking()
            if succeeded:  # the effects of a failed import are attributed to the script
                self._run_check(name, lambda: self._finish_step(step))

    def _run_check(self, name: str, check: Any) -> None:
        """Stop recording if `check` raises, or returns a reason not to preload `name`."""
        try:
            with self._probe.import_hook.suspend_observers():
                reason = check()
        except Exception as error:
            reason = f"it could not be examined ({error!r})"
        if reason:
            self._stop_recording(f"{name}, as {reason}")

    def _is_user_module(self, name: str) -> bool:
        top_level_name = _get_top_level_name(name)
        if top_level_name not in self._is_user_package:
            self._is_user_package[top_level_name] = top_level_name == _get_top_level_name(
                __name__
            ) or sources.is_user_package(top_level_name)
        return self._is_user_package[top_level_name]

    def _record_user_file(self, path: str | None) -> None:
        if path and not frames.is_probe_file(path):
            path = os.path.join(self._probe.cwd, path)
            if path not in self._user_files:
                self._user_files[path] = sources.get_stat_fingerprint(path)

    def _begin_step(self, name: str) -> str | None:
        if self._is_user_module(name):
            return None
        for path, _, _ in sources.get_user_stack(self._probe.cwd):
            self._record_user_file(path)
        self._record_user_file(frames.get_module_file("__main__"))
        step = _ImportStep(name, self._depth)
        changed_keys = {key for key, value in step.state.items() if value != self._state[key]}
        for key in changed_keys & set(state.INPUT_READERS):
            return f"the script had changed {key}"
        if sources.get_library_paths(sys.path) != sources.get_library_paths(self._path):
            return "the script had changed the libraries on sys.path"
        for package in state.get_patchable_packages(name):
            attribute = self._attributes.find_change(package)
            if attribute:
                return f"the script had changed {package}.{attribute}"
        # Python itself adds the script's directory, before the first step.
        self._has_extended_path |= len(sys.path) > len(self._path) + (not self._steps)
        self._script_changed_keys |= changed_keys
        self._script_variables.update(state.diff_variables(self._env, step.env))
        if self._script_variables:
            step.stop_tracking = state.track_variable_reads(step.variables_read)
        self._step = step
        return None

    def _finish_step(self, step: _ImportStep) -> str | None:
        current_state, env = state.read_all_values(), dict(os.environ)
        files = [path for path in map(frames.get_module_file, step.imported_names) if path]
        for name in step.imported_names:
            if (
                name in sys.modules
                and self._is_user_module(name)
                and _get_top_level_name(name) != _get_top_level_name(__name__)
            ):
                return f"it imports {name}, which is user code"
        if _get_runtime_status() != step.runtime_status:
            return "it starts CUDA or a process group"
        if (
            sys.path[:1] != step.first_path_entry
            or os.getcwd() != step.state[state.WORKING_DIRECTORY]
        ):
            return "it changes the start of sys.path or the working directory"
        for key in self._script_changed_keys:
            if current_state[key] != step.state[key]:
                return f"both it and the script change {key}"
        for name in set(state.diff_variables(step.env, env)) & set(self._script_variables):
            return f"both it and the script set {name}"
        replayed_variables = self._get_constant_variables()
        computed_names = sorted(set(self._script_variables) - set(replayed_variables))
        for name in step.variables_read.intersection(computed_names):
            return f"it reads {name}, which the script computes"

        self._state, self._env, self._path = current_state, env, sys.path[:]
        self._attributes.capture(state.get_patchable_packages(step.name))
        if not self._main_script.get("file"):
            self._main_script = {"file": frames.get_module_file("__main__"), "argv": sys.argv[0]}
            self._main_script["folder"] = sys.path[0]
        self._private_bytes += max(state.get_private_bytes() - step.private_bytes, 0)
        self._library_files += files
        self._top_level_names.update(map(_get_top_level_name, step.imported_names))
        self._user_directories.update(
            os.path.abspath(entry) for entry in sys.path if frames.is_user_file(f"{entry}/")
        )
        self._steps.append(
            {
                "module": step.name,
                "env": replayed_variables,
                "must_keep": sorted(self._script_changed_keys),
                "must_not_read": computed_names,
                "has_extended_path": self._has_extended_path,
                "is_explicit": any("-packages/" in path for path in files)
                and _is_imported_by_user_code(),
                "stack": sources.get_user_stack(self._probe.cwd),
                "user_file_count": len(self._user_files),
            }
        )
        return None

    def _get_constant_variables(self) -> dict[str, str | None]:
        return {
            name: value
            for name, value in self._script_variables.items()
            if any(
                (name, value) in sources.find_constant_variables(path) for path in self._user_files
            )
        }
