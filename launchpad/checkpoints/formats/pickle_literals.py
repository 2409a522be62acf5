"""Extracts strings and integers from a pickle's opcodes, without unpickling it."""

import pickletools
from collections.abc import Iterator
from typing import IO

PickleLiteral = str | int | None

_STRING_OPCODES = (
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "UNICODE",
    "SHORT_BINSTRING",
    "BINSTRING",
    "GLOBAL",
)
_INTEGER_OPCODES = ("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1")


def iterate_literals(stream: IO[bytes]) -> Iterator[PickleLiteral]:
    """Yield the literals in order, up to the STOP opcode. Raise ValueError if it is missing.

    Memo references are resolved. A reference to anything but a string or integer yields None.
    """
    memo: dict[int, PickleLiteral] = {}
    last_literal: PickleLiteral = None
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name in _STRING_OPCODES or name in _INTEGER_OPCODES:
            last_literal = argument
            yield last_literal
        elif name.endswith("PUT"):
            memo[argument] = last_literal  # type: ignore[index]
        elif name == "MEMOIZE":
            memo[len(memo)] = last_literal
        elif name.endswith("GET"):
            last_literal = memo.get(argument)  # type: ignore[arg-type]
            yield last_literal
        elif name == "STACK_GLOBAL":
            # `last_literal` remains the class name, to which a later reference resolves.
            yield "global"
        elif name != "FRAME":
            last_literal = None
