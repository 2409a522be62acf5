"""Snapshots of a directory tree, with model files compared by value and without torch."""

import collections
import contextlib
import functools
import hashlib
import io
import os
import pickle
import stat
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

# launchpad's default run directory, and what the test itself puts in the tree.
_IGNORED_NAMES = {".launchpad", "__pycache__", "train.py", "tracepoints.py"}
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_FLOAT_BYTE_COUNT = 4


@dataclass(frozen=True)
class Entry:
    kind: str  # directory, symlink, model or file; a corrupt model is a file
    content: str = ""  # the target of a symlink, or a digest of the value
    mode: int = 0
    hard_links: tuple[str, ...] = ()  # the other paths in the tree with the same inode
    byte_digest: str = field(default="", compare=False)

    def __str__(self):
        links = f", hard link of {', '.join(self.hard_links)}" if self.hard_links else ""
        return f"{self.kind} {self.content} (mode {self.mode:o}{links})"


class _ModelUnpickler(pickle.Unpickler):
    """Loads tensors as plain lists, and imports nothing."""

    def __init__(self, file):
        super().__init__(file)
        self.storages = collections.defaultdict(bytearray)

    def find_class(self, module, name):
        if name == "OrderedDict":
            return collections.OrderedDict
        if name == "_load_from_bytes":
            return _decode_model
        return lambda *arguments: [name, *arguments]

    def persistent_load(self, storage_id):
        return self.storages[storage_id[2]]


def _decode_model(data):
    """Decode torch's zip format, its legacy format, or a plain pickle."""
    file = io.BytesIO(data)
    if data.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            members = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
        unpickler = _ModelUnpickler(io.BytesIO(members["data.pkl"]))
        value = unpickler.load()
        for key, storage in unpickler.storages.items():
            storage += members[f"data/{key}"]
        return value
    value = _ModelUnpickler(file).load()
    if value != _LEGACY_MAGIC_NUMBER:
        return value
    for _header in ("protocol version", "system information"):
        _ModelUnpickler(file).load()
    unpickler = _ModelUnpickler(file)
    value = unpickler.load()
    for key in _ModelUnpickler(file).load():
        byte_count = int.from_bytes(file.read(8), "little") * _FLOAT_BYTE_COUNT
        unpickler.storages[key] += file.read(byte_count)
        if len(unpickler.storages[key]) != byte_count or not byte_count:
            raise EOFError(f"storage {key} is truncated")
    return value


def _canonicalize(value):
    if isinstance(value, dict):
        items = ((str(key), _canonicalize(item)) for key, item in value.items())
        return sorted(item for item in items if item[0] != "tracepoint")
    return [_canonicalize(item) for item in value] if isinstance(value, list | tuple) else value


def _compute_digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


@functools.lru_cache(maxsize=4096)
def classify_content(data):
    """Return the kind of a file, a digest of its value, and a digest of its reproducible bytes."""
    with contextlib.suppress(Exception):  # any error means that `data` is not a valid model
        if data.startswith((b"PK", b"\x80")):
            digest = _compute_digest(repr(_canonicalize(_decode_model(data))).encode())
            # Only the zip format is reproducible: the others name storages by memory address.
            return "model", digest, _compute_digest(data) if data.startswith(b"PK") else digest
    return "file", f"{_compute_digest(data)} of {len(data)} bytes", _compute_digest(data)


def snapshot_tree(root):
    """Map each path below `root` to its Entry. A file that disappears meanwhile is omitted."""
    stats = {}
    for parent, directory_names, file_names in os.walk(root):
        directory_names[:] = set(directory_names) - _IGNORED_NAMES
        for name in (*directory_names, *set(file_names) - _IGNORED_NAMES):
            with contextlib.suppress(FileNotFoundError):
                path = Path(parent, name)
                stats[str(path.relative_to(root))] = path.lstat()
    entries = {}
    for name, status in sorted(stats.items()):
        path, mode = root / name, stat.S_IMODE(status.st_mode)
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISLNK(status.st_mode):
                entries[name] = Entry("symlink", os.readlink(path))
            elif stat.S_ISDIR(status.st_mode):
                entries[name] = Entry("directory", mode=mode)
            else:
                kind, content, byte_digest = classify_content(path.read_bytes())
                links = [key for key in stats if key != name and stats[key].st_ino == status.st_ino]
                entries[name] = Entry(kind, content, mode, tuple(sorted(links)), byte_digest)
    return entries


def diff_trees(expected, actual):
    """Return one message for each path whose entries differ."""
    return [
        f"{path}: expected {expected.get(path, 'no entry')}, got {actual.get(path, 'no entry')}"
        for path in sorted(expected.keys() | actual.keys())
        if expected.get(path) != actual.get(path)
    ]
