"""Builds regular expressions for the JSON Schema, with equal meaning in Python and JavaScript."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from annotated_types import GroupedMetadata
from pydantic import AfterValidator, WithJsonSchema


@dataclass(frozen=True)
class PatternConstraint(GroupedMetadata):
    """A pydantic constraint: the stripped string must match `pattern`."""

    pattern: str | re.Pattern[str]
    expected: str

    def __iter__(self) -> Iterator[object]:
        yield AfterValidator(self._validate_text)
        yield build_text_schema(rf"\s*(?:{getattr(self.pattern, 'pattern', self.pattern)})\s*")

    def _validate_text(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text.strip()):
            raise ValueError(f"expected {self.expected}")
        return text.strip()


def build_text_schema(
    pattern: str, *, or_list_of: str | None = None, **bounds: int
) -> WithJsonSchema:
    """Return the schema of a value that a custom validator parses. `bounds` apply to numbers."""
    text = _build_anchored_schema(pattern) | bounds
    if or_list_of is None:
        return WithJsonSchema(text)
    return WithJsonSchema(
        {"anyOf": [text, {"type": "array", "items": _build_anchored_schema(or_list_of)}]}
    )


def _build_anchored_schema(pattern: str) -> dict[str, object]:
    unnamed = re.sub(r"\(\?P<\w+>", "(?:", pattern)
    return {"type": "string", "pattern": f"^(?:{unnamed})$"}


def match_any_case(*words: str) -> str:
    """Return a case-insensitive pattern for `words`; JSON Schema has no regex flags."""
    alternatives = (
        "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in w) for w in words
    )
    return f"(?:{'|'.join(alternatives)})"


def match_integer_range(minimum: int, maximum: int | None = None) -> str:
    """Return a pattern for the integers from `minimum`, which must be 0 or 1, to `maximum`."""
    lookahead = "(?=0*[1-9])" * bool(minimum)
    if maximum is None:
        return f"{lookahead}[0-9]+"
    digits = str(maximum)
    smaller = [
        f"{digits[:index]}[0-{int(digit) - 1}][0-9]{{{len(digits) - index - 1}}}"
        for index, digit in enumerate(digits)
        if digit != "0"
    ]
    return f"{lookahead}0*(?:{'|'.join([digits, *smaller, f'[0-9]{{1,{len(digits) - 1}}}'])})"
