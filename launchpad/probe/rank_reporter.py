"""Reports a rank's progress samples, stacks, collectives and uncaught exception to the agent."""

from __future__ import annotations

import contextlib
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any, Iterator

from . import frames, gloo_workers, teardown, torch_internals
from .capabilities import describe_error
from .exception_details import collect_exception_details
from .rank import Probe
from .wire import Message

_ENTRY_POINTS = ("<module>", "_run_module_as_main")
_MAX_TEXT_LENGTH = 64 * 1024
_MAX_AUDIT_ENTRIES = 256


class RankReporter:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._has_script_started = False
        self._has_sent_exception = self._has_sent_audit = False
        probe.register_handler("sample", self._send_sample)
        probe.register_handler("stacks", self._send_stacks)
        probe.register_handler("collectives", self._send_collectives)
        probe.after_import("torch", torch_internals.enable_flight_recorder, "flight-recorder")
        probe.after_import(
            "torch.optim.optimizer",
            lambda module: torch_internals.count_optimizer_steps(module, probe.count_step),
            "step-counting",
        )
        if not probe.observe_only:
            probe.after_import(
                "torch.distributed.distributed_c10d",
                gloo_workers.patch_destroy_process_group,
                "gloo-shutdown",
            )

    def _get_main_stack(self) -> list[FrameType]:
        return frames.get_stack(sys._current_frames().get(self._probe.main_thread_id))

    def _send_sample(self, _: Message) -> None:
        stack = self._get_main_stack()
        is_in_script = bool(stack) and stack[-1].f_code.co_name in _ENTRY_POINTS
        self._has_script_started |= is_in_script or self._probe.step_count > 0
        if not is_in_script:
            self._send_uncaught_exception()
        counters: Message = {}
        with self._report_recorder_errors():
            counters = torch_internals.get_collective_counters()
            counters["timeout_s"] = torch_internals.get_shortest_timeout_s()
            self._check_recorder()
        user_frame = next((f for f in stack if frames.is_user_file(f.f_code.co_filename)), None)
        self._probe.send(
            "sample",
            exiting=self._has_script_started and not is_in_script,
            where=user_frame and user_frame.f_code.co_name,
            place=user_frame
            and frames.format_location(
                user_frame.f_code.co_filename, user_frame.f_lineno, self._probe.cwd
            ),
            on_gpu=torch_internals.has_cuda_context(),
            **counters,
        )
        if self._probe.step_count > 1 and not self._has_sent_audit:
            self._send_audit()

    @contextlib.contextmanager
    def _report_recorder_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"reading it failed with {describe_error(error)}"
            self._probe.report_lost_capability("flight-recorder", reason)

    def _check_recorder(self) -> None:
        for name in torch_internals.find_unrecorded_backends():
            reason = (
                f"the backend {name} has run collectives but recorded none; check that "
                "TORCH_FR_BUFFER_SIZE is not 0, and that torch is at least 2.8 (2.2 for NCCL)"
            )
            self._probe.report_lost_capability("flight-recorder", reason)

    def _send_stacks(self, _: Message) -> None:
        top_frames = sys._current_frames()
        ordered_frames = [top_frames.pop(self._probe.main_thread_id, None), *top_frames.values()]
        threads = [
            [(f.f_code.co_name, f.f_code.co_filename, f.f_lineno) for f in frames.get_stack(frame)]
            for frame in ordered_frames
        ]
        self._probe.send("stacks", threads=threads)

    def _send_collectives(self, _: Message) -> None:
        groups, entries = [], []
        with self._report_recorder_errors():
            groups, entries = (
                torch_internals.list_process_groups(),
                torch_internals.read_recorder_entries(),
            )
        self._probe.send("collectives", groups=groups, entries=entries)

    def _send_audit(self) -> None:
        """Send the recent collectives, which would reveal a mismatch that did not hang."""
        with self._report_recorder_errors():
            if not torch_internals.can_dump_block():
                self._has_sent_audit = True
                entries = torch_internals.read_recorder_entries()
                entries.sort(key=lambda entry: entry.get("time_created_ns", 0))
                self._probe.send("audit", entries=entries[-_MAX_AUDIT_ENTRIES:])

    def handle_exit(self) -> None:
        with contextlib.suppress(Exception):
            self._probe.stop_handlers()
            self._probe.send("retired")
            self._send_uncaught_exception()
            if not (self._has_sent_exception or self._probe.is_child_process):
                self._send_audit()
            if self._has_sent_exception and not (
                self._probe.observe_only or self._probe.is_rank_detector
            ):
                teardown.run_fast_teardown()
            else:
                teardown.unfreeze_libraries()
                gloo_workers.wait_until_idle()
        self._probe.send("exiting")

    def _send_uncaught_exception(self) -> None:
        # Python sets `sys.last_value` regardless of `sys.excepthook`, which the script may replace.
        error: Any = getattr(sys, "last_value", None)
        trace: Any = getattr(sys, "last_traceback", None)
        if error is not None and (trace is None or trace.tb_frame.f_code.co_name in _ENTRY_POINTS):
            self.send_exception(error, trace)

    def send_exception(self, error: BaseException, trace: TracebackType | None = None) -> None:
        if self._has_sent_exception or self._probe.is_child_process:
            return
        trace = trace or error.__traceback__
        self._has_sent_exception = True
        details: Message = {}
        with contextlib.suppress(Exception):
            details = collect_exception_details(error)
        locations = [
            frames.format_location(frame.f_code.co_filename, line, self._probe.cwd)
            for frame, line in traceback.walk_tb(trace)
            if frames.is_user_file(frame.f_code.co_filename)
        ]
        parts = traceback.format_exception(type(error), error, trace)
        self._probe.send(
            "raised",
            type=type(error).__name__,
            message=str(error)[:_MAX_TEXT_LENGTH],
            traceback="".join(part for part in parts if not _is_probe_frame(part))[
                -_MAX_TEXT_LENGTH:
            ],
            place=locations[-1] if locations else None,
            places=locations[-64:],
            details=details,
        )


def _is_probe_frame(traceback_part: str) -> bool:
    return frames.is_probe_file(traceback_part.partition('  File "')[2])
