"""The transport between a rank and its agent: JSON lines and descriptors on a Unix socket."""

from __future__ import annotations

import array
import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
from typing import Any, Dict, Sequence

Message = Dict[str, Any]

CONFIG_VARIABLE = "LAUNCHPAD_PROBE"
CHILD_VARIABLE = "LAUNCHPAD_PROBE_CHILD"
WRAP_VARIABLE = "LAUNCHPAD_WRAP"  # ADDRESS:DIRECTORY, the directory of the probe's sitecustomize
MAX_MESSAGE_BYTES = 64 * 1024 * 1024
# Above the real-time signals that libraries use, which count up from SIGRTMIN.
STACK_DUMP_SIGNAL = signal.SIGRTMAX - 7
# A scheduler may send these to every process of a job. They would terminate torchrun.
SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_MAX_DESCRIPTORS = 8
_F_SETSIG = 10


def encode_message(message: Message) -> bytes:
    return json.dumps(message, default=str).encode("ascii") + b"\n"


def get_peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the peer's pid and uid, as the kernel reports them."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def kill_group_on_close(read_end: int, group: int) -> None:
    """Make the kernel SIGKILL `group`, even if stopped, when the pipe's last writer closes."""
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def create_parent_death_pipe() -> int:
    """Return a pipe's write end. When its last copy closes, this process group is killed."""
    read_end, write_end = os.pipe()
    os.set_inheritable(read_end, True)
    kill_group_on_close(read_end, os.getpgrp())
    return write_end


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: list[int] = []
        self._buffer = bytearray()

    @classmethod
    def connect(cls, address: str) -> Channel:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # overrides the script's default timeout
        try:
            connection.connect("\0" + address)
            if get_peer_credentials(connection)[1] != os.geteuid():
                raise ConnectionRefusedError("the socket belongs to another user")
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        data = encode_message(message)
        if descriptors:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            data = data[self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]
        if data:
            self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def wait_for_messages(self) -> list[Message]:
        messages: list[Message] = []
        while not messages:
            messages = self.receive()
        return messages

    def pop_descriptors(self) -> list[int]:
        files, self.descriptors = self.descriptors, []
        return files

    def receive(self) -> list[Message]:
        """Read once, and return the complete messages. Raise EOFError at the end of the stream."""
        data, ancillary_data, _, _ = self.socket.recvmsg(
            1 << 16, socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
        )
        for _, _, descriptor_bytes in ancillary_data:
            self.descriptors += array.array("i", descriptor_bytes)
        self._buffer += data
        if not data or len(self._buffer) > MAX_MESSAGE_BYTES:
            raise EOFError
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return [json.loads(line) for line in lines]


def exchange_message(
    address: str, message: Message, timeout_s: float | None = None, descriptors: Sequence[int] = ()
) -> Message | None:
    """Send `message` on a new connection. Return the reply, or None if there is none."""
    with contextlib.suppress(OSError, EOFError):
        channel = Channel.connect(address)
        with channel.socket:
            channel.socket.settimeout(timeout_s)
            channel.send(message, descriptors)
            return channel.wait_for_messages()[0]
    return None
