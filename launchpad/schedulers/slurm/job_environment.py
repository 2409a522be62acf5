"""`SlurmJobEnvironment`: placement, termination notices and requeueing inside a Slurm job.

The job may come from `launchpad submit` or from the user's own batch script.
"""

import hashlib
import json
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from launchpad.code_snapshot.submission import has_changed_since_snapshot
from launchpad.errors import ExitCode, LaunchpadError
from launchpad.job_environment import JobEnvironment, RunResult, TerminationNotice
from launchpad.record.lookup import create_run
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.record.writer import write_private
from launchpad.redaction import redact_arguments
from launchpad.schedulers.slurm import bad_nodes, job_instance, requeue_policy
from launchpad.schedulers.slurm.allocation import apply_step_placement, read_allocation
from launchpad.schedulers.slurm.client import (
    JobInfo,
    SlurmClient,
    SlurmError,
    SlurmNode,
    SlurmNotFoundError,
)
from launchpad.spec.job import JobSpec
from launchpad.units import format_duration, parse_duration
lazy from launchpad.schedulers.submission import record_submission

DEFAULT_SIGNAL_LEAD_TIME_S = 300
DEFAULT_BAD_NODE_EXPIRY_S = 24 * 3600
_INITIAL_QUERY_TIMEOUT_S = 5  # limits the start-up delay if the controller is slow
_QUERY_RETRY_DELAYS_S = (0, 1, 4)
_NON_LEADER_QUERY_DELAY_S = 3.0
_NON_LEADER_EXIT_DELAY_S = 1.0
_QUERY_STAGGER_S = 0.1
_NOTICE_FILE = ".slurm-notice.json"
_TIME_WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_BOOLEAN_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class SlurmJobEnvironment(JobEnvironment):
    signals_reach_ranks = True

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        super().__init__(env)
        self.allocation = read_allocation(env)
        self.client = SlurmClient(env)
        self.run_directory: RunDirectory | None = None
        self._node_count, self._node_rank = self.allocation.node_count, 0
        self._run_dir: Path | None = None
        self._notice: TerminationNotice | None = None
        self._signal_lead_time_s = self._read_duration_variable("LAUNCHPAD_SAVE_TIME")
        self._bad_node_expiry_s = (
            self._read_duration_variable("LAUNCHPAD_BAD_NODE_EXPIRY") or DEFAULT_BAD_NODE_EXPIRY_S
        )
        self._is_monitoring_time_limit = False

    def _read_duration_variable(self, name: str) -> float | None:
        try:
            return parse_duration(self.env[name]) if self.env.get(name) else None
        except ValueError as error:
            raise LaunchpadError(f"{name} cannot be {self.env[name]!r}", fix=str(error)) from None

    @property
    def requeues_whole_job(self) -> bool:  # type: ignore[override]
        """A single-node job restarts in place for any cause, unless requeueing was requested."""
        if self._node_count > 1 or self._notice:
            return True
        return bool(
            self._initial_job_info
            and self._initial_job_info.may_requeue
            and self._is_requeue_requested
        )

    def resolve_placement(self, spec: JobSpec) -> JobSpec:
        placed_spec = apply_step_placement(spec, self.allocation)
        if placed_spec.master_addr != spec.master_addr:
            placed_spec = placed_spec.model_copy(
                update={"master_addr": self._resolve_node_address(placed_spec.master_addr)}
            )
        self._node_count, self._node_rank = placed_spec.nodes, placed_spec.node_rank
        self._run_dir = placed_spec.run_dir
        if spec.save_signal:
            os.environ["LAUNCHPAD_SAVE_SIGNAL"] = spec.save_signal  # for probe/signal_filter.py
        run_path = super().get_run_directory_path(spec)
        if run_path and has_changed_since_snapshot(placed_spec, RunDirectory(run_path)):
            # The `script` check reads the working tree, but the job runs the snapshot.
            return placed_spec.model_copy(
                update={"skip_checks": (*placed_spec.skip_checks, "script")}
            )
        return placed_spec

    def _resolve_node_address(self, node_name: str) -> str:
        """Return `node_name`, or its address from Slurm if the name does not resolve."""
        try:
            socket.getaddrinfo(node_name, None)
        except OSError, UnicodeError:
            with suppress(SlurmError):
                return next(
                    (node.address for node in self.client.list_nodes() if node.name == node_name),
                    node_name,
                )
        return node_name

    def get_job_key(self) -> str:
        return f"slurm/{self.allocation.job_id}/{self.allocation.restart_count}"

    def get_job_identity(self) -> dict[str, object]:
        node_list = self.allocation.step_node_list or self.env.get("SLURM_JOB_NODELIST", "")
        return {
            "scheduler": "slurm",
            "job": self.allocation.job_id,
            "turn": self.allocation.restart_count,
            "on": node_list,
        }

    @cached_property
    def _initial_job_info(self) -> JobInfo | None:
        with suppress(SlurmError):
            return self.client.get_job_info(self.allocation.job_id, _INITIAL_QUERY_TIMEOUT_S)
        return None

    def query_job_info(self) -> JobInfo | None:
        for wait_s in _QUERY_RETRY_DELAYS_S:
            time.sleep(wait_s)
            try:
                return self.client.get_job_info(self.allocation.job_id)
            except SlurmNotFoundError:
                break
            except SlurmError:
                continue
        return None

    @property
    def instance(self) -> job_instance.JobInstance:
        job_info = self._initial_job_info
        return job_instance.JobInstance(
            self.allocation.job_id,
            self.allocation.restart_count,
            job_info.start_time if job_info else None,
        )

    @cached_property
    def _directives(self) -> str:
        """The job's #SBATCH lines. Requeue=1 is Slurm's default, so it is not a user request."""
        with suppress(SlurmError):
            script = self.client.get_batch_script(self.allocation.job_id)
            return "\n".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", script))
        return ""

    @property
    def _is_requeue_requested(self) -> bool | None:
        value = _BOOLEAN_VALUES.get(self.env.get("LAUNCHPAD_REQUEUE", "").strip().lower())
        if value is not None:
            return value
        return "SBATCH_REQUEUE" in self.env or "--requeue" in self._directives.split() or None

    def get_run_directory_path(self, spec: JobSpec) -> Path | None:
        if run_path := super().get_run_directory_path(spec):
            self.run_directory = RunDirectory(run_path)
        elif self._node_rank == 0 and (
            self._node_count == 1 or "node_rank" in spec.model_fields_set
        ):
            job_info = self._initial_job_info
            can_be_requeued = job_info is None or job_info.is_batch
            self.run_directory = (
                self._claim_run_directory(spec) if can_be_requeued else create_run(spec.run_dir)
            )
        return self.run_directory.path if self.run_directory else None

    def _claim_run_directory(self, spec: JobSpec) -> RunDirectory:
        task = self.env.get("SLURM_PROCID", "0")
        key_fields = [task, str(spec.cwd), spec.script, *redact_arguments(spec.args)]
        command_hash = hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()
        run_directory = job_instance.claim_run_directory(spec.run_dir, self.instance, command_hash)
        end_events = [
            event for event in read_run_events(run_directory) if event["type"] == "run-ended"
        ]
        # The user's script requeued the job itself, so the run is expected to continue.
        has_stopped = end_events and end_events[-1]["state"] in ("failed", "cancelled")
        if has_stopped and "launchpad cancel" not in str(end_events[-1]["reason"]):
            record_submission(run_directory, "slurm", spec, None, job=self.allocation.job_id)
        return run_directory

    def poll_termination_notice(self) -> TerminationNotice | None:
        if self._node_rank == 0 and not self._is_monitoring_time_limit:
            self._is_monitoring_time_limit = True
            threading.Thread(target=self._monitor_time_limit, daemon=True).start()
        return self._notice

    def _monitor_time_limit(self) -> None:
        """Use a timer, because sbatch --signal may fire a minute early and kills most processes."""
        job_info = self._initial_job_info
        while job_info is None:
            time.sleep(30)
            job_info = self.query_job_info()
        while job_info.end_time and job_info.start_time:
            lead_time_s = self._signal_lead_time_s or min(
                DEFAULT_SIGNAL_LEAD_TIME_S, (job_info.end_time - job_info.start_time) / 4
            )
            if (wait_s := job_info.end_time - lead_time_s - time.time()) <= 0:
                return self._handle_approaching_limit(job_info, job_info.end_time)
            time.sleep(wait_s)
            job_info = self.query_job_info() or job_info  # the limit may have been raised
        return None

    def _handle_approaching_limit(self, job_info: JobInfo, end_time: int) -> None:
        """Issue a termination notice if the job can be requeued.

        Otherwise only request a checkpoint, and let the job use its remaining time.
        """
        has_requested_checkpoint = False
        while (remaining_s := end_time - time.time()) > 0 and not job_info.was_preempted:
            state = self._build_requeue_state()
            if requeue_policy.find_requeue_blocker(job_info, "time-limit", state) is None:
                evidence = (
                    f"Slurm job {self.allocation.job_id} has {format_duration(remaining_s)} left"
                )
                self._record_notice(TerminationNotice("time-limit", evidence, remaining_s))
                return
            if self.run_directory and not has_requested_checkpoint:
                has_requested_checkpoint = True
                with suppress(LaunchpadError):
                    self.run_directory.send_request("checkpoint")
            time.sleep(2)

    def _build_requeue_state(self) -> requeue_policy.RequeueState:
        if self.run_directory is None:
            return requeue_policy.build_requeue_state(self._is_requeue_requested, [])
        abandoned_count = job_instance.count_instances_with_new_runs(
            self._run_dir, self.instance, self.run_directory
        )
        return requeue_policy.build_requeue_state(
            self._is_requeue_requested, read_run_events(self.run_directory), abandoned_count
        )

    def _record_notice(self, notice: TerminationNotice) -> TerminationNotice:
        """Also save `notice` for the next job instance, as Slurm may kill the supervisor first."""
        if self._notice is None and self._node_rank == 0 and self.run_directory:
            fields = [
                self.allocation.job_id,
                self.allocation.restart_count,
                notice.cause,
                notice.evidence,
            ]
            write_private(self.run_directory.path / _NOTICE_FILE, json.dumps(fields).encode())
        self._notice = self._notice or notice
        return notice

    def explain_previous_termination(
        self, node: int, previous_events: Sequence[Event]
    ) -> TerminationNotice | None:
        instances = [[event["job"], event["turn"]] for event in previous_events if "turn" in event]
        if node == 0 and instances and self.run_directory:
            with suppress(OSError, ValueError):
                *instance, cause, evidence = json.loads(
                    (self.run_directory.path / _NOTICE_FILE).read_bytes()
                )
                return TerminationNotice(cause, evidence) if instance == instances[-1] else None
        return None

    def classify_signal(self, signal_number: int) -> TerminationNotice | None:
        notice = self._query_signal_cause(signal_number)
        return notice and self._record_notice(notice)

    def _query_signal_cause(self, signal_number: int) -> TerminationNotice | None:
        if self._node_rank:
            # Slurm signals all nodes at once. The leader queries Slurm, and has usually ended the
            # job before this delay expires.
            time.sleep(_NON_LEADER_QUERY_DELAY_S + _QUERY_STAGGER_S * self._node_rank)
        job_info, job_id = self.query_job_info(), self.allocation.job_id
        name = signal.Signals(signal_number).name
        if job_info is None:  # a run recorded as cancelled would not resume after a requeue
            return TerminationNotice(
                "preempted", f"job {job_id} got {name}, and the query for the reason failed"
            )
        if notice := self.infer_termination_notice(job_info):
            return notice
        if (
            job_info.state == "RUNNING"
            and job_info.end_time
            and self._is_time_warning(signal_number)
        ):
            remaining_s = max(job_info.end_time - time.time(), 1)
            evidence = (
                f"Slurm warns with {name} that job {job_id} has {format_duration(remaining_s)} left"
            )
            return TerminationNotice("time-limit", evidence, remaining_s)
        return None

    def infer_termination_notice(self, job_info: JobInfo) -> TerminationNotice | None:
        job_id, down_nodes = self.allocation.job_id, []
        if (
            job_info.restart_count > self.allocation.restart_count
            and self._node_rank == 0
            and self.allocation.node_count > 1
        ):
            with suppress(SlurmError):  # a job that is already requeued no longer shows the reason
                job_nodes = self.client.expand_node_list(self.env.get("SLURM_JOB_NODELIST", ""))
                down_nodes = sorted(
                    {host.name for host in self._cluster_nodes if host.is_down} & set(job_nodes)
                )
        if down_nodes:
            return TerminationNotice(
                "node-lost", f"Slurm has lost {', '.join(down_nodes)}, of job {job_id}"
            )
        return requeue_policy.infer_termination_notice(
            job_info, job_id, self.allocation.restart_count, time.time()
        )

    def _is_time_warning(self, signal_number: int) -> bool:
        name = signal.Signals(signal_number).name.removeprefix("SIG")
        pattern = rf"(?i)--signal[= ]+\W?(?:[BR]+:)?(?:(?:SIG)?{name}|{signal_number})\b"
        return signal_number in _TIME_WARNING_SIGNALS or bool(re.search(pattern, self._directives))

    def check_checkpoint_durability(self, path: str) -> str | None:
        scratch_directories = [self.env.get(name, "") for name in ("SLURM_TMPDIR", "TMPDIR")]
        per_job = [name for name in scratch_directories if self.env["SLURM_JOB_ID"] in name]
        for directory in ("/dev/shm", *per_job):
            if Path(path).is_relative_to(directory):
                return (
                    f"{directory} is not kept for a requeued job, so save to a shared file system"
                )
        return None

    def finalize_node(self, node: int, result: RunResult) -> RunResult:
        if node:
            # With srun --kill-on-bad-exit, a failing task would also kill the leader.
            if result.state == "queued":
                return replace(result, exit_code=0)
            time.sleep(_NON_LEADER_EXIT_DELAY_S if result.exit_code else 0)
        if node or result.state != "queued":
            return result
        faulty_nodes = self._record_bad_nodes(result.excluded_hosts)
        job_info, job_id = self.query_job_info(), self.allocation.job_id
        if job_info is None:  # the job may have been cancelled, and a requeue would revive it
            return replace(
                result, reason=f"{result.reason}; not requeued, because the query to Slurm failed"
            )
        if job_info.restart_count <= self.allocation.restart_count:
            if job_info.state != "RUNNING" and self.infer_termination_notice(job_info) is None:
                return RunResult(
                    "cancelled", f"Slurm job {job_id} was cancelled", 128 + signal.SIGTERM
                )
            state = self._build_requeue_state()
            blocker = requeue_policy.find_requeue_blocker(job_info, result.cause, state)
            if blocker := blocker or self._requeue_job():
                name = f" {self.run_directory.id}" if self.run_directory else ""
                reason = f"{result.reason}, and {blocker}; continue with `launchpad resume{name}`"
                return replace(result, state="failed", reason=reason, exit_code=ExitCode.FAILED)
        exclusion_text = self._exclude_nodes(faulty_nodes, job_info) if faulty_nodes else ""
        return replace(result, reason=f"{result.reason}; requeued{exclusion_text}")

    def _requeue_job(self) -> str | None:
        try:
            self.client.run_command("scontrol", "requeue", self.allocation.job_id)
        except SlurmError as error:
            # Slurm may have requeued the job first, or only the reply was lost.
            job_info = self.query_job_info()
            if not job_info or job_info.restart_count <= self.allocation.restart_count:
                return f"Slurm did not requeue it ({error})"
        return None

    @cached_property
    def _cluster_nodes(self) -> Sequence[SlurmNode]:
        with suppress(SlurmError):
            return self.client.list_nodes()
        return []

    def _record_bad_nodes(self, hostnames: Sequence[str]) -> list[str]:
        nodes = bad_nodes.get_slurm_node_names(hostnames, self._cluster_nodes) if hostnames else []
        bad_nodes.record_bad_nodes(nodes, self._bad_node_expiry_s)
        return nodes

    def _exclude_nodes(self, faulty_nodes: list[str], job_info: JobInfo) -> str:
        """Add `faulty_nodes` to ExcNodeList. Slurm accepts this only once the job is pending."""
        try:
            excluded = self.client.expand_node_list(job_info.excluded_node_list)
            added_nodes = bad_nodes.select_excludable_nodes(
                faulty_nodes,
                self._cluster_nodes,
                job_info.partition,
                excluded,
                self.allocation.node_count,
            )
            if not added_nodes:
                return f", though its partition has no node to replace {', '.join(faulty_nodes)}"
            nodes = ",".join([*excluded, *added_nodes])
            self.client.run_command(
                "scontrol", "update", "job", self.allocation.job_id, f"ExcNodeList={nodes}"
            )
        except SlurmError as error:
            return f", though {', '.join(faulty_nodes)} could not be excluded ({error})"
        return f", excluding {', '.join(added_nodes)}"


def read_run_events(run_directory: RunDirectory) -> list[Event]:
    return list(run_directory.read_events()) if run_directory.event_log.exists() else []
