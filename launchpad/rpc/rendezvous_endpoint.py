"""Resolves the rendezvous address of a job, and whether this node is the leader (node 0)."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from launchpad.errors import LaunchpadError
from launchpad.rpc.secret import derive_rpc_key
from launchpad.rpc.transport import RpcServer
from launchpad.spec.job import JobSpec

PROTOCOL_VERSION = 2
_STATIC_PORT, _C10D_PORT = 29500, 29400  # torchrun's defaults


@dataclass(frozen=True)
class RendezvousEndpoint:
    host: str
    port: int
    key: bytes = field(repr=False)
    node_rank: int | None  # None until the leader assigns one
    server: RpcServer | None  # only on the leader


def resolve_rendezvous_endpoint(
    spec: JobSpec, job_key: str, env: Mapping[str, str]
) -> RendezvousEndpoint:
    """On the leader, this also binds the RPC server."""
    host, port = _parse_endpoint(spec)
    key = derive_rpc_key(env, f"{job_key}/{spec.rdzv_id}/{port}")
    has_node_rank = spec.rdzv_backend == "static" or "node_rank" in spec.model_fields_set
    if has_node_rank and spec.node_rank >= spec.nodes:
        raise LaunchpadError(
            f"--node-rank is {spec.node_rank}, but the job has {spec.nodes} nodes",
            fix=f"number the nodes from 0 to {spec.nodes - 1}",
        )
    if spec.node_rank if has_node_rank else not _is_local_host(host):
        return RendezvousEndpoint(host, port, key, spec.node_rank if has_node_rank else None, None)
    try:
        return RendezvousEndpoint(host, port, key, 0, RpcServer(key, _get_bind_address(host), port))
    except OSError as error:
        if not has_node_rank:  # another agent on this host bound the port first
            return RendezvousEndpoint(host, port, key, None, None)
        raise LaunchpadError(
            f"node 0 cannot listen on port {port}: {error.strerror}",
            fix="give all nodes another --master-port, and each node its own --node-rank",
        ) from None


def _parse_endpoint(spec: JobSpec) -> tuple[str, int]:
    endpoint = spec.rdzv_endpoint or spec.master_addr
    match = re.fullmatch(
        r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?|([\da-fA-F:]+)", endpoint.strip()
    )
    default_port = (
        _C10D_PORT if spec.rdzv_endpoint and spec.rdzv_backend != "static" else _STATIC_PORT
    )
    port = int(match[3]) if match and match[3] else spec.master_port or default_port
    if match is None or not 0 < port < 2**16:
        raise LaunchpadError(
            f"{endpoint!r} is not a valid rendezvous address for {spec.nodes} nodes",
            fix="give node 0's address and a fixed port: --rdzv-endpoint HOST:29400",
        )
    return match[1] or match[2] or match[4], port


def _get_bind_address(host: str) -> str:
    with suppress(ValueError):
        if ipaddress.IPv4Address("127.0.0.1" if host == "localhost" else host).is_loopback:
            return "127.0.0.1" if host == "localhost" else host
    return "*"


def _is_local_host(host: str) -> bool:
    with suppress(OSError, UnicodeError):
        for family, socket_type, _, _, address in socket.getaddrinfo(
            host, 0, type=socket.SOCK_STREAM
        ):
            with suppress(OSError), socket.socket(family, socket_type) as test_socket:
                test_socket.bind(address)
                return True
    return False


def get_local_address(host: str, port: int) -> str:
    """Return this host's source address for `host`. Connecting a UDP socket sends no packet."""
    with suppress(OSError, UnicodeError):
        family, socket_type, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[
            0
        ]
        with socket.socket(family, socket_type) as test_socket:
            test_socket.connect(address)
            return str(test_socket.getsockname()[0])
    return socket.gethostname()
