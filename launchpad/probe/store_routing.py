"""Routes a script's hard-coded TCPStore address to the store of the current attempt."""

from __future__ import annotations

import functools
import os
from typing import Any

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def route_to_agent_store(rendezvous: Any, address: str, port: int) -> None:
    """Connect to `address` for any hostname with `port`. For other ports, rank 0 hosts a store."""
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(hostname: str, requested_port: int, *args: Any, **kwargs: Any) -> Any:
        if int(requested_port) == port:
            return create(address, requested_port, *args, **kwargs)
        if os.environ.get(_USE_AGENT_STORE) != "True":
            return create(hostname, requested_port, *args, **kwargs)
        os.environ[_USE_AGENT_STORE] = "False"
        try:
            return create(hostname, requested_port, *args, **kwargs)
        finally:
            os.environ[_USE_AGENT_STORE] = "True"

    rendezvous._create_c10d_store = create_store
