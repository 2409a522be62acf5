"""Reads the resource limits that the job inherits, and the free space of its file systems."""

import math
import os
import re
import resource
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from launchpad.host.memory import list_cgroup_directories, read_text

CAP_IPC_LOCK, CAP_SYS_PTRACE, CAP_SYS_NICE = 14, 19, 23
_MAX_FILES_MEASURED = 2000


class DiskSpace(NamedTuple):
    total_bytes: int
    free_bytes: int
    writable: bool


class Disk(NamedTuple):
    directory: Path
    space: DiskSpace
    newest_entry_bytes: int


class System(NamedTuple):
    container: Literal["kubernetes", "docker"] | None
    virtual_machine: bool
    boot_id: str
    capabilities: int
    cpu_count: int
    cpu_quota: float
    open_files: tuple[float, float]
    memlock_bytes: tuple[float, float]
    ptrace_scope: int
    shm: DiskSpace | None

    def has_capability(self, capability: int) -> bool:
        return bool(self.capabilities >> capability & 1)


def read_system(root: Path, env: Mapping[str, str]) -> System:
    capabilities = re.search(r"CapEff:\s*(\w+)", read_text(root / "proc/self/status"))
    in_docker = any(os.path.exists(root / name) for name in (".dockerenv", "run/.containerenv"))
    return System(
        "kubernetes" if "KUBERNETES_SERVICE_HOST" in env else "docker" if in_docker else None,
        virtual_machine=_has_hypervisor(root),
        boot_id=read_boot_id(root),
        capabilities=int(capabilities[1], 16) if capabilities else 0,
        cpu_count=len(os.sched_getaffinity(0)),
        cpu_quota=min(map(_read_cpu_quota, list_cgroup_directories(root, "cpu")), default=math.inf),
        open_files=_get_limits(resource.RLIMIT_NOFILE),
        memlock_bytes=_get_limits(resource.RLIMIT_MEMLOCK),
        ptrace_scope=int(read_text(root / "proc/sys/kernel/yama/ptrace_scope") or 0),
        shm=read_space(root / "dev/shm") if os.path.isdir(root / "dev/shm") else None,
    )


def read_boot_id(root: Path) -> str:
    return read_text(root / "proc/sys/kernel/random/boot_id").strip()


def read_space(directory: Path) -> DiskSpace:
    statistics = os.statvfs(directory)
    writable = os.access(directory, os.W_OK | os.X_OK)
    return DiskSpace(
        statistics.f_blocks * statistics.f_frsize,
        statistics.f_bavail * statistics.f_frsize,
        writable,
    )


def read_disk(checkpoint_dir: Path | None, cwd: Path) -> Disk:
    requested_directory = checkpoint_dir or cwd
    directory = next(
        path for path in (requested_directory, *requested_directory.parents) if os.path.isdir(path)
    )
    return Disk(
        directory,
        read_space(directory),
        _measure_newest_entry(directory) if directory == checkpoint_dir else 0,
    )


def _measure_newest_entry(directory: Path) -> int:
    """Return the size of the largest recent entry. With very many files, it is a lower bound."""
    size_bytes = 0
    with suppress(OSError), os.scandir(directory) as listing:
        entries = [
            entry for entry in islice(listing, _MAX_FILES_MEASURED) if not entry.is_symlink()
        ]
        # A log or a `latest` marker file is often written just after the checkpoint.
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[-3:]:
            descendants = islice(Path(entry).rglob("*"), _MAX_FILES_MEASURED)
            paths = descendants if entry.is_dir() else [Path(entry)]
            size_bytes = max(size_bytes, sum(path.lstat().st_size for path in paths))
    return size_bytes


def _has_hypervisor(root: Path) -> bool:
    # The first CPU is enough, and reading them all is slow.
    with suppress(OSError), open(root / "proc/cpuinfo", "rb", buffering=0) as file:
        return b" hypervisor" in file.read(4096)
    return False


def _read_cpu_quota(directory: str) -> float:
    fields = (
        read_text(f"{directory}/cpu.max")
        or read_text(f"{directory}/cpu.cfs_quota_us") + read_text(f"{directory}/cpu.cfs_period_us")
    ).split()
    return int(fields[0]) / int(fields[1]) if len(fields) == 2 and fields[0].isdigit() else math.inf


def _get_limits(kind: int) -> tuple[float, float]:
    soft, hard = (
        math.inf if limit == resource.RLIM_INFINITY else limit for limit in resource.getrlimit(kind)
    )
    return soft, hard
