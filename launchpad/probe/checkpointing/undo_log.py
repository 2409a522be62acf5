"""Records an in-place write to a data file, so that the launcher can undo it after a kill.

Data files are not in the save journal. A record is a symlink to the file, with a copy of the file's
previous contents beside it.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from .atomic import copy_file

DIRECTORY_NAME = "unfinished"
RECORD_SUFFIX, BACKUP_SUFFIX = ".target", ".backup"
MAX_BACKUP_BYTES = 256 * 1024**2
_MIN_FREE_MULTIPLE = 10


def add_record(store: str, record_id: str, path: str) -> str:
    """Return the record's path, without a suffix. It may not exist if `store` is unwritable."""
    record = os.path.join(store, DIRECTORY_NAME, record_id)
    with contextlib.suppress(OSError):
        os.makedirs(store, 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(record), exist_ok=True)
        os.symlink(path, record + RECORD_SUFFIX)
        max_bytes = min(MAX_BACKUP_BYTES, shutil.disk_usage(store).free // _MIN_FREE_MULTIPLE)
        if 0 < os.path.getsize(path) <= max_bytes:
            copy_file(path, record + BACKUP_SUFFIX)
    return record


def remove_record(record: str) -> None:
    for suffix in (RECORD_SUFFIX, BACKUP_SUFFIX):
        with contextlib.suppress(OSError):
            os.unlink(record + suffix)
