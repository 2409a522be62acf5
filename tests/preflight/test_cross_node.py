"""Cross-node checks. Each node is a thread of this process, with real gloo ranks."""

import asyncio
import json
import os
import socket
import sys

import pytest
from harness import old_python
from preflight.machines import H100, V100_PCIE, write_files

from launchpad.preflight import all_reduce_runner
from launchpad.preflight.cross_node import (
    compare_nodes,
    describe_node,
    isolate_faulty_nodes,
    join_all_reduce_test,
)
from launchpad.preflight.launch_checks import check_before_run
from launchpad.spec.job import JobSpec
from launchpad.supervisor.agent.launch_config import ReservedPort

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(autouse=True)
def extend_timeouts(monkeypatch):
    monkeypatch.setattr(all_reduce_runner, "get_collective_timeout_s", lambda world_size: 120)
    monkeypatch.setattr(all_reduce_runner, "JOIN_TIMEOUT_S", 120)


class Nodes:
    def __init__(self, spec, envs, python=sys.executable, preflight_result=None):
        self.spec, self.envs, self.python = spec, envs, python
        self.preflight_result = preflight_result or check_before_run(
            spec, python, envs[0], None, print
        )
        self.hosts = [f"host{node}" for node in range(len(envs))]

    def join_test(self, node, port, first_rank, world_size):
        result = join_all_reduce_test(
            *(self.spec, self.python, self.envs[node], self.preflight_result),
            master_addr="127.0.0.1",
            port=port,
            first_rank=first_rank,
            world_size=world_size,
        )
        return json.loads(json.dumps(result))

    async def run_test(self, nodes):
        port, rank_count = ReservedPort(), self.preflight_result.rank_count
        try:
            return await asyncio.gather(
                *(
                    asyncio.to_thread(
                        self.join_test,
                        node,
                        port.number,
                        index * rank_count,
                        len(nodes) * rank_count,
                    )
                    for index, node in enumerate(nodes)
                )
            )
        finally:
            port.close()

    def isolate_faults(self):
        return asyncio.run(isolate_faulty_nodes(self.hosts, self.run_test))


def make_cpu_job(directory, **options):
    write_files(
        directory, {"train.py": "import torch\ntorch.distributed.init_process_group('gloo')"}
    )
    return JobSpec(script="train.py", cwd=directory, nodes=2, **options)


@pytest.mark.parametrize("python", [lambda: sys.executable, old_python], ids=["new", "old"])
def test_healthy_nodes_pass(tmp_path, python):
    nodes = Nodes(make_cpu_job(tmp_path, nproc_per_node=2), [LOOPBACK] * 2, python())
    passed = {"outcome": "passed", "detail": "", "backend": "gloo", "certain": True}
    assert asyncio.run(nodes.run_test([0, 1])) == [passed] * 2


def test_a_node_with_a_missing_interface_is_isolated(tmp_path, monkeypatch):
    nodes = Nodes(make_cpu_job(tmp_path), [LOOPBACK, {**LOOPBACK, "GLOO_SOCKET_IFNAME": "absent0"}])
    # Only the healthy node, which waits for its peer, reaches this timeout.
    monkeypatch.setattr(
        all_reduce_runner,
        "get_collective_timeout_s",
        lambda world_size: 5 if world_size > 1 else 120,
    )
    isolation = nodes.isolate_faults()
    assert (isolation.bad_nodes, isolation.certain) == ([1], True)
    assert "because of host1 (node 1)" in isolation.message
    assert "absent0" in isolation.message


def test_a_node_that_hangs_only_with_peers_is_isolated(machine, monkeypatch):
    machine.add_gpus(1, H100)
    preflight_result = machine.run_preflight(gpus=1, nodes=3)
    envs = [machine.env, machine.env, {**machine.env, "FAULT": "hang"}]
    nodes = Nodes(machine.make_spec(gpus=1, nodes=3), envs, preflight_result=preflight_result)

    async def run_test_with_short_timeout_on_hang(members):
        will_hang = 2 in members and len(members) > 1  # FAULT does not apply to rank 0
        monkeypatch.setattr(
            all_reduce_runner,
            "get_collective_timeout_s",
            lambda world_size: 1 if will_hang else 120,
        )
        return await nodes.run_test(sorted(members))

    isolation = asyncio.run(isolate_faulty_nodes(nodes.hosts, run_test_with_short_timeout_on_hang))
    assert (isolation.bad_nodes, isolation.certain) == ([2], True)
    assert "a nccl all-reduce over 3 nodes fails because of host2" in isolation.message


def test_port_in_use_and_unresponsive_store_have_distinct_outcomes(tmp_path, monkeypatch):
    nodes = Nodes(make_cpu_job(tmp_path), [LOOPBACK])
    with socket.create_server(("", 0), family=socket.AF_INET) as listener:
        port = listener.getsockname()[1]
        assert nodes.join_test(0, port, 0, 2)["outcome"] == "could not be tried"
        monkeypatch.setattr(all_reduce_runner, "JOIN_TIMEOUT_S", 1)
        result = nodes.join_test(0, port, 1, 2)
    assert result["outcome"] == "could not connect"
    assert result["detail"] == f"no response from 127.0.0.1, port {port}"


def describe_machine(machine, host):
    preflight_result = machine.run_preflight(gpus=1, nodes=2)
    description = describe_node(
        machine.make_spec(gpus=1, nodes=2), sys.executable, machine.env, preflight_result
    )
    return json.loads(json.dumps({**description, "host": host}))


def test_node_that_differs_from_the_majority_is_named(machine):
    majority_description = describe_machine(machine.add_gpus(1, H100), "a")
    machine.env |= {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_DEBUG": "INFO"}
    assert compare_nodes([majority_description, describe_machine(machine, "b")]) == []
    machine.library_state["driver"] = "550.54.15"
    machine.library_state["gpus"][0] |= V100_PCIE
    machine.install_torch("2.5.1+cu124", "12.4", "2.21.5", "sm_70 sm_80")
    machine.write_files({"etc/nccl.conf": "NCCL_PROTO=Simple"})
    warnings = compare_nodes([describe_machine(machine, "odd"), *[majority_description] * 2047])
    assert [warning.split(" on odd (node 0), but ")[0] for warning in warnings] == [
        "warning (nodes): torch is 2.5.1+cu124",
        "warning (nodes): NCCL is 2.21.5",
        "warning (nodes): CUDA is 12.4",
        "warning (nodes): driver is 550.54.15",
        "warning (nodes): GPU is Tesla V100-PCIE-32GB",
        "warning (nodes): NCCL_PROTO is Simple",
    ]
    assert "but unset on 2047 other nodes" in warnings[-1]


def test_unknown_trait_is_ignored_and_many_values_are_truncated():
    nodes = [
        {"host": f"h\x1b[2J{index}", "traits": {"driver": str(index // 8)}} for index in range(2048)
    ]
    [warning] = compare_nodes(nodes)
    assert len(warning) < 600
    assert "\x1b" not in warning
    assert compare_nodes([nodes[0], {"host": "b", "traits": {}}]) == []
