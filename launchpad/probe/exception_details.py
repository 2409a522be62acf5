"""Collects details of an exception that are available only inside the process that raised it.

They are sent as the `details` field of the `raised` message.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import sys
import threading
from types import FrameType
from typing import Any, Iterator

from .failed_load import find_failed_path

_MAX_NAMES = 50
_MAX_FRAMES = 100
_TIMEOUT_S = 1.0
_UNUSED_INDICES_PATTERN = re.compile(r"indices which did not receive grad for rank \d+:([ \d]*)")
_LOSS_NAME_PATTERN = re.compile(r"(?i)^(?!.*(?:best|min|max|prev|lowest)).*loss")


def collect_exception_details(error: BaseException) -> dict[str, Any]:
    """Return the details within `_TIMEOUT_S`: reading a tensor or disk can block. Never raise."""
    details: dict[str, Any] = {}
    # The collectors import nothing: an import could wait for a lock that this thread holds.
    worker = threading.Thread(target=_run_collectors, args=(error, details, True), daemon=True)
    try:
        worker.start()
    except RuntimeError:  # from Python 3.12, no thread can start once the script has ended
        _run_collectors(error, details, False)
    else:
        worker.join(_TIMEOUT_S)
    return dict(details)


def _run_collectors(error: BaseException, details: dict[str, Any], may_block: bool) -> None:
    for collect in (
        _get_failed_path,
        _get_unused_parameters,
        _get_failed_dcp_ranks,
        _get_gpu_memory,
        _get_resource_limits,
    ):
        with contextlib.suppress(Exception):
            details.update(collect(error))
    with contextlib.suppress(Exception):
        details.update(_get_non_finite_names(error, may_block))


def _walk_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _join_messages(error: BaseException) -> str:
    return "\n".join(str(exception)[:100_000] for exception in _walk_exception_chain(error))


def _list_frames(error: BaseException) -> list[FrameType]:
    """Return the traceback frames of the exception chain, innermost first."""
    frames = []
    for exception in _walk_exception_chain(error):
        entry = exception.__traceback__
        while entry is not None:
            frames.append(entry.tb_frame)
            entry = entry.tb_next
    return frames[::-1][:_MAX_FRAMES]


def _get_failed_path(error: BaseException) -> dict[str, Any]:
    path = next(filter(None, map(find_failed_path, _walk_exception_chain(error))), None)
    return {"failed_path": path} if path else {}


def _get_failed_dcp_ranks(error: Any) -> dict[str, Any]:
    """Return the global ranks that failed. DCP raises on every rank, and lists group ranks."""
    if not isinstance(error, sys.modules["torch.distributed.checkpoint.api"].CheckpointException):
        return {}
    wrapper = sys.modules["torch.distributed.checkpoint.utils"]._DistWrapper
    owners = (frame.f_locals.get("self") for frame in _list_frames(error))
    owner: Any = next(owner for owner in owners if type(owner) is wrapper)
    if not owner.use_dist:
        return {}
    to_global = sys.modules["torch.distributed"].get_global_rank
    ranks = [to_global(owner.group, rank) if owner.group else rank for rank in error.failures]
    return {"raised_on": sorted(ranks)}


def _find_ddp_module(error: BaseException) -> Any:
    ddp = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel
    owners = (frame.f_locals.get("self") for frame in _list_frames(error))
    return next(owner for owner in owners if issubclass(type(owner), ddp))


def _is_missing_gradient_error(error: BaseException) -> bool:
    return "parameters that were not used" in _join_messages(error) or bool(
        _UNUSED_INDICES_PATTERN.search(_join_messages(error))
    )


def _get_reducer_error(ddp: Any) -> str:
    """Make the reducer raise its error again, since Lightning's message omits the indices."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return ""


def _get_unused_parameters(error: BaseException) -> dict[str, Any]:
    if not _is_missing_gradient_error(error):
        return {}
    ddp = _find_ddp_module(error)
    indices_match = _UNUSED_INDICES_PATTERN.search(
        _join_messages(error)
    ) or _UNUSED_INDICES_PATTERN.search(_get_reducer_error(ddp))
    if not indices_match:
        return {}
    names = _list_reducer_parameters(ddp)
    unused = [names[int(index)] for index in indices_match.group(1).split()]
    return {"unused_parameters": unused[:_MAX_NAMES], "unused_count": len(unused)}


def _list_reducer_parameters(ddp: Any) -> list[str]:
    """Return the names in DDP's index order: the parameters that were trainable at wrap time."""
    named_parameters = list(ddp.module.named_parameters())
    ignored = ddp.parameters_to_ignore
    names = [
        name
        for name, parameter in named_parameters
        if parameter.requires_grad and name not in ignored
    ]
    if len(names) == ddp._get_ddp_logging_data()["num_parameter_tensors"]:
        return names
    # `requires_grad` has changed since then, so only the reducer has the original list.
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    reducer_ids = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    return [name for name, parameter in named_parameters if id(parameter) in reducer_ids]


def _get_gpu_memory(error: BaseException) -> dict[str, Any]:
    cuda = sys.modules["torch"].cuda
    if "out of memory" not in _join_messages(error) or not cuda.is_initialized():
        return {}
    usage = {
        "device": cuda.current_device(),
        "allocated": cuda.memory_allocated(),
        "reserved": cuda.memory_reserved(),
        "total": cuda.get_device_properties(cuda.current_device()).total_memory,
    }
    return {"gpu_memory": usage}


def _get_resource_limits(error: BaseException) -> dict[str, Any]:
    message = _join_messages(error)
    if "Too many open files" in message or "items of ancdata" in message:
        return {"open_files_limit": os.sysconf("SC_OPEN_MAX")}
    if "shared memory" in message or "</torch_" in message:
        return {"disks": [_get_disk_usage("/dev/shm")]}
    for exception in _walk_exception_chain(error):
        if (
            isinstance(exception, OSError)
            and exception.errno == errno.ENOSPC
            and exception.filename
        ):
            return {
                "disks": [
                    _get_disk_usage(
                        os.path.dirname(os.path.abspath(os.fsdecode(exception.filename)))
                    )
                ]
            }
    return {}


def _get_disk_usage(path: str) -> dict[str, Any]:
    disk = os.statvfs(path)
    free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    return {"path": path, "free": free, "total": total}


def _get_non_finite_names(error: BaseException, may_block: bool) -> dict[str, Any]:
    """Name the non-finite loss variables and, after a missing DDP gradient, non-finite weights."""
    torch = sys.modules["torch"]
    # Reading a GPU tensor synchronizes its stream, so do it only if it changes the diagnosis.
    is_missing_gradient = _is_missing_gradient_error(error)

    def is_non_finite(value: Any) -> bool:
        if type(value) is float:
            return math.isnan(value)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_sparse:
            return False
        on_cpu = value.device.type == "cpu"
        should_check = (
            (on_cpu or may_block) if is_missing_gradient else (on_cpu and value.numel() <= 4096)
        )
        return should_check and not torch.isfinite(value.detach()).all()

    names = [name for name, value in _find_loss_variables(error) if is_non_finite(value)]
    if is_missing_gradient and not names:
        weights = _find_ddp_module(error).module.named_parameters()
        names = [name for name, weight in weights if is_non_finite(weight)]
    return {"non_finite": list(dict.fromkeys(names))[:_MAX_NAMES]} if names else {}


def _find_loss_variables(error: BaseException) -> Iterator[tuple[str, Any]]:
    for frame in _list_frames(error):
        for name, value in list(frame.f_locals.items()):
            if not _LOSS_NAME_PATTERN.match(name):
                continue
            if type(value) is dict and len(value) <= _MAX_NAMES:
                yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
            else:
                yield name, value
