"""Finds the nodes that cause an all-reduce to fail, by repeating it on subsets of the nodes.

A node is faulty only if it fails alone or with a known-good partner, and the other nodes pass
without it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from launchpad.preflight.all_reduce_runner import AllReduceResult
from launchpad.preflight.check_result import sanitize_line
from launchpad.units import pluralize

NodeTestResult = Mapping[str, Any]
RunTest = Callable[[list[int]], Awaitable[Sequence[NodeTestResult]]]

_MAX_NODES_LISTED = 4
_PAIRING_ROUNDS = 3  # every pair of four nodes
_PARTNER_ROUNDS = 4
# Outcomes with a definitely local cause come before those that a peer may have caused.
_OUTCOMES_BY_PRIORITY = (
    AllReduceResult.NOT_RUN,
    AllReduceResult.NO_CUDA,
    AllReduceResult.WRONG_VALUES,
    AllReduceResult.UNREACHABLE,
    AllReduceResult.FAILED,
    AllReduceResult.HUNG,
    AllReduceResult.PASSED,
)
_NETWORK_FIX = (
    "let the nodes reach each other on all TCP ports, and name an interface that they share in "
    "{}_SOCKET_IFNAME; `launchpad doctor --nodes 2` on a node checks its side"
)


class IsolationResult(NamedTuple):
    bad_nodes: list[int]
    """Empty if the failure cannot be attributed to specific nodes."""
    message: str
    fix: str
    certain: bool = False
    """Whether the job will definitely hit the same fault. Only then is the launch prevented."""


class _GroupResult(NamedTuple):
    """The result of one test on `nodes`, summarized by its highest-priority outcome."""

    nodes: list[int]
    results: Sequence[NodeTestResult]
    outcome: AllReduceResult
    reporting_node: int
    detail: str

    @property
    def passed(self) -> bool:
        return self.outcome is AllReduceResult.PASSED

    @property
    def failed(self) -> bool:
        return self.outcome not in (AllReduceResult.PASSED, AllReduceResult.NOT_RUN)


def format_nodes(nodes: Sequence[int], hosts: Sequence[str]) -> str:
    names = [f"{hosts[node][:100]} (node {node})" for node in nodes[:_MAX_NODES_LISTED]]
    omitted_count = len(nodes) - len(names)
    return sanitize_line(", ".join(names)) + (f" and {omitted_count} more" if omitted_count else "")


async def isolate_faulty_nodes(
    hosts: Sequence[str], run_test: RunTest, log: Callable[[str], None] = lambda line: None
) -> IsolationResult | None:
    """Return None if all nodes pass together, or if the test cannot be run.

    `run_test` returns the results of `join_all_reduce_test` in the order of its nodes, of which the
    first hosts the store. Concurrent tests share no node.
    """
    search = _FaultSearch(hosts, run_test)
    all_nodes_result = await search.run_group(list(range(len(hosts))))
    if all_nodes_result.passed:
        return None
    backends = {result["backend"] for result in all_nodes_result.results}
    if len(backends) > 1:
        log("no test all-reduce across nodes: only some have a GPU for each rank")
        return None
    has_no_cuda = all(
        result["outcome"] == AllReduceResult.NO_CUDA.value for result in all_nodes_result.results
    )
    if has_no_cuda or not all_nodes_result.failed:
        log(f"a test all-reduce across nodes {search.format_result(all_nodes_result)}")
        return None
    log(
        f"a test all-reduce across nodes {all_nodes_result.outcome.value}; "
        "searching for the faulty node"
    )
    isolation = await search.explain_failure(all_nodes_result, backends.pop())
    if isolation is None:
        log(
            f"a test all-reduce across nodes {search.format_result(all_nodes_result)}, "
            "but not on a second try"
        )
        return None
    return isolation._replace(
        certain=isolation.certain and all(result["certain"] for result in all_nodes_result.results)
    )


class _FaultSearch:
    def __init__(self, hosts: Sequence[str], run_test: RunTest) -> None:
        self._hosts = hosts
        self._run_test = run_test
        self._faulty_nodes: dict[int, _GroupResult] = {}

    async def run_group(self, nodes: list[int]) -> _GroupResult:
        results = await self._run_test(nodes)
        outcomes = [AllReduceResult(result["outcome"]) for result in results]
        outcome = min(outcomes, key=_OUTCOMES_BY_PRIORITY.index)
        index = outcomes.index(outcome)
        return _GroupResult(nodes, results, outcome, nodes[index], results[index]["detail"])

    def format_result(self, group_result: _GroupResult) -> str:
        node_name = format_nodes([group_result.reporting_node], self._hosts)
        return f"{group_result.outcome.value} on {node_name}: {sanitize_line(group_result.detail)}"

    async def explain_failure(
        self, all_nodes_result: _GroupResult, backend: str
    ) -> IsolationResult | None:
        fix = _NETWORK_FIX.format(backend.upper())
        subject = f"a {backend} all-reduce over {pluralize(len(self._hosts), 'node')}"
        single_node_results = await self._run_groups([[node] for node in all_nodes_result.nodes])
        self._faulty_nodes = {
            group_result.nodes[0]: group_result
            for group_result in single_node_results
            if group_result.failed
        }
        if not self._get_remaining_nodes():
            message = f"{subject} fails, and so does each node alone: it "
            message += self.format_result(single_node_results[0])
            return IsolationResult([], message, "run `launchpad doctor` on any of them", True)
        # If no node is faulty yet, this is a retry, because a slow start looks like a hang.
        remaining_result = await self.run_group(self._get_remaining_nodes())
        if remaining_result.failed and await self._find_faulty_by_pairs():
            remaining_result = await self.run_group(self._get_remaining_nodes())
        if remaining_result.failed:
            message = (
                f"{subject} {self.format_result(remaining_result)}. No single node explains it"
            )
            return IsolationResult([], message + await self._describe_partition(), fix, True)
        if self._faulty_nodes:
            return self._report_faulty_nodes(subject, remaining_result, fix)
        if all_nodes_result.outcome is AllReduceResult.WRONG_VALUES:
            message = (
                f"{subject} {self.format_result(all_nodes_result)}, though not on a second try"
            )
            return IsolationResult(
                [], message, "have the network and the GPUs tested with nccl-tests"
            )
        return None

    def _get_remaining_nodes(self) -> list[int]:
        return [node for node in range(len(self._hosts)) if node not in self._faulty_nodes]

    async def _run_groups(self, groups: Sequence[list[int]]) -> list[_GroupResult]:
        return await asyncio.gather(*map(self.run_group, groups))

    async def _find_faulty_by_pairs(self) -> bool:
        """Test pairs of nodes, and return whether that found more faulty nodes.

        Both nodes of a passing pair are known to be good, and then partner the remaining nodes.
        """
        nodes, previous_faulty_count = self._get_remaining_nodes(), len(self._faulty_nodes)
        good_nodes: list[int] = []
        for round_index in range(_PAIRING_ROUNDS if len(nodes) > 2 else 0):
            group_results = await self._run_groups(_make_pairs(nodes, round_index))
            if good_nodes := [
                node
                for group_result in group_results
                if group_result.passed
                for node in group_result.nodes
            ]:
                break
        suspects = sorted(set(nodes).difference(good_nodes))
        for _ in range(_PARTNER_ROUNDS):
            pairs = [list(pair) for pair in zip(good_nodes, suspects, strict=False)]
            del suspects[: len(pairs)]
            for group_result in await self._run_groups(pairs):
                if group_result.passed:
                    good_nodes.append(group_result.nodes[1])
                elif group_result.failed:
                    self._faulty_nodes[group_result.nodes[1]] = group_result
        return len(self._faulty_nodes) > previous_faulty_count

    async def _describe_partition(self) -> str:
        """Test adjacent pairs: if the network is partitioned, some pair spans the partition."""
        nodes = list(range(len(self._hosts)))
        if len(nodes) == 2:
            return ": each passes alone"
        for start in (1, 0):
            pairs = [nodes[first : first + 2] for first in range(start, len(nodes) - 1, 2)]
            if failed_results := [
                group_result
                for group_result in await self._run_groups(pairs)
                if group_result.failed
            ]:
                first, second = (
                    format_nodes([node], self._hosts) for node in failed_results[0].nodes
                )
                return (
                    f": {len(failed_results)} of {pluralize(len(pairs), 'pair')} failed, "
                    f"such as {first} with {second}"
                )
        return ": all adjacent pairs pass"

    def _report_faulty_nodes(
        self, subject: str, remaining_result: _GroupResult, network_fix: str
    ) -> IsolationResult:
        faulty_nodes = sorted(self._faulty_nodes)
        failed_result = self._faulty_nodes[faulty_nodes[0]]
        failed_alone = len(failed_result.nodes) == 1
        partner_text = (
            "alone"
            if failed_alone
            else f"with {format_nodes(failed_result.nodes[:1], self._hosts)}"
        )
        message = f"{subject} fails because of {format_nodes(faulty_nodes, self._hosts)}"
        message += ", and passes on the rest" if remaining_result.passed else ""
        failure_text = (
            f"{failed_result.outcome.value}: {sanitize_line(failed_result.detail)}"
            if failed_alone
            else self.format_result(failed_result)
        )
        message += f". A test of node {faulty_nodes[0]} {partner_text} {failure_text}"
        fix = "run `launchpad doctor` there to find the fault" if failed_alone else network_fix
        return IsolationResult(faulty_nodes, message, f"{fix}; or use other nodes", True)


def _make_pairs(nodes: list[int], round_index: int) -> list[list[int]]:
    """Return one round of a round-robin pairing. With an odd node count, one node is unpaired."""
    fixed_nodes, rotating_nodes = (nodes[:1], nodes[1:]) if len(nodes) % 2 == 0 else ([], nodes)
    first, *ring = rotating_nodes[round_index:] + rotating_nodes[:round_index]
    pairs = [[ring[index], ring[-1 - index]] for index in range(len(ring) // 2)]
    return [[*fixed_nodes, first], *pairs] if fixed_nodes else pairs
