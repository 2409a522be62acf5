"""Classifies files by their path names, and computes fingerprints of file versions.

The launcher also uses this module, so that both sides classify a path identically.
"""

from __future__ import annotations

import functools
import os
import re
import zlib
from typing import Iterable

STAGING_PREFIX = ".launchpad-saving-"
TENSOR_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors", ".distcp", ".metadata"),
    *(".pkl", ".pickle", ".npz", ".pyth", ".chkpt"),
)
_TAIL_BYTES = 64 * 1024
NUMBER_PATTERN = r"\d+(?:\.\d+)?(?:e-\d+)?"


def get_path_pattern(path: str) -> str:
    """Replace each number by `#`: `step_10/rank0.pt` and `step_20/rank1.pt` share a pattern."""
    return re.sub(NUMBER_PATTERN, "#", path)


def extract_numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _get_lowercase_name(path: str) -> str:
    return os.path.basename(path).lower()


@functools.lru_cache(maxsize=4096)
def is_best(path: str) -> bool:
    directory_name = _get_lowercase_name(os.path.dirname(path))
    return bool(
        re.search("best", _get_lowercase_name(path))
        or re.fullmatch(
            r"((model|checkpoint|ckpt)[-_])?best([-_](model|checkpoint|ckpt))?", directory_name
        )
    )


@functools.lru_cache(maxsize=4096)
def is_temporary(path: str) -> bool:
    """Return whether `path` is a name under which a script saves before it renames the file."""
    suffix = r"[._-](tmp|temp|part|partial|incomplete)\d*(\.\w+)?$"
    return bool(re.search(rf"^\.?(tmp|temp[._-])|{suffix}", _get_lowercase_name(path)))


def is_named_for_rank(path: str, rank: int) -> bool:
    rank_pattern = rf"[-_=]?0*{rank}(?!\d)"
    return bool(
        re.search(
            rf"(rank|shard|worker|(?<![a-z])(r|tp|pp|mp|dp)){rank_pattern}",
            _get_lowercase_name(path),
        )
        or re.match(
            rf"(mp_)?(rank|shard){rank_pattern}", _get_lowercase_name(os.path.dirname(path))
        )
    )


def has_checkpoint_name(path: str) -> bool:
    name = _get_lowercase_name(path)
    if re.search(r"mem(ory)?[-_]|hidden", name):  # memory_snapshot.pickle, last_hidden_state.pt
        return False
    return bool(re.search(r"ckpt|ch(ec)?k_?p(oin)?t|snapshot|resume|^last(?![a-z])|latest", name))


def may_be_model(path: str) -> bool:
    """Return whether the name suggests a model, for a file or directory of unknown contents."""
    has_label = re.search(
        r"model|weight|state|optim|best|step|epoch|iter", _get_lowercase_name(path)
    )
    return has_checkpoint_name(path) or (bool(has_label) and not has_data_name(path))


def has_data_name(path: str) -> bool:
    pattern = (
        r"cache|dataset|feature|embeddings|predictions|preds|logits|samples|tokens|grads|activ"
    )
    return bool(re.search(pattern, _get_lowercase_name(path))) and not has_checkpoint_name(path)


def is_auxiliary_state(path: str) -> bool:
    """Return whether the name suggests training state other than weights and optimizer state."""
    return bool(
        re.search(r"rng|random|sched|scaler|sampler|loader|state|meta", _get_lowercase_name(path))
    )


def is_metadata_file(path: str) -> bool:
    """Return whether the name suggests a text file with the latest checkpoint or the progress."""
    stem, suffix = os.path.splitext(_get_lowercase_name(path))
    pattern = r"latest|last|meta|state|step|epoch|iter|tracker|ckpt|checkpoint"
    return (
        suffix in ("", ".json", ".txt", ".yaml", ".yml")
        and bool(re.search(pattern, stem))
        and not re.search(r"log|metric|result|eval|loss|pred|sample|history", stem)
    )


def get_fingerprint(path: str) -> str | None:
    """Return the size plus a digest for a zip, or else the mtime. Return None for a non-file.

    A zip's central directory lists the CRC of each record, so copies of a torch file have the same
    fingerprint.
    """
    try:
        if not os.path.isfile(path):
            return None
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)  # NFS revalidates its cached attributes on open
            tail = os.pread(descriptor, _TAIL_BYTES, max(0, status.st_size - _TAIL_BYTES))
        finally:
            os.close(descriptor)
    except OSError:
        return None
    entry = tail.rfind(b"PK\x01\x02") if tail[-22:-18] == b"PK\x05\x06" else -1
    has_crcs = entry >= 0 and any(tail[entry + 16 : entry + 20])
    if has_crcs and not path.endswith(".distcp"):  # a shard is a concatenation of zips
        return f"{status.st_size}-z{zlib.crc32(tail):x}"
    return f"{status.st_size}-t{status.st_mtime_ns:x}"


def get_fingerprints(paths: Iterable[str]) -> dict[str, str]:
    """Return the fingerprint of each path that is a regular file."""
    fingerprints = {path: get_fingerprint(path) for path in sorted(paths)}
    return {path: fingerprint for path, fingerprint in fingerprints.items() if fingerprint}


def list_files(path: str) -> list[str]:
    """Return the regular files below `path`, or `[path]` if it is a file."""
    if os.path.isfile(path):
        return [path]
    files = []
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(STAGING_PREFIX)]
        files += [os.path.join(directory, name) for name in names]
    return [file for file in files if os.path.isfile(file) and not os.path.islink(file)]


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")
