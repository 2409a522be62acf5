"""The leader's objects that all attempts of a run share."""

from dataclasses import dataclass, field

from launchpad.checkpoints.manager.checkpoint_manager import CheckpointManager
from launchpad.checkpoints.storage.superseded_run import SupersededRun
from launchpad.diagnosis.catalogue import Catalogue
from launchpad.job_environment import JobEnvironment
from launchpad.spec.job import JobSpec
from launchpad.supervisor.leader.agent_group import AgentGroup
from launchpad.supervisor.leader.checkpoint_managers import CheckpointManagers
from launchpad.supervisor.leader.wrapped_jobs import WrappedJobs
from launchpad.supervisor.runtime.run_reporter import RunReporter
from launchpad.supervisor.runtime.signals import SignalHandler
from launchpad.watchdog.stall_policy import StallHistory


@dataclass(frozen=True)
class RunContext:
    spec: JobSpec
    job_environment: JobEnvironment
    agent_group: AgentGroup
    reporter: RunReporter
    checkpoint_managers: CheckpointManagers
    catalogue: Catalogue
    signal_handler: SignalHandler
    stall_history: StallHistory
    wrapped_jobs: WrappedJobs = field(default_factory=WrappedJobs)
    superseded_runs: list[SupersededRun] = field(default_factory=list)

    @property
    def checkpoint_manager(self) -> CheckpointManager:
        return self.checkpoint_managers.current

    def pop_requests(self) -> list[str]:
        """Handle the CLI's `cancel` and `kill` requests, and return all pending requests."""
        self.signal_handler.poll_termination_notice()
        requests = self.reporter.writer.pop_requests()
        if {"cancel", "kill"} & set(requests):
            self.signal_handler.cancel(is_urgent="kill" in requests)
        return requests
