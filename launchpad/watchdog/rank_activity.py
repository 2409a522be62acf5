"""Classifies what one rank is doing by comparing two consecutive inspections of it."""

import re
from dataclasses import dataclass
from typing import Literal

from launchpad.probe.frames import is_user_file
from launchpad.watchdog.observations import Collective, Frame, RankInspection, Stack

CallKind = Literal["collective", "p2p", "setup", "backward", "wait", "dataloader", "debugger"]

_IDLE_CPU_SHARE = 0.04
_CPU_TOLERANCE_S = 0.03  # the kernel counts in ticks of 10 ms, for each thread
_IDLE_IO_BYTES_PER_S = 4096

_DEBUGGERS = re.compile(r"/(?:pdb|ipdb/__main__|pudb/debugger|remote_pdb|code)\.py$")
_DEBUGGER_FUNCTIONS = {"interaction", "interact", "do_wait_suspend", "_do_wait_suspend", "mainloop"}
_C10D = ("/distributed/distributed_c10d.py", "/distributed/utils.py", "/parallel/distributed.py")
_P2P = {"send", "recv", "isend", "irecv", "batch_isend_irecv", "monitored_barrier"}
_SETUP = {"init_process_group", "new_group", "destroy_process_group", "_store_based_barrier"}
_WAITS_FOR_WORK = re.compile(r"\.wait\(")
_WAITS_FOR_GPU = re.compile(r"\.(?:item|cpu|tolist|numpy|synchronize)\(")


@dataclass(frozen=True, slots=True)
class RankActivity:
    inspection: RankInspection
    call: CallKind | None
    is_unchanged: bool
    is_idle: bool  # including child processes; spinning on the GPU counts as idle
    awaited_collectives: tuple[Collective, ...]  # it is blocked until one of these finishes
    is_definitely_blocked: bool  # and no other event can unblock it

    @property
    def is_waiting(self) -> bool:
        """Whether the rank appears to be waiting for other ranks."""
        if not self.is_unchanged or self.inspection.state in ("stopped", "exited"):
            return False
        if self.awaited_collectives or self.call in ("collective", "p2p", "setup"):
            return True
        may_be_unrecorded = self.inspection.uses_p2p or not self.inspection.has_recorder
        return self.is_idle and may_be_unrecorded and self.call in ("backward", "wait")

    @property
    def user_frame(self) -> Frame | None:
        """The frame to report: where the collective was launched, or where a worker is blocked."""
        if self.awaited_collectives and self.awaited_collectives[0].launched_at:
            return self.awaited_collectives[0].launched_at
        return (
            self.worker_frame or self.exit_blocking_frame or find_user_frame(self.inspection.stack)
        )

    @property
    def exit_blocking_frame(self) -> Frame | None:
        """The user frame of a thread that prevents the rank from exiting."""
        if not self.inspection.is_exiting or find_user_frame(self.inspection.stack):
            return None
        return next(filter(None, map(find_user_frame, self.inspection.thread_stacks)), None)

    @property
    def worker_frame(self) -> Frame | None:
        if self.call != "dataloader":
            return None
        return next(filter(None, map(_find_worker_frame, self.inspection.child_stacks)), None)


def find_user_frame(stack: Stack) -> Frame | None:
    return next((frame for frame in stack if is_user_file(frame.file)), None)


def _find_worker_frame(stack: Stack) -> Frame | None:
    """Ignore the frames outside `_worker_loop`, which a forked worker inherits from the rank."""
    for depth, frame in enumerate(stack):
        if frame.function == "_worker_loop":
            return find_user_frame(stack[:depth])
    return None


def classify_call(inspection: RankInspection) -> CallKind | None:
    """Return the kind of blocking call that the rank is in, if it is a known one."""
    for stack in (inspection.stack, *inspection.thread_stacks):
        for frame in stack:
            if frame.function in _DEBUGGER_FUNCTIONS and (
                _DEBUGGERS.search(frame.file) or "pydevd" in frame.file or "IPython" in frame.file
            ):
                return "debugger"
    if inspection.state == "traced":
        return "debugger"
    for frame in inspection.stack:
        if is_user_file(frame.file):
            break
        if frame.file.endswith("/utils/data/dataloader.py"):
            return "dataloader"
        if frame.file.endswith(_C10D) and frame.function in _SETUP:
            return "setup"
    if not inspection.stack:
        return None
    innermost_frame = inspection.stack[0]
    if innermost_frame.file.endswith(_C10D):
        return "p2p" if innermost_frame.function in _P2P else "collective"
    if "/torch/autograd/" in innermost_frame.file and "backward" in innermost_frame.function:
        return "backward"
    is_waiting_for_work = _WAITS_FOR_WORK.search(
        inspection.source_line
    ) or innermost_frame.file.endswith("/torch/futures/__init__.py")
    return "wait" if is_waiting_for_work and "/threading.py" not in innermost_frame.file else None


def analyze_rank(
    previous: RankInspection, current: RankInspection, elapsed_s: float
) -> RankActivity:
    call = classify_call(current)
    is_unchanged = (previous.stack, previous.pending) == (current.stack, current.pending)
    is_io_idle = abs(current.io_bytes - previous.io_bytes) <= _IDLE_IO_BYTES_PER_S * elapsed_s
    is_cpu_idle = (
        abs(current.cpu_s - previous.cpu_s) <= _IDLE_CPU_SHARE * elapsed_s + _CPU_TOLERANCE_S
    )
    on_gpu = any(collective.on_gpu for collective in current.pending)
    awaited: tuple[Collective, ...] = ()
    if is_unchanged and current.stack and call not in ("p2p", "setup", "debugger", "dataloader"):
        # NCCL collectives are asynchronous, so the CPU blocks at some later line.
        if on_gpu or (call is not None and is_cpu_idle):
            awaited = current.pending
        if call == "collective" and not on_gpu:
            awaited = tuple(collective for collective in awaited if collective.is_latest)
    is_spinning = (
        is_unchanged
        and current.on_gpu
        and (bool(awaited) or call in ("collective", "p2p", "setup"))
    )
    is_blocking_call = call in ("collective", "backward") or (
        call == "wait" and not current.uses_p2p
    )
    is_blocking_call |= on_gpu and bool(_WAITS_FOR_GPU.search(current.source_line))
    return RankActivity(
        inspection=current,
        call=call,
        is_unchanged=is_unchanged,
        is_idle=is_io_idle and (is_cpu_idle or is_spinning),
        awaited_collectives=awaited,
        is_definitely_blocked=bool(awaited) and is_blocking_call,
    )
