"""Calls the agents of all nodes as a group: the local agent directly, the others over RPC."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from launchpad.probe.wire import Message
from launchpad.rpc import method_codec
from launchpad.supervisor.agent.agent import Agent
from launchpad.supervisor.agent.launch_config import Placement
from launchpad.supervisor.agent.node_info import NodeInfo, NodeResult
from launchpad.supervisor.agent.worker_group import AttemptPlan
from launchpad.watchdog.observations import Inspection, Sample
lazy from launchpad.supervisor.leader.remote_agents import RemoteAgents

_SAMPLE_INTERVAL_S = 0.5
_FULL_RATE_NODE_COUNT = 32
_REACHABILITY_CHECK_INTERVAL_S = 0.25
_INSPECTION_TIMEOUT_S = 60


class AgentGroup:
    def __init__(
        self, local_agent: Agent, node_info: NodeInfo, remote_agents: RemoteAgents | None
    ) -> None:
        self.local_agent, self.remote_agents = local_agent, remote_agents
        self.listener: Callable[[int, int | None, Message], None] = lambda node, rank, message: None
        self.on_termination_notice: Callable[[int, Message], None] = lambda node, message: None
        self._local_node_info = node_info
        self._node_by_rank: dict[int, int] = {}
        self._reported_world_size = 0
        self._hosts: dict[int, str] = {}
        self._samples: dict[int, list[Sample]] = {}
        local_agent.listener = lambda rank, message: self._on_event(0, rank, message)
        if remote_agents:
            remote_agents.on_event = self._on_event

    @property
    def node_infos(self) -> dict[int, NodeInfo]:
        agents_by_node = self.remote_agents.by_node if self.remote_agents else {}
        return {
            0: self._local_node_info,
            **{node: agents_by_node[node].node_info for node in sorted(agents_by_node)},
        }

    @property
    def world_size(self) -> int:
        """For a wrapped command, this is 0 until one of its ranks reports the world size."""
        if self.local_agent.spec.wrap:
            return self._reported_world_size
        return sum(node_info.rank_count for node_info in self.node_infos.values())

    @property
    def unreachable_nodes(self) -> list[int]:
        return self.remote_agents.unreachable_nodes if self.remote_agents else []

    @property
    def sample_interval_s(self) -> float:
        """Scaled so that the leader's load grows only with the square root of the node count."""
        return _SAMPLE_INTERVAL_S * max(1, math.sqrt(len(self._hosts) / _FULL_RATE_NODE_COUNT))

    def get_ranks(self, nodes: Iterable[int]) -> tuple[int, ...]:
        selected_nodes = set(nodes)
        return tuple(
            sorted(rank for rank, node in self._node_by_rank.items() if node in selected_nodes)
        )

    def get_host(self, node: int) -> str:
        return self._hosts.get(node, f"node {node}")

    async def start_workers(self, attempt_number: int, plan: AttemptPlan, master_addr: str) -> bool:
        """Start the ranks on every node. Return whether all of them come from standby."""
        node_infos = self.node_infos
        rank_counts = [node_info.rank_count for node_info in node_infos.values()]
        rank_offsets = [0, *itertools.accumulate(rank_counts)]
        placed_nodes = () if self.local_agent.spec.wrap else node_infos
        self._node_by_rank = {
            rank: node
            for node in placed_nodes
            for rank in range(rank_offsets[node], rank_offsets[node + 1])
        }
        self._reported_world_size = 0
        self._hosts = {node: node_info.host for node, node_info in node_infos.items()}
        self._samples = {}
        ports = self.local_agent.reserve_store_ports(attempt_number)
        plan = replace(plan, code_version=self.local_agent.code_snapshot.pop_version())
        placement = Placement(0, len(rank_counts), 0, rank_offsets[-1], master_addr)
        replies = await self.call(
            Agent.start_workers,
            lambda node: (
                attempt_number,
                plan,
                replace(placement, group_rank=node, first_rank=rank_offsets[node]),
                ports,
            ),
        )
        return all(replies.values())

    def send_to_probes(self, message: Message, node: int | None = None) -> None:
        self.send_command(Agent.send_to_probes, message, nodes=None if node is None else [node])

    async def sample(self) -> list[Sample]:
        """Sample all ranks. For a node that replies late, return its previous samples."""
        self._samples |= await self.call(
            Agent.sample_ranks, (), timeout_s=2 * self.sample_interval_s
        )
        return [sample for samples in self._samples.values() for sample in samples]

    async def inspect(self, with_children: bool) -> Inspection:
        inspections = await self.call(
            Agent.inspect_ranks, (with_children,), timeout_s=_INSPECTION_TIMEOUT_S
        )
        merged = Inspection(time.monotonic(), {}, cwd=inspections[0].cwd)
        for _, inspection in sorted(inspections.items()):
            merged.ranks.update(inspection.ranks)
            merged.groups.update(inspection.groups)
            merged.hosts.update(inspection.hosts)
        return merged

    async def stop_workers(
        self, signal_number: int, wait_for_exiting: bool
    ) -> dict[int, NodeResult]:
        """Unreachable nodes are omitted from the result; they stop their own ranks."""
        return await self.call(Agent.stop_workers, (signal_number, wait_for_exiting))

    def send_command(
        self, method: Callable[..., None], *arguments: Any, nodes: Iterable[int] | None = None
    ) -> None:
        """Call `method` on `nodes` (default: all) without waiting for a reply."""
        agents_by_node = self.remote_agents.by_node if self.remote_agents else {}
        encoded_arguments = (
            method_codec.encode_arguments(method, arguments) if agents_by_node else []
        )
        for node in (*agents_by_node, 0) if nodes is None else nodes:
            if node == 0:
                method(self.local_agent, *arguments)
            elif node in agents_by_node:
                agents_by_node[node].send_command(method, encoded_arguments)

    async def call[R](
        self,
        method: Callable[..., Awaitable[R]],
        arguments: tuple[Any, ...] | Callable[[int], tuple[Any, ...]],
        nodes: Iterable[int] | None = None,
        timeout_s: float = math.inf,
    ) -> dict[int, R]:
        """Call `method` on `nodes` (default: all), and return the replies by node rank.

        A node that is unreachable or exceeds `timeout_s` is omitted. `arguments` may be a function
        of the node rank.
        """
        get_arguments = arguments if callable(arguments) else lambda _: arguments
        agents_by_node = self.remote_agents.by_node if self.remote_agents else {}
        target_nodes = [0, *agents_by_node] if nodes is None else list(nodes)
        may_skip = timeout_s != math.inf
        calls = {
            node: (
                agent,
                agent.call(method, method_codec.encode_arguments(method, get_arguments(node))),
            )
            for node in target_nodes
            if (agent := agents_by_node.get(node))
            and not (may_skip and agent.has_pending_call(method))
        }
        deadline = time.monotonic() + timeout_s
        replies = (
            {0: await method(self.local_agent, *get_arguments(0))} if 0 in target_nodes else {}
        )
        while pending := [
            future
            for agent, future in calls.values()
            if not (future.done() or agent.peer.is_unreachable)
        ]:
            if time.monotonic() >= deadline:
                break
            await asyncio.wait(pending, timeout=_REACHABILITY_CHECK_INTERVAL_S)
        return replies | {
            node: future.result() for node, (_, future) in calls.items() if future.done()
        }

    def _on_event(self, node: int, rank: int | None, message: Message) -> None:
        if message["kind"] == "rank-started" and rank is not None:
            self._node_by_rank[rank], self._reported_world_size = node, message["world_size"]
        if message["kind"] == "notice":
            self.on_termination_notice(node, message)
        else:
            self.listener(node, rank, message)
