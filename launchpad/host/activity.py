"""Reads a host's network and GPU activity. The counters are per device, not per job."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

lazy import pynvml

from launchpad.host.memory import read_text

_INFINIBAND_COUNTERS = "/sys/class/infiniband/*/ports/*/counters/port_*_data"
_INFINIBAND_UNIT_BYTES = 4
# Sent and received KiB; NVLink 5 counts bytes in other fields. See nvml.h.
_NVLINK_FIELDS = {138: 1024, 139: 1024, 202: 1, 204: 1}
_ALL_LINKS = 2**32 - 1
_BUSY_PERCENT = 10


def read_network_bytes() -> int:
    rows = (line.replace(":", " ").split() for line in read_text("/proc/net/dev").splitlines()[2:])
    total_bytes = sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo")
    for path in glob.glob(_INFINIBAND_COUNTERS):
        with suppress(ValueError):
            total_bytes += int(read_text(path)) * _INFINIBAND_UNIT_BYTES
    return total_bytes


def read_gpu_activity(rank_count: int, env: Mapping[str, str]) -> tuple[int, int, int]:
    """Return the busy GPU count, total NVLink bytes, and PCIe bytes per second.

    This can block indefinitely if the driver is broken.
    """
    busy_gpu_count = nvlink_bytes = pcie_bytes_per_s = 0
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for gpu in list_job_gpus(pynvml, rank_count, env):
                with suppress(pynvml.NVMLError):
                    busy_gpu_count += pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu >= _BUSY_PERCENT
                with suppress(pynvml.NVMLError):
                    field_requests = [(field, _ALL_LINKS) for field in _NVLINK_FIELDS]
                    for field_value in pynvml.nvmlDeviceGetFieldValues(gpu, field_requests):
                        if field_value.nvmlReturn == pynvml.NVML_SUCCESS:
                            nvlink_bytes += (
                                field_value.value.ullVal * _NVLINK_FIELDS[field_value.fieldId]
                            )
                with suppress(pynvml.NVMLError):
                    tx_counter = pynvml.NVML_PCIE_UTIL_TX_BYTES
                    pcie_bytes_per_s = max(
                        pcie_bytes_per_s, pynvml.nvmlDeviceGetPcieThroughput(gpu, tx_counter) * 1024
                    )
        finally:
            pynvml.nvmlShutdown()
    return busy_gpu_count, nvlink_bytes, pcie_bytes_per_s


def list_job_gpus(nvml: Any, rank_count: int, env: Mapping[str, str]) -> list[Any]:
    """Return the NVML handles of the job's GPUs, in the order of its device indexes."""
    gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    names = [name.strip() for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    visible_gpus = [
        gpu
        for name in dict.fromkeys(filter(None, names))
        for index, gpu in enumerate(gpus)
        if name == str(index) or nvml.nvmlDeviceGetUUID(gpu).startswith(name)
    ]
    return visible_gpus or gpus[:rank_count]
