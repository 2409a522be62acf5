"""Keeps a standby: the next attempt's ranks, started early and with their imports preloaded.

The standby is discarded if it dies, if RAM runs low, or if the installed packages change.
"""

import asyncio
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from launchpad.host.memory import read_memory
from launchpad.host.processes import read_fields
from launchpad.probe.standby.sources import find_module_in, get_stat_fingerprint
from launchpad.probe.wire import Message
from launchpad.supervisor.agent.launchers.torchrun.worker_group import TorchrunWorkerGroup
from launchpad.supervisor.agent.worker_group import WorkerSpec
from launchpad.units import format_size

ImportPlan = Message  # recorded by `probe.standby.import_recorder`
SourceReader = Callable[[str], bytes | None]  # the code snapshot's version of a changed file

_RETRY_DELAY_S = 60
_PACKAGE_CHECK_INTERVAL_S = 5
_MIN_RANK_BYTES = 16 * 1024 * 1024
_PACKAGES_DIRECTORY = re.compile(r".*/(?:site|dist)-packages(?=/)")


def get_stale_reason(plan: ImportPlan, read_original: SourceReader) -> str | None:
    """Return why `plan` is no longer valid, or None.

    An edit may have added a seed or a setting before an import, and a new file may shadow an
    installed module.
    """
    for path, fingerprint in plan["user_files"].items():
        if get_stat_fingerprint(path) != fingerprint and read_original(path) is None:
            return f"{path} was edited"
    libraries = set(plan["top_names"])
    for directory in plan["user_folders"]:
        if path := find_module_in(directory, libraries):
            return f"{path} may shadow an installed module"
    return None


def _list_directory(directory: str) -> frozenset[str]:
    with suppress(OSError):
        return frozenset(os.listdir(directory)) - {"__pycache__"}
    return frozenset()


class _InstalledFiles:
    """Fingerprints of the installed files that a standby loads, taken before it loads them."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, list[int] | None] = {}
        self._directory_entries: dict[str, frozenset[str]] = {}

    def add(self, files: list[str]) -> None:
        for path in files:
            if path not in self._fingerprints:
                self._fingerprints[path] = get_stat_fingerprint(path)
                packages = _PACKAGES_DIRECTORY.match(path)
                if packages and packages[0] not in self._directory_entries:
                    self._directory_entries[packages[0]] = _list_directory(packages[0])

    def have_packages_changed(self) -> bool:
        return any(
            _list_directory(directory) != entries
            for directory, entries in self._directory_entries.items()
        )

    def has_any_change(self) -> bool:
        return self.have_packages_changed() or any(
            get_stat_fingerprint(path) != fingerprint
            for path, fingerprint in self._fingerprints.items()
        )


class Standby:
    def __init__(
        self, report: Callable[..., None], read_original: SourceReader = lambda path: None
    ) -> None:
        self.worker_group: TorchrunWorkerGroup | None = None
        self.size_bytes = 0
        self._report, self._read_original = report, read_original
        # These four are keyed by local rank. A plan outlives the attempt that recorded it.
        self._plans: dict[int, ImportPlan] = {}
        self._plan_attempts: dict[int, int] = {}  # the attempt that recorded the plan
        self._preload_limits: dict[int, tuple[int, str]] = {}  # failed step's index, and reason
        self._preload_requests: dict[int, tuple[object, int]] = {}  # probe, and step count
        self._installed_files = _InstalledFiles()
        self._close_tasks: set[asyncio.Task[object]] = set()
        self._next_spawn_at = self._packages_checked_at = 0.0
        self._reported_state: tuple[str, str | None] | None = None

    def record_import_plan(self, attempt_number: int, local_rank: int, plan: ImportPlan) -> None:
        """Store one rank's plan. Only cold-started ranks record one, so keep the other plans."""
        if "invalid" in plan:  # the preloaded imports do not match what the rank imports
            self._plans.pop(local_rank, None)
            self.discard()
            self._set_state("dropped", plan["invalid"])
            return
        if self._plan_attempts.get(local_rank) != attempt_number:
            self._preload_limits.pop(local_rank, None)
        self._plans[local_rank], self._plan_attempts[local_rank] = plan, attempt_number

    def maintain(
        self, active_group: TorchrunWorkerGroup, spawn: Callable[[], TorchrunWorkerGroup]
    ) -> None:
        """Discard, spawn or preload the standby. Called periodically while the job trains."""
        if self.worker_group and (reason := self._get_discard_reason(self.worker_group)):
            self.discard(reason)
        is_due = time.monotonic() >= self._next_spawn_at and self._is_size_known(active_group)
        if self.worker_group is None and is_due and self._fits_in_memory(active_group):
            self.worker_group = spawn()
            self._installed_files, self._preload_requests = _InstalledFiles(), {}
            self.worker_group.listener.on_message = self._on_message
            self._set_state("warming")
        if self.worker_group:
            self._request_preloads(self.worker_group)
        for rank in active_group.ranks.values():
            is_plan_current = (
                self._plan_attempts.get(rank.local_rank) == active_group.attempt_number
            )
            plan = self._plans.get(rank.local_rank) if is_plan_current else None
            if rank.probe and rank.probe.has_replied("sample"):
                version = plan["version"] if plan else None
                rank.probe.connection.send({"kind": "imports", "known": version})

    def pop_worker_group(
        self, worker_spec: WorkerSpec
    ) -> tuple[TorchrunWorkerGroup | None, str | None]:
        """Return the standby if it matches `worker_spec`, and why its imports are stale, if so."""
        if self.worker_group and self.worker_group.worker_spec != worker_spec:
            self.discard()
        if self.worker_group and self._has_died(self.worker_group):
            self.discard("it died")
        if self.worker_group and self._installed_files.has_any_change():
            self.discard("the installed packages changed")
        worker_group, self.worker_group = self.worker_group, None
        self._next_spawn_at, self._reported_state = 0.0, None
        reasons = (get_stale_reason(plan, self._read_original) for plan in self._plans.values())
        stale_reason = next(filter(None, reasons), None)
        if stale_reason:
            self._plans = {}
        return worker_group, stale_reason

    def is_warm(self, worker_group: TorchrunWorkerGroup) -> bool:
        return bool(self._preload_requests) and worker_group.has_all_ranks

    def discard(self, reason: str | None = None) -> None:
        if self.worker_group is None:
            return
        worker_group, self.worker_group, self._preload_requests = self.worker_group, None, {}
        worker_group.send_signal(signal.SIGKILL)
        task = asyncio.ensure_future(worker_group.close(exit_timeout_s=0, kill_timeout_s=10))
        self._close_tasks.add(task)
        task.add_done_callback(self._close_tasks.discard)
        if reason:
            self._set_state("dropped", reason)

    async def wait_for_discarded(self) -> None:
        await asyncio.gather(*self._close_tasks)

    def _is_size_known(self, active_group: TorchrunWorkerGroup) -> bool:
        """Return whether each probed rank has sent its plan, which has the size of its imports."""
        probed_ranks = (local_rank for local_rank, rank in active_group.ranks.items() if rank.probe)
        return not active_group.launch_config.runs_python or all(
            local_rank in self._plans for local_rank in probed_ranks
        )

    def _fits_in_memory(self, active_group: TorchrunWorkerGroup) -> bool:
        torchrun_bytes = read_fields(active_group.torchrun_pid, "status").get(b"RssAnon", 0) * 1024
        rank_sizes = [
            self._plans.get(local_rank, {}).get("bytes", 0) for local_rank in active_group.ranks
        ]
        self.size_bytes = torchrun_bytes + sum(max(size, _MIN_RANK_BYTES) for size in rank_sizes)
        if read_memory().available_bytes >= 2 * self.size_bytes:
            return True
        if self._reported_state is None:
            self._set_state("off", f"it needs {format_size(2 * self.size_bytes)} of free RAM")
        return False

    def _get_discard_reason(self, worker_group: TorchrunWorkerGroup) -> str | None:
        now = time.monotonic()
        if self._has_died(worker_group):
            self._next_spawn_at = now + _RETRY_DELAY_S
            return "it died"
        if read_memory().available_bytes < self.size_bytes:
            self._next_spawn_at = now + _RETRY_DELAY_S
            return "available RAM is too low"
        if now - self._packages_checked_at > _PACKAGE_CHECK_INTERVAL_S:
            self._packages_checked_at = now
            if self._installed_files.have_packages_changed():
                self._next_spawn_at = now + _RETRY_DELAY_S  # pip may still be running
                return "the installed packages changed"
        return None

    @staticmethod
    def _has_died(worker_group: TorchrunWorkerGroup) -> bool:
        return worker_group.launcher_exit_code is not None or any(
            rank.poll() is not None for rank in worker_group.ranks.values()
        )

    def _request_preloads(self, worker_group: TorchrunWorkerGroup) -> None:
        reasons, is_ready = [], worker_group.has_all_ranks
        for rank in worker_group.ranks.values():
            plan = self._plans.get(rank.local_rank)
            if plan is None:
                continue
            worker_group.start_program(rank)
            limit, reason = self._preload_limits.get(rank.local_rank, (None, plan["stopped"]))
            steps, probe = plan["steps"][:limit], rank.probe
            reasons.append(reason)
            if probe and self._preload_requests.get(rank.local_rank) != (probe, len(steps)):
                self._preload_requests[rank.local_rank] = (probe, len(steps))
                if get_stale_reason(plan, self._read_original) is None:
                    self._installed_files.add(plan["library_files"])
                    request = {key: plan[key] for key in ("main", "user_folders")}
                    request |= {"steps": steps, "user_files": list(plan["user_files"])}
                    request["originals"] = {
                        os.path.normpath(path): source.decode("latin-1")
                        for path in plan["user_files"]
                        if (source := self._read_original(path)) is not None
                    }
                    probe.connection.send({"kind": "warm", "command": rank.command, **request})
            preloaded_count = (
                probe.latest_messages.get("warmed", {}).get("count", 0) if probe else None
            )
            is_ready &= preloaded_count == len(steps)
        if is_ready:
            first_reason = next(filter(None, reasons), None)
            self._set_state("ready", first_reason and f"imports are cold from {first_reason}")

    def _on_message(self, global_rank: int, message: Message) -> None:
        if message["kind"] == "warm-failed" and self.worker_group:
            first_rank = self.worker_group.worker_spec.placement.first_rank
            rank = self.worker_group.ranks[global_rank - first_rank]
            self._preload_limits[rank.local_rank] = (message["count"], message["reason"])
            rank.output.discard_pending()

    def _set_state(self, state: str, reason: str | None = None) -> None:
        if self._reported_state != (state, reason):
            self._reported_state = (state, reason)
            self._report(state=state, reason=reason)
