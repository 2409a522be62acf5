"""Unpacks the user's code into the work directory, without overwriting files that the job wrote."""

import hashlib
import io
import json
import os
import tarfile
from pathlib import Path


def unpack_code(packed: bytes, work_directory: Path, digest_file: Path) -> list[str]:
    """Unpack `packed`, and return the names that were skipped because the job modified them.

    `digest_file` lists the files that were unpacked before. With it, a resumed run gets the edited
    code, and an old checkpoint in the archive never replaces the job's newer one.
    """
    previous_digests: dict[str, list[str]] = (
        json.loads(digest_file.read_text()) if digest_file.exists() else {}
    )
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        entries = {entry.name: (entry, _read_member(archive, entry)) for entry in archive}
    new_digests = {
        name: hashlib.sha256(content).hexdigest() for name, (_, content) in entries.items()
    }
    # Record both versions until the end, in case this pod is killed while unpacking.
    _write_digests(
        digest_file,
        previous_digests | {n: [*previous_digests.get(n, []), new_digests[n]] for n in new_digests},
    )
    for name in previous_digests.keys() - new_digests.keys():
        if _compute_file_digest(work_directory / name) in previous_digests[name]:
            (work_directory / name).unlink()
    skipped_names = []
    for name, (entry, content) in entries.items():
        current_digest = _compute_file_digest(work_directory / name)
        if current_digest is None or current_digest in previous_digests.get(name, []):
            _write_member(work_directory / name, entry, content)
        elif current_digest != new_digests[name]:
            skipped_names.append(name)
    _write_digests(digest_file, {name: [digest] for name, digest in new_digests.items()})
    return skipped_names


def _read_member(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> bytes:
    file = None if entry.issym() else archive.extractfile(entry)
    return file.read() if file else os.fsencode(entry.linkname)


def _compute_file_digest(path: Path) -> str | None:
    if path.is_symlink():
        return hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()
    if not path.is_file():
        return "" if path.exists() else None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1024**2):
            digest.update(block)
    return digest.hexdigest()


def _write_member(path: Path, entry: tarfile.TarInfo, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = path.with_name(".launchpad-draft")
    temporary_file.unlink(missing_ok=True)
    if entry.issym():
        temporary_file.symlink_to(entry.linkname)
    else:
        temporary_file.write_bytes(content)
        temporary_file.chmod(entry.mode)
    temporary_file.replace(path)


def _write_digests(digest_file: Path, digests: dict[str, list[str]]) -> None:
    temporary_file = digest_file.with_suffix(".draft")
    temporary_file.write_text(json.dumps(digests))
    temporary_file.replace(digest_file)
