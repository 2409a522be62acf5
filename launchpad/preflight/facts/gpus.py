"""Detects GPU hardware, queries the driver, and determines which GPUs are visible to the job."""

import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from launchpad.preflight.facts.pci import PciDevice, PciRoute, read_route
from launchpad.preflight.helper_process import BackgroundTask, HelperError, run_helper
from launchpad.serialization import Key, decode_record

# Without persistence mode, initializing eight GPUs takes many seconds.
DRIVER_TIMEOUT_S = 30
XID_WINDOW_S = 24 * 3600

_NVIDIA, _INTEL = "0x10de", "0x8086"
_OTHER_VENDORS = {"0x1002": "AMD", "0x1da3": "Intel Gaudi"}
_OTHER_DEVICE_FILES = {
    "dev/kfd": "AMD",
    "dev/nvhost-gpu": "NVIDIA Tegra",
    "dev/nvgpu": "NVIDIA Tegra",
    "dev/neuron0": "AWS Neuron",
    "dev/davinci_manager": "Huawei Ascend",
}
_NVIDIA_FILES = ("dev/nvidiactl", "proc/driver/nvidia/gpus", "usr/lib/wsl/lib/libcuda.so.1")


class Hardware(NamedTuple):
    """The accelerators that can be detected without a driver."""

    has_nvidia: bool = False
    nvidia_pci_count: int = 0
    other_vendor: str | None = None
    possible_vendors: frozenset[str] = frozenset()
    """Includes vendors that count only if torch is built for them: integrated GPUs, and WSL's."""


class Gpu(NamedTuple):
    index: Annotated[int, Key("index")]  # type: ignore[assignment]  # hides tuple.index
    error: Annotated[str, Key("error")] = ""
    name: Annotated[str, Key("name")] = "GPU"
    uuid: Annotated[str, Key("uuid")] = ""
    pci_address: Annotated[str, Key("pci_address")] = ""
    capability: Annotated[tuple[int, int] | None, Key("capability")] = None
    total_bytes: Annotated[int, Key("total_bytes")] = 0
    used_bytes: Annotated[int, Key("used_bytes")] = 0
    process_count: Annotated[int, Key("processes")] = 0
    exclusive: Annotated[bool, Key("exclusive")] = False
    prohibited: Annotated[bool, Key("prohibited")] = False
    uncorrected_errors: Annotated[int | None, Key("uncorrected_errors")] = None
    needs_reset: Annotated[bool, Key("needs_reset")] = False
    recovery_action: Annotated[int, Key("recovery_action")] = 0
    """NVML's nvmlDeviceGpuRecoveryAction_t; 0 means none."""
    remapping_failed: Annotated[bool, Key("remapping_failed")] = False
    mig_instances: Annotated[tuple[str, ...] | None, Key("mig_instances")] = None
    """None unless the GPU is in MIG mode."""
    p2p_peers: Annotated[tuple[int, ...], Key("p2p_peers")] = ()
    nvlink_peers: Annotated[tuple[int, ...], Key("nvlink_peers")] = ()
    nvlink_mb_per_s: Annotated[int, Key("nvlink_mb_per_s")] = 0
    pcie_generation: Annotated[int, Key("pcie_generation")] = 0
    pcie_width: Annotated[int, Key("pcie_width")] = 0
    route: PciRoute = PciRoute()


class Xid(NamedTuple):
    pci_address: str
    code: int
    age_s: float


class Driver(NamedTuple):
    version: str = ""
    cuda: tuple[int, int] | None = None
    gpus: tuple[Gpu, ...] = ()
    error: str = ""
    error_code: int | None = None
    """NVML's error code. If `error` is set and this is None, NVML hung or crashed."""
    has_cuda_without_nvml: bool = False
    """libcuda is installed but NVML is not, so the GPUs may work although they cannot be listed."""
    xids: tuple[Xid, ...] | None = None


class VisibleGpus(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    """In CUDA's order. A GPU appears once for each of its MIG instances that is listed."""
    error: str = ""
    """Why CUDA_VISIBLE_DEVICES selects fewer GPUs than it lists."""
    is_order_known: bool = True
    """False if CUDA, which sorts the fastest first, may number mixed models differently."""


def find_hardware(root: Path, devices: list[PciDevice]) -> Hardware:
    vendors = [device.vendor for device in devices if device.class_code[:4] in ("0x03", "0x12")]
    other_vendors = [
        name for path, name in _OTHER_DEVICE_FILES.items() if os.path.exists(root / path)
    ]
    other_vendors += [_OTHER_VENDORS[vendor] for vendor in vendors if vendor in _OTHER_VENDORS]
    has_nvidia = _NVIDIA in vendors or any(os.path.exists(root / path) for path in _NVIDIA_FILES)
    possible_vendors = {*other_vendors, *(["Intel"] if _INTEL in vendors else [])}
    possible_vendors |= {"AMD", "Intel"} if os.path.exists(root / "dev/dxg") else set()
    return Hardware(
        has_nvidia,
        vendors.count(_NVIDIA),
        next(iter(other_vendors), None),
        frozenset(possible_vendors),
    )


def read_driver(root: Path, env: Mapping[str, str]) -> Driver:
    xid_task = BackgroundTask(lambda: _read_recent_xids(root), 2)
    try:
        report = run_helper(sys.executable, "query_nvml.py", [], env, DRIVER_TIMEOUT_S)
    except HelperError as error:
        return Driver(error=str(error))
    if "error" in report:
        return Driver(
            error=report["error"],
            error_code=report["code"],
            has_cuda_without_nvml=report["cuda_alone"],
        )
    gpus = tuple(decode_record(Gpu, gpu) for gpu in report["gpus"])
    route_task = BackgroundTask(
        lambda: tuple(gpu._replace(route=read_route(root, gpu.pci_address)) for gpu in gpus), 2
    )
    return Driver(
        report["driver"],
        report["cuda"],
        route_task.wait_for_result() or gpus,
        xids=xid_task.wait_for_result(),
    )


def get_visible_gpus(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> VisibleGpus:
    """CUDA stops at the first entry that names no device, and sees none if an entry is repeated."""
    is_one_model = len({gpu.name for gpu in gpus if not gpu.error}) <= 1
    is_order_known = is_one_model or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    visible_devices = env.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return VisibleGpus(gpus, is_order_known=is_order_known)
    selected: dict[str, Gpu] = {}
    error = ""
    for entry in map(str.strip, visible_devices.split(",")):
        match = _resolve_entry(entry, gpus)
        if match is None:
            if entry not in ("", "-1"):
                error = f"{entry[:60]!r} names no GPU here, and CUDA ignores all that follows"
            break
        if match[0] in selected:
            return VisibleGpus((), f"{entry[:60]!r} repeats a GPU, which leaves CUDA with none")
        selected[match[0]] = match[1]
    return VisibleGpus(
        tuple(selected.values()), error, is_order_known or visible_devices[:4] in ("GPU-", "MIG-")
    )


def _resolve_entry(entry: str, gpus: tuple[Gpu, ...]) -> tuple[str, Gpu] | None:
    """Return a unique key for the device that `entry` names, and its physical GPU."""
    if index_match := re.match(r"\+?([0-9]{1,9})", entry):
        matches = [(str(gpu.index), gpu) for gpu in gpus[int(index_match[1]) :][:1]]
    elif legacy_mig_match := re.fullmatch(r"MIG-(GPU-[^/]+)/[0-9]+/[0-9]+", entry):
        matches = [
            (entry, gpu) for gpu in gpus if gpu.uuid == legacy_mig_match[1] and gpu.mig_instances
        ]
    elif entry.startswith("MIG-"):
        matches = [
            (uuid, gpu)
            for gpu in gpus
            for uuid in gpu.mig_instances or ()
            if uuid.startswith(entry)
        ]
    elif entry.startswith("GPU-"):
        matches = [(str(gpu.index), gpu) for gpu in gpus if gpu.uuid.startswith(entry)]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def _read_recent_xids(root: Path) -> tuple[Xid, ...]:
    """Read the kernel log, which usually requires root, because NVML keeps no Xid history."""
    records = []
    kmsg_fd = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    try:
        while True:
            try:
                record = os.read(kmsg_fd, 65536)
            except BrokenPipeError:  # overwritten while it was being read
                continue
            except BlockingIOError:
                break
            if not record:
                break
            records.append(record)
    finally:
        os.close(kmsg_fd)
    pattern = r"(?m)^\d+,\d+,(\d+),[^;\n]*;NVRM: Xid \((?:PCI:)?([0-9a-f:]+)[^)]*\): (\d+)"
    now_s = time.monotonic()  # the log's clock: time since boot, without suspends
    xids = (
        Xid(f"{address}.0", int(code), max(now_s - int(microseconds) / 1e6, 0))
        for microseconds, address, code in re.findall(pattern, b"".join(records).decode("latin-1"))
    )
    return tuple(xid for xid in xids if xid.age_s < XID_WINDOW_S)
