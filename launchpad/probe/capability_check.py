"""Tests the probe's capabilities for `doctor`: installs each hook and imports its module."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

from . import torch_internals
from .capabilities import DESCRIPTIONS, Hook, describe_error
from .standby import state
from .startup import install_rank_hooks
from .wrapped.rank_detector import RankDetector

_CONFIG = {
    **dict.fromkeys(("is_slurm_task", "pass_local_rank", "shielded"), True),
    "rank": 0,
    "observe_only": False,
    "store": ("", 0),
}


def check_capabilities() -> dict[str, tuple[str, str | None]]:
    """Return the status and its reason for each capability that can be tested."""
    # Without an agent, the hooks only pass calls through. A RankDetector installs a rank's hooks in
    # addition to its own.
    probe = RankDetector("", {**_CONFIG, "cwd": os.getcwd()})
    install_rank_hooks(probe, _CONFIG)
    import_errors: dict[str, str] = {}
    for hook in probe.hooks:  # the list grows when torch is imported
        error = _import_hooked_module(hook)
        if error:
            import_errors.setdefault(hook.capability, error)
    probe.install_capability("standby-imports", state.read_all_values)

    statuses: dict[str, tuple[str, str | None]] = {}
    for name in DESCRIPTIONS:
        hooks = [hook for hook in probe.hooks if hook.capability == name]
        failure_reason = next(filter(None, (hook.failure_reason for hook in hooks)), None)
        if name in probe.lost_capabilities:
            statuses[name] = "lost", probe.lost_capabilities[name]
        elif name in import_errors:
            statuses[name] = "unknown", import_errors[name]
        elif name in probe.installed_capabilities or any(hook.is_installed for hook in hooks):
            statuses[name] = "available", None
        elif failure_reason:
            statuses[name] = "unsupported", failure_reason
        elif hooks:
            statuses[name] = "not-installed", f"{hooks[0].package_name} is not installed"
    if statuses.get("flight-recorder", ("",))[0] == "available":
        statuses["flight-recorder"] = _check_flight_recorder()
    return statuses


def _import_hooked_module(hook: Hook) -> str | None:
    """Import the hook's module if its package is installed. Return an error message or None."""
    try:
        if hook.package_name in sys.modules or importlib.util.find_spec(hook.package_name):
            importlib.import_module(hook.package_name)
            if hook.failure_reason is None:  # it is set if the module does not exist
                importlib.import_module(hook.module_name)
    except Exception as error:
        if hook.is_required:
            return f"import {hook.module_name} raised {describe_error(error)}"
    return None


def _check_flight_recorder() -> tuple[str, str | None]:
    distributed = importlib.import_module("torch.distributed")
    has_nccl = distributed.is_available() and distributed.is_nccl_available()
    backends = ["gloo", "nccl"] if has_nccl else ["gloo"]
    try:
        readable = [name for name in backends if torch_internals.is_recorder_readable(name)]
    except Exception as error:
        return "lost", f"reading it raised {describe_error(error)}"
    missing = [name for name in backends if name not in readable]
    reason = f"this torch has no flight recorder for {' or '.join(missing)}" if missing else None
    return "available" if readable else "unsupported", reason
