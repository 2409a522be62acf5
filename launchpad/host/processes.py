"""Reads process state from /proc. psutil lacks a zombie's exit code and a thread's run time."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

lazy import psutil

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40


@dataclass(frozen=True)
class ProcessStat:
    state: str
    session: int
    cpu_s: float  # includes reaped children
    thread_count: int
    exit_code: int
    parent_pid: int
    is_fork: bool  # it has not called exec since it was forked

    @property
    def has_exited(self) -> bool:
        # The main thread becomes a zombie while other threads are exiting and still hold the GPU.
        return self.state in "ZX" and self.thread_count <= 1


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def read_stat(pid: int) -> ProcessStat | None:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 50:
        return None
    state, status = fields[0].decode(), int(fields[49])
    return ProcessStat(
        state=state,
        session=int(fields[3]),
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_PER_S,
        thread_count=int(fields[17]),
        exit_code=-(status & 0x7F) or status >> 8 & 0xFF,
        parent_pid=int(fields[1]),
        is_fork=bool(int(fields[6]) & _PF_FORKNOEXEC),
    )


def read_fields(pid: int, name: str) -> dict[bytes, int]:
    """Parse the numeric `Name: 123` lines of /proc/`pid`/`name`."""
    rows = map(bytes.split, read_proc(pid, name).splitlines())
    return {row[0].rstrip(b":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def read_environment(pid: int) -> dict[str, str]:
    """Return the variables that the process was started with."""
    assignments = filter(None, os.fsdecode(read_proc(pid, "environ")).split("\0"))
    return dict(assignment.partition("=")[::2] for assignment in assignments)


def read_main_thread_run_ns(pid: int) -> int | None:
    fields = read_proc(pid, "schedstat").split()
    return int(fields[0]) or None if fields else None


def list_descendants(pid: int, skip: Collection[int] = ()) -> list[int]:
    """Return the descendants of `pid`, parents first, without the subtrees of `skip`."""
    has_children_file = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
    get_children = _read_children if has_children_file else _scan_for_children()
    pids = [pid]
    for parent in pids:
        pids += (child for child in get_children(parent) if child not in skip)
    return pids[1:]


def _read_children(pid: int) -> list[int]:
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child)
        for thread_id in thread_ids
        for child in read_proc(pid, f"task/{thread_id}/children").split()
    ]


def _scan_for_children() -> Callable[[int], list[int]]:
    children: defaultdict[int, list[int]] = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return children.__getitem__
