"""Runs one all-reduce test in new rank processes, and classifies its result."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import NamedTuple

from launchpad.host.memory import read_text
from launchpad.preflight.helper_process import (
    PROGRAMS_DIRECTORY,
    BackgroundTask,
    HelperProcess,
    HelperReport,
    read_until,
)

# Importing torch from an uncached network file system is slow, but is no communication fault.
START_TIMEOUT_S = 180
# How long this node's ranks wait for the ranks of other nodes.
JOIN_TIMEOUT_S = 45
# These variables would make the test use the job's own rendezvous and log files.
_REMOVED_VARIABLES = ("NCCL_COMM_ID", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS")


class AllReduceResult(Enum):
    PASSED = "passed"
    HUNG = "hung"
    WRONG_VALUES = "delivered wrong values"
    FAILED = "failed"
    UNREACHABLE = "could not connect"
    NO_CUDA = "could not start CUDA"
    NOT_RUN = "could not be tried"


class AllReduceTest(NamedTuple):
    outcome: AllReduceResult
    detail: str = ""
    bytes_per_s: float = 0
    is_unkillable: bool = False
    """A rank survived SIGKILL, so the driver needs a reset and further tests are meaningless."""

    @property
    def is_communication_failure(self) -> bool:
        return self.outcome in (
            AllReduceResult.HUNG,
            AllReduceResult.WRONG_VALUES,
            AllReduceResult.FAILED,
        )


class StoreAddress(NamedTuple):
    """The TCPStore of a multi-node test, which rank 0 hosts, and this node's range of ranks."""

    host: str
    port: int
    first_rank: int
    world_size: int


def get_collective_timeout_s(world_size: int) -> float:
    """The first collective includes NCCL's initialization, which grows with `world_size`."""
    return min(15 + 2 * world_size, 120 + world_size / 50)


def run_all_reduce_test(
    python: str,
    env: Mapping[str, str],
    rank_count: int,
    extended_timeout: bool = False,
    *,
    backend: str = "nccl",
    store_address: StoreAddress | None = None,
) -> AllReduceTest:
    first_rank, world_size = (
        (store_address.first_rank, store_address.world_size) if store_address else (0, rank_count)
    )
    env = {name: value for name, value in env.items() if name not in _REMOVED_VARIABLES}
    env = {**env, "NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1"}
    processes: list[HelperProcess] = []
    try:
        with tempfile.TemporaryDirectory(
            prefix="launchpad-", ignore_cleanup_errors=True
        ) as directory:
            store_arguments = (
                [store_address.host, str(store_address.port)]
                if store_address
                else [f"{directory}/store"]
            )
            for local_rank in range(rank_count):
                arguments = [
                    backend,
                    str(local_rank),
                    str(first_rank + local_rank),
                    str(world_size),
                    *store_arguments,
                ]
                processes.append(
                    HelperProcess(
                        [python, str(PROGRAMS_DIRECTORY / "all_reduce.py"), *arguments], env, None
                    )
                )
            test = _monitor_ranks(
                processes,
                get_collective_timeout_s(world_size) * (4 if extended_timeout else 1),
                store_address,
            )
    except OSError as error:
        test = AllReduceTest(AllReduceResult.NOT_RUN, str(error))
    finally:
        have_all_exited = _terminate_ranks(processes)
    return test._replace(is_unkillable=not have_all_exited)


def _monitor_ranks(
    processes: list[HelperProcess], collective_timeout_s: float, store_address: StoreAddress | None
) -> AllReduceTest:
    def find_failure() -> AllReduceTest | None:
        ranked_processes = enumerate(processes, store_address.first_rank if store_address else 0)
        return next(
            filter(None, (_get_rank_failure(rank, process) for rank, process in ranked_processes)),
            None,
        )

    def count_reports() -> int:
        return sum(len(process.reports) for process in processes)

    def has_new_report(previous_count: int) -> bool:
        return count_reports() > previous_count or find_failure() is not None

    def wait_for_stage(stage: str, timeout_s: float) -> bool:
        """Wait until all ranks report `stage`. Any report restarts the timeout."""
        while not all(_find_report(process, stage) or _is_done(process) for process in processes):
            if find_failure() or not read_until(
                processes, partial(has_new_report, count_reports()), timeout_s
            ):
                return False
        return True

    if not wait_for_stage("ready", START_TIMEOUT_S):
        return find_failure() or AllReduceTest(
            AllReduceResult.NOT_RUN, f"its ranks did not start in {START_TIMEOUT_S} s"
        )
    if store_address and not wait_for_stage(
        "joined", JOIN_TIMEOUT_S + store_address.world_size / 200
    ):
        if all(_find_report(process, "connected") for process in processes):
            return find_failure() or AllReduceTest(
                AllReduceResult.HUNG, "other nodes' ranks did not join"
            )
        address = f"{store_address.host}, port {store_address.port}"
        return find_failure() or AllReduceTest(
            AllReduceResult.UNREACHABLE, f"no response from {address}"
        )
    if not wait_for_stage("passed", collective_timeout_s):
        return find_failure() or AllReduceTest(
            AllReduceResult.HUNG, f"no result in {collective_timeout_s:g} s"
        )
    wait_for_stage("released", collective_timeout_s)
    wait_for_stage("closed", 5)
    bandwidths = [
        report["bytes_per_s"]
        for process in processes
        if (report := _find_report(process, "passed"))
    ]
    return AllReduceTest(AllReduceResult.PASSED, bytes_per_s=min(bandwidths))


def _find_report(process: HelperProcess, stage: str) -> HelperReport | None:
    return next((report for report in process.reports if report["stage"] == stage), None)


def _is_done(process: HelperProcess) -> bool:
    """After a rank has passed, an error or exit is expected when its peers exit."""
    return bool(
        _find_report(process, "passed") and (process.is_at_eof or _find_report(process, "error"))
    )


def _get_rank_failure(rank: int, process: HelperProcess) -> AllReduceTest | None:
    if wrong_report := _find_report(process, "wrong"):
        return AllReduceTest(
            AllReduceResult.WRONG_VALUES, f"on rank {rank}, {wrong_report['text']}"
        )
    error = _find_report(process, "error")
    if _find_report(process, "passed") or not (error or process.is_at_eof):
        return None
    text = error["text"].partition("\n")[0] if error else process.get_last_line()
    # NCCL's first warning names the cause; torch's exception only reports that NCCL failed.
    if warning := re.search(r"NCCL WARN (.{1,200})", process.output):
        text = f"{text[:120]} (NCCL: {warning[1]})"
    if re.search("(?i)out of memory|address already in use", text) or not _find_report(
        process, "imported"
    ):
        return AllReduceTest(AllReduceResult.NOT_RUN, text)
    return AllReduceTest(
        AllReduceResult.FAILED if _find_report(process, "ready") else AllReduceResult.NO_CUDA, text
    )


def _terminate_ranks(processes: list[HelperProcess]) -> bool:
    """Kill the ranks, and return whether all of them exited.

    Also remove the shared memory segments that NCCL leaves, which would fill a small /dev/shm.
    """
    map_paths = [f"/proc/{process.pid}/maps" for process in processes]
    read_task = BackgroundTask(lambda: "".join(map(read_text, map_paths)), 1)
    try:
        segments = re.findall(r"(?m) (/dev/shm/nccl-[\w-]+)$", read_task.wait_for_result() or "")
    finally:
        for process in processes:
            process.kill()
        exit_flags = [process.close(timeout_s=15 / len(processes) + 5) for process in processes]
    for segment in set(segments):
        with suppress(OSError):
            os.unlink(segment)
    return all(exit_flags)
