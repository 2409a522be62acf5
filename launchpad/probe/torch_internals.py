"""All of the probe's access to torch's private APIs, for each release from 1.12."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
from typing import Any, Callable

_RECORDER_SIZE_VARIABLES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
_CUDA_ERROR_NOT_INITIALIZED = 3
_LEGACY_NCCL = "nccl"  # the backend of torch 2.14 and older; its successor is named "nccl2"
_MIN_UNRECORDED_COLLECTIVES = 3

# Only grows, because the audit at exit reads the buffers after the groups are destroyed.
_buffer_names = {"gloo", "nccl2"}


def enable_flight_recorder(torch: Any) -> None:
    """Enable it before 2.11, where it is off. `putenv` reaches C++ but not `os.environ`."""
    release = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
    if release < (2, 11) and not any(name in os.environ for name in _RECORDER_SIZE_VARIABLES):
        old_variable, new_variable = _RECORDER_SIZE_VARIABLES  # the old one warns from torch 2.8
        os.putenv(new_variable if release >= (2, 8) else old_variable, "2000")


def count_optimizer_steps(optimizer_module: Any, count_step: Callable[[], None]) -> None:
    if not hasattr(optimizer_module, "register_optimizer_step_post_hook"):
        _count_steps_before_2_0(optimizer_module.Optimizer, count_step)
        return
    torch: Any = sys.modules["torch"]

    def after_step(*_: Any) -> None:
        # Traced by torch.compile, a counter would recompile the optimizer at every step.
        if not is_compiling():
            count_step()

    def is_compiling() -> Any:
        if hasattr(torch, "compiler") and hasattr(torch.compiler, "is_compiling"):
            return torch.compiler.is_compiling()
        return torch._utils.is_compiling()

    optimizer_module.register_optimizer_step_post_hook(after_step)


def _count_steps_before_2_0(base: Any, count_step: Callable[[], None]) -> None:
    patch_step = base._hook_for_profile

    @functools.wraps(patch_step)
    def patch_step_and_count(optimizer: Any) -> None:
        optimizer_class = type(optimizer)
        was_patched = getattr(optimizer_class.step, "hooked", False)
        patch_step(optimizer)
        if was_patched:
            return
        step = optimizer_class.step

        @functools.wraps(step)
        def counted_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            count_step()
            return result

        optimizer_class.step = counted_step

    base._hook_for_profile = patch_step_and_count


def _get_module_attribute(module: str, name: str) -> Any:
    # Not getattr: a lazy module would run an import, on the listener thread.
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _get_c10d_attribute(name: str) -> Any:
    return _get_module_attribute("torch.distributed.distributed_c10d", name)


def _get_native(name: str) -> Any:
    return _get_module_attribute("torch._C._distributed_c10d", name)


def _get_group_names() -> dict[Any, str]:
    world = _get_c10d_attribute("_world")
    return dict(world.pg_names if world is not None else _get_c10d_attribute("_pg_names") or {})


def has_process_group() -> bool:
    return bool(_get_group_names())


def _get_backends(group: Any) -> list[Any]:
    """Return the backends of `group`; none if another thread is creating or destroying it."""
    try:
        backends = (
            [group._get_backend(device) for device in group._device_types]
            if hasattr(group, "_device_types")
            else [group]
        )
    except (AttributeError, RuntimeError, ValueError):
        return []
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def _list_named_backends() -> list[tuple[str, Any]]:
    named_backends = []
    for group in _get_group_names():
        for backend in _get_backends(group):
            with contextlib.suppress(AttributeError, RuntimeError):  # a plugin may have no name
                named_backends.append((backend.name(), backend))
    return named_backends


def _has_buffer_per_backend() -> bool:
    """Whether the dump functions take a backend name, as they do from torch 2.15."""
    return "backend:" in (getattr(_get_native("_dump_fr_trace_json"), "__doc__", None) or "")


def _dump_buffers(with_entries: bool) -> dict[str, dict[str, Any]]:
    """Return each flight recorder buffer by backend name. Legacy NCCL's is `nccl`."""
    dumps = {}
    dump_generic, dump_nccl = map(_get_native, ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    if _has_buffer_per_backend():
        _buffer_names.update(name for name, _ in _list_named_backends())
        names = sorted(_buffer_names - {_LEGACY_NCCL})
        dumps = {name: dump_generic(with_entries, False, name) for name in names}
    elif dump_generic is not None:
        dumps = {"gloo": dump_generic(with_entries, False)}
    if dump_nccl is not None:
        dumps[_LEGACY_NCCL] = dump_nccl(with_entries, False)
    return {name: json.loads(dump) for name, dump in dumps.items()}


def _get_statuses(dump: dict[str, Any]) -> list[tuple[int, int]]:
    """Return each group's last enqueued and last completed operation id; -1 means none."""
    return [
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for status in dump.get("pg_status", {}).values()
    ]


def get_collective_counters() -> dict[str, Any]:
    """Return progress counters, which differ between ranks. It is cheap, and makes no CUDA call."""
    groups = _get_group_names()
    if not groups:
        return {}
    # Old torch has only the sequence number, and only it advances for its gloo send and recv.
    counters = {"groups": len(groups), "launched": sum(map(_get_sequence_number, groups))}
    dumps = _dump_buffers(with_entries=False).values()
    statuses = [status for dump in dumps for status in _get_statuses(dump)]
    if statuses:
        # From torch 2.15 the first operation's id is 0.
        counters["launched"] += sum(enqueued + 1 for enqueued, _ in statuses)
        counters["completed"] = sum(completed + 1 for _, completed in statuses)
        counters["waiting"] = any(enqueued != completed for enqueued, completed in statuses)
    return counters


def _get_sequence_number(group_or_backend: Any) -> int:
    try:
        return int(group_or_backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # only gloo, NCCL and UCC keep one
        return 0


def is_recorder_readable(backend_name: str) -> bool:
    """Whether the imported torch can dump a flight recorder for `gloo` or `nccl`.

    It needs no process group and makes no CUDA call.
    """
    dumps = _dump_buffers(with_entries=False)
    if backend_name != "nccl":
        return backend_name in dumps
    return "nccl2" in dumps or _get_native("_dump_nccl_trace") is not None


def find_unrecorded_backends() -> list[str]:
    """Return the names of the backends that have run collectives while their buffer is empty."""
    named_backends = _list_named_backends()
    active_names = {
        name
        for name, backend in named_backends
        if _get_sequence_number(backend) >= _MIN_UNRECORDED_COLLECTIVES
    }
    dumps = _dump_buffers(with_entries=False)
    recorded_names = {name for name, dump in dumps.items() if _get_statuses(dump)}
    if _LEGACY_NCCL not in dumps and _get_native("_dump_nccl_trace") is not None:
        recorded_names.add(_LEGACY_NCCL)  # torch 2.2 to 2.4 record entries but no status
    if any(name != "gloo" for name, _ in named_backends):
        # Beside another backend, gloo may only run monitored_barrier, which leaves no entry.
        active_names.discard("gloo")
    return sorted(active_names - recorded_names)


def list_process_groups() -> list[dict[str, Any]]:
    world = _get_c10d_attribute("_world")
    members = dict(
        world.pg_group_ranks if world is not None else _get_c10d_attribute("_pg_group_ranks") or {}
    )
    return [
        {
            "name": str(name),
            "ranks": sorted(members[group]),
            "launched": _get_sequence_number(group),
        }
        for group, name in _get_group_names().items()
        if group in members
    ]


def get_shortest_timeout_s() -> float | None:
    """Read it on each call, as `dist.set_timeout` changes it. Ignore per-operation timeouts."""
    return min(filter(None, map(_get_timeout_s, _get_group_names())), default=None)


def _get_timeout_s(group: Any) -> float | None:
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        timeouts = (backend.options._timeout for backend in _get_backends(group))
        return float(max(timeouts).total_seconds())
    return None


def can_dump_block() -> bool:
    """Return True if legacy NCCL would query unfinished CUDA events while it holds the GIL."""
    dump = _dump_buffers(with_entries=False).get(_LEGACY_NCCL, {})
    return any(enqueued != completed for enqueued, completed in _get_statuses(dump))


def read_recorder_entries() -> list[dict[str, Any]]:
    """Return the entries of every buffer. See `can_dump_block`."""
    dumps = _dump_buffers(with_entries=True)
    if _LEGACY_NCCL not in dumps and _get_native("_dump_nccl_trace") is not None:  # before 2.5
        trace = _unpickle_dump(_get_native("_dump_nccl_trace")())
        return list(trace["entries"] if isinstance(trace, dict) else trace)
    entries = []
    for name, dump in dumps.items():
        entries += dump.get("entries", [])
        # gloo blocks at the call, so the rank's own stack already shows the call site.
        if name != "gloo" and dump.get("entries"):
            _add_call_stacks(name, dump["entries"])
    return entries


def _add_call_stacks(backend_name: str, entries: list[dict[str, Any]]) -> None:
    """Set `frames` in the unfinished `entries`. Only the pickle format has them."""
    if backend_name == _LEGACY_NCCL:
        dump = _get_native("_dump_nccl_trace")(True, True, True)
    else:
        dump = _get_native("_dump_fr_trace")(True, True, True, backend_name)
    active_entries = _unpickle_dump(dump).get("entries", [])
    stacks = {entry["record_id"]: entry.get("frames", []) for entry in active_entries}
    for entry in entries:
        if entry["record_id"] in stacks:
            entry["frames"] = stacks[entry["record_id"]]


def _unpickle_dump(dump: bytes) -> Any:
    """torch produced `dump` in this process, so it is trusted."""
    import pickle

    return pickle.loads(dump)


def get_random_state() -> object:
    generator = _get_module_attribute("torch", "default_generator")
    if generator is None:
        return None
    with _get_module_attribute("torch._C", "DisableTorchFunction")():
        return bytes(generator.get_state().tolist())


def get_tensor_defaults() -> object:
    """Return the default dtype and device mode, which affect a library's module-level tensors."""
    dtype = _get_module_attribute("torch", "get_default_dtype")
    # torch.set_default_device pushes a function mode.
    modes = _get_module_attribute("torch._C", "_len_torch_function_stack")
    return dtype and (dtype(), modes and modes())


def forbid_cuda(on_cuda_init: Callable[[], None]) -> Callable[[], None]:
    """Call `on_cuda_init` in place of creating a CUDA context. Return the undo function."""
    native: Any = sys.modules["torch._C"]
    start_cuda = getattr(native, "_cuda_init", None)
    if start_cuda is None:
        return lambda: None
    native._cuda_init = on_cuda_init
    return lambda: setattr(native, "_cuda_init", start_cuda)


def has_cuda_context() -> bool:
    return bool(_get_module_attribute("torch.cuda", "_initialized"))


def is_cuda_driver_initialized() -> bool:
    """Return whether cuInit has been called, after which CUDA_VISIBLE_DEVICES has no effect."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    status = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return bool(status != _CUDA_ERROR_NOT_INITIALIZED)
