"""The options of `submit --on slurm`."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from launchpad.spec import values
from launchpad.spec.patterns import PatternConstraint, build_text_schema
from launchpad.spec.scheduler_options import REPEATABLE, RepeatedStrings, SchedulerOptions
from launchpad.units import parse_duration

_ASSIGNMENT_PREFIX = r"[A-Za-z_][A-Za-z0-9_]*="
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def parse_slurm_time(text: str) -> int | None:
    """Parse a time in Slurm's format into seconds. A bare number means minutes."""
    match = re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", text.strip())
    if not match:
        return None
    days, *clock = match.groups()
    units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
    return int(days or 0) * 86400 + sum(int(n or 0) * u for n, u in zip(clock, units, strict=True))


def _parse_time_limit(value: object) -> object:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[\d.]+(:\d+)?", text := value.strip()):
        # sbatch reads 90 as 90 minutes and 12:00 as 12 minutes, which users do not expect.
        raise ValueError("the unit is ambiguous, so write it as 90m, 12h or 12:00:00")
    return parse_slurm_time(text) or math.ceil(parse_duration(text))


def _validate_single_line(text: str) -> str:
    if not text.strip() or _CONTROL_CHARACTER.search(text):
        raise ValueError("an #SBATCH value must be one line of text, with no control characters")
    return text


def _normalize_directive(text: str) -> str:
    """Return the directive as it appears after `#SBATCH`."""
    text = _validate_single_line(text).strip().removeprefix("#SBATCH").strip()
    return text if text.startswith("-") else f"--{text}"


def _validate_variable(text: str) -> str:
    if not re.match(_ASSIGNMENT_PREFIX, text):
        raise ValueError("expected NAME=VALUE")
    return text


_LINE_SCHEMA = build_text_schema(r"(?=\s*\S)[^\x00-\x1f\x7f-\x9f]+")
_TIME_PATTERN = (
    rf"\s*{values.POSITIVE_LOOKAHEAD}"
    rf"(?:\d+-\d+(?::\d+){{0,2}}|\d+:\d+:\d+|{values.DURATION_WITH_UNITS})\s*"
)

Line = Annotated[str, AfterValidator(_validate_single_line), _LINE_SCHEMA]
Directive = Annotated[str, AfterValidator(_normalize_directive), _LINE_SCHEMA]
TimeLimit = Annotated[
    int, BeforeValidator(_parse_time_limit), Field(gt=0), build_text_schema(_TIME_PATTERN)
]
GpuType = Annotated[
    str, PatternConstraint(r"[\w.+-]+", "one of the types that `sinfo -o %G` shows, such as h100")
]
Variable = Annotated[
    str, AfterValidator(_validate_variable), build_text_schema(_ASSIGNMENT_PREFIX + values.ANY_TEXT)
]


class SlurmOptions(SchedulerOptions):
    only_before_script = frozenset({"env", "template", "setup", "exclude", "container"})

    job_name: Line | None = Field(None, title="NAME", description="Default: the script's name.")
    time: TimeLimit | None = Field(
        None, title="TIME", description="Time limit, after which the job is requeued: 12h."
    )
    signal_lead_time: values.Duration = Field(
        300,
        title="TIME",
        description="Time before the limit to save and requeue. Default: min(5m, --time/4).",
    )
    partition: Line | None = Field(None, title="NAME", description="Slurm's partition.")
    account: Line | None = Field(None, title="NAME", description="The account to charge.")
    qos: Line | None = Field(None, title="NAME", description="Slurm's quality of service.")
    constraint: Line | None = Field(None, title="TEXT", description="Features that nodes need.")
    gpu_type: GpuType | None = Field(
        None, title="NAME", description="Slurm's GPU type, such as h100."
    )
    cpus: int | None = Field(
        None, ge=1, title="N", description="CPUs on each node. Default: 4 per GPU, else 1 per rank."
    )
    memory: values.Size | None = Field(
        None, title="SIZE", description="RAM on each node. Default: the cluster's default."
    )
    exclude: Line | None = Field(None, title="HOSTS", description="Nodes to exclude: gpu[3-4].")
    bad_node_expiry: values.Duration = Field(
        86400, title="TIME", description="How long to exclude a faulty node. Default: 24h."
    )
    sbatch: Annotated[tuple[Directive, ...], REPEATABLE] = Field(
        (), title="LINE", description="Any other #SBATCH line: --sbatch=--exclusive. Repeatable."
    )
    srun: values.ShellArguments = Field((), title="ARGS", description="More arguments for srun.")
    modules: RepeatedStrings = Field(
        (), title="NAMES", description="For `module load`. Repeatable."
    )
    setup: RepeatedStrings = Field((), title="LINE", description="Bash to run first. Repeatable.")
    env: Annotated[tuple[Variable, ...], REPEATABLE] = Field(
        (), title="NAME=VALUE", description="A variable for the job. Repeatable."
    )
    container: Line | None = Field(
        None, title="IMAGE", description="Run in this image, with Pyxis. It must have launchpad."
    )
    apptainer: Line | None = Field(
        None, title="IMAGE", description="Run in this image, with Apptainer."
    )
    container_mounts: RepeatedStrings = Field(
        (), title="FROM[:TO]", description="Additional directories to mount. Repeatable."
    )
    requeue: bool = Field(True, description="End the job instead of requeueing it.")
    template: values.UserPath | None = Field(
        None, title="PATH", description="A custom template for the sbatch script."
    )
