"""Hooks that detect a rank in a wrapped command, and report its exit without being its parent."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import re
import sys
from typing import Any, Callable, NoReturn

from .. import checkpointing, children
from ..capabilities import require_parameters
from ..checkpointing.patching import Call, Interceptor, wrap_function
from ..rank_reporter import RankReporter
from .rank_detector import RankDetector

# With the first version that has the module, or None if only old versions have it.
_LIGHTNING_SLURM_MODULES = {
    "lightning.fabric.plugins.environments.slurm": "1.9",
    "lightning_fabric.plugins.environments.slurm": "1.9",
    "pytorch_lightning.plugins.environments.slurm_environment": None,
}
# The method of each module's `Popen` that sets `returncode`. `spawn` inherits that of `fork`.
_REAPING_METHODS = {
    "subprocess": "_handle_exitstatus",
    "multiprocessing.popen_fork": "poll",
    "multiprocessing.popen_forkserver": "poll",
}


def install(detector: RankDetector) -> None:
    exit_reporter = _ExitReporter(detector, RankReporter(detector))
    detector.at_exit = exit_reporter.report_exit
    detector.on_registered = exit_reporter.patch_exit_functions
    detector.install_capability("file-events", lambda: checkpointing.install(detector))
    children.install(detector)
    detector.after_import(
        "torch.distributed.distributed_c10d",
        functools.partial(_patch_init_process_group, detector),
        "rank-detection",
    )
    for module, method in _REAPING_METHODS.items():
        detector.after_import(
            module, functools.partial(_patch_reaping_method, detector, method), "exit-codes"
        )
    for module, since in (
        _LIGHTNING_SLURM_MODULES.items() if detector.config["is_slurm_task"] else ()
    ):
        detector.after_import(
            module,
            _disable_lightning_slurm_detection,
            "rank-detection",
            since=since or "0",
            optional=not since,
        )


def _patch_init_process_group(detector: RankDetector, c10d: Any) -> None:
    require_parameters(c10d.init_process_group, ("backend", "init_method", "rank", "world_size"))
    wrap_function(
        c10d, "init_process_group", functools.partial(_intercept_init_process_group, detector, c10d)
    )


def _intercept_init_process_group(detector: RankDetector, c10d: Any, call: Call) -> Interceptor:
    """Register the rank before the call if its rank is known, because the call may hang."""
    init_method = str(call["init_method"] or "")

    def get_integer_argument(name: str) -> int | None:
        url_match = re.search(rf"[?&]{name}=(\d+)", init_method)
        candidates = (call[name], url_match and url_match[1], os.environ.get(name.upper()))
        return next((int(value) for value in candidates if value not in (None, -1, "")), None)

    has_address = init_method.startswith(("tcp:", "file:"))
    rendezvous_id = init_method.partition("?")[0].rpartition(":")[2] if has_address else None
    rendezvous_id = rendezvous_id or os.environ.get("MASTER_PORT")
    rank, world_size = get_integer_argument("rank"), get_integer_argument("world_size")
    if rank is not None and world_size and call["backend"] != "fake":
        detector.register_rank(rank, world_size, rendezvous_id)
    if (yield) is None and rank is None:
        detector.register_rank(c10d.get_rank(), c10d.get_world_size(), rendezvous_id)


def _patch_reaping_method(detector: RankDetector, method: str, module: Any) -> None:
    """Report a child's exit code, which only its parent sees, before the parent acts on it."""
    reap = getattr(module.Popen, method)

    @functools.wraps(reap)
    def reap_and_report(child: Any, *args: Any, **kwargs: Any) -> Any:
        was_running = child.returncode is None
        result = reap(child, *args, **kwargs)
        is_worker = detector.is_rank and method == "poll"
        if was_running and child.returncode is not None and not is_worker:
            with contextlib.suppress(Exception):
                detector.notify_agent("reaped", child=child.pid, code=child.returncode)
        return result

    setattr(module.Popen, method, reap_and_report)


def _disable_lightning_slurm_detection(module: Any) -> None:
    """Make Lightning spawn its ranks, and not treat srun's single task per node as the ranks."""
    require_parameters(module.SLURMEnvironment.detect, ())
    module.SLURMEnvironment.detect = staticmethod(lambda: False)


class _ExitReporter:
    """Reports an exception that a handler turns into an exit, as `mp.spawn` and Hydra do."""

    def __init__(self, detector: RankDetector, rank_reporter: RankReporter) -> None:
        self._detector, self._rank_reporter = detector, rank_reporter
        self._exit_step = 0
        self._error: BaseException | None = None

    def patch_exit_functions(self) -> None:
        sys.exit = self._wrap_exit_function(sys.exit, is_final=False)
        os._exit = self._wrap_exit_function(os._exit, is_final=True)

    def report_exit(self) -> None:
        if self._detector.is_rank and not self._detector.is_child_process:
            was_caught = self._detector.step_count != self._exit_step
            if self._error and not was_caught:
                self._rank_reporter.send_exception(self._error)
            self._rank_reporter.handle_exit()

    def _wrap_exit_function(
        self, exit_function: Callable[..., NoReturn], is_final: bool
    ) -> Callable[..., NoReturn]:
        @functools.wraps(exit_function)
        def record_and_exit(*args: Any, **kwargs: Any) -> NoReturn:
            with contextlib.suppress(Exception):
                self._record_exit(*args, **kwargs)
                if is_final:
                    self.report_exit()
            exit_function(*args, **kwargs)

        return record_and_exit

    def _record_exit(self, status: object = None) -> None:
        if _thread.get_ident() != self._detector.main_thread_id and status:
            return
        error = sys.exc_info()[1]
        code = (status or 0) & 0xFF if isinstance(status, (int, type(None))) else 1
        self._exit_step = self._detector.step_count
        if not code:
            self._error = None
        elif isinstance(error, Exception):
            self._error = error
