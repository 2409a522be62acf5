"""Runs one job through a fault schedule, and checks it against the oracle."""

import contextlib
import json
import re
import signal
import time

import psutil
from harness import wait_for
from soak import oracle
from soak.environments import ENVIRONMENTS
from soak.oracle import parse_attempt_number
from soak.processes import find_process_chains, find_ranks, is_alive
from soak.schedule import BURST_STEPS, NON_FATAL_FAULTS, SUPERVISOR_FAULTS

from launchpad.record.report import SUPERVISOR_LOST_REASON, build_report

_IN_PROCESS_FAULTS = ("raise", "exit", "segfault", "hang", "flood")
_INJECTION_POINTS = ("importing", "loading", "step", "saving", "exiting")
_CAUSES = {
    "kill": "killed",
    "segfault": "native-crash",
    **dict.fromkeys(("raise", "exit"), "user-error"),
    **dict.fromkeys(("hang", "freeze"), "rank-stalled"),
    **dict.fromkeys(("preempt", "requeue", "evict", "delete-pod"), "preempted"),
    "kill-node": "node-lost",
}
_RESCHEDULE_TIMEOUT_S = 400  # Kubernetes' longest back-off here is 40 s


def run_soak(workspace, schedule, digests):
    """Return the finished run. An assertion error includes the schedule and its replay command."""
    with contextlib.ExitStack() as exit_stack:
        run = SoakRun(
            ENVIRONMENTS[schedule.environment](workspace, schedule, exit_stack), schedule, digests
        )
        try:
            run.run_schedule()
        except BaseException as error:
            output = re.sub(
                r"(?m)^\[rank \d\] (loss|.*\ufffd).*\n", "", run.environment.read_output()
            )[-6000:]
            context = f"after {run.injected_count} faults of this schedule:\n{schedule}"
            if isinstance(error, KeyboardInterrupt):
                raise
            raise AssertionError(f"{output}\n\n{str(error)[:2000]}\n{context}") from error
        finally:
            for process in workspace.processes():
                _send_signal(process)
        return run


def _send_signal(process, signal_number=signal.SIGKILL):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(signal_number)


class SoakRun:
    def __init__(self, environment, schedule, digests):
        self.environment, self.schedule, self._digests = environment, schedule, digests
        self.injected_count = self.resume_count = 0
        self.log, self.resource_usage, self._expected_causes = (
            oracle.JobLog(environment.job_directory),
            oracle.ResourceUsage(),
            oracle.ExpectedCauses(),
        )
        self._attempt_id, self._chains, self._past_attempt_ids = None, {}, []
        self._command_id = self._resumed_at = 0
        self._was_leader_killed = False

    def run_schedule(self):
        self._send_command(0)
        self.environment.start()
        self._wait_for_next_attempt()
        for fault in self.schedule.faults:
            self._inject_fault(fault)
            self.injected_count += 1
            oracle.check_log(self.log.read_entries(), self._digests)
        self._send_command(self.schedule.steps, finish=True)
        wait_for(self.environment.has_ended, "the run to end")
        report = self._check_record()
        assert report["state"] == "succeeded", report["reason"]
        finished = {
            (entry.rank, entry.step)
            for entry in self.log.read_entries("finished", self._attempt_id)
        }
        assert finished == {(rank, self.schedule.steps) for rank in range(2)}
        self.environment.workspace.wait_until_no_processes()
        roots, patterns = (
            (self.environment.workspace.path, self.environment.job_directory),
            (".launchpad-sav*", "kept"),
        )
        leftovers = [path for root in roots for pattern in patterns for path in root.rglob(pattern)]
        assert not leftovers, f"launchpad left {leftovers}"
        self.resource_usage.check()

    def _check_record(self):
        report = build_report(self.environment.run_directory)
        oracle.check_log(self.log.read_entries(), self._digests)
        self._expected_causes.check(report["attempts"])
        forbidden_pattern = "a bug in|itself failed|never retrieved" + "|is full, so" * (
            not self.environment.disks
        )
        match = re.search(forbidden_pattern, self.environment.read_output())
        assert not match, f"unexpected message: {match[0]}"
        return report

    def _send_command(self, until, injection_point=None, action=None, finish=False):
        self._command_id += 1
        command = {
            "attempt_id": self._attempt_id,
            "id": self._command_id,
            "until": until,
            "finish": finish,
        }
        temporary_file = self.environment.job_directory / "command.new"
        temporary_file.write_text(
            json.dumps({**command, "injection_point": injection_point, "action": action})
        )
        temporary_file.replace(self.environment.job_directory / "command")

    def _is_attempt_alive(self):
        return all(chain.is_alive for chain in self._chains.values())

    def _has_logged(self, event):
        return any(
            entry.detail == self._command_id
            for entry in self.log.read_entries(event, self._attempt_id)
        )

    def _wait_in_attempt(self, condition, description):
        """Wait for `condition`, and fail if the current attempt ends first."""

        def check():
            is_attempt_alive, value = self._is_attempt_alive(), condition()
            assert value or is_attempt_alive, (
                f"attempt {self._attempt_id} ended by itself, before {description}"
            )
            return value

        return wait_for(check, description)

    def _train_to(self, step):
        self._send_command(step)
        self._wait_in_attempt(lambda: self._has_logged("holding"), f"step {step}")

    def _inject_fault(self, fault):
        kind, victim = fault.kind, self._chains[fault.rank]
        if kind.startswith("fill"):
            return self._fill_disk(fault)
        self._advance_to_fault(fault)
        is_final = fault.moment == "exiting"
        if fault.moment in _INJECTION_POINTS or kind in _IN_PROCESS_FAULTS:
            point = fault.moment if fault.moment in _INJECTION_POINTS else "step"
            action = kind if kind in _IN_PROCESS_FAULTS else "wait"
            self._send_command(fault.step, [point, fault.rank], action, finish=is_final)
            reached = (lambda: self._has_logged("reached"), str(fault))
            wait_for(*reached) if is_final else self._wait_in_attempt(*reached)
        if kind not in _IN_PROCESS_FAULTS:
            self._inject_external_fault(fault, victim)
            self._send_command(fault.step + BURST_STEPS * (fault.moment == "any"))
        if kind in NON_FATAL_FAULTS and fault.moment != "restart":
            return self._train_to(fault.step)
        self._record_expected_cause(fault)
        if kind in SUPERVISOR_FAULTS:
            affected_chains = (
                self._chains.values() if self.schedule.environment == "slurm" else [victim]
            )
            for chain in affected_chains:
                self._wait_while_recovering(
                    lambda f=chain: not is_alive(f.supervisor), "the supervisor to exit"
                )
        return self._wait_for_next_attempt()

    def _advance_to_fault(self, fault):
        if fault.moment in _INJECTION_POINTS:
            return
        self._train_to(fault.step)
        if fault.moment in ("warming", "ready") or "standby" in fault.kind:
            self._standby = self._wait_in_attempt(
                self._chains[fault.rank].find_standby, "a standby"
            )
        if fault.moment == "ready" or fault.kind == "kill-standby-rank":
            self._wait_in_attempt(self._standby.children, "the standby's ranks")
        if fault.moment == "ready":
            self._wait_in_attempt(self._is_standby_idle, "the standby to be ready")
        if fault.moment == "any":
            self._send_command(fault.step + BURST_STEPS)
        if fault.moment == "restart":
            _send_signal(self._chains[1 - fault.rank].rank)
            self._expected_causes.expect(
                parse_attempt_number(self._attempt_id), "killed", [1 - fault.rank]
            )
        if fault.kind == "kill-standby-rank":
            self._standby = self._standby.children()[-1]
        time.sleep(fault.delay_s)

    def _is_standby_idle(self):
        """Measure CPU time instead of reading the run record, whose disk may be full."""
        ranks = self._standby.children()
        if not all("libtorch" in str(rank.memory_maps()) for rank in ranks):
            return False
        before = [rank.cpu_times()[:2] for rank in ranks]
        time.sleep(0.2)
        return before == [rank.cpu_times()[:2] for rank in ranks]

    def _inject_external_fault(self, fault, victim):
        kind = fault.kind
        targets = {
            "kill": lambda: [victim.rank],
            "kill-all": lambda: [chain.rank for chain in self._chains.values()],
            "kill-torchrun": lambda: [victim.torchrun],
            "kill-supervisor": lambda: [victim.supervisor],
        }
        if kind == "freeze":
            _send_signal(victim.rank, signal.SIGSTOP)
        elif kind in targets or "standby" in kind:
            processes = targets[kind]() if kind in targets else [self._standby]
            for process in processes:
                _send_signal(process)
            wait_for(lambda: not any(map(is_alive, processes)), f"{processes} to die")
        else:
            getattr(self.environment, kind.replace("-", "_"))(victim)
        is_leader = fault.rank < self.environment.ranks_per_node
        self._was_leader_killed = kind == "kill-supervisor" and is_leader

    def _record_expected_cause(self, fault):
        kind, rank, attempt = fault.kind, fault.rank, parse_attempt_number(self._attempt_id)
        cause, ranks = _CAUSES.get(kind, "killed"), [[rank]]
        if kind == "kill-supervisor":
            cause = self.environment.cause_of_killed_supervisor
        if kind == "kill-all":
            ranks = [[0], [1]]
        elif kind.endswith("torchrun") or (
            kind in SUPERVISOR_FAULTS and self.environment.ranks_per_node > 1
        ):
            ranks = [[]]
        elif kind == "kill-standby-rank":
            ranks = [[0], [1]] if self.environment.ranks_per_node > 1 else ranks
        elif kind in ("preempt", "requeue"):
            ranks = [[]]
        elif kind in SUPERVISOR_FAULTS and (rank == 0 or self.schedule.environment == "slurm"):
            ranks = [[], [rank]]  # the leader cannot record its own loss; Slurm may report first
        if "standby" not in kind:
            self._expected_causes.expect(attempt, cause, *ranks)
        if fault.moment == "restart":
            self._expected_causes.expect(attempt + 1, cause, *ranks, is_certain=False)

    def _fill_disk(self, fault):
        """Unless a save fails, the disk stays full until the next attempt has begun."""
        disk = self.environment.disks[fault.kind]
        self._train_to(fault.step)
        disk.fill()
        if disk is not self.environment.disks["fill-checkpoints"]:
            return self._train_to(fault.step + BURST_STEPS)
        self._send_command(fault.step + BURST_STEPS)
        wait_for(
            lambda: self._has_logged("holding") or not self._is_attempt_alive(), "a save to fail"
        )
        if self._is_attempt_alive():
            if self.schedule.uses_one_disk:  # otherwise the logs would make a later save fail
                disk.free()
            return None
        savers = [[0], [1]] if self.schedule.save_method in ("per-rank", "distributed") else [[0]]
        self._expected_causes.expect(parse_attempt_number(self._attempt_id), "disk-full", *savers)
        return self._wait_for_next_attempt()

    def _wait_while_recovering(self, condition, description):
        return wait_for(
            lambda: self.environment.repair_nodes() or condition(),
            description,
            _RESCHEDULE_TIMEOUT_S,
        )

    def _wait_for_next_attempt(self):
        """Wait for the next attempt whose ranks all start. Resume the run if it stops."""
        self._past_attempt_ids.append(self._attempt_id)
        while self._attempt_id in self._past_attempt_ids:
            self._wait_while_recovering(
                lambda: self._find_attempt() or self.environment.has_ended(), "an attempt"
            )
            if self._attempt_id in self._past_attempt_ids:
                self._resume()
        self._was_leader_killed = False
        for attempt_id in {entry.attempt_id for entry in self.log.read_entries("arrived")} - {
            self._attempt_id
        }:
            assert not find_ranks(self.environment.workspace, attempt_id), (
                f"attempt {attempt_id} has left an orphan"
            )
        for supervisor in {chain.supervisor for chain in self._chains.values()}:
            wait_for(
                lambda s=supervisor: self.resource_usage.is_within_bounds(s),
                lambda s=supervisor: (
                    f"files and threads to be closed: {self.resource_usage.describe(s)}"
                ),
                timeout_s=20,
            )
            self.resource_usage.record_sample(supervisor)
        for disk in self.environment.disks.values():
            disk.free()

    def _find_attempt(self):
        arrivals = [entry.attempt_id for entry in self.log.read_entries("arrived")]
        attempt_id = arrivals[-1] if arrivals else None
        if attempt_id in self._past_attempt_ids or arrivals.count(attempt_id) < 2:
            return None
        chains = find_process_chains(self.environment.workspace, attempt_id)
        if len(chains) < 2:
            return None
        self._attempt_id, self._chains = attempt_id, chains
        return attempt_id

    def _resume(self):
        report = build_report(self.environment.run_directory)
        if self._was_leader_killed and self.environment.loses_run_with_supervisor:
            assert (report["state"], report["reason"]) == ("failed", SUPERVISOR_LOST_REASON), (
                report["reason"]
            )
            processes = [p for chain in self._chains.values() for p in (chain.rank, chain.torchrun)]
            wait_for(
                lambda: not any(map(is_alive, processes)), "the ranks to die with their supervisor"
            )
        else:
            saves = self.environment.disks.get("fill-checkpoints")
            is_full = bool(saves and saves.is_filled)
            oracle.check_stop(
                self._check_record(), self.log.read_entries(), self._resumed_at, is_full
            )
            self.environment.workspace.wait_until_no_processes()
        for disk in self.environment.disks.values():
            disk.free()
        self._was_leader_killed, self._resumed_at = False, len(report["attempts"])
        self.resume_count += 1
        self.environment.resume()
