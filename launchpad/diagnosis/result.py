"""The Diagnosis dataclass. It is stored in the run record, so its fields are plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from launchpad.redaction import redact_text
from launchpad.serialization import Key, decode_record, encode_record
from launchpad.text import strip_control_codes


@dataclass(frozen=True)
class Diagnosis:
    cause: Annotated[str | None, Key("cause")] = None  # None if nothing failed
    ranks: Annotated[tuple[int, ...], Key("ranks")] = ()  # the global ranks to blame
    confidence: Annotated[str, Key("confidence")] = "high"  # high, medium or low
    summary: Annotated[str, Key("summary")] = ""
    evidence: Annotated[tuple[str, ...], Key("evidence")] = ()
    fix: Annotated[str, Key("fix")] = ""
    host: Annotated[str | None, Key("host")] = None
    place: Annotated[str | None, Key("place")] = None
    traceback: Annotated[str | None, Key("traceback")] = None
    explanation: Annotated[str, Key("explanation")] = ""
    notes: Annotated[tuple[str, ...], Key("notes")] = ()  # conclusions drawn from the evidence
    # Secondary ranks, which exited because of the failure.
    followers: Annotated[tuple[int, ...], Key("followers")] = ()
    # Set if `place` and `traceback` belong to a rank that only waited.
    waiting_rank: Annotated[int | None, Key("waiting_rank")] = None
    # Set if nothing else distinguishes this failure from others.
    exit_code: Annotated[int | None, Key("exit_code")] = None
    # Absolute path of the file being loaded when the rank raised.
    failed_path: Annotated[str | None, Key("failed_path")] = None

    def __post_init__(self) -> None:
        # Most fields hold other programs' output, which will be printed and stored.
        for field in fields(self):
            if field.name not in ("cause", "confidence"):  # a password may equal an identifier
                object.__setattr__(self, field.name, _sanitize_value(getattr(self, field.name)))

    @property
    def is_low_confidence(self) -> bool:
        return self.confidence == "low"

    def to_json(self) -> dict[str, Any]:
        return encode_record(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Diagnosis:
        return decode_record(
            cls, {key: value for key, value in stored.items() if value is not None}
        )


def redact_line(line: str) -> str:
    """Redact secrets: launchers and shells log the job's full command line when it fails."""
    return redact_text(line.encode(errors="replace").decode())


def _sanitize_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_sanitize_value, value))
    if isinstance(value, str):
        return redact_line(strip_control_codes(value))
    return value
