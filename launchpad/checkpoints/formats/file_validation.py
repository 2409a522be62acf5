"""Checks that one checkpoint file is complete, from its header and trailer. Never reads tensors."""

import contextlib
import io
import itertools
import json
import os
import struct
import zipfile
import zlib
from typing import IO

from launchpad.checkpoints.formats.pickle_literals import PickleLiteral, iterate_literals

# For larger pickles and JSON files, only the last bytes are checked.
MAX_PARSED_BYTES = 2 * 1024**2
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # the format's own limit
_PICKLE_HEAD_BYTES = 64
_BUILD_AND_STOP_OPCODES = b"b."
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ELEMENT_BYTES = {
    **dict.fromkeys(("ComplexDouble",), 16),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    **dict.fromkeys(("Float", "Int", "QInt32"), 4),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
}
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pyth", ".chkpt", ".npz")
# The only records that torch writes when pickling raises an exception.
_ZIP_TRAILER_RECORDS = ("/version", "/byteorder", "/.data/serialization_id")
_STEP_KEYS = ("global_step", "step", "iteration", "iter")
# The exceptions that the standard library's parsers raise on corrupt input.
_PARSE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError),
    *(MemoryError, OverflowError, struct.error, zipfile.BadZipFile, zlib.error),
)


class CorruptCheckpointError(Exception):
    """The message is a predicate of the checkpoint's path, such as "is empty"."""


class UnknownFormatError(CorruptCheckpointError):
    """A file with a torch suffix is corrupt, or has a script-specific format."""


def check_file(path: str) -> None:
    """Raise CorruptCheckpointError if `path` is invalid. A non-empty unknown format passes."""
    try:
        with open(path, "rb") as stream:
            _check_stream(stream, os.path.basename(path), os.fstat(stream.fileno()).st_size)
    except FileNotFoundError:
        raise CorruptCheckpointError("is missing") from None
    except OSError as error:
        raise CorruptCheckpointError(f"cannot be read ({error.strerror or error})") from None
    except _PARSE_ERRORS:
        raise CorruptCheckpointError("is truncated or corrupt") from None


def find_corruption(path: str) -> str | None:
    """Return why an existing file of a known format is invalid, or None."""
    try:
        if os.path.isfile(path):
            check_file(path)
    except UnknownFormatError:
        return None
    except CorruptCheckpointError as error:
        return str(error)
    return None


def _check_stream(stream: IO[bytes], name: str, size: int) -> None:
    head = stream.read(32)
    stream.seek(0)
    if not size:
        raise CorruptCheckpointError("is empty")
    if name.endswith(".safetensors") or head[4:10] == b'\0\0\0\0{"':
        _check_safetensors(stream, size)
    elif name.endswith(".json"):
        _check_json(stream, size)
    elif b"PK\x03\x04".startswith(head[:4]) and (size >= 4 or "." in name):
        _check_zip(stream)
    elif _LEGACY_MAGIC in head:
        _check_legacy(stream, size)
    elif head[0] == 0x80 or name.endswith(".metadata"):
        _check_pickle(stream, size)
    elif name.endswith(_TORCH_SUFFIXES) and not _is_other_format(head):
        raise UnknownFormatError("is not in a torch file format")


def _is_other_format(head: bytes) -> bool:
    """Scripts also use torch's suffixes for compressed files, JSON and NumPy arrays."""
    return head.startswith(
        (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x93NUM", b"{")
    )


def _check_zip(stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        # A tensor may contain another zip, whose trailer can end a truncated file.
        if min((entry.header_offset for entry in archive.infolist()), default=1) != 0:
            raise ValueError
        if all(name.endswith(_ZIP_TRAILER_RECORDS) for name in archive.namelist()):
            raise ValueError


def _check_safetensors(stream: IO[bytes], size: int) -> None:
    (length,) = struct.unpack("<Q", stream.read(8))
    if length > min(size - 8, _MAX_SAFETENSORS_HEADER_BYTES):
        raise ValueError
    header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    if 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0) != size:
        raise ValueError


def _check_json(stream: IO[bytes], size: int) -> None:
    if size <= MAX_PARSED_BYTES:
        json.loads(stream.read())
        return
    stream.seek(-16, os.SEEK_END)
    if not stream.read().rstrip().endswith((b"}", b"]")):
        raise ValueError


def _check_pickle(stream: IO[bytes], size: int) -> None:
    if size <= MAX_PARSED_BYTES:
        for _ in iterate_literals(stream):
            pass
        return
    stream.seek(-1, os.SEEK_END)
    if stream.read() != b".":
        raise ValueError


def _check_legacy(stream: IO[bytes], size: int) -> None:
    """The legacy format is five pickles, then the length and bytes of each storage."""
    *_, saved, keys = (list(iterate_literals(stream)) for _ in range(5))
    element_bytes = {}
    for index, item in enumerate(saved):
        if item == "storage":
            fields = [field for field in saved[index + 1 : index + 6] if field != "global"]
            for kind, key in itertools.pairwise(fields):
                if isinstance(kind, str) and kind.endswith("Storage"):
                    name = kind.rpartition(" ")[2].removesuffix("Storage")
                    element_bytes[key] = _ELEMENT_BYTES.get(name, 1)
                    break
    for key in keys:
        (elements,) = struct.unpack("<Q", stream.read(8))
        if stream.seek(elements * element_bytes[key], os.SEEK_CUR) > size:
            raise ValueError


def read_state_summary(path: str) -> tuple[bool, int | None]:
    """Return whether a torch zip contains optimizer state, and its step.

    Used for files whose save no probe reported.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as record:
                pickled = record.read(MAX_PARSED_BYTES)
    except (OSError, StopIteration, *_PARSE_ERRORS):
        return False, None
    counters: dict[PickleLiteral, int] = {}
    with contextlib.suppress(*_PARSE_ERRORS):
        for key, value in itertools.pairwise(iterate_literals(io.BytesIO(pickled))):
            if key in _STEP_KEYS and isinstance(value, int):
                counters.setdefault(key, value)
    step = next((counters[key] for key in _STEP_KEYS if key in counters), None)
    return b"param_groups" in pickled, step


def is_pickled_state_dict(path: str) -> bool:
    """Return whether `path` is a plain pickle of `Module.state_dict()`, which is only weights.

    That is an OrderedDict with an attribute (`_metadata`), which the last opcode sets.
    """
    try:
        with open(path, "rb") as stream:
            head = stream.read(_PICKLE_HEAD_BYTES)
            stream.seek(-2, os.SEEK_END)
            ends_with_build = stream.read() == _BUILD_AND_STOP_OPCODES
        literals = iterate_literals(io.BytesIO(head))
        class_name = next(literals)
        if class_name == "collections":  # protocol 4 has the module and name as two strings
            class_name = f"collections {next(literals)}"
    except (OSError, StopIteration, *_PARSE_ERRORS):
        return False
    return ends_with_build and class_name == "collections OrderedDict"
