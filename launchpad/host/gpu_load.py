"""A program that prints the load of a job's GPUs as one JSON line every two seconds.

It runs as a separate process, so that a driver hang or crash cannot affect the agent.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any

lazy import pynvml

from launchpad.host.activity import list_job_gpus

SAMPLE_INTERVAL_S = 2.0
_DRIVER_TIMEOUT_S = 60


def read_gpu_load(nvml: Any, gpu: Any) -> dict[str, Any]:
    """Return the values that NVML supports for `gpu`. With MIG, there is no utilization."""
    load: dict[str, Any] = {"percent": None, "bytes": None, "total_bytes": None, "users": []}
    with suppress(nvml.NVMLError):
        load["percent"] = nvml.nvmlDeviceGetUtilizationRates(gpu).gpu
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(gpu)
        load.update(bytes=memory.used, total_bytes=memory.total)
    with suppress(nvml.NVMLError):
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        load["users"] = [(process.pid, process.usedGpuMemory or 0) for process in processes]
    return load


def main() -> None:
    # While blocked in the driver, this process would not notice that its reader has exited.
    signal.alarm(_DRIVER_TIMEOUT_S)
    pynvml.nvmlInit()
    gpus = list_job_gpus(pynvml, sys.maxsize, os.environ)
    while True:
        print(json.dumps([read_gpu_load(pynvml, gpu) for gpu in gpus]), flush=True)
        signal.alarm(_DRIVER_TIMEOUT_S)
        time.sleep(SAMPLE_INTERVAL_S)


if __name__ == "__main__":
    main()
