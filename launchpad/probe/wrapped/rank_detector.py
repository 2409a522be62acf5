"""`RankDetector`: the probe in each Python process of a wrapped command, passive until needed.

A process joins the job when its checkpoints belong to the job, and registers as a rank when its
rank is known. A script that calls `mp.spawn` joins, but is not a rank.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
from typing import Any, Callable

from ..rank import Probe
from ..wire import Channel, Message, exchange_message
from .exit_code import ExitCodeReporter

_PLACEMENT_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
# A script parses its arguments before it is known to be a training process.
_DEFERRED_MESSAGE_KINDS = ("checkpoint-option", "checkpoint-hint")
_REPLY_TIMEOUT_S = 10**6


def start(address: str) -> None:
    with open("/proc/self/cmdline", "rb") as file:
        command = [os.fsdecode(argument) for argument in file.read().split(b"\0")[:-1]]
    hello = {
        "kind": "process",
        "parent": os.getppid(),
        "command": command,
        "argv": sys.argv,
        "cwd": os.getcwd(),
        "env": {name: os.environ[name] for name in _PLACEMENT_VARIABLES if name in os.environ},
    }
    config = exchange_message(address, hello)
    if config is None:  # the run has ended, and this process outlived it
        return
    detector = RankDetector(address, config)
    if config["reports_exit"]:
        detector.exit_reporter.enable()
        detector.after_import(
            "torch.optim.optimizer", detector.patch_optimizer_init, "rank-detection"
        )
    if config["seat"]:
        identity = config["seat"]
        detector.register_rank(identity["rank"], identity["world_size"], identity["meeting"])
    elif config["joins"]:
        detector.join_job()


def get_spawner_pid() -> int | None:
    """Return the pid of the process that started this one through `multiprocessing`, if any."""
    module = sys.modules.get("multiprocessing.process")
    return getattr(module.current_process(), "_parent_pid", None) if module else None


class RankDetector(Probe):
    is_rank_detector = True

    def __init__(self, address: str, config: Message) -> None:
        super().__init__(None, config)
        self.is_rank = False
        self.config = config
        self.at_exit: Callable[[], None] = lambda: None
        self.on_registered: Callable[[], None] = lambda: None
        self.exit_reporter = ExitCodeReporter(
            lambda message, descriptors: exchange_message(address, message, descriptors=descriptors)
        )
        self.address = address
        self._has_hooks = False
        self.after_import("torch._C", lambda _: self._install_hooks(), "rank-detection")
        atexit.register(lambda: self.at_exit())  # early, since the first one registered runs last

    @property
    def has_joined(self) -> bool:
        return bool(self.settings) and not self.is_child_process

    def notify_agent(self, kind: str, **fields: Any) -> None:
        """Send a message, and block until the agent has handled it."""
        exchange_message(self.address, {"kind": kind, **fields})

    def send(self, kind: str, **fields: Any) -> bool:
        if not self.settings and kind in _DEFERRED_MESSAGE_KINDS:
            self.notify_agent("note", message={"kind": kind, "steps": 0, **fields})
        return self.has_joined and super().send(kind, **fields)

    def patch_optimizer_init(self, module: Any) -> None:
        """Report a new optimizer, which marks a training job even if no step follows."""
        initialize, reported_pids = module.Optimizer.__init__, set()

        @functools.wraps(initialize)
        def report_and_initialize(*args: Any, **kwargs: Any) -> Any:
            if not self.is_rank and os.getpid() not in reported_pids:
                reported_pids.add(os.getpid())
                self.notify_agent("optimizer-created")
            return initialize(*args, **kwargs)

        if not self.is_rank:
            module.Optimizer.__init__ = report_and_initialize

    def count_step(self) -> None:
        # A spawned worker may step before its rendezvous, or may never become a rank.
        if not (self.step_count or self.is_rank or get_spawner_pid()):
            with contextlib.suppress(Exception):
                self.register_rank(None, None, None)
        super().count_step()

    def join_job(self, **claim: Any) -> bool:
        """Return whether this process belongs to the supervised job. Block until known."""
        if self.has_joined or self.is_rank:  # the latter: a rank's forked worker
            return self.has_joined
        from ..handshake import apply_start_message, send_handshake, stop_reporting_signals

        self._install_hooks()
        channel = Channel.connect(self.address)
        send_handshake(
            channel, {"claim": claim, "spawner": get_spawner_pid()}, self.config["group"]
        )
        start_message, *early_messages = channel.wait_for_messages()
        self.settings = start_message.get("settings", {})
        if not self.settings:
            stop_reporting_signals()
            channel.socket.close()
            return False
        self.attach_channel(channel)
        self.rank = start_message["rank"]
        apply_start_message(start_message)
        self.start_listener(early_messages)
        return True

    def register_rank(
        self, rank: int | None, world_size: int | None, rendezvous_id: str | None
    ) -> None:
        """With `rank` None, the process trains alone. `rendezvous_id` identifies the job."""
        claim = {"rank": rank, "world_size": world_size, "meeting": rendezvous_id, "is_rank": True}
        if self.is_rank:
            return
        self.exit_reporter.enable()
        if not self.join_job(**claim):
            return
        reply = self.call_agent("seat", _REPLY_TIMEOUT_S, claim=claim)
        self.settings = reply["settings"] if reply else {}
        if reply is None:
            return
        self.rank, self.is_rank = reply["rank"], True
        self._redirect_output(self.pop_descriptors(), reply["streams"])
        self.on_registered()
        if self.step_count:
            self.send("first-step")

    @staticmethod
    def _redirect_output(pipes: list[int], streams: list[int | None]) -> None:
        """`streams` has the index in `pipes` for stdout and stderr; None if already redirected."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        for descriptor, pipe_index in enumerate(streams, 1):
            if pipe_index is not None:
                os.dup2(pipes[pipe_index], descriptor)
        for pipe in pipes:
            os.close(pipe)

    def _install_hooks(self) -> None:
        """Install the hooks before torch exports its functions. They are idle until `join_job`."""
        if not self._has_hooks:
            self._has_hooks = True
            importlib.import_module(".hooks", __package__).install(self)
