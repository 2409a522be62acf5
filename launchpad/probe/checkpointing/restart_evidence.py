"""Reports whether a restarted script loads state and passes the location of the last failure.

The leader uses these reports to verify an exit code of 0.
"""

from __future__ import annotations

import os
import stat
from typing import Any

from .file_event_handler import FileEventHandler
from .patching import Call, Interceptor, wrap_function
from .save_reporter import SaveReporter

_CAPABILITY = "restart-verification"
_MAX_REPORTED_LOADS = 16


def install(reporter: SaveReporter, event_handler: FileEventHandler) -> None:
    def start_requested_detectors() -> None:
        request = reporter.probe.settings.get("restart_evidence") or {}
        if request.get("stack"):
            _trace_failure_location(reporter, request)
        if request.get("written_between"):
            _detect_state_load(reporter, event_handler, *request["written_between"])

    reporter.probe.on_settings(start_requested_detectors)


def _trace_failure_location(reporter: SaveReporter, request: dict[str, Any]) -> None:
    from ..line_tracer import LineTracer

    probe, stack, is_exception = reporter.probe, request["stack"], request["is_exception"]
    tracer = LineTracer(stack, is_exception, probe.cwd, lambda: reporter.send("location-passed"))

    def stop_after_first_step() -> None:
        if reporter.trained_steps > 0:
            tracer.stop()
        else:  # torch.distributed.checkpoint takes a step to create an optimizer's state
            probe.on_next_step(stop_after_first_step)

    if not request["traces_training"]:
        probe.on_next_step(stop_after_first_step)
    tracer.start()


def _detect_state_load(
    reporter: SaveReporter, event_handler: FileEventHandler, start_time: float, end_time: float
) -> None:
    """Detect a resume from a remote store, or from a format that launchpad does not track."""
    reported_paths: set[str] = set()  # "" is a `load_state_dict` call

    def report_load(path: str) -> None:
        if path not in reported_paths and len(reported_paths) < _MAX_REPORTED_LOADS:
            reported_paths.add(path)
            reporter.send("state-loaded", path=path)

    def handle_read(path: str) -> None:
        if reporter.trained_steps or len(reported_paths) >= _MAX_REPORTED_LOADS:
            # Not `remove`: the caller is iterating over the list.
            event_handler.read_listeners = [
                listener for listener in event_handler.read_listeners if listener is not handle_read
            ]
        elif _was_written_between(path, start_time, end_time):
            report_load(os.path.realpath(path))

    def intercept_load_state_dict(_: Call) -> Interceptor:
        if not reporter.trained_steps:
            report_load("")
        yield

    def wrap_load_state_dict(module: Any) -> None:
        wrap_function(module.Module, "load_state_dict", intercept_load_state_dict)

    event_handler.read_listeners.append(handle_read)
    reporter.probe.after_import("torch.nn.modules.module", wrap_load_state_dict, _CAPABILITY)


def _was_written_between(path: str, start_time: float, end_time: float) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_pseudo_file = path.startswith(("/proc/", "/sys/"))
    is_data = stat.S_ISREG(status.st_mode) and status.st_size > 0 and not is_pseudo_file
    return is_data and start_time <= status.st_mtime <= end_time
