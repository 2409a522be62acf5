"""The leader's side of the rendezvous: waits for all nodes to join, and runs cross-node checks."""

import asyncio
import itertools
import time
from dataclasses import replace
from typing import Any

from launchpad.errors import LaunchpadError, PreflightError
from launchpad.job_environment import RunResult
from launchpad.preflight.check_runner import select_checks
from launchpad.preflight.node_isolation import isolate_faulty_nodes
from launchpad.rpc.secret import SHARE_SECRET_HINT
from launchpad.supervisor.agent.agent import Agent
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.supervisor.runtime.child_processes import wait_until
from launchpad.supervisor.runtime.threads import run_in_thread
from launchpad.units import format_duration, format_ranks
lazy from launchpad.preflight.cross_node import compare_nodes

# Within this time a disconnected node detects that its collectives stall, and kills its ranks.
_FENCE_DURATION_S = 8.0
_POLL_INTERVAL_S = 0.05
_MAINTENANCE_INTERVAL_S = 2.0
_WAIT_MESSAGE_DELAY_S = 20
_DISCONNECT_TIMEOUT_S = 15


class BadNodesError(PreflightError):
    """The cross-node all-reduce test failed. `hosts` lists the faulty hosts, if isolated."""

    hosts: tuple[str, ...] = ()


def format_nodes(nodes: list[int]) -> str:
    return format_ranks(nodes).replace("rank", "node", 1)


class Rendezvous:
    def __init__(self, context: RunContext) -> None:
        self._context, self._job_environment = context, context.job_environment
        self._agent_group = context.agent_group
        self._remote_agents = context.agent_group.remote_agents
        # By node rank: the lost agent's incarnation, and the monotonic time when its fence expires.
        self._fences: dict[int, tuple[str, float]] = {}
        self._missing_nodes_task: asyncio.Task[None] | None = None
        self._has_checked_nodes = False

    def fence_lost_nodes(self, nodes: list[int]) -> None:
        """Drop `nodes`, and delay their replacements until the old ranks must have been killed."""
        for node in nodes:
            if self._remote_agents and (agent := self._remote_agents.by_node.get(node)):
                self._fences[node] = (
                    agent.node_info.incarnation,
                    time.monotonic() + _FENCE_DURATION_S,
                )
                self._remote_agents.drop_node(node)

    async def wait_for_nodes(self, timeout_s: float | None = None) -> None:
        """Return when every node has joined, or when a stop is requested."""
        context, remote_agents, started_at = self._context, self._remote_agents, time.monotonic()
        next_maintenance_at, has_logged_wait = started_at + _MAINTENANCE_INTERVAL_S, False
        while remote_agents and not context.signal_handler.request:
            remote_agents.admit_pending()
            if not remote_agents.missing_nodes and not self._is_fenced():
                break
            await asyncio.sleep(_POLL_INTERVAL_S)
            elapsed_s = time.monotonic() - started_at
            if time.monotonic() >= next_maintenance_at:
                next_maintenance_at = time.monotonic() + _MAINTENANCE_INTERVAL_S
                self._run_maintenance(remote_agents.missing_nodes)
                remote_agents.check_pending()
            if (
                remote_agents.missing_nodes
                and elapsed_s > _WAIT_MESSAGE_DELAY_S
                and not has_logged_wait
            ):
                has_logged_wait = True
                context.reporter.log(
                    f"waiting for {format_nodes(remote_agents.missing_nodes)} to join"
                )
            if remote_agents.missing_nodes and elapsed_s > (
                timeout_s or self._job_environment.join_timeout_s
            ):
                missing_text = format_nodes(remote_agents.missing_nodes)
                raise LaunchpadError(
                    f"{missing_text} did not join in {format_duration(elapsed_s)}",
                    fix=f"check that they run and can reach node 0's port, and {SHARE_SECRET_HINT}",
                )
        for node_info in self._agent_group.node_infos.values():
            if node_info.preflight_error:
                message, fix = node_info.preflight_error
                raise PreflightError(f"on {node_info.host}: {message}", fix=fix)

    def _is_fenced(self) -> bool:
        """A lost node may still be running its ranks, unless the same incarnation has rejoined."""
        node_infos = self._agent_group.node_infos
        return any(
            time.monotonic() < expires_at and node_infos[node].incarnation != incarnation
            for node, (incarnation, expires_at) in self._fences.items()
        )

    def _run_maintenance(self, missing_nodes: list[int]) -> None:
        context = self._context
        context.reporter.writer.send_heartbeat()
        context.reporter.writer.write_live_status(
            ranks=[], stall=f"waiting for {format_nodes(missing_nodes)}"
        )
        context.pop_requests()
        if missing_nodes and (self._missing_nodes_task is None or self._missing_nodes_task.done()):
            self._missing_nodes_task = asyncio.ensure_future(
                run_in_thread(lambda: self._job_environment.handle_missing_nodes(missing_nodes))
            )

    async def check_nodes_once(self) -> None:
        """Compare the nodes and test their network, before this leader's first attempt."""
        if (
            self._remote_agents is None
            or self._has_checked_nodes
            or self._context.signal_handler.request
        ):
            return
        self._has_checked_nodes = True
        node_infos = self._agent_group.node_infos.values()
        for warning in compare_nodes([node_info.description for node_info in node_infos]):
            self._context.reporter.warn("nodes", (), warning.removeprefix("warning (nodes): "))
        is_skipped = "p2p" not in select_checks(self._context.spec.skip_checks)
        uses_gpus = all(node_info.uses_gpus for node_info in node_infos)
        if uses_gpus and not is_skipped and (error := await self.test_network()):
            raise error

    async def test_network(self) -> BadNodesError | None:
        """Record the hosts that fail an all-reduce. Return an error only if the job cannot work."""
        if self._remote_agents is None:
            return None
        hosts = [node_info.host for node_info in self._agent_group.node_infos.values()]
        self._context.reporter.log(f"trying an all-reduce across {len(hosts)} nodes")
        isolation_task = asyncio.ensure_future(
            isolate_faulty_nodes(hosts, self._run_all_reduce_test, self._context.reporter.log)
        )
        await wait_until(lambda: isolation_task.done() or self._context.signal_handler.request)
        isolation = isolation_task.result() if isolation_task.done() else None
        isolation_task.cancel()
        if isolation is None:
            return None
        bad_hosts = tuple(hosts[node] for node in isolation.bad_nodes)
        confirmed_error = isolation.message.partition("\n")[0] if isolation.certain else None
        self._context.reporter.record("network-tested", hosts=bad_hosts, error=confirmed_error)
        if isolation.certain:
            error = BadNodesError(isolation.message, fix=isolation.fix)
            error.hosts = bad_hosts
            return error
        self._context.reporter.warn("nodes", (), f"{isolation.message}\n  fix: {isolation.fix}")
        return None

    async def _run_all_reduce_test(self, nodes: list[int]) -> list[dict[str, Any]]:
        node_infos = self._agent_group.node_infos
        rank_offsets = [0, *itertools.accumulate(node_infos[node].rank_count for node in nodes)]
        first_ranks = dict(zip(nodes, rank_offsets, strict=False))
        port = (await self._agent_group.call(Agent.find_free_port, (), nodes[:1])).get(nodes[0])
        store = {
            "master_addr": node_infos[nodes[0]].address,
            "port": port,
            "world_size": rank_offsets[-1],
        }
        results = await self._agent_group.call(
            Agent.join_all_reduce_test,
            lambda node: ({**store, "first_rank": first_ranks[node]},),
            nodes,
        )
        if lost_nodes := [node for node in nodes if node not in results]:
            raise LaunchpadError(
                f"{format_nodes(lost_nodes)} became unreachable during the checks",
                fix="start the job again",
            )
        return [results[node] for node in nodes]

    async def release_nodes(self, result: RunResult, nodes: set[int] | None = None) -> None:
        """Send `result` to `nodes` (default: all), and wait until they disconnect."""
        if self._remote_agents is None:
            return
        agents_by_node = self._remote_agents.by_node
        released_agents = (
            self._remote_agents.list_agents()
            if nodes is None
            else [agents_by_node[node] for node in nodes & set(agents_by_node)]
        )
        for agent in released_agents:
            agent.send_result(replace(result, diagnosis_text=result.diagnosis_text[-4096:]))
        await wait_until(
            lambda: all(agent.peer.is_unreachable for agent in released_agents),
            _DISCONNECT_TIMEOUT_S,
        )
        for node in nodes or ():
            self._remote_agents.drop_node(node)
