"""Distinguishes the jobs of a wrapped command, and recognizes each in a rerun of the command."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from launchpad.host.processes import read_environment
from launchpad.supervisor.agent.launchers.wrapped.python_process import PythonProcess
from launchpad.supervisor.agent.worker_group import WrapConfig

# The job that a process belongs to: this attempt's, a later one, or a concurrent one.
JobMatch = Literal["here", "next", "elsewhere"]

# These differ between the ranks of a job, or between its retries, and do not change what it trains.
_RUNTIME_VARIABLE = re.compile(
    r"_.*|SHLVL|(OLD)?PWD|TMPDIR|PS1|(C|MAN|MODULE|(LD_)?LIBRARY_|PKG_CONFIG_)?PATH|(.*_)?PORT"
    r"|((LOCAL|GROUP|NODE)_)?(RANK|WORLD_SIZE)|.*(RESUME|RESTART|RETRY|ATTEMPT).*"
    r"|(PYTHON|TORCH|SLURM|VIRTUAL_ENV|CONDA|LMOD).*|LOADEDMODULES"
    r"|(LAUNCHPAD|MASTER|PET|ROLE|NCCL|GLOO|CUDA|OMP|KMP|MKL|PYTORCH)_.*"
)
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".py")
_MAX_CONFIG_BYTES = 1024 * 1024
_MAX_CONFIG_FILES = 16


def read_context(process: PythonProcess, command_env: Mapping[str, str]) -> tuple[str, ...]:
    """Return what a sweep may vary besides arguments: directory, variables and config files."""
    context = sorted(
        f"{name}={value}"
        for name, value in read_environment(process.pid).items()
        if command_env.get(name) != value and not _RUNTIME_VARIABLE.fullmatch(name)
    )
    names = [
        argument.rpartition("=")[2]
        for argument in process.args
        if argument.endswith(_CONFIG_SUFFIXES)
    ]
    for path in (Path(process.cwd, name) for name in names[:_MAX_CONFIG_FILES]):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _MAX_CONFIG_BYTES:
                context.append(f"{zlib.crc32(path.read_bytes()):010}")
    return (process.cwd, *context)


def match_job(
    wrap_config: WrapConfig, process: PythonProcess, checkpoint_path: str | None
) -> JobMatch:
    """Decide whether `process` is the job whose checkpoint this attempt holds.

    A rerun may skip finished jobs, or start concurrent ones in another order.
    """
    entrypoint, signature = wrap_config.entrypoint, process.signature
    if entrypoint and signature in entrypoint.signatures:
        return "here"
    if signature in wrap_config.other_signatures:
        return "next"
    if not (entrypoint and entrypoint.signatures):
        return "here"
    if signature in entrypoint.concurrent_signatures:
        return "elsewhere"
    if entrypoint.concurrent_signatures:
        return "next"
    is_same_job = (
        not wrap_config.requires_match
        or not set(entrypoint.signatures).isdisjoint(process.list_stable_signatures())
        or _refers_to_checkpoint(process, checkpoint_path)
    )
    return "here" if is_same_job else "next"


def _refers_to_checkpoint(process: PythonProcess, checkpoint_path: str | None) -> bool:
    """Whether an argument or a variable of `process` is the path of the checkpoint."""
    values = (text.rpartition("=")[2] for text in (*process.args, *process.context))
    paths = (os.path.realpath(os.path.join(process.cwd, value)) for value in values)
    return checkpoint_path is not None and os.path.realpath(checkpoint_path) in paths
