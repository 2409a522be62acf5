"""Waits for gloo's worker threads, which can abort or hang a rank after successful training.

A gloo worker releases an operation's tensors after it reports completion, and needs the GIL to do
so. If Python starts to shut down meanwhile, the process ends in `std::terminate`. If DDP is freed
meanwhile and holds the last reference to the process group, it joins the worker while holding the
GIL, and deadlocks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from typing import Any

_WORKER_NAME_LINE = b"Name:\tpt_gloo_runloop\n"
_ACTIVITY_PATTERN = re.compile(rb"^(?:State|\w+_ctxt_switches):\t(\w+)", re.MULTILINE)
_IDLE_TIMEOUT_S = 5.0
_POLL_INTERVAL_S = 0.001


def patch_destroy_process_group(c10d: Any) -> None:
    destroy = c10d.destroy_process_group

    @functools.wraps(destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(OSError):
            wait_until_idle()
        return destroy(*args, **kwargs)

    c10d.destroy_process_group = destroy_process_group


def wait_until_idle() -> None:
    """Wait until no worker runs with the GIL free: a worker blocked on the GIL would wake."""
    deadline = time.monotonic() + _IDLE_TIMEOUT_S
    previous_activity = _read_worker_activity()
    while previous_activity and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_S)
        current_activity = _read_worker_activity()
        if current_activity == previous_activity and b"R" not in current_activity:
            return
        previous_activity = current_activity


def _read_worker_activity() -> list[bytes]:
    """Return the scheduler state and the context switch counts of each gloo worker thread."""
    activity = []
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(
            f"/proc/self/task/{thread_id}/status", "rb"
        ) as file:
            status = file.read()
            if status.startswith(_WORKER_NAME_LINE):
                activity += _ACTIVITY_PATTERN.findall(status)
    return activity
