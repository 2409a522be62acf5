"""The records that an agent sends to the leader: when it joins, and after its ranks exit."""

from dataclasses import dataclass
from typing import Annotated, Any

from launchpad.diagnosis.evidence import MemoryUse
from launchpad.serialization import Key


@dataclass(frozen=True)
class NodeInfo:
    """What a node reports about itself when it joins the rendezvous."""

    node_rank: Annotated[int | None, Key("node")]
    host: Annotated[str, Key("host")]
    address: Annotated[str, Key("address")]
    incarnation: Annotated[str, Key("incarnation")]  # identifies the agent process
    rank_count: Annotated[int, Key("ranks")]
    uses_gpus: Annotated[bool, Key("uses_gpus")]
    description: Annotated[dict[str, Any], Key("description")]  # see `preflight.cross_node`
    # The message and the fix, if a preflight check failed.
    preflight_error: Annotated[list[str] | None, Key("refusal")] = None
    # The encoded `TerminationNotice` that says how this node's previous agent ended.
    previous_termination: Annotated[dict[str, Any] | None, Key("predecessor")] = None


@dataclass(frozen=True)
class RankResult:
    rank: int
    log_tail: str
    exit_code: int | None
    step_count: int
    has_exited: bool


@dataclass(frozen=True)
class NodeResult:
    """The final state of one node's ranks and launcher in an attempt."""

    ranks: list[RankResult]
    launcher_log: str
    memory_use: MemoryUse | None
