"""Derives the RPC key from a secret that all nodes of a job share."""

import hmac
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launchpad.errors import LaunchpadError

SECRET_VARIABLE = "LAUNCHPAD_SECRET"
_MIN_SECRET_BYTES = 16
_MAX_SECRET_BYTES = 4096
SHARE_SECRET_HINT = (
    f"give every node the same ~/.config/launchpad/secret, or the same {SECRET_VARIABLE}"
)


def derive_rpc_key(env: Mapping[str, str], job_key: str) -> bytes:
    secret = os.fsencode(env.get(SECRET_VARIABLE, "")) or _read_secret_file(env)
    if len(secret.strip()) < _MIN_SECRET_BYTES:
        raise LaunchpadError(
            f"the RPC secret is shorter than {_MIN_SECRET_BYTES} characters",
            fix="make one with `openssl rand -hex 32`",
        )
    return hmac.digest(secret.strip(), job_key.encode(errors="replace"), "sha256")


def _read_secret_file(env: Mapping[str, str]) -> bytes:
    explicit_path = env.get("LAUNCHPAD_SECRET_FILE")
    config_directory = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(explicit_path or Path(config_directory, "launchpad", "secret"))
    try:
        if not explicit_path and not path.exists():
            create_secret_file(path)
        with path.open("rb") as file:
            return file.read(_MAX_SECRET_BYTES)
    except OSError as error:
        raise LaunchpadError(
            f"cannot read the RPC secret file {path}: {error.strerror}",
            fix=SHARE_SECRET_HINT,
        ) from None


def create_secret_file(path: Path) -> None:
    """Create the file atomically, because nodes on a shared file system may race to create it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        print(os.urandom(32).hex(), file=temporary_file, flush=True)
        with suppress(FileExistsError):
            os.link(temporary_file.name, path)
