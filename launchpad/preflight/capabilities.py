"""Lists the probe's capabilities in the job's Python. `run` skips it: it imports each framework."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from launchpad import probe
from launchpad.preflight.check_result import sanitize_line
from launchpad.preflight.helper_process import HelperError, run_helper
from launchpad.probe.capabilities import DESCRIPTIONS
from launchpad.serialization import Key

_TIMEOUT_S = 300


class Capability(NamedTuple):
    id: Annotated[str, Key("id")]
    status: Annotated[str, Key("status")]  # available, lost, unsupported, not-installed or unknown
    description: Annotated[str, Key("description")]
    reason: Annotated[str | None, Key("reason")]


def list_capabilities(python: str, env: Mapping[str, str], cwd: Path) -> list[Capability]:
    try:
        statuses = run_helper(
            python, "list_capabilities.py", [probe.__file__], env, _TIMEOUT_S, cwd
        )
    except HelperError as error:
        statuses = dict.fromkeys(DESCRIPTIONS, ("unknown", f"{python} gave no result: {error}"))
    return [
        Capability(name, status, DESCRIPTIONS[name], reason and sanitize_line(reason))
        for name, (status, reason) in statuses.items()
    ]


def format_capabilities(capabilities: Sequence[Capability]) -> str:
    status_width = max(len(capability.status) for capability in capabilities)
    id_width = max(len(capability.id) for capability in capabilities)
    rows = (
        f"{capability.status:{status_width}}  {capability.id:{id_width}}  "
        f"{capability.reason or capability.description}"
        for capability in capabilities
    )
    return "\n".join(["Capabilities in the job's Python:", *rows])
