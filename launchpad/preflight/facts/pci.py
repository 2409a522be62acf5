"""Reads the PCI bus from sysfs: its devices, and the bridges that lead to a device."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from launchpad.host.memory import read_text

_ACS_CAPABILITY = 0x000D
_ACS_VALIDATES_OR_REDIRECTS = 0b1101  # SrcValid, ReqRedir, CmpltRedir


class PciDevice(NamedTuple):
    vendor: str
    class_code: str


class PciRoute(NamedTuple):
    """The path from the CPU to one device."""

    hops: tuple[str, ...] = ()
    """The host bridge, then each bridge."""
    acs_bridges: tuple[str, ...] | None = None
    """The bridges with ACS enabled. None if that cannot be read, which requires root."""
    iommu_translates: bool = False


def list_devices(root: Path) -> list[PciDevice]:
    directory = root / "sys/bus/pci/devices"
    return [
        PciDevice(
            *(read_text(f"{directory}/{address}/{name}").strip() for name in ("vendor", "class"))
        )
        for address in list_directory(directory)
    ]


def read_route(root: Path, address: str) -> PciRoute:
    device = Path(os.path.realpath(root / "sys/bus/pci/devices" / address))
    hops = [
        parent
        for parent in reversed(device.parents)
        if re.fullmatch(r"(pci)?[0-9a-f]{4,}:[0-9a-f:.]+", parent.name)
    ]
    states = {bridge.name: _is_acs_enabled(bridge / "config") for bridge in hops[1:]}
    return PciRoute(
        tuple(hop.name for hop in hops),
        None
        if None in states.values()
        else tuple(name for name, is_enabled in states.items() if is_enabled),
        read_text(device / "iommu_group/type").startswith("DMA"),
    )


def list_directory(directory: Path) -> list[str]:
    """Return the entries in natural order, or an empty list if `directory` cannot be read."""
    try:
        return sorted(os.listdir(directory), key=lambda name: (len(name), name))
    except OSError:
        return []


def _is_acs_enabled(config: Path) -> bool | None:
    """Walk the extended capabilities, which start at 0x100 in the configuration space."""
    try:
        with config.open("rb", buffering=0) as file:
            offset, visited_offsets = 0x100, set()
            while offset >= 0x100 and offset not in visited_offsets:
                visited_offsets.add(offset)
                entry = os.pread(file.fileno(), 8, offset)
                if len(entry) < 8:
                    return None
                header = int.from_bytes(entry[:4], "little")
                if header & 0xFFFF == _ACS_CAPABILITY:
                    return bool(entry[6] & _ACS_VALIDATES_OR_REDIRECTS)
                offset = header >> 20 & 0xFFC
    except OSError:
        return None
    return False
