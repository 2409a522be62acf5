"""Aggregates the agents' messages during an attempt into run events and warnings."""

from launchpad.probe.wire import Message
from launchpad.supervisor.leader.capability_warnings import warn_of_lost_capability
from launchpad.supervisor.leader.live_status_writer import LiveStatusWriter
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.supervisor.leader.wrapped_jobs import JOB_MESSAGE_KINDS
from launchpad.watchdog.flight_recorder import CollectiveSignature, find_completed_mismatches
from launchpad.watchdog.watchdog import Watchdog


class AttemptRecorder:
    def __init__(self, context: RunContext) -> None:
        self.pids: dict[int, int] = {}
        self.has_stepped = False
        self.saved_step_count = 0
        self.status_writer = LiveStatusWriter(context)
        self._context, self._reporter = context, context.reporter
        self._steps_at_last_save = 0
        self._has_saved = False
        self._signatures_by_rank: dict[int, list[CollectiveSignature]] | None = {}
        self._standby_states: dict[int, str] = {}
        self._reported_standby_states: set[str] = set()
        context.reporter.on_event = self._on_event

    def handle_message(self, node: int, rank: int, message: Message) -> None:
        kind = message["kind"]
        self.status_writer.handle_message(rank, message)
        if kind == "standby":
            self._record_standby_state(node, message["state"], message["reason"])
        elif kind == "warning":
            self._reporter.warn(
                message["topic"], message["ranks"], message["text"] + self._format_host_suffix(node)
            )
        elif kind == "capability-lost":
            warn_of_lost_capability(self._reporter, message["capability"], message["reason"])
        elif kind == "rank-started":
            self.pids[rank] = message["pid"]
            if len(self.pids) == self._context.agent_group.world_size:
                pids = [pid for _, pid in sorted(self.pids.items())]
                self._reporter.record("ranks-started", pids=pids, world_size=len(pids))
        elif kind in JOB_MESSAGE_KINDS:
            self._context.wrapped_jobs.handle_message(node, message, self._reporter)
        elif kind == "first-step" and not self.has_stepped:
            self.has_stepped = True
            self._reporter.record("first-step")
        elif kind == "audit":
            self._compare_collectives(rank, message["signatures"])
        elif kind.startswith("checkpoint"):
            self._steps_at_last_save = message["steps"]

    def write_live_status(self, watchdog: Watchdog) -> None:
        self.status_writer.write_live_status(watchdog, self.pids)

    def _format_host_suffix(self, node: int) -> str:
        return (
            f" on {self._context.agent_group.get_host(node)}"
            if self._context.spec.nodes > 1
            else ""
        )

    def _on_event(self, type: str, fields: Message) -> None:
        if type != "checkpoint":
            return
        self.saved_step_count = self._steps_at_last_save
        if not self._has_saved and (
            warning := self._context.job_environment.check_checkpoint_durability(fields["path"])
        ):
            self._reporter.warn("checkpoint", (), warning)
        self._has_saved = True

    def _record_standby_state(self, node: int, state: str, reason: str | None) -> None:
        """Record `ready` once all nodes are ready, and any other state once for all nodes."""
        was_ready = self._are_standbys_ready()
        self._standby_states[node] = state
        is_new = (
            state not in self._reported_standby_states or was_ready or self._context.spec.nodes == 1
        )
        if self._are_standbys_ready() if state == "ready" else is_new:
            self._reported_standby_states.add(state)
            self._reporter.record("standby", state=state, reason=reason)
            if state in ("off", "dropped"):
                self._reporter.log(f"standby {state}{self._format_host_suffix(node)}: {reason}")

    def _are_standbys_ready(self) -> bool:
        return list(self._standby_states.values()).count("ready") == self._context.spec.nodes

    def _compare_collectives(self, rank: int, signatures: list[CollectiveSignature]) -> None:
        if self._signatures_by_rank is None:
            return
        self._signatures_by_rank[rank] = signatures
        if len(self._signatures_by_rank) == self._context.agent_group.world_size:
            mismatch = next(find_completed_mismatches(self._signatures_by_rank), None)
            self._signatures_by_rank = {}
            if mismatch:
                self._signatures_by_rank = None  # warn only once per attempt
                self._reporter.warn("collective-mismatch", *mismatch)
