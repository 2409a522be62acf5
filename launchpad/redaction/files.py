"""Detects whether a file holds a secret, from its name and its content."""

import re
from itertools import chain
from pathlib import Path, PurePath
from typing import NamedTuple

from launchpad.redaction.detector import find_named_secrets
from launchpad.redaction.formats import CREDENTIAL_RULES, find_formatted_secrets
from launchpad.redaction.values import looks_random

MAX_SCANNED_BYTES = 256 * 1024

_CREDENTIAL_PATH = re.compile(
    r"(?:^|/)(?:[^/]*\.(?:env|key|p12|pfx|jks|keystore|ppk|kubeconfig)|\.env\.[^/]*|\.envrc"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)[^/.]*|[._]netrc|\.pgpass|\.git-credentials|\.pypirc|\.s3cfg"
    r"|\.boto|\.htpasswd|\.vault-token|kubeconfig|kaggle\.json|rclone\.conf|clearml\.conf"
    r"|(?:credentials|client_secrets?)[^/]*\.json|\.?secrets?\.(?:json|ya?ml|toml|ini|txt)"
    r"|\.aws/credentials|\.kube/config|\.docker/config\.json|\.?huggingface/(?:stored_)?tokens?)$"
)
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_SOURCE_SUFFIXES = frozenset({".py", ".pyi", ".ipynb", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu"})
_SUGGESTIVE_STEM = re.compile(r"^\.|(?:secrets?|credentials?|creds|passwords?|token|keys?|auth)$")


class SecretFile(NamedTuple):
    reason: str
    """Completes a sentence that begins with the file's name."""
    is_credential_file: bool
    """False for source or configuration that a job may need, and that has a secret in it."""


def is_credential_name(path: PurePath) -> bool:
    """Classify by the name alone, without reading the file."""
    lowered = path.as_posix().lower()
    return not lowered.endswith(_TEMPLATE_SUFFIXES) and bool(_CREDENTIAL_PATH.search(lowered))


def find_secret_in_file(path: Path, content: bytes | None = None) -> SecretFile | None:
    """Scans at most MAX_SCANNED_BYTES. A binary or unreadable file is classified by its name."""
    if is_credential_name(path):
        return SecretFile("has the name of a credential file", True)
    content = _read_prefix(path) if content is None else content[:MAX_SCANNED_BYTES]
    text = "" if b"\0" in content else content.decode("utf-8-sig", errors="replace")
    is_source = path.suffix.lower() in _SOURCE_SUFFIXES
    has_suggestive_name = not is_source and bool(_SUGGESTIVE_STEM.search(path.stem.lower()))
    if has_suggestive_name and len(text.split()) == 1 and _is_bare_key(text.strip()):
        return SecretFile("holds only a key", True)
    named_spans = (
        (start, end)
        for start, end in find_named_secrets(text, include_ambiguous=has_suggestive_name)
        if path.suffix != ".py" or text[start - 1] in "\"'"  # there, only a literal is a value
    )
    for start, end in chain(find_formatted_secrets(text, CREDENTIAL_RULES), named_spans):
        secret = text[start:end]
        if not looks_random(secret):  # an example or a default, such as "your-api-key"
            continue
        if secret.startswith("-----BEGIN"):
            return SecretFile("holds a private key", not is_source)
        line_number = text.count("\n", 0, start) + 1
        is_credential_file = has_suggestive_name or text.strip() == secret
        return SecretFile(f"holds a secret on line {line_number}", is_credential_file)
    return None


def _is_bare_key(text: str) -> bool:
    return bool(re.fullmatch(r"[\w+/-]+=*", text)) and looks_random(text)


def _read_prefix(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a FIFO would block
            return b""
        with path.open("rb") as file:
            return file.read(MAX_SCANNED_BYTES)
    except OSError:
        return b""
