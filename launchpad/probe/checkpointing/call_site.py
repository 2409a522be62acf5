"""Identifies the call site in the user's code, and the iteration of its enclosing loops."""

from __future__ import annotations

import os
import sys
import zlib
from types import FrameType
from typing import Any

from .. import frames

# These libraries may run a trial in another thread or process, with no loop on its stack.
_SEARCH_LIBRARIES = ("optuna", "hyperopt", "ray", "ax", "skopt", "wandb")
_CLI_LIBRARIES = ("fire",)


def get_call_site() -> dict[str, Any]:
    """Return the call site. `loops` is hashed: its values identify a fold, but may be private."""
    stack = frames.get_stack(sys._getframe(1))
    user_frames = [frame for frame in stack if frames.is_user_file(frame.f_code.co_filename)]
    callers = stack[stack.index(user_frames[0]) :] if user_frames else []
    values = [value for frame in user_frames for value in _get_loop_values(frame)]
    return {
        "site": [f"{os.path.basename(f.f_code.co_filename)}:{f.f_lineno}" for f in user_frames],
        "loops": zlib.crc32(repr(values).encode()),
        "searching": any(_get_package_name(frame) in _SEARCH_LIBRARIES for frame in stack)
        or any(_is_in_library_loop(frame) for frame in callers if frame not in user_frames),
    }


def _get_loop_values(frame: FrameType) -> list[Any]:
    """Return the primitive values of the variables of the `for` loops that `frame` is executing."""
    import dis

    variables: list[str] = []
    is_in_target = False
    for instruction in dis.get_instructions(frame.f_code):
        operation, argument = instruction.opname, instruction.argval
        if instruction.offset >= frame.f_lasti:
            break
        if operation == "FOR_ITER":
            is_in_target = argument > frame.f_lasti
        elif is_in_target and operation == "STORE_FAST_LOAD_FAST":
            variables.append(argument[0])
            is_in_target = False
        elif is_in_target and operation.startswith("STORE_"):
            variables += [argument] if isinstance(argument, str) else argument or ()
        elif not operation.startswith(("UNPACK_", "EXTENDED_ARG")):
            is_in_target = False
    scope = frame.f_locals if variables else {}
    return [_get_primitive_value(scope.get(name)) for name in variables]


def _get_primitive_value(value: Any) -> Any:
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, tuple):
        return [item for item in value[:32] if isinstance(item, (int, float, str))]
    return value if isinstance(value, (int, float, str)) else None


def _get_package_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_in_library_loop(frame: FrameType) -> bool:
    """Detect a library that calls the script repeatedly, and so selects what each call trains."""
    import ast
    import linecache

    if _get_package_name(frame) in _CLI_LIBRARIES or frames.is_probe_file(frame.f_code.co_filename):
        return False
    loop_types = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if (
            isinstance(node, loop_types)
            and frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno
        ):
            last_line = max(getattr(inner, "lineno", 0) for inner in ast.walk(node))
            if frame.f_lineno <= last_line:
                return True
    return False
