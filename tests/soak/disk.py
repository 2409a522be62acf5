"""A small file system that can be filled."""

import contextlib
import os
import shutil
import subprocess

from harness import require


class Disk:
    def __init__(self, path):
        self.path, self._filler_file = path, path / "ballast"

    @classmethod
    @contextlib.contextmanager
    def mounted(cls, path):
        require(os.geteuid() == 0, "root, to mount a tmpfs")
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "soak", path], check=True)
        try:
            yield cls(path)
        finally:
            copy = shutil.copytree(path, f"{path}.left", ignore=shutil.ignore_patterns("ballast"))
            subprocess.run(["umount", "--lazy", path], check=True)
            os.replace(copy, path)

    @property
    def is_filled(self):
        return self._filler_file.exists()

    def fill(self):
        with self._filler_file.open("ab") as filler:
            while free := shutil.disk_usage(self.path).free:
                with contextlib.suppress(OSError):  # the job has used some of the space since
                    os.posix_fallocate(filler.fileno(), self._filler_file.stat().st_size, free)

    def free(self):
        self._filler_file.unlink(missing_ok=True)
