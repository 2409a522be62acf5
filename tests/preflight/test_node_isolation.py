"""The search for faulty nodes, on simulated clusters that map a set of nodes to an outcome."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.preflight.cross_node import isolate_faulty_nodes


class Cluster:
    def __init__(self, size, get_outcome, certain=True):
        self.size, self.get_outcome, self.certain = size, get_outcome, certain
        self.busy_nodes, self.round_count, self.log_lines = set(), 0, []

    async def run_test(self, nodes):
        assert nodes
        assert not self.busy_nodes.intersection(nodes)
        self.round_count += not self.busy_nodes
        self.busy_nodes.update(nodes)
        await asyncio.sleep(0)
        self.busy_nodes.difference_update(nodes)
        outcome = self.get_outcome(set(nodes)) or "passed"
        result = {"outcome": outcome, "detail": "why", "backend": "nccl", "certain": self.certain}
        return [result] * len(nodes)

    def isolate_faults(self):
        hosts = [f"gpu{node}" for node in range(self.size)]
        return asyncio.run(isolate_faulty_nodes(hosts, self.run_test, self.log_lines.append))


def disconnect_nodes(*faulty_nodes):
    return lambda nodes: len(nodes) > 1 and nodes.intersection(faulty_nodes) and "hung"


def test_healthy_cluster_takes_one_round_and_logs_nothing():
    cluster = Cluster(2048, disconnect_nodes())
    assert (cluster.isolate_faults(), cluster.round_count, cluster.log_lines) == (None, 1, [])


@pytest.mark.parametrize("size", [3, 4, 5, 2047, 2048])
def test_one_bad_node_is_found_in_few_rounds(size):
    for faulty_node in {0, 1, size // 2, size - 1}:
        cluster = Cluster(size, disconnect_nodes(faulty_node))
        isolation = cluster.isolate_faults()
        assert (isolation.bad_nodes, isolation.certain) == ([faulty_node], True)
        assert f"because of gpu{faulty_node} (node {faulty_node})" in isolation.message
        assert cluster.round_count <= (8 if size < 8 else 6)


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 40), st.sets(st.integers(0, 39)), st.sets(st.integers(0, 39), max_size=3))
def test_no_healthy_node_is_reported_faulty(size, unreachable, broken):
    faulty_nodes = sorted(node for node in unreachable | broken if node < size)
    cluster = Cluster(
        size, lambda nodes: "failed" if nodes & broken else disconnect_nodes(*faulty_nodes)(nodes)
    )
    isolation = cluster.isolate_faults()
    assert cluster.round_count <= 13
    if not faulty_nodes:
        assert isolation is None
    elif len(faulty_nodes) < size / 2:
        assert isolation.bad_nodes == faulty_nodes
    else:
        assert set(isolation.bad_nodes) <= set(faulty_nodes)


def test_neither_of_two_disconnected_nodes_is_reported_faulty():
    isolation = Cluster(2, disconnect_nodes(1)).isolate_faults()
    assert isolation.bad_nodes == []
    assert "No single node explains it: each passes alone" in isolation.message
    assert "NCCL_SOCKET_IFNAME" in isolation.fix


@pytest.mark.parametrize("boundary", [7, 8])
def test_network_partition_is_shown_by_a_pair_that_spans_it(boundary):
    isolation = Cluster(
        16, lambda nodes: min(nodes) < boundary <= max(nodes) and "hung"
    ).isolate_faults()
    assert isolation.bad_nodes == []
    assert f"gpu{boundary - 1} (node {boundary - 1}) with gpu{boundary} " in isolation.message


def test_fault_on_every_node_isolates_none():
    isolation = Cluster(8, lambda nodes: "failed").isolate_faults()
    assert (isolation.bad_nodes, "each node alone" in isolation.message) == ([], True)


def test_transient_hang_is_ignored_but_transient_wrong_values_are_reported():
    def make_cluster_that_fails_once(outcome):
        outcomes = iter([outcome])
        return Cluster(4, lambda nodes: next(outcomes, None))

    assert make_cluster_that_fails_once("hung").isolate_faults() is None
    isolation = make_cluster_that_fails_once("delivered wrong values").isolate_faults()
    assert (isolation.bad_nodes, isolation.certain) == ([], False)


@pytest.mark.parametrize("outcome", ["could not be tried", "could not start CUDA"])
def test_all_reduce_that_cannot_run_does_not_prevent_the_launch(outcome):
    cluster = Cluster(4, lambda nodes: outcome)
    assert (cluster.isolate_faults(), cluster.round_count) == (None, 1)
    assert outcome in cluster.log_lines[0]


def test_job_that_may_avoid_the_fault_is_not_certain_to_fail():
    isolation = Cluster(4, disconnect_nodes(2), certain=False).isolate_faults()
    assert (isolation.bad_nodes, isolation.certain) == ([2], False)
