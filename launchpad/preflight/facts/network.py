"""Lists the host's IP interfaces, and resolves its hostname."""

import re
import socket
from typing import NamedTuple

import psutil

from launchpad.preflight.helper_process import BackgroundTask
from launchpad.spec.job import JobSpec

DNS_TIMEOUT_S = 3


class Interface(NamedTuple):
    name: str
    running: bool
    addresses: tuple[str, ...]


class Network(NamedTuple):
    interfaces: tuple[Interface, ...]
    hostname: str
    hostname_addresses: tuple[str, ...] | None
    """None if the lookup was not requested, or timed out."""


def spans_hosts(spec: JobSpec) -> bool:
    """Whether the job runs on several hosts. Nodes with a loopback rendezvous share one host.

    Names are not resolved: on Debian, a real node 0's own hostname also resolves to loopback.
    """
    loopback = r"(?i)(?:127(?:\.\d+){3}|localhost|\[::1\])(?::\d+)?|::1"
    endpoint = (spec.rdzv_endpoint or spec.master_addr).strip()
    return spec.nodes > 1 and not re.fullmatch(loopback, endpoint)


def read_network(resolve_hostname: bool) -> Network:
    states = psutil.net_if_stats()
    interfaces = tuple(
        Interface(
            name,
            getattr(states.get(name.partition(":")[0]), "isup", False),
            tuple(
                entry.address
                for entry in addresses
                if entry.family in (socket.AF_INET, socket.AF_INET6)
            ),
        )
        for name, addresses in psutil.net_if_addrs().items()
    )
    hostname = socket.gethostname()
    lookup = (
        BackgroundTask(lambda: _resolve_hostname(hostname), DNS_TIMEOUT_S)
        if resolve_hostname
        else None
    )
    return Network(interfaces, hostname, lookup.wait_for_result() if lookup else None)


def _resolve_hostname(hostname: str) -> tuple[str, ...]:
    try:
        return tuple(str(address_info[4][0]) for address_info in socket.getaddrinfo(hostname, None))
    except socket.gaierror, UnicodeError:
        return ()
