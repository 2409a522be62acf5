"""What the leader can do after a failed attempt. Each action carries its reason."""

from dataclasses import dataclass
from typing import Literal

type Change = Literal["new-port", "older-checkpoint", "probe-comms", "resume-method"]


@dataclass(frozen=True)
class Restart:
    reason: str
    delay_s: float = 0.0
    is_counted: bool = True
    change: Change | None = None
    excludes_node: bool = False  # if the scheduler can provide another node


@dataclass(frozen=True)
class Requeue:
    """Return the whole job to the scheduler's queue."""

    reason: str
    excluded_hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finish:
    """End the run as failed."""

    reason: str


type Action = Restart | Requeue | Finish
