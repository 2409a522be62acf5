"""The entries of the catalogue: a failure cause, and the log signatures that indicate it."""

from dataclasses import dataclass
from typing import Literal

RestartRule = Literal[
    "free", "other-node", "new-port", "older-checkpoint", "probe-comms", "while-progressing", "stop"
]
Weight = Literal["fatal", "proof", "hint", "warning", "last-words", "symptom", "noise"]


@dataclass(frozen=True)
class Signature:
    """A log pattern that indicates a cause. The fields are the keys of the YAML files."""

    cause: str
    text: str  # a literal, searched for in the entire log
    pattern: str | None = None  # a regular expression, tried only on lines that contain `text`
    unless: str | None = None
    within: str | None = None  # must match in the traceback above the line
    weight: Weight = "proof"
    even_as_warning: bool = False  # for an error that its program prints as a warning
    fix: str | None = None
    from_site: bool = False


@dataclass(frozen=True)
class Cause:
    """A failure cause with its fix and restart rule. The fields are the keys of the YAML files."""

    id: str
    title: str
    fix: str
    explanation: str = ""
    restart: RestartRule = "while-progressing"
    follows: tuple[str, ...] = ()  # secondary if one of these causes occurred earlier
    explained_by: tuple[str, ...] = ()  # secondary if one of these is definitive, in either order
    whole_job: bool = False  # job-wide: in a log, the reporting rank is not at fault
    signatures: tuple[Signature, ...] = ()
