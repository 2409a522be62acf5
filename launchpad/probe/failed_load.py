"""Finds the file that was being loaded when an exception was raised, from the traceback."""

from __future__ import annotations

import io
import linecache
import os
import re
import traceback
from types import FrameType
from typing import Any

# Maps (module name prefix, function name) to the local variables that may hold the file.
_LOADER_VARIABLES = {
    ("torch.serialization", "load"): ("f",),
    ("torch.jit", "load"): ("f",),
    ("torch.distributed.checkpoint", "load"): ("checkpoint_id", "storage_reader"),
    ("torch.distributed.checkpoint", "load_state_dict"): ("storage_reader",),
    ("safetensors", "load_file"): ("filename",),
    ("numpy.lib", "load"): ("file",),
    ("numpy.lib", "__getitem__"): ("self",),  # NpzFile reads its members lazily
    ("json", "load"): ("fp",),
    ("joblib", "load"): ("filename",),
}
# Native loaders have no frame, so their first argument is resolved in the caller's frame.
_NATIVE_LOADER_CALL = re.compile(
    r"\b(?:\w*(?:pickle|pkl)\w*\.load|Unpickler|safe_open)\(\s*(?:open\(\s*)?"
    r"(?:(?P<name>[A-Za-z_]\w*(?:\.\w+)*)|['\"](?P<literal>[^'\"]+)['\"])\s*[,)]"
)
# Maps the type name of a reader to the attributes that lead to its path.
_READER_ATTRIBUTES = {"FileSystemReader": ("path",), "NpzFile": ("zip", "filename")}


def find_failed_path(error: BaseException) -> str | None:
    """Return the absolute path that the innermost loader in `error`'s traceback was reading."""
    frames = list(traceback.walk_tb(error.__traceback__))
    sources = [_get_native_loader_argument(*frames[-1])] if frames else []
    for frame, _ in reversed(frames):
        sources += _get_loader_arguments(frame)
    return next(filter(None, map(_get_path, sources)), None)


def _get_loader_arguments(frame: FrameType) -> list[Any]:
    module_name = str(frame.f_globals.get("__name__"))
    return [
        frame.f_locals.get(variable)
        for (prefix, function), variables in _LOADER_VARIABLES.items()
        if frame.f_code.co_name == function and f"{module_name}.".startswith(f"{prefix}.")
        for variable in variables
    ]


def _get_native_loader_argument(frame: FrameType, line_number: int) -> Any:
    call = _NATIVE_LOADER_CALL.search(linecache.getline(frame.f_code.co_filename, line_number))
    if call is None or call["literal"]:
        return call and call["literal"]
    variable, *attributes = call["name"].split(".")
    value = frame.f_locals.get(variable, frame.f_globals.get(variable))
    for attribute in attributes:  # vars() and not getattr(): a property would run user code
        value = getattr(value, "__dict__", {}).get(attribute)
    return value


def _get_path(source: Any) -> str | None:
    for attribute in _READER_ATTRIBUTES.get(type(source).__name__, ()):
        source = getattr(source, attribute, None)
    if isinstance(source, io.IOBase):
        # fsspec's LocalFileOpener, which Lightning passes to torch.load, has `path`.
        source = getattr(source, "name", None) or getattr(source, "path", None)
    if not isinstance(source, (str, bytes, os.PathLike)):
        return None
    path = os.fsdecode(source)
    return None if "://" in path else os.path.abspath(path)
