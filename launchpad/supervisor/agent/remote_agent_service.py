"""Serves the leader's RPC calls to the agent on every node other than node 0.

It forwards the agent's events and stop requests to the leader, and stops the local ranks if the
leader becomes unreachable.
"""

import asyncio
import inspect
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launchpad.errors import ExitCode
from launchpad.job_environment import JobEnvironment, RunResult
from launchpad.record.run_directory import RunDirectory
from launchpad.rpc import method_codec
from launchpad.rpc.rendezvous_endpoint import PROTOCOL_VERSION, RendezvousEndpoint
from launchpad.rpc.secret import SHARE_SECRET_HINT
from launchpad.rpc.transport import Body, RpcClient
from launchpad.serialization import decode_record, encode_record
from launchpad.supervisor.agent.agent import REMOTE_METHODS, Agent
from launchpad.supervisor.agent.node_info import NodeInfo
from launchpad.supervisor.runtime.child_processes import wait_until
from launchpad.supervisor.runtime.console import Console
from launchpad.supervisor.runtime.signals import SignalHandler
from launchpad.supervisor.runtime.threads import run_in_thread
from launchpad.units import format_duration

_POLL_INTERVAL_S = 0.25
_WAIT_CALLBACK_INTERVAL_S = 5
_HINT_DELAY_S = 20


class RemoteAgentService:
    def __init__(
        self,
        agent: Agent,
        node_info: NodeInfo,
        endpoint: RendezvousEndpoint,
        job_environment: JobEnvironment,
        signals: SignalHandler,
        console: Console,
    ) -> None:
        self._agent, self._node_info, self._endpoint = agent, node_info, endpoint
        self._job_environment, self._signals, self._console = job_environment, signals, console
        self._result: RunResult | None = None
        self._is_admitted = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._wakeup = asyncio.Event()

    @property
    def node_rank(self) -> int:
        return self._node_info.node_rank or self._agent.spec.nodes - 1

    async def run(self) -> RunResult:
        for method in REMOTE_METHODS.values():
            method_codec.preload_adapters(method)
        self._signals.on_change = self._wakeup.set
        try:
            while self._result is None:
                client = RpcClient(self._endpoint.key, self._endpoint.host, self._endpoint.port)
                try:
                    await self._serve(client)
                    await self._disconnect(client)
                finally:
                    client.close()
        finally:
            await self._agent.close(
                kill_orphans=not self._result or self._result.state != "succeeded"
            )
        return self._result

    async def _serve(self, client: RpcClient) -> None:
        """Serve calls until the run ends or the connection to the leader is lost."""
        peer, self._is_admitted = client.peer, False
        peer.on_message = lambda body: self._on_message(client, body)
        self._agent.listener = lambda rank, message: peer.send(
            {"kind": "event", "rank": rank, "message": message}
        )
        client.start()
        hello = {"protocol": PROTOCOL_VERSION, "nodes": self._agent.spec.nodes}
        peer.send({**hello, "introduction": encode_record(self._node_info)})
        await self._wait_for_admission(client)
        last_sent_request: object = None
        while self._result is None and not peer.is_dropped:
            await self._sleep_until_wakeup()
            self._signals.poll_termination_notice()
            request, is_urgent = self._signals.request, self._signals.is_urgent
            if request and (request, is_urgent) != last_sent_request:
                last_sent_request = (request, is_urgent)
                notice = {
                    "kind": "notice",
                    "request": encode_record(request),
                    "is_urgent": is_urgent,
                }
                self._agent.listener(None, notice)
            if peer.is_unreachable and (request or not await self._agent.is_making_progress()):
                break
        if self._result is None:
            self._console.log("lost node 0; stopping this node's ranks")
            if self._signals.request:
                self._result = self._signals.request.to_run_result()
            elif self._job_environment.requeues_whole_job:
                self._result = RunResult("queued", "node 0 was lost", ExitCode.FAILED, "node-lost")

    async def _disconnect(self, client: RpcClient) -> None:
        for task in self._tasks:
            task.cancel()
        await self._agent.abort_workers(
            succeeded=bool(self._result and self._result.state == "succeeded")
        )
        if self._result and client.server_session:
            client.peer.send({"kind": "bye"})
            await wait_until(lambda: client.peer.has_received_all, 1)

    async def _sleep_until_wakeup(self) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._wakeup.wait(), _POLL_INTERVAL_S)
        self._wakeup.clear()

    async def _wait_for_admission(self, client: RpcClient) -> None:
        address = f"{self._endpoint.host}:{self._endpoint.port}"
        started_at = callback_at = time.monotonic()
        has_logged_hint = False
        while not (self._is_admitted or self._result or client.peer.is_dropped):
            await self._sleep_until_wakeup()
            waited_s = time.monotonic() - started_at
            if self._signals.request:
                self._result = self._signals.request.to_run_result()
            elif client.server_session is None and waited_s > self._job_environment.join_timeout_s:
                reason = f"node 0 did not answer at {address} within {format_duration(waited_s)}"
                self._result = RunResult("failed", reason, ExitCode.FAILED, "rendezvous-failed")
            elif client.server_session is None and waited_s > _HINT_DELAY_S and not has_logged_hint:
                has_logged_hint = True
                self._console.log(
                    f"waiting for node 0 at {address}. If it is up, {SHARE_SECRET_HINT}"
                )
            if (
                client.server_session is None
                and time.monotonic() - callback_at > _WAIT_CALLBACK_INTERVAL_S
            ):
                callback_at = time.monotonic()
                self._start_task(
                    run_in_thread(lambda: self._job_environment.handle_missing_nodes([0]))
                )

    def _on_message(self, client: RpcClient, body: Body) -> None:
        if body["kind"] == "welcome":
            self._is_admitted = True
            self._node_info = replace(
                self._node_info, node_rank=body["node"], previous_termination=None
            )
            self._agent.set_run_directory(RunDirectory(Path(body["folder"])))
        elif body["kind"] == "end":
            self._result = decode_record(RunResult, body["ending"])
        elif body["kind"] == "call":
            method = REMOTE_METHODS[body["method"]]
            result = method(self._agent, *method_codec.decode_arguments(method, body["args"]))
            if inspect.isawaitable(result):
                self._start_task(self._send_result(client, body["id"], method, result))
            return
        self._wakeup.set()

    def _start_task(self, awaitable: Awaitable[None]) -> None:
        task = asyncio.ensure_future(awaitable)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send_result(
        self, client: RpcClient, call_id: int, method: method_codec.Method, result: Awaitable[Any]
    ) -> None:
        try:
            value = method_codec.encode_result(method, await result)
        except Exception as error:
            self._console.log(f"this node exits, as {method.__name__} failed: {error}")
            self._result = RunResult("failed", str(error), ExitCode.FAILED)
            self._wakeup.set()
        else:
            client.peer.send({"kind": "result", "id": call_id, "value": value})
