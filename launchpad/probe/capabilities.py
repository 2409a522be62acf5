"""Defines the probe's capabilities, and reports a hook that cannot be installed."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import all_suffixes
from types import ModuleType
from typing import Any, Callable, Iterable

from .import_hook import ImportHook

# Each text completes "launchpad cannot ...".
DESCRIPTIONS = {
    "import-hooks": "hook imports, which every other capability needs",
    "step-counting": "count optimizer steps",
    "flight-recorder": "read the flight recorder, which confirms deadlocks",
    "gloo-shutdown": "wait for gloo's threads before a process group is destroyed",
    "store-routing": "route a script's own store address to the attempt's port",
    "local-rank-option": "accept both --local-rank and --local_rank",
    "signal-shield": "keep a scheduler's job-wide signal from ranks and their workers",
    "code-snapshot": "restart with the code that the run started with",
    "child-processes": "watch the child processes of a rank",
    "rank-detection": "detect the ranks of a wrapped command",
    "exit-codes": "read the exit codes of a wrapped command's ranks",
    "standby-imports": "preload imports in the standby",
    "file-events": "see checkpoint files being opened, renamed and removed",
    "torch-saves": "watch and protect torch.save",
    "safetensors-saves": "watch and protect safetensors files",
    "dcp-saves": "watch and protect torch.distributed.checkpoint saves",
    "lightning-saves": "watch and protect Lightning's saves",
    "transformers-saves": "watch and protect the saves of transformers' Trainer",
    "accelerate-saves": "watch and protect accelerate's save_state",
    "mmengine-saves": "watch and protect mmengine's saves",
    "deepspeed-saves": "watch and protect DeepSpeed's saves",
    "lightning-resume": "pass a checkpoint to Lightning's fit",
    "transformers-resume": "pass a checkpoint to transformers' Trainer",
    "mmengine-resume": "pass a checkpoint to mmengine's Runner",
    "lightning-save-requests": "request a checkpoint from Lightning",
    "transformers-save-requests": "request a checkpoint from transformers' Trainer",
    "restart-verification": "verify that a restart passes the line that failed",
    "resume-options": "find the resume option in the script's argument parser",
}

FaultReporter = Callable[[BaseException], None]
_MAX_REASON_LENGTH = 300
_installing_hooks: list[Hook] = []


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]


def require_parameters(function: Any, names: Iterable[str]) -> None:
    """Raise TypeError unless the innermost wrapped `function` has a parameter for each name."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for name in names:
        if name not in parameters:
            raise TypeError(f"{function.__qualname__} has no parameter {name!r}")


def get_fault_reporter() -> FaultReporter:
    """Return a function that reports a later fault of the hook that is being installed."""
    return _installing_hooks[-1].record_failure if _installing_hooks else lambda error: None


def parse_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Hook:
    """A callback that patches `module_name` once it has been imported."""

    def __init__(
        self,
        module_name: str,
        capability: str,
        since: str,
        optional: bool,
        report: Callable[[str, str], None],
    ) -> None:
        self.module_name, self.capability = module_name, capability
        self.package_name = module_name.partition(".")[0]
        self.is_installed = False
        self.failure_reason: str | None = None
        self._since, self._optional, self._report = since, optional, report

    @property
    def package_version(self) -> str | None:
        version = getattr(sys.modules.get(self.package_name), "__version__", None)
        return str(version) if isinstance(version, str) else None

    @property
    def is_required(self) -> bool:
        version = self.package_version
        is_too_old = version and parse_release(version) < parse_release(self._since)
        return not (self._optional or is_too_old)

    def install(self, callback: Callable[[ModuleType], object], module: ModuleType) -> None:
        _installing_hooks.append(self)
        try:
            callback(module)
            self.is_installed = True
        except Exception as error:
            self.record_failure(error)
        finally:
            _installing_hooks.remove(self)

    def check_module_exists(self, package: ModuleType) -> None:
        """Record a failure if the package lacks the module, whose callback would never run."""
        if self.module_name in sys.modules or self.package_version is None:
            return
        roots = [root for root in getattr(package, "__path__", ()) if os.path.isdir(root)]
        paths = [os.path.join(root, *self.module_name.split(".")[1:]) for root in roots]
        suffixes = ("", *all_suffixes())
        if paths and not any(
            os.path.exists(path + suffix) for path in paths for suffix in suffixes
        ):
            self.record_failure(ModuleNotFoundError("the module does not exist"))

    def record_failure(self, error: BaseException) -> None:
        version = self.package_version
        release = f" ({self.package_name} {version})" if version else ""
        reason = f"the hook on {self.module_name}{release} failed with {describe_error(error)}"
        self.failure_reason = self.failure_reason or reason
        if self.is_required:
            self._report(self.capability, reason)

    def register(self, imports: ImportHook, callback: Callable[[ModuleType], object]) -> None:
        imports.after_import(self.module_name, lambda module: self.install(callback, module))
        if self.package_name != self.module_name:
            imports.after_import(self.package_name, self.check_module_exists)
