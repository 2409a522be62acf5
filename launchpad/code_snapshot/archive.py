"""Writes tar archives with no owners or times, so that the same code gives the same bytes."""

import hashlib
import io
import tarfile


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def add_file(archive: tarfile.TarFile, name: str, content: bytes, is_executable: bool) -> int:
    """Return the offset of `content` in the uncompressed archive."""
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755 if is_executable else 0o644
    archive.addfile(member, io.BytesIO(content))
    padding = -len(content) % tarfile.BLOCKSIZE
    return archive.offset - padding - len(content)


def add_symlink(archive: tarfile.TarFile, name: str, target: str) -> None:
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE, target
    archive.addfile(member)
