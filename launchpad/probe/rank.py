"""`Probe`: a rank's connection to its agent, and the registry of its hooks and callbacks."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import signal
import time
from types import ModuleType
from typing import Any, Callable

from . import frames
from .capabilities import Hook, describe_error
from .import_hook import ImportHook
from .wire import Channel, Message, exchange_message, get_peer_credentials

_ACKNOWLEDGEMENT_TIMEOUT_S = 60


class Probe:
    is_user_file = staticmethod(frames.is_user_file)
    is_rank_detector = False
    current: Probe | None = None  # a process has at most one

    def __init__(self, channel: Channel | None, config: Message) -> None:
        self.rank: int = config["rank"]
        self.observe_only: bool = config["observe_only"]
        self.cwd: str = config["cwd"]
        self.address: str = config.get("address", "")
        self.agent_pid = 0
        self.settings: dict[str, Any] = {}
        self.step_count = 0
        self.last_step_time: float | None = None
        self.import_hook = ImportHook()
        self.main_thread_id = _thread.get_ident()
        self._pid = os.getpid()
        self._handlers: dict[str, Callable[[Message], object]] = {}
        self._step_callbacks: list[Callable[[], object]] = [lambda: self.send("first-step")]
        self._settings_callbacks: list[Callable[[], object]] = []
        self._request_ids = itertools.count()
        self._reply_callbacks: dict[int, Callable[[Message | None], None]] = {}
        self._is_shutting_down = self._is_disconnected = False
        self.hooks: list[Hook] = []
        self.installed_capabilities: set[str] = set()  # by `install_capability`
        self.lost_capabilities: dict[str, str] = {}  # the reason for each
        self._reported_capabilities: set[str] = set()
        self._state_getters: dict[str, Callable[[], Any]] = {}
        self._state_setters: dict[str, Callable[[Any], None]] = {}
        self._inherited_states: dict[str, Any] = {}
        Probe.current = self
        if channel:
            self.attach_channel(channel)
        self.install_capability("import-hooks", self.import_hook.install)

    def attach_channel(self, channel: Channel) -> None:
        if self.is_child_process:
            self._pid, self.main_thread_id = os.getpid(), _thread.get_ident()
        self._channel, self._is_disconnected = channel, False
        self.agent_pid = get_peer_credentials(channel.socket)[0]
        self._send_lock = _thread.RLock()  # a signal handler may send in the middle of a send
        self._handler_lock = _thread.allocate_lock()
        # A dataloader worker must not keep the socket open: the agent detects the rank's exit by
        # its EOF.
        os.register_at_fork(after_in_child=channel.socket.close)

    def join_job(self, **claim: Any) -> bool:
        """Return True: a rank that launchpad started is already in the job. See `RankDetector`."""
        return True

    def pop_descriptors(self) -> list[int]:
        return self._channel.pop_descriptors()

    @property
    def is_child_process(self) -> bool:
        """Whether this is a rank's child: forked, or initialized by `inherit_state`."""
        return os.getpid() != self._pid

    def after_import(
        self,
        module_name: str,
        callback: Callable[[ModuleType], object],
        capability: str = "",
        *,
        since: str = "0",
        optional: bool = False,
    ) -> None:
        """Call `callback` with the module once it is imported.

        `capability` is reported as lost if `callback` raises or the module no longer exists, except
        for an `optional` hook or a package older than version `since`.
        """
        optional = optional or not capability
        hook = Hook(module_name, capability, since, optional, self.report_lost_capability)
        self.hooks.append(hook)
        hook.register(self.import_hook, callback)

    def install_capability(self, capability: str, install: Callable[[], object]) -> None:
        """Like `after_import`, for a hook that waits for no module."""
        try:
            install()
            self.installed_capabilities.add(capability)
        except Exception as error:
            self.report_lost_capability(capability, f"its hook failed with {describe_error(error)}")

    def report_lost_capability(self, capability: str, reason: str) -> None:
        """Report each capability once. A standby's report is sent when its attempt starts."""
        self.lost_capabilities.setdefault(capability, reason)
        self.send_lost_capabilities()

    def send_lost_capabilities(self) -> None:
        for capability, reason in list(self.lost_capabilities.items()) if self.settings else ():
            if capability not in self._reported_capabilities:
                self._reported_capabilities.add(capability)
                # A separate connection works in every kind of process.
                self.send_from_child("capability-lost", capability=capability, reason=reason)

    def share_with_children(
        self, name: str, get_state: Callable[[], Any], set_state: Callable[[Any], None]
    ) -> None:
        """Have each non-forked child call `set_state` with the JSON result of `get_state()`."""
        self._state_getters[name], self._state_setters[name] = get_state, set_state
        if name in self._inherited_states:
            set_state(self._inherited_states.pop(name))

    def export_state(self) -> Message:
        """Return the state that a forked child would inherit, for `inherit_state`."""
        shared_states = {name: get_state() for name, get_state in self._state_getters.items()}
        return {
            "rank": self.rank,
            "address": self.address,
            "agent_pid": self.agent_pid,
            "settings": self.settings,
            "steps": self.step_count,
            "stepped_at": self.last_step_time,
            "reported_capabilities": list(self._reported_capabilities),
            "shared": {**self._inherited_states, **shared_states},
        }

    def inherit_state(self, state: Message) -> None:
        self._pid = 0
        self.rank, self.settings = state["rank"], state["settings"]
        self.address, self.agent_pid = state["address"], state["agent_pid"]
        self.step_count, self.last_step_time = state["steps"], state["stepped_at"]
        self._reported_capabilities.update(state["reported_capabilities"])
        self._inherited_states = dict(state["shared"])
        for name in set(self._state_setters) & set(self._inherited_states):
            self._state_setters[name](self._inherited_states.pop(name))

    def register_handler(self, kind: str, handler: Callable[[Message], object]) -> None:
        """Handle the agent's messages of `kind`. `handler` runs on the listener thread."""
        self._handlers[kind] = handler

    def on_settings(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the script's thread once `settings` is set, but not in children."""
        self._settings_callbacks.append(callback)

    def on_next_step(self, callback: Callable[[], object]) -> None:
        self._step_callbacks.append(callback)

    def count_step(self) -> None:
        self.last_step_time = time.time()
        self.step_count += 1
        if self._step_callbacks:
            callbacks, self._step_callbacks = self._step_callbacks, []
            for callback in callbacks:
                with contextlib.suppress(Exception):
                    callback()

    def send(self, kind: str, **fields: Any) -> bool:
        if self.is_child_process:
            return False
        try:
            with self._send_lock:
                self._channel.send(
                    {
                        "kind": kind,
                        "steps": self.step_count,
                        "stepped_at": self.last_step_time,
                        **fields,
                    }
                )
        except (OSError, TypeError, ValueError):
            return False
        return True

    def call_agent(self, kind: str, timeout_s: float, **fields: Any) -> Message | None:
        return self.send_request(kind, timeout_s, **fields)()

    def send_request(
        self, kind: str, timeout_s: float, **fields: Any
    ) -> Callable[[], Message | None]:
        """Send a request, and return a function that blocks for the reply. Call it only once."""
        replies: list[Message | None] = []
        reply_lock = _thread.allocate_lock()
        reply_lock.acquire()

        def store_reply(reply: Message | None) -> None:
            replies.append(reply)
            reply_lock.release()

        request_id = next(self._request_ids)
        self._reply_callbacks[request_id] = store_reply
        is_sent = not self._is_disconnected and self.send(kind, question=request_id, **fields)

        def wait_for_reply() -> Message | None:
            if is_sent:
                reply_lock.acquire(timeout=timeout_s)
            self._reply_callbacks.pop(request_id, None)
            return replies[0] if replies else None

        return wait_for_reply

    def send_from_child(self, kind: str, **fields: Any) -> bool:
        """Block until the agent has the message, so that it precedes the parent's next message."""
        return self._exchange_from_child(kind, _ACKNOWLEDGEMENT_TIMEOUT_S, fields) is not None

    def call_from_child(self, kind: str, timeout_s: float, **fields: Any) -> Message | None:
        """Return the reply, or None if the agent has exited or exceeds `timeout_s`."""
        request_id = next(self._request_ids)
        reply = self._exchange_from_child(kind, timeout_s, {"question": request_id, **fields})
        return reply.get("answer") if reply else None

    def _exchange_from_child(self, kind: str, timeout_s: float, fields: Message) -> Message | None:
        message = {
            "kind": kind,
            "steps": self.step_count,
            "stepped_at": self.last_step_time,
            **fields,
        }
        hello = {"kind": "child", "rank": self.rank, "message": message}
        return exchange_message(self.address, hello, timeout_s)

    def start_listener(self, early_messages: list[Message]) -> None:
        """Handle `early_messages` and later ones on a thread that `threading` does not list."""
        self.send_lost_capabilities()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGSYS))
        try:
            _thread.start_new_thread(self._run_listener, (early_messages,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for callback in self._settings_callbacks:
            with contextlib.suppress(Exception):
                callback()

    def stop_handlers(self) -> None:
        """Drain the handlers: a thread inside torch's C++ at Python's exit aborts the process."""
        self._is_shutting_down = True
        if not self.is_child_process and self._handler_lock.acquire(timeout=5):
            self._handler_lock.release()

    def _run_listener(self, messages: list[Message]) -> None:
        with contextlib.suppress(Exception):
            while True:
                for message in messages:
                    with self._handler_lock, contextlib.suppress(Exception):
                        self._handle_message(message)
                messages = self._channel.receive()
        self._is_disconnected = True
        while self._reply_callbacks:
            with contextlib.suppress(KeyError):  # the request has timed out meanwhile
                self._reply_callbacks.popitem()[1](None)

    def _handle_message(self, message: Message) -> None:
        if message["kind"] == "answer":
            self._reply_callbacks.pop(message["question"])(message["answer"])
        elif not self._is_shutting_down:
            self._handlers[message["kind"]](message)
