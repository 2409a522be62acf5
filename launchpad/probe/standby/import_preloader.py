"""Runs in a standby rank: preloads the imports that the agent sends, until the `go` message."""

from __future__ import annotations

import _thread
import contextlib
import importlib
import os
import socket
import sys
from typing import Any, Callable, Iterator, NoReturn

from .. import teardown, torch_internals
from ..capabilities import describe_error
from ..rank import Probe
from ..wire import Channel, Message
from . import sources, state
from .deferred_side_effects import DeferredSideEffects
from .dependencies import ImportDependencies, observe_opened_files
from .import_verifier import ImportVerifier
from .script_analysis import ScriptAnalysis

# With this, `torch.cuda.is_available()` does not start the driver.
_NVML_CHECK_ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# Scripts set these in the branch for other launchers, which does not run under torchrun.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class ImportPreloader:
    def __init__(self, probe: Probe, channel: Channel, launch_env: dict[str, str]) -> None:
        self.preloaded_count = 0
        self._probe, self._channel, self._launch_env = probe, channel, launch_env
        self._plan: Message = {"steps": []}
        self._effects = DeferredSideEffects()
        self._imports: list[ImportDependencies] = []
        self._unverifiable_changes: set[str] = set()
        self._undo_callbacks: list[Callable[[], None]] = []

    def wait_for_start(self) -> list[Message]:
        """Preload imports until the `go` message arrives. Return it and the messages after it."""
        while True:
            messages = self._receive_messages(
                block=self.preloaded_count >= len(self._plan["steps"])
            )
            for index, message in enumerate(messages):
                if message["kind"] == "go":
                    self._handle_start(message)
                    return messages[index:]
                if message["kind"] == "warm":
                    self._plan = message
            if self.preloaded_count < len(self._plan["steps"]):
                try:
                    self._preload_next_module()
                except Exception as error:  # must not propagate, or the script would start early
                    self._reject_import(f"it could not be examined ({describe_error(error)})")

    def _receive_messages(self, block: bool) -> list[Message]:
        try:
            if not block:
                self._channel.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return self._channel.receive()
        except BlockingIOError:
            return []
        except BaseException:  # the script must not run without the `go` message
            os._exit(1)

    def _preload_next_module(self) -> None:
        if not self.preloaded_count:
            self._probe.after_import("torch._C", self._forbid_cuda, "standby-imports")
            observe_opened_files()
            main_file = self._plan["main"]["file"]  # None until `python -m` has found its module
            self._script_directory = os.path.abspath(os.path.dirname(main_file or ""))
            self._analysis = ScriptAnalysis(
                self._script_directory, self._plan["user_files"], self._plan.get("originals")
            )
        step = self._plan["steps"][self.preloaded_count]
        dependencies = ImportDependencies(step)
        # The recorded import did not modify these after the script had set them, but it may
        # initialize them when they are unset.
        protected_values = {key: state.SHARED_READERS[key]() for key in step["must_keep"]}
        try:
            with self._emulate_script_context({**_NVML_CHECK_ENV, **step["env"]}):  # noqa: SIM117
                with self._effects.record_import(step["module"]):
                    with dependencies.observe(self._probe.import_hook):
                        importlib.import_module(step["module"])
        except BaseException as error:
            self._reject_import(f"it raised {type(error).__name__}")
        for key, value in protected_values.items():
            if state.SHARED_READERS[key]() != value:
                self._reject_import(f"both it and the script change {key}")
        reason = self._find_rejection_reason(dependencies)
        if reason:
            self._reject_import(reason)
        self._imports.append(dependencies)
        if torch_internals.is_cuda_driver_initialized():
            self._reject_import("it starts CUDA")
        self.preloaded_count += 1
        if self.preloaded_count == len(self._plan["steps"]):
            with contextlib.suppress(Exception):
                teardown.freeze_libraries()
            self._probe.send("warmed", count=self.preloaded_count)

    def _find_rejection_reason(self, dependencies: ImportDependencies) -> str | None:
        step, analysis = dependencies.step, self._analysis
        for name in step["must_not_read"]:
            library = dependencies.find_native_reader(name)
            if library:
                return f"{library} may read {name}, which the script computes"
        path = dependencies.find_project_file({self._probe.cwd, self._script_directory})
        if path:
            return f"it opens {path}"

        known_changes = set(analysis.possible_changes)
        analysis.advance(self._plan["user_files"][: step["user_file_count"]], step["stack"])
        for name in analysis.tested_modules:
            if name.partition(".")[0] in dependencies.package_names and name in sys.modules:
                return f"the script tests whether {name} is in sys.modules"
        # A change is verifiable if the script can still be re-executed when it is detected.
        dependencies.is_repeatable = analysis.is_repeatable
        if not (
            analysis.is_repeatable and self._effects.is_import_observable(self.preloaded_count)
        ):
            self._unverifiable_changes |= analysis.possible_changes - known_changes
        unseen_changes = analysis.possible_changes - _get_recorded_changes(step)
        for name in filter(None, map(state.parse_variable_key, unseen_changes)):
            dependencies.find_native_reader(name)  # cached now, instead of during the restart
        key = dependencies.find_conflict(unseen_changes & self._unverifiable_changes)
        return key and f"it depends on {key}, which the script may change in a later attempt"

    def _forbid_cuda(self, _: object) -> None:
        if "go" not in self._plan:
            self._undo_callbacks.append(
                torch_internals.forbid_cuda(lambda: self._reject_import("it starts CUDA"))
            )

    @contextlib.contextmanager
    def _emulate_script_context(self, variables: dict[str, str | None]) -> Iterator[None]:
        """Set the script's name and directory, which Python sets later but some libraries read."""
        main: Any = sys.modules["__main__"]
        script = self._plan["main"]
        saved_variables = {name: os.environ.get(name) for name in variables}
        program, sys.argv[0] = sys.argv[0], script["argv"]
        sys.path.insert(0, script["folder"])
        main.__file__ = script["file"]
        state.apply_variables(variables)
        yield
        state.apply_variables(saved_variables)
        del main.__file__
        sys.path.remove(script["folder"])
        sys.argv[0] = program

    def _reject_import(self, reason: str) -> NoReturn:
        """Report the import and re-execute for a shorter plan: an import cannot be undone."""
        module = self._plan["steps"][self.preloaded_count]["module"]
        self._probe.send("warm-failed", count=self.preloaded_count, reason=f"{module}, as {reason}")
        self._reexec_process(self._plan["command"], {})

    def _reexec_process(self, command: list[str], env: dict[str, str]) -> NoReturn:
        try:
            os.chdir(self._probe.cwd)
            os.execvpe(command[0], command, {**self._launch_env, **env})
        finally:
            os._exit(1)

    def _handle_start(self, start_message: Message) -> None:
        self._plan["go"] = start_message
        if not self.preloaded_count:
            return
        if start_message["cold"]:
            self._reexec_process(start_message["command"], start_message["env"])
        for undo in self._undo_callbacks:
            undo()
        # The user may have added files since the finder listed the directory.
        sys.path_importer_cache.pop(self._plan["main"]["folder"] or self._probe.cwd, None)
        self._verifier = ImportVerifier(self._imports, self._plan, _NVML_CHECK_ENV)
        self._effects.revert_variables()
        self._probe.on_next_step(self._effects.apply_pending)

    def start_verifying(self) -> None:
        """Install the verification. Call it immediately before the script starts."""
        if self.preloaded_count:
            self._verifier.capture_state()
            # Check the attempt's arguments and variables.
            self._verify_import(0, has_script_started=False)
            self._effects.install_import_traps(self._verify_import)

    def _verify_import(self, index: int, has_script_started: bool = True) -> None:
        """Re-execute or exit if import `index` is invalid, as a library cannot be reloaded."""
        probe, dependencies, start_message = self._probe, self._imports[index], self._plan["go"]
        if probe.is_child_process or _thread.get_ident() != probe.main_thread_id:
            return
        is_repeatable = not has_script_started or (
            dependencies.is_repeatable
            and dependencies.step["stack"] == sources.get_user_stack(probe.cwd)
        )
        reason = self._verifier.find_conflict(index, is_repeatable, has_script_started)
        if reason is None:
            return
        probe.send("imports", plan={"invalid": reason})
        if is_repeatable:
            self._reexec_process(start_message["command"], start_message["env"])
        # This line is the signature of the cause `stale-standby`, whose restart is cold and does
        # not count against the restart limit.
        os.write(2, f"launchpad: a preloaded import is invalid: {reason}\n".encode())
        os._exit(1)


def _get_recorded_changes(step: Message) -> set[str]:
    """Return the changes against which `ImportRecorder` has already checked the step."""
    names = (*step["must_not_read"], *_LAUNCHER_VARIABLES)
    keys = {*map(state.format_variable_key, names), *step["must_keep"]}
    if step["must_not_read"]:
        keys.add(state.ANY_VARIABLE)
    if step["has_extended_path"]:
        keys.add(state.SEARCH_PATH)
    return keys
