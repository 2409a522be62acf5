"""A code snapshot: copies of a project's files, stored as one tar archive and one manifest.

One archive costs a shared file system two inodes, and no tool mistakes it for a second project.
"""

import json
import os
import tarfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launchpad.code_snapshot.archive import add_file, compute_digest
from launchpad.code_snapshot.project import find_named_files, find_project
from launchpad.code_snapshot.selection import SelectionLimits, is_copied, select_files
from launchpad.errors import LaunchpadError
from launchpad.probe.code_snapshot.protocol import Fingerprint, get_fingerprint
from launchpad.redaction.files import MAX_SCANNED_BYTES, find_secret_in_file
from launchpad.spec.job import JobSpec

# A POSIX tar archive. The probe would treat a read of a ".tar" file as a checkpoint load.
_ARCHIVE_SUFFIX = ".pax"
_SCAN_OVERLAP_BYTES = 16 * 1024
_OVERHEAD_BYTES = 1024  # for each file: its tar header, padding and row in the manifest


@dataclass(frozen=True)
class SourceFile:
    fingerprint: Fingerprint
    digest: str | None = None  # None for a file that is not stored
    offset: int | None = None  # in the archive
    size: int = 0
    is_secret: bool = False
    is_generated: bool = False
    content: bytes | None = field(default=None, repr=False)  # until it is in the archive

    @property
    def is_restorable(self) -> bool:
        return self.offset is not None or self.content is not None


@dataclass
class CodeSnapshot:
    project: str
    files: dict[str, SourceFile]  # by absolute path
    listings: dict[str, list[str]] = field(default_factory=dict)
    exceeded_limit: str | None = None
    created_ns: int = field(default_factory=time.time_ns)
    archive_path: Path | None = None

    @property
    def size_bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    def estimate_disk_bytes(self) -> int:
        return self.size_bytes + len(self.files) * _OVERHEAD_BYTES + tarfile.RECORDSIZE

    def get_name(self, path: str) -> str:
        """Return `path` as it is shown: relative to the project, if it is in it."""
        return path.removeprefix(self.project + os.sep)

    def read_content(self, path: str) -> bytes:
        file = self.files[path]
        if file.content is not None:
            return file.content
        assert self.archive_path is not None and file.offset is not None
        with self.archive_path.open("rb") as archive:
            return os.pread(archive.fileno(), file.size, file.offset)

    def summarize(self) -> dict[str, Any]:
        secret_paths = [path for path, file in self.files.items() if file.is_secret]
        return {
            "project": self.project,
            "archive": self.archive_path and str(self.archive_path),
            "file_count": sum(file.digest is not None for file in self.files.values()),
            "size_bytes": self.size_bytes,
            "withheld": sorted(map(self.get_name, secret_paths)),
            "exceeded_limit": self.exceeded_limit,
        }


def take_snapshot(spec: JobSpec, limits: SelectionLimits) -> CodeSnapshot:
    """Read the job's files into memory."""
    project, created_ns = find_project(spec), time.time_ns()
    selection = select_files(project, find_named_files(spec), limits)
    files = read_source_files(map(str, selection.files))
    return CodeSnapshot(
        str(project), files, selection.listings, selection.exceeded_limit, created_ns
    )


def read_source_files(paths: Iterable[str]) -> dict[str, SourceFile]:
    """Read all files before the slower secret scan, so that they are consistent in time."""
    files, contents = {}, []
    for path in paths:
        fingerprint = get_fingerprint(path)
        if fingerprint and not is_copied(path, fingerprint[0]):
            files[path] = SourceFile(fingerprint)
        elif fingerprint:
            with suppress(OSError):  # the job cannot read it either
                contents.append((path, fingerprint, Path(path).read_bytes()))
    return files | {row[0]: build_source_file(*row) for row in contents}


def build_source_file(path: str, fingerprint: Fingerprint, content: bytes) -> SourceFile:
    """If `content` holds a secret, it stays in memory, and not even its digest is stored."""
    is_secret = any(
        find_secret_in_file(Path(path), content[offset : offset + MAX_SCANNED_BYTES])
        for offset in range(0, len(content), MAX_SCANNED_BYTES - _SCAN_OVERLAP_BYTES)
    )
    digest = None if is_secret else compute_digest(content)
    return SourceFile(fingerprint, digest, None, len(content), is_secret, content=content)


def save_snapshot(snapshot: CodeSnapshot, manifest_path: Path) -> CodeSnapshot:
    """Return the snapshot without the contents that are now in the archive. Raises OSError."""
    archive_path, files = manifest_path.with_suffix(_ARCHIVE_SUFFIX), dict(snapshot.files)
    suffix = f".{os.urandom(4).hex()}.draft"  # another node may be writing too
    temporary_paths = [path.with_name(path.name + suffix) for path in (archive_path, manifest_path)]
    manifest_path.parent.mkdir(mode=0o700, exist_ok=True)
    try:
        with (
            open(temporary_paths[0], "wb", opener=_open_private) as output,
            tarfile.open(fileobj=output, mode="w") as archive,
        ):
            for path, file in files.items():
                if file.digest:
                    name, content = snapshot.get_name(path).lstrip("/"), snapshot.read_content(path)
                    offset = add_file(archive, name, content, os.access(path, os.X_OK))
                    files[path] = replace(file, offset=offset, content=None)
        rows = {
            path: [f.fingerprint, f.digest, f.offset, f.size, f.is_secret, f.is_generated]
            for path, f in files.items()
        }
        manifest = {
            "project": snapshot.project,
            "files": rows,
            "listings": snapshot.listings,
            "exceeded_limit": snapshot.exceeded_limit,
            "created_ns": snapshot.created_ns,
        }
        with open(temporary_paths[1], "w", opener=_open_private) as manifest_file:
            manifest_file.write(json.dumps(manifest))
        temporary_paths[0].replace(archive_path)
        temporary_paths[1].replace(manifest_path)
    finally:
        for temporary_path in temporary_paths:
            temporary_path.unlink(missing_ok=True)
    return replace(snapshot, files=files, archive_path=archive_path)


def load_snapshot(manifest_path: Path) -> CodeSnapshot | None:
    """Return None if `manifest_path` does not exist."""
    archive_path = manifest_path.with_suffix(_ARCHIVE_SUFFIX)
    try:
        manifest = json.loads(manifest_path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise _build_read_error(manifest_path, error) from None
    try:
        files = {path: SourceFile(*row) for path, row in manifest["files"].items()}
        end_offset = max((f.offset + f.size for f in files.values() if f.offset), default=0)
        if archive_path.stat().st_size < end_offset:
            raise ValueError("the archive is truncated")
        return CodeSnapshot(
            project=manifest["project"],
            files=files,
            listings=manifest["listings"],
            exceeded_limit=manifest["exceeded_limit"],
            created_ns=manifest["created_ns"],
            archive_path=archive_path,
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _build_read_error(manifest_path, error) from None


def load_files(manifest_path: Path) -> dict[str, SourceFile]:
    """Read into memory a snapshot that gets rewritten, and omit what an interruption corrupted."""
    files = {}
    with suppress(LaunchpadError, OSError):
        if snapshot := load_snapshot(manifest_path):
            for path, file in snapshot.files.items():
                content = snapshot.read_content(path) if file.is_restorable else None
                if content is None or compute_digest(content) == file.digest:
                    files[path] = replace(file, content=content, offset=None)
    return files


def _build_read_error(manifest_path: Path, error: Exception) -> LaunchpadError:
    return LaunchpadError(
        f"cannot read the code snapshot {manifest_path}: {error}",
        fix="`launchpad resume` takes a new snapshot of the current code",
    )


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
