"""Runs Slurm commands on the batch host for a leader in a container that has no Slurm client."""

import json
import os
import socketserver
import threading
from collections.abc import Mapping
from contextlib import suppress

from launchpad.probe.wire import get_peer_credentials
from launchpad.schedulers.slurm.client import SlurmClient, SlurmError

_ALLOWED_PROGRAMS = ("scontrol", "sinfo")
_MAX_REQUEST_BYTES = 1024 * 1024


def start_relay(env: Mapping[str, str]) -> str:
    """Start a server thread that accepts only this user's processes, and return its address."""
    client = SlurmClient(env)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with suppress(OSError, ValueError, TypeError):
                if get_peer_credentials(self.connection)[1] != os.geteuid():
                    return
                program, *arguments = json.loads(self.rfile.readline(_MAX_REQUEST_BYTES))
                if program in _ALLOWED_PROGRAMS:
                    try:
                        response = {"output": client.run_command(program, *arguments)}
                    except SlurmError as error:
                        response = {"error": str(error)}
                    self.wfile.write(json.dumps(response).encode())

    address = f"launchpad-slurm-{os.urandom(16).hex()}"
    server = socketserver.ThreadingUnixStreamServer(f"\0{address}", Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return address
