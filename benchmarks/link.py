"""Measures the leader's load with many nodes: real RPC and watchdog, and simulated agents.

python benchmarks/link.py [NODES]
"""

import asyncio
import os
import resource
import subprocess
import sys
import time
from unittest.mock import Mock

from launchers import find_free_port

from launchpad.rpc import method_codec
from launchpad.rpc.rendezvous_endpoint import PROTOCOL_VERSION
from launchpad.rpc.transport import Body, RpcClient, RpcServer
from launchpad.serialization import encode_record
from launchpad.supervisor.agent.agent import REMOTE_METHOD_NAMES, REMOTE_METHODS
from launchpad.supervisor.agent.node_info import NodeInfo
from launchpad.supervisor.agent.worker_group import AttemptPlan
from launchpad.supervisor.leader.agent_group import AgentGroup
from launchpad.supervisor.leader.remote_agents import RemoteAgents
from launchpad.watchdog.observations import Collective, Frame, Inspection, RankInspection, Sample
from launchpad.watchdog.stall_policy import StallHistory, StallLimits
from launchpad.watchdog.watchdog import Watchdog

RANKS_PER_NODE = 8
SAMPLING_DURATION_S = 30
NODES_PER_PROCESS = 256
STACK = tuple(Frame(f"layer_{n}", "/project/model.py", n) for n in range(40))


def make_node_info(node: int) -> NodeInfo:
    return NodeInfo(node, f"node{node}", "127.0.0.1", str(node), RANKS_PER_NODE, True, {})


def simulate_reply(method: str, node: int, nodes: int) -> object:
    ranks, step = (
        range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE),
        int(time.monotonic() * 10),
    )
    if method == "sample":
        return [Sample(rank, "running", step, step, step, True, 600, "train") for rank in ranks]
    if method == "inspect":
        pending = (Collective("0/0", 7, "all_reduce", on_gpu=True),)
        inspections = {
            rank: RankInspection(
                rank, stack=STACK, pending=pending, last_sequence_numbers={"0/0": 7}
            )
            for rank in ranks
        }
        return Inspection(0, inspections, {"0/0": ((0, nodes * RANKS_PER_NODE, 1),)})
    return True


async def run_agents(key: bytes, port: int, first_node: int, nodes: int) -> None:
    def join(node: int) -> None:
        client = RpcClient(key, "127.0.0.1", port)

        def on_message(body: Body) -> None:
            if body["kind"] == "call":
                value = simulate_reply(body["method"], node, nodes)
                encoded = method_codec.encode_result(REMOTE_METHODS[body["method"]], value)
                client.peer.send({"kind": "result", "id": body["id"], "value": encoded})

        client.peer.on_message = on_message
        client.start()
        client.peer.send(
            {
                "protocol": PROTOCOL_VERSION,
                "nodes": nodes,
                "introduction": encode_record(make_node_info(node)),
            }
        )

    for node in range(first_node, min(first_node + NODES_PER_PROCESS, nodes)):
        join(node)
    await asyncio.get_running_loop().run_in_executor(None, sys.stdin.read)


class LocalAgent:
    code_snapshot = Mock(**{"pop_version.return_value": None})
    spec = Mock(wrap=False)

    def reserve_store_ports(self, attempt_number: int) -> tuple[int, int]:
        return 1, 2


async def run_leader(key: bytes, port: int, nodes: int) -> None:
    remote_agents = RemoteAgents(RpcServer(key, "127.0.0.1", port), nodes, "/run")
    while remote_agents.missing_nodes:
        await asyncio.sleep(0.1)
        remote_agents.admit_pending()
    agent_group = AgentGroup(LocalAgent(), make_node_info(0), remote_agents)
    call_agents = agent_group.call

    async def call_with_simulated_leader(method, arguments, nodes=None, **options):
        """Node 0's own ranks are simulated too."""
        replies = await call_agents(method, arguments, list(remote_agents.by_node), **options)
        return {
            0: simulate_reply(REMOTE_METHOD_NAMES[method], 0, len(remote_agents.by_node) + 1),
            **replies,
        }

    agent_group.call = call_with_simulated_leader
    started_at = time.monotonic()
    await agent_group.start_workers(0, AttemptPlan(), "127.0.0.1")
    print(
        f"{nodes} nodes of {RANKS_PER_NODE} ranks, "
        f"one round trip: {time.monotonic() - started_at:.2f} s"
    )
    watchdog = Watchdog(agent_group, Mock(), StallLimits(120), StallHistory(), lambda: True)
    watchdog_task, cpu_s = asyncio.ensure_future(watchdog.wait_for_hang()), time.process_time()
    await asyncio.sleep(SAMPLING_DURATION_S)
    watchdog_task.cancel()
    print(
        f"  monitoring, a sample every {agent_group.sample_interval_s:.1f} s: "
        f"{(time.process_time() - cpu_s) / SAMPLING_DURATION_S:.0%} of a core, "
        f"{len(watchdog.samples)} ranks seen, "
        f"{len(agent_group.unreachable_nodes)} nodes unreachable"
    )
    cpu_s = time.process_time()
    inspections = (await agent_group.inspect(with_children=False)).ranks
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"  {len(inspections)} stacks collected: {time.process_time() - cpu_s:.1f} s of CPU; "
        f"{peak_mb:.0f} MB peak"
    )


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if "RPC_KEY" in os.environ:
        asyncio.run(run_agents(bytes.fromhex(os.environ["RPC_KEY"]), *map(int, sys.argv[1:])))
        os._exit(0)
    nodes, key, port = int(sys.argv[1]) if sys.argv[1:] else 512, os.urandom(32), find_free_port()
    agent_processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(port), str(first_node), str(nodes)],
            env=os.environ | {"RPC_KEY": key.hex()},
            stdin=subprocess.PIPE,
        )
        for first_node in range(1, nodes, NODES_PER_PROCESS)
    ]
    try:
        asyncio.run(asyncio.wait_for(run_leader(key, port, nodes), 300))
    finally:
        for process in agent_processes:
            process.communicate()


if __name__ == "__main__":
    main()
