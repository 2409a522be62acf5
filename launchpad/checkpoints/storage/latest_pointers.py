"""Updates the symlinks and text files that name the latest checkpoint after it is quarantined."""

import os
from collections.abc import Callable
from pathlib import Path

from launchpad.probe.checkpointing import names

_MAX_POINTER_BYTES = 4096


def retarget_pointers(
    old_path: str, new_path: str, quarantine_path: Callable[[str, str], bool]
) -> None:
    """Redirect pointers from `old_path` to `new_path`, quarantining each old pointer.

    Raises OSError.
    """
    directory = Path(os.path.commonpath([old_path, new_path]))
    if str(directory) in (old_path, new_path):
        return
    old_name, new_name = (
        Path(path).relative_to(directory).parts[0] for path in (old_path, new_path)
    )
    if names.get_path_pattern(old_name) != names.get_path_pattern(new_name):
        return
    reason = f"pointed to {old_name}"
    for pointer in list(directory.iterdir()):
        if pointer.is_symlink():
            components = pointer.readlink().parts
            if (
                old_name in components
                and not pointer.exists()
                and quarantine_path(str(pointer), reason)
            ):
                pointer.symlink_to(Path(*(new_name if p == old_name else p for p in components)))
        elif _may_be_pointer(pointer):
            text = _retarget_text(pointer.read_bytes(), old_name, new_name)
            if text and quarantine_path(str(pointer), reason):
                pointer.write_bytes(text)


def _may_be_pointer(path: Path) -> bool:
    has_pointer_name = path.name.lower().startswith(("latest", "last")) and names.is_metadata_file(
        str(path)
    )
    return has_pointer_name and path.is_file() and path.stat().st_size <= _MAX_POINTER_BYTES


def _retarget_text(text: bytes, old_name: str, new_name: str) -> bytes | None:
    value = text.strip()
    # Megatron's tracker format.
    if value.isdigit() and names.extract_numbers(old_name) == [int(value)]:
        return text.replace(value, b"%d" % names.extract_numbers(new_name)[0])
    components = value.split(b"/")
    old, new = os.fsencode(old_name), os.fsencode(new_name)
    if old not in components:
        return None
    return text.replace(
        value, b"/".join(new if component == old else component for component in components)
    )
