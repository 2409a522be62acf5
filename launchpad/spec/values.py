"""The pydantic types of option values, each with its parser and its JSON Schema pattern."""

import re
import shlex
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from launchpad.spec.patterns import build_text_schema, match_any_case, match_integer_range
from launchpad.spec.scheduler_options import REPEATABLE
from launchpad.text import REDACTED
from launchpad.units import NUMBER_PATTERN, SECONDS_PER_UNIT, parse_duration, parse_size

MAX_RANKS_PER_NODE = 1024
NO_URLS = "none"
_DEVICE_TYPES = ("auto", "cpu", "gpu", "xpu")
_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
_STREAMS = r"[0-3]|\d+:[0-3](,\d+:[0-3])*"
_URL_SEPARATOR = re.compile(r"[\s,]+(?=[A-Za-z0-9]+://)")  # a URL may hold a space or a comma


def _parse_text_with(parse: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _parse_count_or(*keywords: str) -> BeforeValidator:
    def parse(value: object) -> int | str:
        text = str(value).strip().lower()
        if text in keywords:
            return text
        if re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= MAX_RANKS_PER_NODE:
            return int(text)
        raise ValueError(
            f"expected a number from 1 to {MAX_RANKS_PER_NODE}, or {', '.join(keywords)}"
        )

    return BeforeValidator(parse)


def _parse_node_count(text: str) -> str:
    minimum, _, maximum = text.partition(":")
    if maximum and maximum.strip() != minimum.strip():
        raise ValueError("an elastic range is not supported, so give one fixed number of nodes")
    return minimum


def _parse_path(text: str) -> Path:
    if not text.strip() or "\0" in text:
        raise ValueError("expected a path")
    return Path(text).absolute()


def _parse_signal_name(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in _UNCATCHABLE:
        raise ValueError("expected the name of a signal that can be caught, such as USR1")
    return name


def _split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _validate_stream_choice(text: str) -> str:
    if not re.fullmatch(_STREAMS, text):
        raise ValueError("expected 0 to 3, or a value for each local rank such as 0:1,1:3")
    return text


def _validate_resume_arguments(arguments: tuple[str, ...]) -> tuple[str, ...]:
    for name in re.findall(r"(?<!\$)\{(\w*)\}", " ".join(arguments)):
        if name != "checkpoint":
            raise ValueError(
                f"{{{name}}} is not a known placeholder; use {{checkpoint}} for the path"
            )
    return arguments


def parse_urls(arguments: Sequence[str]) -> tuple[str, ...]:
    """Split URLs; `none` discards the preceding ones. Never raises: an error would leak a URL."""
    urls: list[str] = []
    for url in (
        url for argument in arguments for url in _URL_SEPARATOR.split(argument.strip()) if url
    ):
        urls = [] if url.lower() == NO_URLS else [*urls, url]
    return tuple(dict.fromkeys(urls))


def _build_list_schema(item: str) -> WithJsonSchema:
    return build_text_schema(rf"[\s,]*(?:{item}\s*(?:,[\s,]*|$))*", or_list_of=rf"\s*{item}\s*")


def _build_count_schema(*keywords: str) -> WithJsonSchema:
    choices = f"{match_integer_range(1, MAX_RANKS_PER_NODE)}|{match_any_case(*keywords)}"
    return build_text_schema(rf"\s*(?:{choices})\s*", maximum=MAX_RANKS_PER_NODE)


POSITIVE_LOOKAHEAD = r"(?=.*[1-9])"
DURATION_WITH_UNITS = rf"(?:{NUMBER_PATTERN} *{match_any_case(*SECONDS_PER_UNIT)} *)+"
ANY_TEXT = r"[\s\S]*"
_DURATION = (
    rf"\s*{POSITIVE_LOOKAHEAD}(?:{NUMBER_PATTERN}|\d+:[0-5]\d:[0-5]\d|{DURATION_WITH_UNITS})\s*"
)
_SIZE = rf"\s*{POSITIVE_LOOKAHEAD}{NUMBER_PATTERN} *(?:[kKmMgGtT][iI]?[bB]?|[bB])\s*"
_CATCHABLE = [name[3:] for name in signal.Signals.__members__ if name not in _UNCATCHABLE]
_SIGNAL = f"{match_any_case('sig')}?{match_any_case(*_CATCHABLE)}"
_QUOTED = r"""(?:[^'"\\]|\\[\s\S]|'[^']*'|"(?:[^"\\]|\\[\s\S])*")*"""
_ONLY_CHECKPOINT = rf"(?!(?:{ANY_TEXT}[^$])?\{{(?!checkpoint\}})\w*\}})"

Duration = Annotated[
    float, _parse_text_with(parse_duration), Field(gt=0), build_text_schema(_DURATION)
]
Size = Annotated[int, _parse_text_with(parse_size), Field(gt=0), build_text_schema(_SIZE)]
GpuCount = Annotated[int | str, _parse_count_or("all"), _build_count_schema("all")]
RankCount = Annotated[
    int | str, _parse_count_or(*_DEVICE_TYPES), _build_count_schema(*_DEVICE_TYPES)
]
NodeCount = Annotated[
    int,
    _parse_text_with(_parse_node_count),
    Field(ge=1),
    build_text_schema(r"\s*(\+?0*[1-9]\d*)\s*(?::\s*\1?\s*)?"),
]
Port = Annotated[int, Field(ge=0, le=65535)]
UserPath = Annotated[Path, _parse_text_with(_parse_path), build_text_schema(r"(?=\s*\S)[^\x00]+")]
SignalName = Annotated[
    str, _parse_text_with(_parse_signal_name), build_text_schema(rf"\s*{_SIGNAL}\s*")
]
SignalNames = Annotated[
    tuple[SignalName, ...], _parse_text_with(_split_commas), _build_list_schema(_SIGNAL)
]
Names = Annotated[
    tuple[str, ...],
    _parse_text_with(_split_commas),
    build_text_schema(ANY_TEXT, or_list_of=ANY_TEXT),
]
Ranks = Annotated[tuple[int, ...], _parse_text_with(_split_commas), _build_list_schema(r"[-+]?\d+")]
StreamChoice = Annotated[
    str, AfterValidator(_validate_stream_choice), build_text_schema(_STREAMS, maximum=3)
]
ShellArguments = Annotated[
    tuple[str, ...], _parse_text_with(shlex.split), build_text_schema(_QUOTED, or_list_of=ANY_TEXT)
]
ResumeArguments = Annotated[
    ShellArguments,
    AfterValidator(_validate_resume_arguments),
    build_text_schema(_ONLY_CHECKPOINT + _QUOTED, or_list_of=_ONLY_CHECKPOINT + ANY_TEXT),
]
SecretUrls = Annotated[
    tuple[str, ...],
    REPEATABLE,
    AfterValidator(parse_urls),
    PlainSerializer(lambda urls: [REDACTED] * len(urls), when_used="json"),
]
