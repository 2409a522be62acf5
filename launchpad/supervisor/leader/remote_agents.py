"""The leader's RPC proxies for the agents on the other nodes, and the admission of those agents."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

from launchpad.job_environment import RunResult
from launchpad.rpc import method_codec
from launchpad.rpc.rendezvous_endpoint import PROTOCOL_VERSION
from launchpad.rpc.transport import Body, Peer, RpcServer
from launchpad.serialization import decode_record, encode_record
from launchpad.supervisor.agent.agent import REMOTE_METHOD_NAMES
from launchpad.supervisor.agent.node_info import NodeInfo

# A restarted node can reconnect before the heartbeat of its previous connection times out.
_DUPLICATE_NODE_TIMEOUT_S = 30


class RemoteAgent:
    """The RPC proxy for one agent."""

    def __init__(self, peer: Peer, node_info: NodeInfo) -> None:
        self.peer, self.node_info = peer, node_info
        self.joined_at = time.monotonic()
        self.on_event: Callable[[int | None, Body], None] = lambda rank, message: None
        self._call_ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._pending_methods: dict[int, method_codec.Method] = {}
        peer.on_message = self._on_message

    def has_pending_call(self, method: method_codec.Method) -> bool:
        return method in self._pending_methods.values()

    def send_command(
        self, method: method_codec.Method, encoded_arguments: list[Any], call_id: int = 0
    ) -> None:
        method_name = REMOTE_METHOD_NAMES[method]
        self.peer.send(
            {"kind": "call", "id": call_id, "method": method_name, "args": encoded_arguments}
        )

    def call(
        self, method: method_codec.Method, encoded_arguments: list[Any]
    ) -> asyncio.Future[Any]:
        call_id = next(self._call_ids)
        self._replies[call_id] = asyncio.get_running_loop().create_future()
        self._pending_methods[call_id] = method
        self.send_command(method, encoded_arguments, call_id)
        return self._replies[call_id]

    def send_result(self, result: RunResult) -> None:
        self.peer.send({"kind": "end", "ending": encode_record(result)})

    def _on_message(self, body: Body) -> None:
        if body["kind"] == "event":
            self.on_event(body["rank"], body["message"])
        elif body["kind"] == "result":
            method = self._pending_methods.pop(body["id"])
            self._replies.pop(body["id"]).set_result(
                method_codec.decode_result(method, body["value"])
            )
        elif body["kind"] == "bye":
            self.peer.acknowledge()
            self.peer.is_dropped = True


class RemoteAgents:
    """The admitted agents by node rank, and the connected ones that wait for admission."""

    def __init__(self, server: RpcServer, node_count: int, run_directory_path: str) -> None:
        self.by_node: dict[int, RemoteAgent] = {}
        self.on_event: Callable[[int, int | None, Body], None] = lambda node, rank, message: None
        self._server, self._node_count, self._run_directory_path = (
            server,
            node_count,
            run_directory_path,
        )
        self._pending_agents: list[RemoteAgent] = []
        server.on_peer = self._expect_hello
        server.start()

    @property
    def missing_nodes(self) -> list[int]:
        return [node for node in range(1, self._node_count) if node not in self.by_node]

    @property
    def unreachable_nodes(self) -> list[int]:
        return [node for node, agent in self.by_node.items() if agent.peer.is_unreachable]

    def drop_node(self, node: int) -> None:
        if agent := self.by_node.pop(node, None):
            agent.peer.is_dropped = True

    def admit_pending(self) -> None:
        """Assign the free node ranks to pending agents. Call this only between attempts."""
        for node in self.unreachable_nodes:
            self.drop_node(node)
        pending_agents, self._pending_agents = self._pending_agents, []
        free_nodes = set(self.missing_nodes)
        for agent in sorted(
            pending_agents, key=lambda agent: (agent.node_info.node_rank is None, agent.joined_at)
        ):
            requested_node = agent.node_info.node_rank
            node = min(free_nodes, default=0) if requested_node is None else requested_node
            if agent.peer.is_unreachable:
                agent.peer.is_dropped = True
            elif node in free_nodes:
                free_nodes.remove(node)
                self._register_agent(node, agent)
            else:
                self._pending_agents.append(agent)

    def check_pending(self) -> None:
        """A pending agent whose node rank is in use is either a reconnection or a duplicate."""
        for agent in list(self._pending_agents):
            admitted = self.by_node.get(agent.node_info.node_rank or 0)
            if admitted and admitted.node_info.incarnation == agent.node_info.incarnation:
                admitted.peer.is_dropped = True
                continue
            is_surplus = (admitted or not self.missing_nodes) and not self.unreachable_nodes
            if is_surplus and time.monotonic() - agent.joined_at > _DUPLICATE_NODE_TIMEOUT_S:
                self._pending_agents.remove(agent)
                _reject_peer(agent.peer, "the job already has a node with this --node-rank")

    def list_agents(self) -> list[RemoteAgent]:
        return [*self.by_node.values(), *self._pending_agents]

    def close(self) -> None:
        self._server.close()

    def _expect_hello(self, peer: Peer) -> None:
        def on_hello(hello: Body) -> None:
            peer.on_message = lambda body: None
            peer.acknowledge()
            if hello.get("protocol") != PROTOCOL_VERSION:
                _reject_peer(peer, "node 0 runs an incompatible release of launchpad")
            elif hello.get("nodes") != self._node_count:
                _reject_peer(
                    peer, f"node 0 was started for {self._node_count} nodes, and this one was not"
                )
            else:
                self._pending_agents.append(
                    RemoteAgent(peer, decode_record(NodeInfo, hello["introduction"]))
                )

        peer.on_message = on_hello

    def _register_agent(self, node: int, agent: RemoteAgent) -> None:
        self.by_node[node] = agent
        agent.on_event = lambda rank, message: self.on_event(node, rank, message)
        agent.peer.send({"kind": "welcome", "node": node, "folder": self._run_directory_path})


def _reject_peer(peer: Peer, reason: str) -> None:
    peer.send({"kind": "end", "ending": encode_record(RunResult("failed", reason, 2))})
