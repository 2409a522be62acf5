"""Ordered message delivery that survives reconnections, over ZeroMQ with CURVE.

CURVE accepts only a client that knows the server's public key. That key is derived from the shared
secret and never transmitted, so knowing it authenticates the client.
"""

import asyncio
import json
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils import z85

Body = dict[str, Any]

MAX_MESSAGE_BYTES = 32 * 1024 * 1024
HEARTBEAT_TIMEOUT_S = 10.0
_HEARTBEAT_INTERVAL_S = 2.0
_POLL_INTERVAL_S = 0.25
_MAX_UNACKNOWLEDGED = 100_000
_MAX_RETRANSMISSIONS_PER_POLL = 500
_MAX_READS_PER_CALLBACK = 200


class Peer:
    """The remote end of one session. An agent that rejoins is a new peer."""

    def __init__(self, transmit: Callable[[Body], bool]) -> None:
        self.on_message: Callable[[Body], None] = lambda body: None
        self.last_received_at = time.monotonic()
        self.is_dropped = False
        self._transmit = transmit
        self._unacknowledged: deque[tuple[int, Body]] = deque()
        self._sent_count = self._received_count = 0
        self._sent_at = self._resend_at = 0.0
        self._is_ack_pending = False

    @property
    def is_unreachable(self) -> bool:
        return self.is_dropped or time.monotonic() - self.last_received_at > HEARTBEAT_TIMEOUT_S

    @property
    def has_received_all(self) -> bool:
        return not self._unacknowledged

    def send(self, body: Body) -> None:
        self.is_dropped |= len(self._unacknowledged) >= _MAX_UNACKNOWLEDGED
        if self.is_dropped:
            return
        if not self._unacknowledged:
            self._resend_at = time.monotonic() + _HEARTBEAT_INTERVAL_S
        self._sent_count += 1
        self._unacknowledged.append((self._sent_count, body))
        self._send_frame(self._sent_count, body)

    def acknowledge(self) -> None:
        self._send_frame(0, None)

    def handle_frame(self, frame: Body) -> None:
        self.last_received_at = time.monotonic()
        while self._unacknowledged and self._unacknowledged[0][0] <= frame["ack"]:
            self._unacknowledged.popleft()
            self._resend_at = self.last_received_at + _HEARTBEAT_INTERVAL_S
        self._is_ack_pending |= frame["seq"] > 0
        if (
            frame["seq"] == self._received_count + 1
        ):  # else it is a duplicate, or follows a lost frame
            self._received_count += 1
            self.on_message(frame["body"])

    def poll_timers(self, now: float) -> None:
        if self._unacknowledged and now >= self._resend_at:
            self._resend_at = now + _HEARTBEAT_INTERVAL_S
            for _, (seq, body) in zip(
                range(_MAX_RETRANSMISSIONS_PER_POLL), self._unacknowledged, strict=False
            ):
                if not self._send_frame(seq, body):
                    break
        elif now - self._sent_at >= (
            _HEARTBEAT_INTERVAL_S / 2 if self._is_ack_pending else _HEARTBEAT_INTERVAL_S
        ):
            self.acknowledge()

    def _send_frame(self, seq: int, body: Body | None) -> bool:
        self._sent_at, self._is_ack_pending = time.monotonic(), False
        was_sent = self._transmit({"seq": seq, "ack": self._received_count, "body": body})
        if not was_sent:
            self._resend_at = 0.0
        return was_sent


class _Endpoint:
    def __init__(self, socket_type: int) -> None:
        self.session = os.urandom(12).hex()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._socket.set(zmq.LINGER, 0)
        # Close a half-open connection, so that ZeroMQ reconnects.
        self._socket.set(zmq.HEARTBEAT_IVL, int(_HEARTBEAT_INTERVAL_S * 1000))
        self._socket.set(zmq.HEARTBEAT_TIMEOUT, int(HEARTBEAT_TIMEOUT_S * 1000))
        self._poll_task: asyncio.Task[None] | None = None
        self._is_read_scheduled = False

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read_frames)
        self._poll_task = asyncio.ensure_future(self._poll_peers())

    def close(self) -> None:
        if self._poll_task:
            self._poll_task.cancel()
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close(linger=200)

    def _list_peers(self) -> list[Peer]:
        raise NotImplementedError

    def _handle_frame(self, route: list[bytes], frame: Body) -> None:
        raise NotImplementedError

    def _write_frame(self, route: list[bytes], frame: Body) -> bool:
        try:
            self._socket.send_multipart([*route, json.dumps(frame).encode()], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        finally:
            self._schedule_read()  # a send can consume the edge-triggered read event
        return True

    def _schedule_read(self) -> None:
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            asyncio.get_running_loop().call_soon(self._read_frames)

    def _read_frames(self) -> None:
        self._is_read_scheduled = False
        for _ in range(_MAX_READS_PER_CALLBACK):
            if self._socket.closed or not int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
                return
            *route, data = self._socket.recv_multipart(zmq.NOBLOCK)
            frame = _parse_frame(data)
            if frame is not None:
                self._schedule_read()  # keep reading even if the handler raises
                self._handle_frame(route, frame)
        self._schedule_read()

    async def _poll_peers(self) -> None:
        while True:
            polled_at = time.monotonic()
            self._read_frames()
            for peer in self._list_peers():
                peer.poll_timers(polled_at)
            await asyncio.sleep(_POLL_INTERVAL_S)
            if (delay_s := time.monotonic() - polled_at - _POLL_INTERVAL_S) > _HEARTBEAT_INTERVAL_S:
                # This process was suspended, so do not count that time against the peers.
                for peer in self._list_peers():
                    peer.last_received_at = min(peer.last_received_at + delay_s, time.monotonic())


def _parse_frame(data: bytes) -> Body | None:
    with suppress(ValueError, RecursionError):
        frame = json.loads(data)
        if isinstance(frame, dict) and all(type(frame.get(key)) is int for key in ("seq", "ack")):
            return frame if not frame["seq"] or isinstance(frame.get("body"), dict) else None
    return None


class RpcServer(_Endpoint):
    """The leader's endpoint."""

    def __init__(self, key: bytes, bind_address: str, port: int) -> None:
        super().__init__(zmq.ROUTER)
        self.on_peer: Callable[[Peer], None] = lambda peer: None
        self._peers_by_routing_id: dict[bytes, Peer] = {}
        self._socket.curve_server = True
        self._socket.curve_secretkey = z85.encode(key)
        self._socket.router_handover = True
        self._socket.backlog = 4096
        self._socket.ipv6 = bind_address == "*"
        try:
            self._socket.bind(f"tcp://{bind_address}:{port}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise OSError(error.errno, error.strerror) from None

    def _list_peers(self) -> list[Peer]:
        self._peers_by_routing_id = {
            routing_id: peer
            for routing_id, peer in self._peers_by_routing_id.items()
            if not peer.is_dropped
        }
        return list(self._peers_by_routing_id.values())

    def _handle_frame(self, route: list[bytes], frame: Body) -> None:
        if len(route) != 1:
            return
        peer = self._peers_by_routing_id.get(route[0])
        if peer is None and frame.get("hub") is None and frame["seq"] == 1:
            peer = Peer(lambda reply: self._write_frame(route, {**reply, "hub": self.session}))
            self._peers_by_routing_id[route[0]] = peer
            self.on_peer(peer)
        if peer is not None and not peer.is_dropped:
            peer.handle_frame(frame)
        elif frame.get("hub") is not None:
            self._write_frame(route, {"seq": 0, "ack": 0, "disowned": True})


class RpcClient(_Endpoint):
    """A remote agent's endpoint."""

    def __init__(self, key: bytes, host: str, port: int) -> None:
        super().__init__(zmq.DEALER)
        self.server_session: str | None = None
        self.peer = Peer(lambda frame: self._write_frame([], {**frame, "hub": self.server_session}))
        self._socket.curve_serverkey = zmq.curve_public(z85.encode(key))
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.routing_id = self.session.encode()
        self._socket.immediate = True
        self._socket.connect_timeout = 3000
        self._socket.reconnect_ivl_max = 1000
        self._socket.ipv6 = host != "localhost"  # the leader binds localhost as 127.0.0.1 only
        self._socket.connect(f"tcp://{f'[{host}]' if ':' in host else host}:{port}")

    def _list_peers(self) -> list[Peer]:
        return [self.peer]

    def _handle_frame(self, route: list[bytes], frame: Body) -> None:
        self.server_session = self.server_session or frame.get("hub")
        if frame.get("disowned") or frame.get("hub") != self.server_session:
            self.peer.is_dropped = True
        else:
            self.peer.handle_frame(frame)
