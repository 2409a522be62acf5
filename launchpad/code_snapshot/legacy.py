"""Migrates the snapshot of a Slurm job that was submitted with a `snapshot.json`.

That format is a copy of the project under `code/`, with symbolic links to all other files. The
script's `__file__` was in the copy, so outputs and checkpoints beside the script are there too.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from launchpad.code_snapshot.snapshot import CodeSnapshot, read_source_files, save_snapshot
from launchpad.code_snapshot.store import SnapshotStore, read_generation
from launchpad.code_snapshot.walk import collect_directories
from launchpad.errors import LaunchpadError
from launchpad.record.run_directory import RunDirectory
from launchpad.spec.job import JobSpec
from launchpad.spec.renames import migrate_submission

_MANIFEST_NAME = "snapshot.json"


@dataclass(frozen=True)
class _Mirror:
    top: Path  # the original directory that `root` mirrors
    root: Path
    project: Path
    files: frozenset[Path]  # the originals of the copies

    def get_copy(self, path: Path) -> Path:
        return self.root / path.relative_to(self.top)

    def list_entries(self) -> Iterator[tuple[Path, Path]]:
        """Yield each entry that is not a copy, and its corresponding original path."""
        directories = collect_directories([*self.files, self.project / _MANIFEST_NAME])
        for directory in sorted(path for path in directories if path.is_relative_to(self.top)):
            with suppress(OSError):
                for entry in list(self.get_copy(directory).iterdir()):
                    original = directory / entry.name
                    is_copy = original in self.files or original in directories
                    if not is_copy and entry.name != "__pycache__":
                        yield entry, original


def _read_mirror(run_directory: RunDirectory) -> _Mirror | None:
    path = run_directory.path / _MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
        project = Path(manifest["project"])
        files = frozenset(project / name for name in manifest["files"])
        return _Mirror(Path(manifest["top"]), run_directory.path.resolve() / "code", project, files)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LaunchpadError(f"cannot read {path}: {error}", fix="submit the job again") from None


def load_snapshot(run_directory: RunDirectory) -> CodeSnapshot | None:
    mirror = _read_mirror(run_directory)
    if mirror is None:
        return None
    originals = {str(mirror.get_copy(path)): str(path) for path in mirror.files}
    # These fingerprints match no file, so contents are compared.
    files = {
        originals[copy]: replace(file, fingerprint=[file.size, 0, 0])
        for copy, file in read_source_files(originals).items()
    }
    return CodeSnapshot(str(mirror.project), files)


def prepare_job(run_directory: RunDirectory) -> list[str]:
    """Call this once as each Slurm job starts. Return messages for the user."""
    if not (run_directory.path / _MANIFEST_NAME).exists():
        return []
    remove_data_links(run_directory)
    _convert_snapshot(run_directory)
    return list(link_outputs(run_directory))


def _convert_snapshot(run_directory: RunDirectory) -> None:
    """Convert only for the original submission: a later one has its own snapshot."""
    submissions = [event for event in run_directory.read_events() if event["type"] == "submitted"]
    if not submissions or "code" in submissions[-1]:
        return
    spec = JobSpec.model_validate(migrate_submission(submissions[-1])["spec"])
    store = SnapshotStore(run_directory, spec, read_generation(run_directory).number)
    if not store.manifest_path.exists() and (snapshot := load_snapshot(run_directory)):
        try:
            store.create_directories()
            save_snapshot(snapshot, store.manifest_path)
        except OSError as error:
            raise LaunchpadError(
                f"cannot convert the code snapshot in {run_directory.path}: {error}",
                fix=f"free space there, and run `launchpad resume {run_directory.id}`",
            ) from None


def link_outputs(run_directory: RunDirectory) -> Iterator[str]:
    """Link each output from its path in the project, and yield a message for each conflict."""
    return _publish_outputs(run_directory, is_final=False)


def move_outputs(run_directory: RunDirectory) -> Iterator[str]:
    """Call this only after the run has succeeded: recorded checkpoints must keep their paths."""
    return _publish_outputs(run_directory, is_final=True)


def _publish_outputs(run_directory: RunDirectory, is_final: bool) -> Iterator[str]:
    mirror = _read_mirror(run_directory)
    for output, target in mirror.list_entries() if mirror else ():
        if output.is_symlink():
            continue
        try:
            is_linked = target.is_symlink() and target.readlink() == output
            is_outdated = target.is_file() and target.stat().st_mtime < output.stat().st_mtime
            if os.path.lexists(target) and not is_linked and not (is_final and is_outdated):
                yield f"the script wrote {output}, and {target} is another file"
            elif is_final:
                if is_linked:
                    target.unlink()
                shutil.move(output, target)
            elif not is_linked:
                target.symlink_to(output)
        except OSError as error:
            yield f"the script wrote {output}, which cannot be moved to {target}: {error}"


def remove_data_links(run_directory: RunDirectory) -> None:
    """Remove the links to project data, which `scp -r` of the run directory would follow."""
    mirror = _read_mirror(run_directory)
    for entry, original in mirror.list_entries() if mirror else ():
        with suppress(OSError):  # a link that the script made, such as best.pt, is an output
            if entry.is_symlink() and (entry.readlink() == original or original.is_symlink()):
                entry.unlink()
