"""Records nodes that had hardware faults, so that jobs exclude them until the entry expires."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from launchpad.record.lookup import get_index_directory
from launchpad.schedulers.slurm.client import SlurmNode


def _get_store_directory() -> Path:
    """The store has one file per node, containing its expiry time, so jobs need no lock."""
    return get_index_directory().parent / "bad-nodes"


def record_bad_nodes(nodes: Iterable[str], expiry_s: float) -> None:
    with suppress(OSError):
        _get_store_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        for node in nodes:
            (_get_store_directory() / node).write_text(f"{time.time() + expiry_s:.0f}\n")


def list_bad_nodes() -> list[str]:
    nodes = []
    for file in sorted(_get_store_directory().glob("[!.]*")):
        with suppress(OSError, ValueError):
            if float(file.read_bytes()) > time.time():
                nodes.append(file.name)
    return nodes


def format_store_path() -> str:
    return str(_get_store_directory())


def get_slurm_node_names(
    hostnames: Collection[str], cluster_nodes: Sequence[SlurmNode]
) -> list[str]:
    """Map `hostnames` to Slurm node names. A hostname may have a domain, or differ entirely."""

    def strip_domain(name: str) -> str:
        return name.partition(".")[0]

    short_names = set(map(strip_domain, hostnames))
    return sorted(
        {
            node.name
            for node in cluster_nodes
            if strip_domain(node.hostname) in short_names or node.name in hostnames
        }
    )


def select_excludable_nodes(
    candidates: Sequence[str],
    cluster_nodes: Sequence[SlurmNode],
    partitions: str,
    excluded: Iterable[str],
    required_count: int,
) -> list[str]:
    """Return the `candidates` that can be excluded while `required_count` nodes remain.

    Only nodes of `partitions` are considered. A job that excludes too many stays pending forever.
    """
    partition_names = partitions.split(",")
    usable = {
        node.name
        for node in cluster_nodes
        if (node.partition in partition_names if partitions else node.is_default_partition)
    }
    usable -= set(excluded)
    return [node for node in candidates if node in usable][: max(len(usable) - required_count, 0)]
