"""Cross-node checks: compares the nodes' environments, and joins a multi-node all-reduce test.

Descriptions and results are JSON values, because they are sent to the leader.
"""

import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from launchpad.preflight.all_reduce_runner import StoreAddress, run_all_reduce_test
from launchpad.preflight.check_result import sanitize_line
from launchpad.preflight.check_runner import CheckReport, run_checks
from launchpad.preflight.facts.python import format_version
from launchpad.preflight.job_requirements import always_uses_backend, mentions_only_gloo
from launchpad.preflight.launch_checks import PreflightResult
from launchpad.preflight.node_isolation import IsolationResult, format_nodes, isolate_faulty_nodes
from launchpad.spec.job import JobSpec

__all__ = [
    "IsolationResult",
    "compare_nodes",
    "describe_node",
    "isolate_faulty_nodes",
    "join_all_reduce_test",
]

# These variables select how two ranks communicate, so they must be equal on all nodes. Device names
# and intra-node transport settings may differ.
_CLUSTER_WIDE_VARIABLES = (
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_CROSS_NIC",
    "NCCL_IB_DISABLE",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NET",
    "NCCL_NVLS_ENABLE",
    "NCCL_PROTO",
    "NCCL_SOCKET_FAMILY",
)
_SAME_ENVIRONMENT_FIX = "use the same environment or image on every node"
# For each trait: the risk of a difference between nodes, and the fix.
_RISK_AND_FIX_BY_TRAIT = {
    "Python": ("objects that ranks send each other may not load", _SAME_ENVIRONMENT_FIX),
    "torch": ("ranks may fail to connect, or compute differently", _SAME_ENVIRONMENT_FIX),
    "NCCL": ("different versions are not compatible", _SAME_ENVIRONMENT_FIX),
    "CUDA": ("ranks may compute differently", _SAME_ENVIRONMENT_FIX),
    "driver": ("NCCL may configure each node differently", "install the same driver on every node"),
    "GPU": ("the slowest limits throughput", "request one type of GPU"),
    "rank count": ("many scripts assume equal nodes", "give every node the same --gpus"),
}
_NCCL_SETTING_RISK_AND_FIX = (
    "NCCL may hang or fail",
    "set the same value on every node, including in nccl.conf",
)
_MAX_VALUES_SHOWN = 4


def describe_node(
    spec: JobSpec, python: str, env: Mapping[str, str], preflight_result: PreflightResult
) -> dict[str, Any]:
    """Return this node's traits, omitting those that are unknown or irrelevant to the job."""
    job, _, _, host = _get_check_report(spec, python, env, preflight_result)
    torch = host.python.torch
    traits = {
        "Python": format_version(host.python.version[:2]),
        "torch": torch.version if torch else "",
        "rank count": str(preflight_result.rank_count),
    }
    if preflight_result.uses_gpus:
        traits |= {
            "NCCL": format_version(torch.nccl or ()) if torch else "",
            "CUDA": format_version(torch.cuda or ()) if torch else "",
            "driver": host.driver.version if host.driver else "",
            "GPU": " and ".join(sorted({gpu.name for gpu in job.gpus})),
            **{name: host.settings.get(name) or "unset" for name in _CLUSTER_WIDE_VARIABLES},
        }
    known_traits = {name: sanitize_line(value)[:100] for name, value in traits.items() if value}
    return {"host": socket.gethostname(), "traits": known_traits}


def compare_nodes(descriptions: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a warning for each trait that differs. `descriptions` is in node order."""
    hosts = [description["host"] for description in descriptions]
    nodes_by_trait: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for node, description in enumerate(descriptions):
        for trait, value in description["traits"].items():
            nodes_by_trait[trait][value].append(node)
    return [
        _format_difference(trait, nodes_by_value, hosts)
        for trait, nodes_by_value in nodes_by_trait.items()
        if len(nodes_by_value) > 1
    ]


def _format_difference(
    trait: str, nodes_by_value: Mapping[str, list[int]], hosts: Sequence[str]
) -> str:
    (majority_value, majority_nodes), *minorities = sorted(
        nodes_by_value.items(), key=lambda item: -len(item[1])
    )
    minority_texts = [
        f"{value} on {format_nodes(nodes, hosts)}"
        for value, nodes in minorities[:_MAX_VALUES_SHOWN]
    ]
    if minorities[_MAX_VALUES_SHOWN:]:
        minority_texts.append("other values elsewhere")
    majority_text = (
        format_nodes(majority_nodes, hosts)
        if len(majority_nodes) == 1
        else f"{len(majority_nodes)} other nodes"
    )
    risk, fix = _RISK_AND_FIX_BY_TRAIT.get(trait, _NCCL_SETTING_RISK_AND_FIX)
    message = (
        f"{trait} is {', '.join(minority_texts)}, but {majority_value} on {majority_text}; {risk}"
    )
    return f"warning (nodes): {sanitize_line(message)}\n  fix: {fix}"


def join_all_reduce_test(
    spec: JobSpec,
    python: str,
    env: Mapping[str, str],
    preflight_result: PreflightResult,
    *,
    master_addr: str,
    port: int,
    first_rank: int,
    world_size: int,
) -> dict[str, Any]:
    """Run this node's test ranks. Block until they pass, fail or time out, and have exited."""
    job, _, _, host = _get_check_report(spec, python, env, preflight_result)
    shares_gpus = 0 < len(job.gpus) < job.rank_count  # which NCCL does not allow
    uses_nccl = (
        preflight_result.uses_gpus and not shares_gpus and not mentions_only_gloo(host, spec)
    )
    backend = "nccl" if uses_nccl else "gloo"
    store_address = StoreAddress(master_addr, port, first_rank, world_size)
    test = run_all_reduce_test(
        python,
        {**env, **preflight_result.env},
        preflight_result.rank_count,
        backend=backend,
        store_address=store_address,
    )
    return {
        "outcome": test.outcome.value,
        "detail": sanitize_line(test.detail)[:400]
        + "; its ranks cannot be killed" * test.is_unkillable,
        "backend": backend,
        "certain": always_uses_backend(host, job, backend),
    }


def _get_check_report(
    spec: JobSpec, python: str, env: Mapping[str, str], preflight_result: PreflightResult
) -> CheckReport:
    spec_without_checks = spec.model_copy(update={"skip_checks": ("all",)})
    return preflight_result.report or run_checks(
        spec_without_checks, python, env, None, lambda line: None
    )
