"""Finds secrets in free text and in a command's arguments. Pure; spans may overlap."""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import accumulate

from launchpad.redaction.formats import COMMAND_RULES, Span, find_formatted_secrets
from launchpad.redaction.names import NAME_HINT, NameKind, classify_name
from launchpad.redaction.values import is_number, is_secret_value, looks_random
from launchpad.text import REDACTED

_MAX_NAME_LENGTH = 80
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.+-"
# `NAME=x`, `name: x`, `"name": "x"`, `env['NAME'] = 'x'`, `--name x` and `'--name', 'x'`.
_NAME = re.compile(
    r"""(?P<name>[\w.+-]{2,160}+)(?:(?P<assignment>\\?["']?\]?[ \t]{0,8}[=:](?![=:]|//))"""
    r"""|(?:\\?["'],)?(?=[ \t"']))[ \t]{0,40}+"""
)
_QUOTED_VALUE = re.compile(r"""[bfr]?\\?(["'])((?:(?!\\?\1).){1,4096}+)""")
# A comma, semicolon or ampersand ends a value only where another pair, or nothing, follows.
_BARE_CHARACTER = r"""(?:[^\s"',;&]|[,;&](?![\s,;&"']|$|[\w.-]{1,80}[=:]))"""
_BARE_VALUE_START = re.compile(_BARE_CHARACTER + "{1,128}+")
_BARE_VALUE = re.compile(_BARE_CHARACTER + "++")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*[()\[\]].*|[A-Za-z_]+(?:\.[A-Za-z_]+)+|[$`(\[{].*")
_ARGUMENT_END = re.compile(r"\)|,(?:\s|$)")
_TYPE_NAMES = ("str", "bool", "bytes", "int", "Any")
_AUTHORIZATION_SCHEMES = ("basic", "bearer", "token")
_ARGUMENT_NAME = re.compile(r"[-+~]{0,2}[A-Za-z_][\w.:/+-]{0,120}")
_NEXT_PAIR = re.compile(r"[,;&\s][\w.-]+=")


def has_unfilled_placeholder(arguments: Sequence[str]) -> bool:
    """Whether `<hidden>` stands where a secret belongs, as in a command copied from a report."""
    if not any(REDACTED in argument for argument in arguments):
        return False
    filled = [argument.replace(REDACTED, "u:1") for argument in arguments]
    pairs = zip(arguments, find_argument_secrets(filled), strict=True)
    return any(REDACTED in argument and spans for argument, spans in pairs)


def find_secrets(text: str) -> list[Span]:
    return [*find_formatted_secrets(text), *find_named_secrets(text)]


def find_named_secrets(text: str, *, include_ambiguous: bool = True) -> Iterator[Span]:
    lowered = text.encode("ascii", "replace").lower().decode()  # has the same offsets as `text`
    position = 0
    while hint := NAME_HINT.search(lowered, position):
        before = text[max(hint.start() - _MAX_NAME_LENGTH, 0) : hint.start()]
        start = hint.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS))
        match = _NAME.match(text, start)
        position = max(hint.end(), match.end() if match else 0)
        if not match or not (match["assignment"] or match["name"].startswith("-")):
            continue
        kind = classify_name(match["name"])
        if kind is NameKind.ORDINARY or (kind is NameKind.AMBIGUOUS and not include_ambiguous):
            continue
        if span := _find_secret_value(text, match, kind):
            position = span[1]
            yield span


def _find_secret_value(text: str, name: re.Match[str], kind: NameKind) -> Span | None:
    if quoted := _QUOTED_VALUE.match(text, name.end()):
        value = quoted[2]
        is_template = quoted[0].startswith("f") and "{" in value
        is_syntax = is_template or value.startswith(("--", "$")) or not any(map(str.isalnum, value))
        return quoted.span(2) if not is_syntax and is_secret_value(kind, value) else None
    if not (bare := _BARE_VALUE_START.match(text, name.end())):
        return None
    value = _strip_closing_syntax(bare[0])
    if not is_secret_value(kind, value) or _is_code_or_prose(text, name, value):
        return None
    complete = _BARE_VALUE.match(text, name.end()) or bare
    return name.end(), name.end() + len(_strip_closing_syntax(complete[0]))


def _strip_closing_syntax(value: str) -> str:
    return value.rstrip(")]}\\.:`")


def _is_code_or_prose(text: str, name: re.Match[str], value: str) -> bool:
    """Recognise `login(token=args.token)`, `token = word` and `unexpected token: else`."""
    if value.startswith("--") or value.lower() in _AUTHORIZATION_SCHEMES:
        return True
    if _EXPRESSION.fullmatch(value) and not looks_random(re.split(r"[()\[\]]", value)[0]):
        return True
    if is_number(value):
        return "pass" not in name["name"].lower()
    is_word = bool(re.fullmatch(r"[A-Za-z_-]+", value)) and not looks_random(value)
    if not is_word:
        return not any(map(str.isalnum, value))
    if not (assignment := name["assignment"]):
        return len(value) <= 4  # "pass --token to log in"
    if value in _TYPE_NAMES:
        return True
    before = text[max(name.start() - 2, 0) : name.start()]
    if assignment.endswith(":"):
        return before[:1].isalpha() and before.endswith(" ")
    is_variable = before.endswith(("(", ", ")) or bool(NAME_HINT.search(value.lower()))
    is_keyword_argument = is_variable and bool(_ARGUMENT_END.match(text, name.end() + len(value)))
    return assignment.endswith(" =") or is_keyword_argument


def find_argument_secrets(arguments: Sequence[str]) -> list[list[Span]]:
    """Return the spans in each argument. A value's bounds are exact here, unlike in free text."""
    spans = [
        [*_find_option_value(previous, argument), *find_secrets(argument)]
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    ]
    if command_spans := list(find_formatted_secrets(" ".join(arguments), COMMAND_RULES)):
        offsets = accumulate((len(argument) + 1 for argument in arguments), initial=0)
        for argument, offset, argument_spans in zip(arguments, offsets, spans, strict=False):
            argument_spans += [
                (start - offset, end - offset)
                for start, end in command_spans
                if offset <= start and end <= offset + len(argument)
            ]
    return spans


def _find_option_value(previous: str, argument: str) -> Iterator[Span]:
    # Without dashes, a name is a key of yacs-style overrides: `WANDB.API_KEY value`.
    is_name = previous.startswith("-") or (previous.isupper() and "." in previous)
    is_value = is_name and _ARGUMENT_NAME.fullmatch(previous) and not argument.startswith("--")
    if is_value and is_secret_value(classify_name(previous), argument):
        yield 0, len(argument)
    name, _, value = argument.partition("=")
    if _ARGUMENT_NAME.fullmatch(name):
        is_single_pair = name.startswith("-") or name.isupper()
        value = value if is_single_pair else _NEXT_PAIR.split(value, maxsplit=1)[0]
        if is_secret_value(classify_name(name), value):
            yield len(name) + 1, len(name) + 1 + len(value)
