"""Decides whether a value is a secret, given the kind of its name."""

import re
from itertools import pairwise

from launchpad.redaction.names import NameKind
from launchpad.text import REDACTED

_MIN_RANDOM_LENGTH = 16
_MIN_RANDOM_RUN_LENGTH = 10  # a name such as llama3_8b_bs32_lr1e4 has only shorter runs
_CONSTANTS = frozenset(
    {"", "none", "null", "nil", "true", "false", "yes", "no", "on", "off"}
    | {"auto", "disabled", "offline", "unknown"}
)
# $HF_TOKEN, ${oc.env:HF_TOKEN}, $(cat file), {token}, Hydra's ???, a mask.
_REFERENCE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$[{(].*|`.*|\{\w*\}|\{\{.*|\?\?\?|\*+|\.\.\.", re.S)
_SPECIAL_TOKEN = re.compile(r"<[^\s]*>|\[[A-Za-z_]+\]")
_NUMBER = re.compile(r"[-+]?\d{1,6}(?:\.\d+)?")
_PATH = re.compile(
    r"(?:\.\.?|~\w*|\$\w+)/.*|/[\w.@= -]*(?:/.*)?|[\w./-]+\.(?:json|txt|pem|key|ya?ml|toml|env)"
)
_BASE64 = re.compile(r"(?=[^A-Z]*[A-Z])[A-Za-z0-9+/]+=*")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")


def is_secret_value(kind: NameKind, value: str) -> bool:
    if kind is NameKind.ORDINARY or value.lower() in _CONSTANTS or is_placeholder(value):
        return False
    if kind is NameKind.ENDPOINT:
        return "://" in value
    if _is_path(value) or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if kind is NameKind.AMBIGUOUS:
        return looks_random(value) and "://" not in value and " " not in value
    return kind is NameKind.SECRET or not (len(value) <= 3 or is_number(value))


def is_placeholder(value: str) -> bool:
    """Whether `value` only refers to a secret, or is hidden already."""
    return value.startswith(REDACTED[:-1]) or bool(_REFERENCE.fullmatch(value))


def is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


def looks_random(value: str) -> bool:
    """Whether `value` is long, and mixes digits, lower case and upper case as generated keys do."""
    if len(value) < _MIN_RANDOM_LENGTH:
        return False
    runs = _ALPHANUMERIC_RUN.findall(value[:256])
    if any(len(run) >= _MIN_RANDOM_LENGTH and not (run.isalpha() or run.isdigit()) for run in runs):
        return True
    if max(map(len, runs), default=0) < _MIN_RANDOM_RUN_LENGTH:
        return False
    change_count = sum(
        left.isdigit() != right.isdigit() or (left.islower() and right.isupper())
        for run in runs
        for left, right in pairwise(run)
    )
    return 6 * change_count >= len(value[:256])


def is_distinctive(value: str) -> bool:
    """Whether `value` is unlikely to occur by chance, as a part of a word or of a path."""
    if len(value) >= _MIN_RANDOM_LENGTH:
        return True
    return len(value) >= 6 and not re.fullmatch(r"[A-Za-z][a-z_-]*|[\d.]+", value)


def _is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) and not (_BASE64.fullmatch(value) and looks_random(value))
