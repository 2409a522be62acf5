"""Entry point of the launchpad process on each node.

Runs the preflight checks, builds the local agent, and then runs either the leader (on node 0),
which also creates the run directory and records the result, or the remote agent service.
"""

import asyncio
import os
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from launchpad import __version__
from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.errors import ExitCode, LaunchpadError
from launchpad.job_environment import RUN_VARIABLE, JobEnvironment, RunResult
from launchpad.policy.run_state import RunState
from launchpad.preflight.launch_checks import PreflightResult, check_before_run
from launchpad.probe.wire import WRAP_VARIABLE
from launchpad.record.commands import format_resume_command, format_run_command
from launchpad.record.lookup import create_run, register_run
from launchpad.record.ram_history import find_peak_ram_per_rank
from launchpad.record.run_directory import FORMAT, Event, RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.redaction import format_command, redact_text
from launchpad.rpc.secret import SECRET_VARIABLE
from launchpad.serialization import encode_record
from launchpad.spec.interpreter import find_python
from launchpad.spec.job import JobSpec
from launchpad.spec.load import NOTIFY_VARIABLE, dump_redacted
from launchpad.supervisor.agent.agent import Agent
from launchpad.supervisor.agent.launch_config import LaunchConfig
from launchpad.supervisor.agent.node_info import NodeInfo
from launchpad.supervisor.agent.worker_group import Entrypoint
from launchpad.supervisor.leader.agent_group import AgentGroup
from launchpad.supervisor.leader.checkpoint_managers import CheckpointManagers
from launchpad.supervisor.leader.leader import Leader
from launchpad.supervisor.leader.monitors import Monitors
from launchpad.supervisor.leader.repeated_command import protect_superseded_runs
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.supervisor.runtime.console import Console
from launchpad.supervisor.runtime.detach import Daemonizer, open_standard_files
from launchpad.supervisor.runtime.run_reporter import RunReporter
from launchpad.supervisor.runtime.signals import SignalHandler
from launchpad.text import strip_control_codes
from launchpad.units import format_duration, pluralize
from launchpad.watchdog.stall_policy import StallHistory
lazy from launchpad.preflight.cross_node import describe_node
lazy from launchpad.rpc.rendezvous_endpoint import (
    RendezvousEndpoint,
    get_local_address,
    resolve_rendezvous_endpoint,
)
lazy from launchpad.supervisor.agent.remote_agent_service import RemoteAgentService
lazy from launchpad.supervisor.leader.remote_agents import RemoteAgents

# Hidden from the ranks: a launchpad process that the script starts is a different job.
_LAUNCHER_ONLY_VARIABLES = (
    *(SECRET_VARIABLE, NOTIFY_VARIABLE, RUN_VARIABLE, WRAP_VARIABLE),
    *("LAUNCHPAD_SITE", "LAUNCHPAD_CHECKPOINT", "LAUNCHPAD_CODE_SNAPSHOT"),
)


def supervise(
    spec: JobSpec,
    find_job_environment: Callable[[], JobEnvironment],
    resumed_run: RunDirectory | None,
) -> int:
    """Supervise this node until the run ends, and return launchpad's exit code."""
    open_standard_files()
    runner = _NodeRunner(spec, find_job_environment, resumed_run)
    return (
        runner.run_remote_agent()
        if runner.endpoint and runner.endpoint.server is None
        else runner.run_leader()
    )


class _NodeRunner:
    def __init__(
        self,
        spec: JobSpec,
        find_job_environment: Callable[[], JobEnvironment],
        resumed_run: RunDirectory | None,
    ) -> None:
        self._daemonizer = Daemonizer() if spec.detach else None
        self._job_environment = find_job_environment()
        self._spec = spec = self._job_environment.resolve_placement(spec)
        self._resumed_run = resumed_run
        run_directory_path = self._job_environment.get_run_directory_path(spec)
        self._run_directory = resumed_run or (
            RunDirectory(run_directory_path) if run_directory_path else None
        )
        self.endpoint: RendezvousEndpoint | None = None
        if spec.nodes > 1:
            self.endpoint = resolve_rendezvous_endpoint(
                spec, self._job_environment.get_job_key(), os.environ
            )
        self._env = {
            name: value
            for name, value in os.environ.items()
            if name not in _LAUNCHER_ONLY_VARIABLES
        }
        os.environ.pop(NOTIFY_VARIABLE, None)  # also hidden from every other child process
        self._monitors = Monitors(spec)
        self._early_log_lines: list[str] = []
        self._python, self._preflight_error = "python", None
        self._preflight_result = PreflightResult(1, False, {}, [])
        self._catalogue = load_catalogue(None)
        try:
            self._run_preflight()
        except LaunchpadError as error:
            if not (self.endpoint or run_directory_path):
                raise
            # Defer the error: the other nodes, or readers of the run record, must receive it.
            self._preflight_error = [str(error), error.fix]

    def _log(self, text: str) -> None:
        """Write to stderr before the console exists: its threads must not start before a fork."""
        self._early_log_lines.append(f"launchpad: {redact_text(strip_control_codes(text))}\n")
        with suppress(OSError):
            os.write(2, self._early_log_lines[-1].encode(errors="replace"))

    def _run_preflight(self) -> None:
        spec = self._spec
        try:
            self._python = find_python(spec.python, os.environ)
        finally:  # a preflight failure also sends a notification
            if self.endpoint is None or self.endpoint.server:
                has_run = (
                    self._run_directory is not None
                    and self._run_directory.get_attempt_directory(0).is_dir()
                )
                self._monitors.prepare(is_requeued=has_run and not self._resumed_run)
        self._catalogue = load_catalogue(spec.extra_causes)
        peak_bytes = find_peak_ram_per_rank(spec.script, spec.cwd, spec.run_dir)
        self._preflight_result = check_before_run(
            spec, self._python, self._env, peak_bytes, self._log
        )

    def _log_command(self, prefix: str) -> str:
        spec, rank_count = self._spec, self._preflight_result.rank_count
        command = format_command([*(["-m"] if spec.module else []), spec.script, *spec.args])
        node_text = f" on this one of {spec.nodes} nodes" if spec.nodes > 1 else ""
        launch_text = f"{pluralize(rank_count, 'rank')}{node_text}, with {self._python}"
        self._log(f"{prefix}, {f'wrapping{node_text}' if spec.wrap else launch_text}: {command}")
        return command

    def _read_previous_events(self) -> list[Event]:
        """Read the events, but not the save journal, which only the checkpoint managers need."""
        has_events = self._run_directory is not None and self._run_directory.event_log.exists()
        return list(self._run_directory.read_events()) if self._run_directory and has_events else []

    def _build_node_info(self, previous_events: list[Event]) -> NodeInfo:
        endpoint, preflight_result = self.endpoint, self._preflight_result
        node_rank, address, description = endpoint.node_rank if endpoint else 0, "127.0.0.1", {}
        if endpoint:
            address = (
                endpoint.host if node_rank == 0 else get_local_address(endpoint.host, endpoint.port)
            )
            if not self._preflight_error:
                description = describe_node(self._spec, self._python, self._env, preflight_result)
        previous_termination = (
            None
            if node_rank is None
            else self._job_environment.explain_previous_termination(node_rank, previous_events)
        )
        return NodeInfo(
            node_rank=node_rank,
            host=socket.gethostname(),
            address=address,
            incarnation=os.urandom(8).hex(),
            rank_count=preflight_result.rank_count,
            uses_gpus=preflight_result.uses_gpus,
            description=description,
            preflight_error=self._preflight_error,
            previous_termination=encode_record(previous_termination)
            if previous_termination
            else None,
        )

    def _create_agent(self, console: Console) -> tuple[Agent, SignalHandler]:
        filters_scheduler_signals = self._job_environment.signals_reach_ranks
        launch_config = LaunchConfig(
            self._spec,
            "",
            self._python,
            self._preflight_result.rank_count,
            self._env,
            _raise_file_limit(),
            filters_scheduler_signals,
        )
        agent = Agent(launch_config, self._preflight_result, console)
        signal_handler = SignalHandler(self._job_environment)
        signal_handler.install(
            self._spec.signals_to_handle,
            lambda signal_number: agent.signal_ranks(signal_number, True),
        )
        return agent, signal_handler

    def run_remote_agent(self) -> int:
        endpoint = self.endpoint
        assert endpoint is not None
        self._log_command(f"joining node 0 at {endpoint.host}:{endpoint.port}")
        node_info = self._build_node_info(self._read_previous_events())
        if self._daemonizer:
            self._daemonizer.detach(None)
        console = Console()

        async def run_service() -> tuple[int, RunResult]:
            agent, signal_handler = self._create_agent(console)
            service = RemoteAgentService(
                agent, node_info, endpoint, self._job_environment, signal_handler, console
            )
            result = await service.run()
            signal_handler.ignore_stop_signals()
            result = console.fail_if_output_lost(result)
            result = self._job_environment.finalize_node(service.node_rank, result)
            return service.node_rank, result

        node_rank, result = asyncio.run(run_service())
        if not self._job_environment.requeues_whole_job:  # else all nodes share node 0's output
            console.log(
                f"node {node_rank}: {result.state}{f': {result.reason}' * bool(result.reason)}"
            )
        console.close(is_cancelled=result.exit_code > 128)
        return result.exit_code

    def run_leader(self) -> int:
        if self._run_directory:
            with suppress(OSError):  # the writer reports it
                self._run_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            register_run(self._run_directory)
        writer = RunWriter(self._run_directory or create_run(self._spec.run_dir))
        run_directory, previous_events = writer.run_directory, self._read_previous_events()
        is_new = not any(event["type"] == "run-started" for event in previous_events)
        start_fields = {
            "format": FORMAT,
            "version": __version__,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "python": self._python,
            "command": self._log_command(f"run {run_directory.id}"),
            "spec": dump_redacted(self._spec),
            "by_hand": self._resumed_run is not None,
            **self._job_environment.get_job_identity(),
        }
        writer.record("run-started" if is_new else "run-resumed", **start_fields)
        writer.record("checks", findings=self._preflight_result.check_records)
        if self._daemonizer:
            self._daemonizer.detach(run_directory.id)
        reporter, started_at = RunReporter(writer, Console()), time.monotonic()
        result = RunResult("failed", "launchpad itself failed", ExitCode.FAILED)
        try:
            result = asyncio.run(self._start_leader(reporter, previous_events))
        finally:
            self._monitors.notify_result(reporter, result)
            writer.record("run-ended", **encode_record(replace(result, diagnosis_text="")))
            reason = f": {result.reason}" if result.reason else ""
            duration = format_duration(time.monotonic() - started_at)
            if result.state in ("failed", "cancelled"):
                resume_command = format_resume_command(run_directory, self._spec.args)
                reporter.log(f"to continue this run: {resume_command}")
            report_command = format_run_command("report", run_directory)
            reporter.log(f"{result.state} after {duration}{reason} ({report_command})")
            writer.close()
            self._monitors.wait_for_delivery()
            reporter.console.close(is_cancelled=result.exit_code > 128)
        return result.exit_code

    async def _start_leader(self, reporter: RunReporter, previous_events: list[Event]) -> RunResult:
        spec, endpoint, remote_agents = self._spec, self.endpoint, None
        events = [*previous_events, {"type": "", "by_hand": self._resumed_run is not None}]
        state = RunState.replay(events)
        reporter.begin_attempt(state.next_attempt)
        reporter.console.write_transcript("".join(self._early_log_lines))
        self._monitors.start(reporter, events, notifies=state.result is None)
        if reporter.writer.has_backlog:
            reporter.log(
                f"warning: {reporter.run_directory.path} is full, so the record may be incomplete"
            )
        agent, signal_handler = self._create_agent(reporter.console)
        agent.set_run_directory(reporter.run_directory)
        has_new_code = agent.code_snapshot.attach_reporter(reporter)
        if endpoint and endpoint.server:
            remote_agents = RemoteAgents(
                endpoint.server, spec.nodes, str(reporter.run_directory.path)
            )
        agent_group = AgentGroup(agent, self._build_node_info(previous_events), remote_agents)
        reporter.save_recorder_dumps = lambda *arguments: agent_group.send_command(
            Agent.save_recorder_dumps, *arguments
        )
        checkpoint_managers = CheckpointManagers(
            spec,
            reporter.run_directory.read_all_events() if previous_events else [],
            reporter.record,
            reporter.log,
            has_new_code,
        )
        stall_history = StallHistory(
            has_trained=state.has_trained, suspected_locations=set(state.suspected_hang_locations)
        )
        context = RunContext(
            spec,
            self._job_environment,
            agent_group,
            reporter,
            checkpoint_managers,
            self._catalogue,
            signal_handler,
            stall_history,
        )
        if not (state.next_attempt or spec.observe_only):
            with reporter.console.suppress_errors("the protection of earlier runs"):
                context.superseded_runs.extend(protect_superseded_runs(spec, reporter))
        master_addr = endpoint.host if endpoint else spec.master_addr
        context.wrapped_jobs.job_number = state.job_number
        entry_events = (event for event in previous_events if event["type"] == "job-entry")
        context.wrapped_jobs.entrypoints = {
            event["job"]: Entrypoint.from_json(event["entry"]) for event in entry_events
        }
        last_end_event = next(
            (e for e in reversed(previous_events) if e["type"] == "attempt-ended"), {}
        )
        result = await Leader(context, state, last_end_event, master_addr).run()
        signal_handler.ignore_stop_signals()
        return self._job_environment.finalize_node(0, reporter.console.fail_if_output_lost(result))


def _raise_file_limit() -> int:
    """Raise RLIMIT_NOFILE to the hard limit, and return the previous soft limit.

    The agent needs about ten descriptors per rank, and the leader one per node.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft
