"""Reports NVML's data for each GPU. It runs in launchpad's Python, and creates no CUDA context."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml as nvml

# From nvml.h. Older bindings lack the names.
P2P_READ, P2P_NVLINK = 0, 2
FIELD_NVLINK_MBPS, FIELD_NVLINK_COUNT, FIELD_RECOVERY_ACTION = 90, 91, 230
FATAL_ERRORS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


def query_optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return None if this GPU or driver does not support `query`."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value in FATAL_ERRORS:
            raise
        return None


def read_field(handle: Any, field_id: int) -> int:
    values = query_optional(nvml.nvmlDeviceGetFieldValues, handle, [field_id])
    return int(values[0].value.uiVal) if values and values[0].nvmlReturn == 0 else 0


def list_mig_instances(handle: Any) -> tuple[str, ...] | None:
    mode = query_optional(nvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(query_optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    instances = (
        query_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots
    )
    return tuple(nvml.nvmlDeviceGetUUID(instance) for instance in instances if instance is not None)


def find_peers(handle: Any, handles: dict[int, Any], capability: int) -> tuple[int, ...]:
    def is_peer(other_handle: Any) -> bool:
        try:
            status = nvml.nvmlDeviceGetP2PStatus(handle, other_handle, capability)
        except nvml.NVMLError:  # the other GPU may be the faulty one
            return False
        return bool(status == nvml.NVML_P2P_STATUS_OK)

    return tuple(
        index
        for index, other_handle in handles.items()
        if other_handle is not handle and is_peer(other_handle)
    )


def describe_gpu(handle: Any, handles: dict[int, Any]) -> dict[str, Any]:
    pci = query_optional(nvml.nvmlDeviceGetPciInfo, handle)
    memory = query_optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    remapped_rows = query_optional(nvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    has_pending_retirement = query_optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    mode = query_optional(nvml.nvmlDeviceGetComputeMode, handle)
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    return {
        "name": query_optional(nvml.nvmlDeviceGetName, handle) or "GPU",
        "uuid": query_optional(nvml.nvmlDeviceGetUUID, handle) or "",
        "pci_address": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "",
        "capability": query_optional(nvml.nvmlDeviceGetCudaComputeCapability, handle),
        "total_bytes": memory.total if memory else 0,
        "used_bytes": memory.used if memory else 0,
        "processes": len(query_optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()),
        "exclusive": mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        "prohibited": mode == nvml.NVML_COMPUTEMODE_PROHIBITED,
        "uncorrected_errors": query_optional(
            nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected
        ),
        "needs_reset": bool(remapped_rows[2] or has_pending_retirement),
        "recovery_action": read_field(handle, FIELD_RECOVERY_ACTION),
        "remapping_failed": bool(remapped_rows[3]),
        "mig_instances": list_mig_instances(handle),
        "p2p_peers": find_peers(handle, handles, P2P_READ),
        "nvlink_peers": find_peers(handle, handles, P2P_NVLINK),
        "nvlink_mb_per_s": read_field(handle, FIELD_NVLINK_MBPS)
        * read_field(handle, FIELD_NVLINK_COUNT),
        "pcie_generation": query_optional(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 0,
        "pcie_width": query_optional(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or 0,
    }


def query_gpus() -> dict[str, Any]:
    nvml.nvmlInit()
    handles, gpus = {}, {}
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handles[index] = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:  # CUDA does not count such a GPU
                gpus[index] = {"error": str(error)}
    for index, handle in handles.items():
        try:
            gpus[index] = describe_gpu(handle, handles)
        except nvml.NVMLError as error:
            gpus[index] = {"error": str(error)}
    # The _v2 call queries the libcuda that the job will load, including a compatibility package.
    cuda = query_optional(nvml.nvmlSystemGetCudaDriverVersion_v2)
    return {
        "driver": nvml.nvmlSystemGetDriverVersion(),
        "cuda": (cuda // 1000, cuda % 1000 // 10) if cuda else None,
        "gpus": [{"index": index, **gpus[index]} for index in sorted(gpus)],
    }


def has_libcuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def main() -> None:
    try:
        report = query_gpus()
    except nvml.NVMLError as error:
        only_nvml_is_missing = error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND and has_libcuda()
        report = {"error": str(error), "code": error.value, "cuda_alone": only_nvml_is_missing}
    print("launchpad-report", ascii(report), flush=True)


if __name__ == "__main__":
    main()
