"""Collects the watchdog's input from local ranks: cheap samples, and inspections with stacks."""

import asyncio
import json
import linecache
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from launchpad.diagnosis.evidence import MemoryUse
from launchpad.host import processes
from launchpad.host.activity import read_gpu_activity, read_network_bytes
from launchpad.host.memory import read_memory
from launchpad.probe.wire import STACK_DUMP_SIGNAL
from launchpad.supervisor.agent.gpu_meter import GpuMeter
from launchpad.supervisor.agent.rank import ProbeClient, Rank
from launchpad.supervisor.agent.worker_group import WorkerGroup
from launchpad.supervisor.runtime.threads import run_in_thread
from launchpad.watchdog.flight_recorder import RecorderState, read_recorder
from launchpad.watchdog.memory_monitor import (
    MemoryMonitor,
    MemoryWarning,
    read_private_bytes,
    read_process_tree_bytes,
)
from launchpad.watchdog.observations import (
    Frame,
    HostActivity,
    Inspection,
    RankInspection,
    RankRanges,
    RankState,
    Sample,
    Stack,
)
from launchpad.watchdog.rank_activity import classify_call
from launchpad.watchdog.stack_capture import StackCaptureError, capture_stacks, parse_faulthandler

_RANK_STATES: dict[str, RankState] = {"R": "running", "D": "running", "T": "stopped", "t": "traced"}
_REPLY_TIMEOUT_S = 2.0
_MAX_INSPECTED_CHILDREN = 32
_MAX_CONCURRENT_PY_SPY = 8
_MEMORY_SCAN_CPU_SHARE = 0.003  # fraction of one core


def _get_training_pid(rank: Rank) -> int:
    return rank.probe.pid if rank.probe else rank.pid


def _read_rank_state(rank: Rank) -> RankState:
    stat = None if rank.exit_code is not None else processes.read_stat(_get_training_pid(rank))
    return "exited" if stat is None or stat.has_exited else _RANK_STATES.get(stat.state, "sleeping")


class RankSampler:
    def __init__(
        self,
        worker_group: WorkerGroup,
        read_source_line: Callable[[str, int], str] = linecache.getline,
    ) -> None:
        self._read_source_line = read_source_line
        self._worker_group, self._host = worker_group, socket.gethostname()
        self._memory_monitor = MemoryMonitor(read_memory(), time.monotonic())
        self._samples: dict[int, Sample] = {}
        self._extra_ram_bytes: dict[int, int] = {}  # child processes and shared memory, by rank
        self._memory_scan_task: asyncio.Task[None] | None = None
        self._next_memory_scan_at = 0.0
        # By rank: the collective counters at the time of the read, the state, and its JSON dump.
        self._recorder_cache: dict[int, tuple[object, RecorderState, str]] = {}
        self._py_spy_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PY_SPY)
        self._has_nvml_timed_out = False
        self._gpu_meter = GpuMeter(worker_group.launch_config.env)

    def close(self) -> None:
        self._gpu_meter.close()

    async def sample_ranks(self, timeout_s: float) -> list[Sample]:
        ranks = list(self._worker_group.ranks.values())
        probes = [probe for rank in ranks if (probe := rank.probe)]
        for probe in probes:
            probe.send_request("sample")
        await ProbeClient.wait_for_replies(probes, "sample", timeout_s)
        self._samples = {rank.global_rank: self._build_sample(rank) for rank in ranks}
        for sample in self._samples.values():
            self._memory_monitor.record_size(sample.rank, sample.ram_bytes)
        return list(self._samples.values())

    def _build_sample(self, rank: Rank) -> Sample:
        probe, state, pid = rank.probe, _read_rank_state(rank), _get_training_pid(rank)
        previous = self._samples.get(rank.global_rank) or Sample(rank.global_rank)
        reply = probe.latest_messages.get("sample", {}) if probe else {}
        private_bytes = 0 if state == "exited" else read_private_bytes(pid)
        extra_bytes = self._extra_ram_bytes.get(rank.global_rank, 0)
        return Sample(
            rank=rank.global_rank,
            state=state,
            step_count=rank.step_count,
            launched_count=reply.get("launched", previous.launched_count),
            completed_count=reply.get("completed", previous.completed_count),
            waiting=reply.get("waiting", False),
            timeout_s=reply.get("timeout_s") or previous.timeout_s,
            function=reply.get("where"),
            output_bytes=rank.output_bytes,
            main_thread_ns=processes.read_main_thread_run_ns(pid),
            ram_bytes=private_bytes and max(private_bytes + extra_bytes, 0),
            location=reply.get("place"),
            stepped_at=reply.get("stepped_at") if reply.get("steps") == rank.step_count else None,
            gpu=self._gpu_meter.get_load(pid, rank.local_rank) if reply.get("on_gpu") else None,
        )

    def check_memory(self, standby_bytes: int) -> list[MemoryWarning]:
        now, samples = time.monotonic(), self._samples.values()
        if now >= self._next_memory_scan_at and (
            self._memory_scan_task is None or self._memory_scan_task.done()
        ):
            self._memory_scan_task = asyncio.ensure_future(self._scan_memory())
        warnings = [
            self._memory_monitor.update(
                now,
                read_memory(),
                {sample.rank: sample.ram_bytes for sample in samples},
                {sample.rank: sample.function for sample in samples},
                standby_bytes,
                has_trained=any(sample.step_count for sample in samples),
            )
        ]
        with suppress(OSError):
            shm = os.statvfs("/dev/shm")
            used_bytes, total_bytes = (
                (shm.f_blocks - shm.f_bfree) * shm.f_frsize,
                shm.f_blocks * shm.f_frsize,
            )
            warnings.append(self._memory_monitor.update_shm(now, used_bytes, total_bytes))
        return list(filter(None, warnings))

    async def _scan_memory(self) -> None:
        """Measure each rank's process tree, and schedule the next scan within the CPU share."""
        pids = {rank: _get_training_pid(rank) for rank in self._worker_group.ranks.values()}

        def measure_sizes() -> tuple[dict[int, int], float]:
            sizes = {
                rank.global_rank: read_process_tree_bytes([rank.pid, *rank.list_descendants()])
                - read_private_bytes(pid)
                for rank, pid in pids.items()
            }
            return sizes, time.thread_time()

        self._extra_ram_bytes, cost_s = await run_in_thread(measure_sizes)
        self._next_memory_scan_at = time.monotonic() + max(cost_s / _MEMORY_SCAN_CPU_SHARE, 1)

    def get_memory_use(self) -> MemoryUse:
        return self._memory_monitor.get_memory_use(read_memory())

    async def inspect_ranks(self, with_children: bool) -> Inspection:
        ranks = list(self._worker_group.ranks.values())
        inspections = await asyncio.gather(
            *(self._inspect_stacks(rank, with_children) for rank in ranks)
        )
        # After the stacks: with NCCL, reading the flight recorder can block while holding the GIL.
        await self._read_recorders(ranks)
        activity = await self._read_host_activity(
            any(inspection.on_gpu for inspection in inspections)
        )
        groups: dict[str, RankRanges] = {}
        inspections_by_rank = {}
        for rank, inspection in zip(ranks, inspections, strict=True):
            recorder_state = self._get_recorder_state(rank)
            groups |= recorder_state.groups
            inspections_by_rank[rank.global_rank] = self._add_activity(
                rank, inspection, recorder_state
            )
        cwd = str(self._worker_group.launch_config.spec.cwd)
        return Inspection(
            time.monotonic(), inspections_by_rank, groups, {self._host: activity}, cwd
        )

    def get_recorder_dumps(self) -> dict[int, str]:
        return {
            global_rank: dump
            for global_rank, (_, _, dump) in self._recorder_cache.items()
            if dump != "[]"
        }

    async def _inspect_stacks(self, rank: Rank, with_children: bool) -> RankInspection:
        inspection = RankInspection(rank.global_rank, self._host, _read_rank_state(rank))
        if inspection.state == "exited":
            return inspection
        stacks, note = await self._read_stacks(rank, inspection.state)
        reply = rank.probe.latest_messages.get("sample", {}) if rank.probe else {}
        stack = stacks[0] if stacks else ()
        source_path = (
            os.path.join(self._worker_group.launch_config.spec.cwd, stack[0].file) if stack else ""
        )
        inspection = replace(
            inspection,
            stack=stack,
            source_line=self._read_source_line(source_path, stack[0].line) if stack else "",
            thread_stacks=tuple(stacks[1:]),
            stack_note=note,
            is_exiting=reply.get("exiting", False)
            or bool(rank.probe and "exiting" in rank.probe.latest_messages),
            on_gpu=reply.get("on_gpu", False),
        )
        if with_children or classify_call(inspection) == "dataloader":
            children = [pid for pid in rank.list_descendants() if pid != _get_training_pid(rank)]
            child_stacks = await asyncio.gather(
                *map(self._read_child_stack, children[:_MAX_INSPECTED_CHILDREN])
            )
            inspection = replace(inspection, child_stacks=tuple(filter(None, child_stacks)))
        return inspection

    async def _read_child_stack(self, pid: int) -> Stack:
        if b"python" in processes.read_proc(pid, "maps"):
            with suppress(StackCaptureError, IndexError):
                async with self._py_spy_semaphore:
                    return (await capture_stacks(pid))[0]
        return ()

    async def _read_stacks(self, rank: Rank, state: RankState) -> tuple[list[Stack], str | None]:
        try:
            async with self._py_spy_semaphore:
                return await capture_stacks(_get_training_pid(rank)), None
        except StackCaptureError as error:
            py_spy_error = str(error)
        probe = rank.probe
        if probe is None or state in ("stopped", "traced") or "retired" in probe.latest_messages:
            return [], f"no stack, as {py_spy_error}"
        note = f"{py_spy_error}, so the stack was taken inside the rank"
        probe.send_request("stacks")
        if await ProbeClient.wait_for_replies([probe], "stacks", _REPLY_TIMEOUT_S / 2):
            threads = probe.latest_messages.get("stacks", {}).get("threads", [])
            return [tuple(Frame(*frame) for frame in thread) for thread in threads], note
        # The rank holds the GIL. faulthandler does not need it, but may interrupt a system call.
        probe.read_stack_dump()
        with suppress(OSError):
            os.kill(probe.pid, STACK_DUMP_SIGNAL)
        await asyncio.sleep(_REPLY_TIMEOUT_S / 4)
        return parse_faulthandler(probe.read_stack_dump()), note

    def _get_collective_counters(self, rank: Rank) -> object:
        """Return the counters of the probe's latest sample, or None if there is none."""
        probe = rank.probe
        if probe is None or "sample" not in probe.latest_messages:
            return None
        return [
            probe.latest_messages["sample"].get(key) for key in ("groups", "launched", "completed")
        ]

    async def _read_recorders(self, ranks: list[Rank]) -> None:
        await self.sample_ranks(_REPLY_TIMEOUT_S / 4)
        outdated = [
            (rank, probe, self._get_collective_counters(rank))
            for rank in ranks
            if (probe := rank.probe) and probe.has_replied("sample")
            if self._recorder_cache.get(rank.global_rank, (None,))[0]
            != self._get_collective_counters(rank)
        ]
        if not any(sample.waiting or sample.launched_count for sample in self._samples.values()):
            return
        for _, probe, _ in outdated:
            probe.send_request("collectives")
        await ProbeClient.wait_for_replies(
            [probe for _, probe, _ in outdated], "collectives", _REPLY_TIMEOUT_S
        )
        for rank, probe, counters in outdated:
            reply = probe.latest_messages.pop("collectives", None)
            if reply and probe.has_replied("collectives"):
                recorder_state = read_recorder(reply["groups"], reply["entries"])
                self._recorder_cache[rank.global_rank] = (
                    counters,
                    recorder_state,
                    json.dumps(reply["entries"]),
                )

    def _get_recorder_state(self, rank: Rank) -> RecorderState:
        """Return the cached state, or an empty one if the rank may have advanced since then."""
        counters, recorder_state, _ = self._recorder_cache.get(
            rank.global_rank, (None, RecorderState(), "")
        )
        is_current = rank.probe and rank.probe.has_replied("sample")
        return (
            recorder_state
            if is_current and counters == self._get_collective_counters(rank)
            else RecorderState()
        )

    @staticmethod
    def _add_activity(
        rank: Rank, inspection: RankInspection, recorder_state: RecorderState
    ) -> RankInspection:
        cpu_s, io_bytes = 0.0, 0
        if inspection.state != "exited":
            rank.output.read_pending()
            io_bytes = -rank.output_bytes
            for pid in (rank.pid, *rank.list_descendants()):
                stat, io = processes.read_stat(pid), processes.read_fields(pid, "io")
                cpu_s += stat.cpu_s if stat else 0
                io_bytes += sum(io.get(key, 0) for key in (b"rchar", b"wchar", b"read_bytes"))
        return replace(
            inspection,
            has_recorder=bool(recorder_state.last_sequence_numbers or recorder_state.pending),
            pending=recorder_state.pending,
            last_sequence_numbers=recorder_state.last_sequence_numbers,
            recent_collectives=recorder_state.recent_collectives,
            uses_p2p=recorder_state.uses_p2p,
            cpu_s=cpu_s,
            io_bytes=io_bytes,
        )

    async def _read_host_activity(self, on_gpu: bool) -> HostActivity:
        busy_gpu_count = nvlink_bytes = pcie_bytes_per_s = 0
        if on_gpu and not self._has_nvml_timed_out:
            launch_config = self._worker_group.launch_config
            try:
                busy_gpu_count, nvlink_bytes, pcie_bytes_per_s = await asyncio.wait_for(
                    run_in_thread(
                        lambda: read_gpu_activity(launch_config.rank_count, launch_config.env)
                    ),
                    5 * _REPLY_TIMEOUT_S,
                )
            except TimeoutError:
                self._has_nvml_timed_out = True
        return HostActivity(read_network_bytes() + nvlink_bytes, pcie_bytes_per_s, busy_gpu_count)
