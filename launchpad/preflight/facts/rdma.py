"""Reads the InfiniBand and RoCE devices from sysfs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from launchpad.host.memory import read_text
from launchpad.preflight.facts.pci import PciDevice, list_directory
from launchpad.preflight.facts.python import parse_version
from launchpad.preflight.helper_process import HelperError, run_helper
from launchpad.preflight.nccl_settings import NcclSettings

TIMEOUT_S = 10
_MAX_GID_COUNT = 32
_PEER_MEMORY_MODULES = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
)


class Port(NamedTuple):
    device: str
    number: int
    link_layer: str
    state: str
    physical_state: str
    rate: str
    gigabits_per_s: float
    board: str
    has_carried_traffic: bool
    device_file: str | None
    """None if sysfs shows the device but /dev does not, as in a container."""
    is_accessible: bool
    gids: dict[int, str]
    """RoCE only: the type of each GID that is in use."""

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


class Rdma(NamedTuple):
    ports: tuple[Port, ...] = ()
    pci_adapter_count: int = 0
    verbs_device_count: int | None = None
    """How many devices libibverbs lists. None if it cannot be loaded."""
    gpudirect: str = ""


def read_rdma(
    root: Path,
    devices: list[PciDevice],
    settings: NcclSettings,
    python: str,
    env: Mapping[str, str],
) -> Rdma | None:
    adapter_count = sum(device.class_code[:6] in ("0x0207", "0x0c06") for device in devices)
    verbs_directory = root / "sys/class/infiniband_verbs"
    device_files = {
        read_text(verbs_directory / name / "ibdev").strip(): name
        for name in list_directory(verbs_directory)
    }
    ports = tuple(
        _read_port(root, device, int(number), device_files.get(device), settings)
        for device in list_directory(root / "sys/class/infiniband")
        for number in list_directory(root / "sys/class/infiniband" / device / "ports")
    )
    if not ports:
        return Rdma(pci_adapter_count=adapter_count)
    try:
        library = [settings.get("NCCL_IBVERBS_LIB")]
        verbs_device_count = run_helper(python, "query_verbs.py", library, env, TIMEOUT_S)[
            "devices"
        ]
    except HelperError:
        return None
    return Rdma(ports, adapter_count, verbs_device_count, _detect_gpudirect(root))


def _read_port(
    root: Path, device: str, number: int, device_file: str | None, settings: NcclSettings
) -> Port:
    directory = root / "sys/class/infiniband" / device

    def read_attribute(name: str) -> str:
        return read_text(f"{directory}/ports/{number}/{name}").strip()

    link_layer, rate = read_attribute("link_layer"), read_attribute("rate")
    gigabits = re.match(r"[0-9]+(\.[0-9]+)?", rate)
    indices = {*range(_MAX_GID_COUNT), settings.get_integer("NCCL_IB_GID_INDEX")}
    path = f"dev/infiniband/{device_file}"
    return Port(
        device,
        number,
        link_layer,
        state=read_attribute("state").rpartition(": ")[2],
        physical_state=read_attribute("phys_state").rpartition(": ")[2],
        rate=rate,
        gigabits_per_s=float(gigabits[0]) if gigabits else 0,
        board=read_text(directory / "board_id").strip(),
        has_carried_traffic=read_attribute("counters/port_rcv_data") not in ("", "0"),
        device_file=f"/{path}" if os.path.exists(root / path) else None,
        is_accessible=os.access(root / path, os.R_OK | os.W_OK),
        gids={
            index: read_attribute(f"gid_attrs/types/{index}")
            for index in (sorted(indices) if link_layer == "Ethernet" else ())
            if read_attribute(f"gids/{index}").strip("0:") not in ("", "fe8")
        },
    )


def _detect_gpudirect(root: Path) -> str:
    if any(os.path.exists(root / path) for path in _PEER_MEMORY_MODULES):
        return "nvidia-peermem"
    is_open_driver = "Open Kernel Module" in read_text(root / "proc/driver/nvidia/version")
    kernel = parse_version(read_text(root / "proc/sys/kernel/osrelease"))
    return "DMA-BUF" if is_open_driver and kernel >= (5, 12) else ""
