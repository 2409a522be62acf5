"""The records that an agent reports about its ranks: the only input of stall detection."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from launchpad.serialization import Key

RankState = Literal["running", "sleeping", "stopped", "traced", "exited"]


class GpuLoad(NamedTuple):
    """Utilization and memory usage of the entire device, not of one process."""

    percent: Annotated[int | None, Key("percent")]
    used_bytes: Annotated[int | None, Key("used_bytes")]
    total_bytes: Annotated[int | None, Key("total_bytes")]


@dataclass(frozen=True, slots=True)
class Sample:
    """The counters and state of one rank. It is cheap, and taken twice per second."""

    rank: int
    state: RankState = "sleeping"
    step_count: int = 0
    launched_count: int = 0
    completed_count: int | None = None  # None where torch has no flight recorder
    waiting: bool = False  # a collective that it launched is unfinished
    timeout_s: float | None = None  # the shortest timeout of its process groups
    function: str | None = None  # the innermost user function
    output_bytes: int = 0
    main_thread_ns: int | None = None
    ram_bytes: int = 0
    location: str | None = None  # the file and line in `function`
    stepped_at: float | None = None  # Unix time on the rank's host
    gpu: GpuLoad | None = None
    is_output_blocked: bool = False  # its agent is blocked by a slow reader of launchpad's output


class Frame(NamedTuple):
    function: str
    file: str
    line: int


Stack = tuple[Frame, ...]  # innermost first
RankRanges = tuple[tuple[int, int, int], ...]  # a group's ranks, as the arguments of ranges


@dataclass(frozen=True, slots=True)
class Collective:
    """An unfinished entry of the flight recorder."""

    group: str
    sequence_number: int
    name: str
    on_gpu: bool = False
    is_comparable: bool = True  # `sequence_number` means the same on every member
    is_latest: bool = False  # nothing was launched on another group after it
    launched_at: Frame | None = None


@dataclass(frozen=True, slots=True)
class RankInspection:
    """The stacks, flight recorder state and activity of one rank, captured during a stall."""

    rank: int
    host: str = ""
    state: RankState = "sleeping"
    stack: Stack = ()
    source_line: str = ""  # of the innermost frame
    thread_stacks: tuple[Stack, ...] = ()  # the other Python threads
    child_stacks: tuple[Stack, ...] = ()  # its Python child processes
    stack_note: str | None = None  # why py-spy could not capture the stack
    is_exiting: bool = False
    on_gpu: bool = False
    has_recorder: bool = False
    pending: tuple[Collective, ...] = ()  # the oldest of each group
    last_sequence_numbers: dict[str, int] = field(default_factory=dict)  # by group, if known
    # Operation names, by group and sequence number.
    recent_collectives: dict[str, dict[int, str]] = field(default_factory=dict)
    uses_p2p: bool = False
    cpu_s: float = 0.0  # including child processes
    io_bytes: int = 0  # including child processes, excluding its printed output


@dataclass(frozen=True, slots=True)
class HostActivity:
    traffic_bytes: int = 0  # network, InfiniBand and NVLink, since boot
    pcie_bytes_per_s: int = 0
    busy_gpu_count: int = 0


@dataclass(frozen=True)
class Inspection:
    """One inspection of all ranks and their hosts."""

    at: float
    ranks: dict[int, RankInspection]
    groups: dict[str, RankRanges] = field(default_factory=dict)
    hosts: dict[str, HostActivity] = field(default_factory=dict)
    cwd: str = ""
