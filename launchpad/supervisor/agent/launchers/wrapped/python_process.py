"""Describes a Python process of a wrapped command, and infers its rank from how it was started.

This module does no I/O.
"""

import os
import re
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated

from launchpad.probe.wire import Message
from launchpad.serialization import Key

# These options and their values differ between the ranks of a job, or between its retries.
_RENDEZVOUS_OPTION = re.compile(
    r"\0--(local.rank|([\w-]+[-_])?port|rdzv.(id|endpoint)|master.addr|dist.url|init.method)"
    r"[=\0][^\0]*"
)
# A UUID or hash, a date or process ID, a time of day, and a name from mktemp.
_VOLATILE_TEXT = re.compile(
    r"(?<![\d.])([0-9a-f]{8,}(-[0-9a-f]{4,})*|\d{4,})([-_:.T]\d+)*|\d\d([-_:]\d\d){2,}|tmp\.\w{10}"
)
_RESUME_OPTION = re.compile(r"[-+\w.]*(resum|restor|contin|load|ckpt|checkpoint)", re.IGNORECASE)
_MAX_ADDED_ARGUMENTS = 4
_MAX_DEFERRED_MESSAGES = 32


@dataclass(frozen=True)
class RankIdentity:
    """What a process knows about its rank and its job."""

    is_rank: Annotated[bool, Key("is_rank")] = False
    rank: Annotated[int | None, Key("rank")] = None
    world_size: Annotated[int | None, Key("world_size")] = None
    # The port or file of the job's rendezvous.
    rendezvous_id: Annotated[str | None, Key("meeting")] = None
    ranks_per_node: Annotated[int, Key("ranks_per_node")] = 1


@dataclass(eq=False)
class PythonProcess:
    pid: int
    parent: PythonProcess | None  # None unless the parent is a Python process
    command: tuple[str, ...]
    program: str  # a script's full path, or a module; empty for `python -c`
    args: tuple[str, ...]
    env: dict[str, str]  # only the variables that launchers set
    cwd: str = ""
    context: tuple[str, ...] = ()  # see `job_matching.read_context`
    deferred_messages: list[Message] = field(default_factory=list)  # sent before it joined
    has_joined: bool = False
    is_fork: bool = False  # if set, it has the command and environment of its parent

    @classmethod
    def from_hello(cls, pid: int, parent: PythonProcess | None, hello: Message) -> PythonProcess:
        argv0, *args = hello["argv"] or [""]
        command = hello["command"]
        if argv0 == "-m":
            program = command[-len(args) - 1].removeprefix("-m")
        elif argv0 in ("-c", "-", ""):
            program = ""
        else:
            program = os.path.normpath(os.path.join(hello["cwd"], argv0))
        return cls(pid, parent, tuple(command), program, tuple(args), hello["env"], hello["cwd"])

    def fork(self, pid: int) -> PythonProcess:
        return replace(
            self, pid=pid, parent=self, deferred_messages=[], has_joined=False, is_fork=True
        )

    @property
    def name(self) -> str:
        """The program's base name, which is the same in a code snapshot."""
        return os.path.basename(self.program)

    @property
    def is_spawned(self) -> bool:
        return "--multiprocessing-fork" in self.args

    @property
    def argument_shape(self) -> int:
        """A digest of the arguments without digits: dates and ports differ between runs."""
        return _compute_digest([re.sub(r"\d+", "", argument) for argument in self.args])

    @cached_property
    def signature(self) -> int:
        """A digest that is equal for all ranks of a job, and for the command's retries of it."""
        return _compute_digest([self.program, _join_job_arguments(self.args), *self.context])

    @property
    def stable_signature(self) -> int:
        """A digest that ignores dates in the arguments, and edits of a config file."""
        return self._compute_stable_signature(self.args)

    def list_stable_signatures(self) -> list[int]:
        """Return `stable_signature`, and its variants without a resume option.

        A shell script may add such an option in a rerun.
        """
        args, counts = self.args, range(1, _MAX_ADDED_ARGUMENTS + 1)
        options = [index for index, argument in enumerate(args) if _RESUME_OPTION.match(argument)]
        shortened = (args[:index] + args[index + count :] for index in options for count in counts)
        return [self.stable_signature, *map(self._compute_stable_signature, shortened)]

    def _compute_stable_signature(self, args: tuple[str, ...]) -> int:
        texts = (_join_job_arguments(args), *self.context)
        return _compute_digest([self.name, *(_VOLATILE_TEXT.sub("", text) for text in texts)])

    def list_ancestors(self) -> list[PythonProcess]:
        return [self.parent, *self.parent.list_ancestors()] if self.parent else []

    def defer_message(self, message: Message) -> None:
        if (
            message not in self.deferred_messages
            and len(self.deferred_messages) < _MAX_DEFERRED_MESSAGES
        ):
            self.deferred_messages.append(message)

    def get_env_int(self, name: str) -> int | None:
        value = self.env.get(name, "")
        return int(value) if value.isdecimal() else None

    @property
    def node_rank(self) -> int:
        return self.get_env_int("NODE_RANK") or self.get_env_int("GROUP_RANK") or 0


def get_identity_from_env(process: PythonProcess) -> RankIdentity | None:
    """Return the rank that torchrun, accelerate, DeepSpeed or Lightning set in the environment.

    Return None if the variables are only inherited: by a child from a rank, or by the launcher from
    a shell.
    """
    parent, local_rank = process.parent, process.get_env_int("LOCAL_RANK")
    world_size = process.get_env_int("WORLD_SIZE")
    if parent is None or parent.is_spawned or not process.program:
        return None
    if local_rank is None or not world_size:
        return None
    is_set_by_parent = any(
        process.env.get(name) != parent.env.get(name) for name in ("LOCAL_RANK", "RANK")
    )
    is_set_by_torchrun = process.env.get("TORCHELASTIC_RUN_ID") != parent.env.get(
        "TORCHELASTIC_RUN_ID"
    )
    if not (is_set_by_parent or is_set_by_torchrun):
        return None
    rank = process.get_env_int("RANK")
    if rank is None or (rank == parent.get_env_int("RANK") and parent.has_joined):
        # Lightning sets only LOCAL_RANK, which equals the global rank on node 0 alone.
        is_set_by_lightning = parent.has_joined and local_rank > 0 and not process.node_rank
        rank = local_rank if is_set_by_lightning else None
    if rank is None or rank >= world_size:
        return None
    return RankIdentity(True, rank, world_size, process.env.get("MASTER_PORT"))


def infer_global_rank(process: PythonProcess, identity: RankIdentity) -> int:
    """Return the global rank that `process` will have, or on whose behalf it runs."""
    local_rank = process.get_env_int("LOCAL_RANK")
    if identity.rank is not None:
        return identity.rank
    if identity.ranks_per_node == 1 and local_rank is not None and "RANK" in process.env:
        return process.get_env_int("RANK") or 0
    return process.node_rank * identity.ranks_per_node + (local_rank or 0)


def infer_local_rank(process: PythonProcess, rank: int, world_size: int, node_count: int) -> int:
    """Return the local rank. `mp.spawn` sets no LOCAL_RANK, and an inherited one may be wrong."""
    local_rank = process.get_env_int("LOCAL_RANK")
    if local_rank is not None and not process.is_spawned and not process.is_fork:
        return local_rank
    return rank % max(world_size // node_count, 1)


def _join_job_arguments(args: tuple[str, ...]) -> str:
    return _RENDEZVOUS_OPTION.sub("", "\0".join(["", *args]))


def _compute_digest(parts: list[str]) -> int:
    """Return a checksum for the run record, which must not hold secrets from the arguments."""
    return zlib.crc32("\0".join(parts).encode(errors="replace"))
