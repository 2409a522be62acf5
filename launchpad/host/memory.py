"""Reads the job's RAM limit: the lowest of its cgroup limits, Slurm's limit and physical RAM."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

MACHINE = "the machine's RAM"
CGROUP = "the cgroup's memory limit"
SLURM = "the Slurm job's memory"


@dataclass(frozen=True)
class HostMemory:
    limit_bytes: int
    source: str
    available_bytes: int
    """What can still be allocated. Page cache counts as free; tmpfs, such as /dev/shm, does not."""
    oom_kills: int | None


@dataclass(frozen=True)
class _MemoryLimit:
    limit_bytes: int
    available_bytes: int
    source: str


def read_memory(root: Path = Path("/"), env: Mapping[str, str] = os.environ) -> HostMemory:
    meminfo = read_text(f"{root}/proc/meminfo")
    total_kib = _parse_field(meminfo, "MemTotal:") or 0
    total_bytes = total_kib * 1024 or _pages_to_bytes(os.sysconf("SC_PHYS_PAGES"))
    free_kib = _parse_field(meminfo, "MemAvailable:")
    directories = list_cgroup_directories(root, "memory")
    limits = [
        _MemoryLimit(total_bytes, total_bytes if free_kib is None else free_kib * 1024, MACHINE),
        *_read_cgroup_limits(directories, total_bytes),
    ]
    lowest = min(limits, key=lambda candidate: candidate.limit_bytes)
    limit_bytes, source = lowest.limit_bytes, lowest.source
    available_bytes = min(candidate.available_bytes for candidate in limits)
    slurm_bytes = _get_slurm_limit_bytes(env)
    if slurm_bytes == limit_bytes:
        source = SLURM
    elif 0 < slurm_bytes < limit_bytes:
        limit_bytes, source = slurm_bytes, SLURM
        available_bytes = min(available_bytes, slurm_bytes - _read_process_tree_rss(root))
    return HostMemory(
        limit_bytes, source, max(available_bytes, 0), _read_oom_kill_count(root, directories)
    )


def list_cgroup_directories(root: Path, controller: str) -> tuple[str, ...]:
    """Return this process's cgroup directory for `controller`, then each visible ancestor."""
    return _resolve_cgroup_directories(root, controller, read_text(f"{root}/proc/self/cgroup"))


def read_text(path: str | Path) -> str:
    """Return the text of a kernel file, or an empty string if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


@lru_cache(maxsize=8)
def _resolve_cgroup_directories(root: Path, controller: str, membership: str) -> tuple[str, ...]:
    paths = {
        name: path
        for names, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", membership)
        for name in names.split(",")
    }
    is_v1 = controller in paths
    cgroup_path = PurePosixPath(paths.get(controller) or paths.get("") or "/")
    # Reversed, because a later mount hides an earlier one.
    mounts = [
        (PurePosixPath(mount_root), root / mount_point.lstrip("/"))
        for mount_root, mount_point, fs_type, options in _read_cgroup_mounts(root)
        if (fs_type == "cgroup" and controller in options if is_v1 else fs_type == "cgroup2")
    ][::-1]
    for mount_root, mount_directory in mounts:
        if cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts:
            relative_path = cgroup_path.relative_to(mount_root)
            if (mount_directory / relative_path).is_dir():
                return tuple(
                    str(mount_directory / part) for part in (relative_path, *relative_path.parents)
                )
    # In a container, the path is relative to the host, and the mount is the container's cgroup.
    return tuple(str(mount_directory) for _, mount_directory in mounts[:1])


def _read_cgroup_mounts(root: Path) -> Iterator[tuple[str, str, str, list[str]]]:
    pattern = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for mount_root, mount_point, fs_type, options in re.findall(
        pattern, read_text(root / "proc/self/mountinfo")
    ):
        yield _unescape(mount_root), _unescape(mount_point), fs_type, options.split(",")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read_cgroup_limits(directories: tuple[str, ...], machine_bytes: int) -> Iterator[_MemoryLimit]:
    for directory in directories:
        if v1_limit := _read_integer(f"{directory}/memory.limit_in_bytes"):
            limit, usage_file, prefix = v1_limit, "memory.usage_in_bytes", "total_"
            if directory == directories[-1]:  # includes ancestors hidden from a container
                stat = read_text(f"{directory}/memory.stat")
                limit = min(limit, _parse_field(stat, "hierarchical_memory_limit") or limit)
        else:
            limit = _read_integer(f"{directory}/memory.max")
            usage_file, prefix = "memory.current", ""
        if 0 < limit < machine_bytes:
            stat = read_text(f"{directory}/memory.stat")
            # tmpfs pages are in `cache` and `file`, but not on these two lists.
            reclaimable = (f"{prefix}active_file", f"{prefix}inactive_file", "slab_reclaimable")
            used_bytes = _read_integer(f"{directory}/{usage_file}") - sum(
                _parse_field(stat, name) or 0 for name in reclaimable
            )
            yield _MemoryLimit(limit, limit - max(used_bytes, 0), CGROUP)


def _get_slurm_limit_bytes(env: Mapping[str, str]) -> int:
    """Return Slurm's memory limit. As in Slurm, 0 means no limit."""

    def get_variable(name: str) -> int:
        return _parse_integer(env.get(f"SLURM_{name}", ""))

    megabytes = (
        get_variable("MEM_PER_NODE")
        or get_variable("MEM_PER_GPU") * get_variable("GPUS_ON_NODE")
        or get_variable("MEM_PER_CPU") * get_variable("CPUS_ON_NODE")
    )
    return megabytes * 1024**2


def _read_process_tree_rss(root: Path) -> int:
    """Return the total RSS of this process tree, which Slurm limits if it uses no cgroup."""
    self_directory = root / "proc/self"
    page_count = _parse_integer(
        read_text(self_directory / "statm").partition(" ")[2].partition(" ")[0]
    )
    pending_pids = [
        pid for path in self_directory.glob("task/*/children") for pid in read_text(path).split()
    ]
    while pending_pids:
        pid = pending_pids.pop()
        page_count += _parse_integer(
            read_text(f"{root}/proc/{pid}/statm").partition(" ")[2].partition(" ")[0]
        )
        pending_pids += read_text(f"{root}/proc/{pid}/task/{pid}/children").split()
    return _pages_to_bytes(page_count)


def _read_oom_kill_count(root: Path, directories: tuple[str, ...]) -> int | None:
    for directory in directories:
        events = read_text(f"{directory}/memory.oom_control") or read_text(
            f"{directory}/memory.events"
        )
        if (kill_count := _parse_field(events, "oom_kill")) is not None:
            return kill_count
    return _parse_field(read_text(f"{root}/proc/vmstat"), "oom_kill")


def _parse_field(text: str, name: str) -> int | None:
    match = re.search(rf"\n{name} +(\d+)", "\n" + text)
    return int(match[1]) if match else None


def _read_integer(path: str) -> int:
    return _parse_integer(read_text(path))


def _parse_integer(text: str) -> int:
    return int(text) if re.fullmatch(r"\s*[0-9]{1,20}\s*", text) else 0


def _pages_to_bytes(count: int) -> int:
    return count * os.sysconf("SC_PAGE_SIZE")
