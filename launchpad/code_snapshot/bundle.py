"""Packs a directory for a Kubernetes job, whose pods have none of the user's files."""

import gzip
import io
import os
import tarfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from launchpad.code_snapshot.archive import add_file, add_symlink, compute_digest
from launchpad.code_snapshot.git import list_tracked_files
from launchpad.code_snapshot.walk import (
    Entry,
    IgnoreRules,
    collect_directories,
    is_environment,
    walk_directory,
)
from launchpad.errors import LaunchpadError
from launchpad.record.formatting import format_names
from launchpad.redaction.files import find_secret_in_file, is_credential_name
from launchpad.spec.load import is_config
from launchpad.units import format_size

IGNORE_FILE = ".launchpadignore"
MAX_FILES = 20_000
MAX_BYTES = 64 * 1024**2
MAX_PACKED_BYTES = 8 * 1024**2
MAX_IGNORED_FILE_BYTES = 1024**2
"""For a file that is hidden or ignored, and is sent only because git tracks it."""

_EXCLUDED_UNLESS_TRACKED = (".*", "__pycache__/", "*.pem")


@dataclass
class Bundle:
    packed: bytes = b""
    digests: dict[str, str] = field(default_factory=dict)  # of the files in the archive
    withheld: dict[str, str] = field(default_factory=dict)  # file name to reason
    sent_secrets: dict[str, str] = field(default_factory=dict)  # file name to reason

    def format_warnings(self) -> list[str]:
        templates = (
            (self.withheld, f"not sent: {{}}; to send a file, add !NAME to {IGNORE_FILE}"),
            (self.sent_secrets, "sent, and stored on the volume: {}"),
        )
        return [
            template.format(format_names([f"{name} ({files[name]})" for name in sorted(files)]))
            for files, template in templates
            if files
        ]


def pack_code(root: Path, *, is_private: bool = True) -> Bundle:
    """Pack `root`. Unless `is_private` is set, also omit source files that contain a secret."""
    bundle, packed = Bundle(), io.BytesIO()
    try:
        sizes = _measure_files(root, _BundleSelector(root, bundle, is_private))
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", mtime=0, compresslevel=6) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as archive,
        ):
            for name in sizes:
                bundle.digests[name] = compute_digest(_add_member(archive, root, name))
                if packed.tell() > MAX_PACKED_BYTES:
                    break
    except OSError as error:
        raise LaunchpadError(
            f"cannot send {error.filename or root}: {error.strerror or error}",
            fix=f"name a directory with --code, and list what to exclude in its {IGNORE_FILE}",
        ) from None
    bundle.packed = packed.getvalue()
    if len(bundle.packed) > MAX_PACKED_BYTES:
        raise _build_size_error(root, f"{format_size(MAX_PACKED_BYTES)} packed", sizes)
    return bundle


class _BundleSelector:
    def __init__(self, root: Path, bundle: Bundle, is_private: bool) -> None:
        self._root, self._bundle, self._is_private = root, bundle, is_private
        self._tracked = set(list_tracked_files(root))
        self._tracked_directories = collect_directories(self._tracked)
        self._defaults = IgnoreRules().add_lines(root, _EXCLUDED_UNLESS_TRACKED)
        self._user_rules = IgnoreRules().add_file(root, IGNORE_FILE)
        self._tracked_only_directories: set[Path] = set()

    def list_entries(self, directory: Path) -> list[Entry]:
        with os.scandir(directory) as entries:
            return list(entries)

    def _is_excluded_by_default(self, entry: Entry, rules: IgnoreRules, is_directory: bool) -> bool:
        return Path(entry).parent in self._tracked_only_directories or any(
            candidates.match(entry.path, is_directory) for candidates in (self._defaults, rules)
        )

    def should_enter(self, entry: Entry, rules: IgnoreRules) -> bool:
        path, is_user_excluded = Path(entry), self._user_rules.match(entry.path, True)
        if is_user_excluded or is_environment(path):
            return False
        if is_user_excluded is False or not self._is_excluded_by_default(entry, rules, True):
            return True
        self._tracked_only_directories.add(path)
        return path in self._tracked_directories

    def should_include(self, entry: Entry, rules: IgnoreRules) -> bool:
        path, is_user_excluded = Path(entry), self._user_rules.match(entry.path, False)
        if is_user_excluded or not (entry.is_symlink() or entry.is_file()):
            return False
        name = str(path.relative_to(self._root))
        if is_config(path):  # its options are already in the job's command line
            if secret := find_secret_in_file(path):
                self._bundle.withheld[name] = secret.reason
            return False
        if is_user_excluded is False:
            return True
        if self._is_excluded_by_default(entry, rules, False):
            if path not in self._tracked:
                is_credential = is_credential_name(path) or path.suffix == ".pem"
                if is_credential and not rules.match(entry.path, False):
                    self._bundle.withheld[name] = "has the name of a credential file"
                return False
            if (size_bytes := entry.stat(follow_symlinks=False).st_size) > MAX_IGNORED_FILE_BYTES:
                self._bundle.withheld[name] = f"has {format_size(size_bytes)}, and is ignored"
                return False
        secret = None if entry.is_symlink() else find_secret_in_file(path)
        if secret is None:
            return True
        is_sent = self._is_private and not secret.is_credential_file
        (self._bundle.sent_secrets if is_sent else self._bundle.withheld)[name] = secret.reason
        return is_sent

    def handle_invalid_rules(self, error: LaunchpadError) -> None:
        raise error


def _measure_files(root: Path, selector: _BundleSelector) -> dict[str, int]:
    sizes: dict[str, int] = {}
    total_bytes = 0
    for entry in walk_directory(root, selector):
        size_bytes = entry.stat(follow_symlinks=False).st_size
        sizes[os.path.relpath(entry, root)] = size_bytes
        total_bytes += size_bytes
        if len(sizes) > MAX_FILES or total_bytes > MAX_BYTES:
            raise _build_size_error(root, f"{MAX_FILES} files or {format_size(MAX_BYTES)}", sizes)
    return sizes


def _add_member(archive: tarfile.TarFile, root: Path, name: str) -> bytes:
    """Return the file's content, or the link's target."""
    path = root / name
    if not path.is_symlink():
        content = path.read_bytes()
        add_file(archive, name, content, bool(path.stat().st_mode & 0o100))
        return content
    target = os.readlink(path)
    if Path(target).is_relative_to(root):
        target = os.path.relpath(target, path.parent)
    add_symlink(archive, name, target)
    return os.fsencode(target)


def _build_size_error(root: Path, limit: str, sizes: dict[str, int]) -> LaunchpadError:
    top_level_sizes: Counter[str] = Counter()
    for name, size_bytes in sizes.items():
        top_level_sizes[name.partition("/")[0]] += size_bytes
    largest = ", ".join(f"{n} ({format_size(size)})" for n, size in top_level_sizes.most_common(3))
    return LaunchpadError(
        f"{root} is over the limit of {limit} for code that is sent; most is in {largest}",
        fix=f"list what is not code in {IGNORE_FILE}, and keep data on a volume",
    )
