"""Which files count as secrets for a code archive."""

import json
import os

import pytest

from launchpad.redaction.files import find_secret_in_file

KEY = "Zq7x91Kd4m02Lp83Vw65"
PEM = "-----BEGIN {0}-----\n" + f"{KEY * 3}\n" * 3 + "-----END {0}-----\n"


def write_file(directory, name, content):
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


@pytest.mark.parametrize(
    ("name", "content", "is_credential_file"),
    [
        *((name, "", True) for name in (".env", ".env.local", "prod.env", ".netrc", "id_rsa")),
        *((name, "", True) for name in (".aws/credentials", "Kaggle.json", "secrets.yaml")),
        ("server.pem", PEM.format("RSA PRIVATE KEY"), True),
        (
            "gcp.json",
            json.dumps({"private_key": PEM.format("PRIVATE KEY")}),
            True,
        ),
        ("wandb_key.txt", f"\ufeff{KEY}\r\n", True),
        ("notes", f"hf_{KEY}{KEY}\n", True),
        (".npmrc", f"//registry.example/:_authToken={KEY}", True),
        ("config.yaml", f"lr: 1\nwandb:\n  api_key: {KEY}\n", False),
        ("train.py", f"login(token='{KEY}')", False),
    ],
)
def test_secret_file_is_found(tmp_path, name, content, is_credential_file):
    secret = find_secret_in_file(write_file(tmp_path, name, content))
    assert secret.is_credential_file is is_credential_file
    assert KEY not in secret.reason


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".env.example", "HF_TOKEN=your-token-goes-here"),
        ("id_rsa.pub", f"ssh-rsa {KEY}"),
        ("ca.pem", PEM.format("CERTIFICATE")),
        ("secrets.py", "token = args.token\npassword = ''\nsecret = Base64EncodedValue2048"),
        ("tokenizer.json", '{"unk_token": "<unk>", "vocab": {"token": 19205, "password": 9}}'),
        ("index.json", f'{{"key": "{KEY}"}}'),
        (".python-version", "3.15"),
        ("weights.bin", f"\0token={KEY}"),
    ],
)
def test_ordinary_file_is_not_a_secret(tmp_path, name, content):
    assert find_secret_in_file(write_file(tmp_path, name, content)) is None


def test_fifo_and_missing_file_are_classified_by_name(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert find_secret_in_file(tmp_path / "pipe") is None
    assert find_secret_in_file(tmp_path / "missing") is None
    assert find_secret_in_file(tmp_path / "missing", f"token: {KEY}".encode())
