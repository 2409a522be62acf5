"""Hides detected secrets, and known secret values wherever they occur without a name."""

import copy
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
lazy import hashlib
lazy from urllib.parse import quote, unquote

from launchpad.redaction.detector import find_argument_secrets, find_secrets
from launchpad.redaction.formats import Span
from launchpad.redaction.values import is_distinctive, is_number, looks_random
from launchpad.text import REDACTED, strip_control_codes

_MAX_LEARNED_VALUES = 200
_MAX_CACHED_TEXTS = 4096
_MAX_CACHED_TEXT_LENGTH = 1024
_MIN_ARGUMENT_SECRET_LENGTH = 4
_MIN_VARIABLE_SECRET_LENGTH = 6  # a shell may hold DB_PASS=root, which the job never uses
_SCALAR_TYPES = frozenset({int, float, bool, type(None)})
_SHELL_VARIABLE = re.compile(r"PWD|OLDPWD|BASH_FUNC_.*")
_LONG_WORD = re.compile(r"[\w-]{16,}")
_KEY_PART = re.compile(r"[\w+/-]{16,}")


class Redactor:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._values: set[str] = set()  # replaced wherever they occur
        self._words: set[str] = set()  # may occur by chance, so never inside a word or a path
        self._fingerprints: set[str] = set()
        self._encoded_values: list[bytes] = []
        self._cache: dict[str, str] = {}
        variables = [f"{k}={v}" for k, v in env.items() if not _SHELL_VARIABLE.fullmatch(k)]
        self.add_values(_list_argument_secrets(variables), _MIN_VARIABLE_SECRET_LENGTH)

    def add_arguments(self, arguments: Sequence[str]) -> None:
        self.add_values(_list_argument_secrets(arguments))

    def add_values(
        self, values: Iterable[str], min_length: int = _MIN_ARGUMENT_SECRET_LENGTH
    ) -> None:
        """Sets are replaced and not mutated, because other threads may be iterating over them."""
        secrets = {value for value in values if len(value) >= min_length and not is_number(value)}
        spellings = {s for value in filter(is_distinctive, secrets) for s in _list_spellings(value)}
        self._values = self._values | spellings
        self._words = self._words | (secrets - spellings)
        longest_first = sorted(self._values, key=len, reverse=True)
        self._encoded_values = [value.encode(errors="replace") for value in longest_first]
        self._cache = {}

    def add_named_values(self, data: object) -> None:
        """Learn the distinctive secrets that the detector finds in the strings of `data`."""
        texts = dict.fromkeys(_iterate_strings(data))
        values = (
            text[a:b] for text in map(strip_control_codes, texts) for a, b in find_secrets(text)
        )
        self.add_values(islice(filter(is_distinctive, values), _MAX_LEARNED_VALUES))

    def add_fingerprints(self, fingerprints: Iterable[str]) -> None:
        self._fingerprints = self._fingerprints.union(fingerprints)
        self._cache = {}

    def extend_with(self, data: object) -> Redactor:
        """Return a copy that also knows the secrets that the strings of `data` name."""
        extended = copy.copy(self)
        extended.add_named_values(data)
        return extended

    def list_fingerprints(self) -> list[str]:
        """Hash prefixes by which another process recognises the keys that are not guessable."""
        words = _LONG_WORD.findall(" ".join(self._values))
        return sorted({_compute_fingerprint(word) for word in words if re.search(r"\d\D+\d", word)})

    def redact_text(self, text: str) -> str:
        """Control codes could split a secret, so a text that holds a secret loses them too."""
        cache = self._cache
        if (redacted := cache.get(text)) is None:
            plain = strip_control_codes(text)
            spans = [*find_secrets(plain), *self._find_values(plain), *self._find_words(plain)]
            redacted = _replace_spans(plain, spans) if spans else text
            if len(text) <= _MAX_CACHED_TEXT_LENGTH:
                if len(cache) >= _MAX_CACHED_TEXTS:
                    cache.clear()
                cache[text] = redacted
        return redacted

    def contains_secret(self, text: str) -> bool:
        return bool(find_secrets(text) or any(self._find_values(text)))

    def redact_arguments(self, arguments: Sequence[str]) -> list[str]:
        """A secret that one argument names is hidden in the others too."""
        redactor = copy.copy(self)
        redactor.add_arguments(arguments)
        return [
            _replace_spans(argument, [*spans, *redactor._find_values(argument)])
            for argument, spans in zip(arguments, find_argument_secrets(arguments), strict=True)
        ]

    def redact_output(self, lines: bytes) -> bytes:
        """Hide only known values: this runs on all of the job's output, at the speed of a copy."""
        for value in self._encoded_values:
            lines = lines.replace(value, REDACTED.encode())
        return lines

    def redact_data[T](self, data: T, *, keep_paths: bool = False) -> T:
        """Keys, and values that are identifiers such as a state or a cause, never change."""

        def redact(value: Any) -> Any:
            if isinstance(value, str):
                is_identifier = value.replace("-", "").isalpha() and len(value) < 16
                is_kept_path = keep_paths and value.startswith("/") and "\n" not in value
                return value if is_identifier or is_kept_path else self.redact_text(value)
            if isinstance(value, dict):
                return {
                    key: item if type(item) in _SCALAR_TYPES else redact(item)
                    for key, item in value.items()
                }
            if isinstance(value, list | tuple) and not _is_number_sequence(value):
                return (list if isinstance(value, list) else tuple)(map(redact, value))
            return value

        redacted: T = redact(data)
        return redacted

    def _find_values(self, text: str) -> Iterator[Span]:
        for value in self._values:
            start = text.find(value)
            while start >= 0:
                yield start, start + len(value)
                start = text.find(value, start + len(value))
        if self._fingerprints:
            for word in _LONG_WORD.finditer(text):
                if _compute_fingerprint(word[0]) in self._fingerprints:
                    yield word.span()

    def _find_words(self, text: str) -> Iterator[Span]:
        for word in filter(text.__contains__, self._words):
            pattern = rf"(?<![\w/.<-]){re.escape(word)}(?![\w/-]|\.\w)"
            yield from (match.span() for match in re.finditer(pattern, text))


def _list_argument_secrets(arguments: Sequence[str]) -> Iterator[str]:
    for argument, spans in zip(arguments, find_argument_secrets(arguments), strict=True):
        yield from (argument[start:end] for start, end in spans)


def _list_spellings(value: str) -> set[str]:
    """The forms in which a script may print `value`, and the keys inside a compound value."""
    spellings = {value, *filter(looks_random, _KEY_PART.findall(value))}
    if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        escaped = [literal[1:-1] for literal in (repr(value), ascii(value), json.dumps(value))]
        escaped += [shlex.quote(value).strip("'"), value.strip("\"' \r\n")]
        escaped += [quote(value, safe="", errors="replace"), unquote(value)]
        spellings.update(filter(is_distinctive, escaped))
    return spellings


def _replace_spans(text: str, spans: Iterable[Span]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _iterate_strings(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict):
        yield from _iterate_strings(list(data.values()))
    elif isinstance(data, list | tuple) and not _is_number_sequence(data):
        for item in data:
            if type(item) not in _SCALAR_TYPES:
                yield from _iterate_strings(item)


def _is_number_sequence(items: Sequence[object]) -> bool:
    return set(map(type, items)) <= _SCALAR_TYPES


def _compute_fingerprint(word: str) -> str:
    return hashlib.sha256(word.encode(errors="replace")).hexdigest()[:6]
