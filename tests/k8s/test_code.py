"""Packing the user's code on the client, and unpacking it on the volume."""

import base64
import io
import os
import random
import tarfile

import pytest
import yaml
from code_snapshot.helpers import commit_all

from launchpad.code_snapshot import bundle
from launchpad.code_snapshot.bundle import pack_code
from launchpad.code_snapshot.submission import record_bundle
from launchpad.errors import LaunchpadError
from launchpad.record.lookup import create_run
from launchpad.schedulers.k8s.unpack import unpack_code

SECRET = "hf_" + "kQz7Rb2VnXw9LmPa4TyC8dHs3JfGe6UoNi"


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def transfer_code(tmp_path):
    packed = pack_code(tmp_path / "code").packed
    return unpack_code(packed, tmp_path / "work", tmp_path / "listing.json")


def test_credentials_and_ignored_files_are_excluded(tmp_path):
    excluded = [
        *(".env", ".ssh/config", "deploy.pem", "venv/pyvenv.cfg", "venv/a.py", "launchpad.yaml"),
        *("local.toml", "data/big.csv", "model/cache.bin", "notes/a.md", "__pycache__/a.pyc"),
    ]
    sent = ["train.py", "model/net.py", "cache.bin", ".project-root", "keep.toml"]
    write_files(tmp_path / "repo" / "code", dict.fromkeys([*excluded, *sent], "x"))
    rules = {
        ".git/HEAD": "",
        ".gitignore": "\ufeff*.toml\r\n\r\n!keep.toml\r\n!.*\r\n",
        "code/.gitignore": "data/",
        "code/model/.gitignore": "cache.bin",
        "code/.launchpadignore": "notes\n!.project-root\n",
    }
    write_files(tmp_path / "repo", rules)
    assert pack_code(tmp_path / "repo" / "code").digests.keys() == set(sent)


def test_contents_modes_and_symlinks_are_preserved(tmp_path):
    large = random.Random(0).randbytes(2_500_000)
    write_files(tmp_path / "code", {"a b/é.py": "1", "run.sh": "2", "table.bin": large})
    write_files(tmp_path, {"private": "secret"})
    (tmp_path / "code" / "run.sh").chmod(0o700)
    (tmp_path / "code" / "inside").symlink_to(tmp_path / "code" / "a b")
    (tmp_path / "code" / "outside").symlink_to(tmp_path / "private")
    os.mkfifo(tmp_path / "code" / "pipe")
    assert transfer_code(tmp_path) == []
    work = tmp_path / "work"
    assert (work / "table.bin").read_bytes() == large
    assert (work / "run.sh").stat().st_mode & 0o100
    assert (work / "inside" / "é.py").resolve() == work / "a b" / "é.py"
    assert (work / "outside").is_symlink()


def test_resume_applies_edits_and_keeps_files_that_the_job_wrote(tmp_path):
    code, work = tmp_path / "code", tmp_path / "work"
    write_files(code, {"train.py": "bug", "old.py": "", "last.pt": "trial", "log.txt": "trial"})
    transfer_code(tmp_path)
    write_files(work, {"last.pt": "step 900", "best.pt": "step 800", "log.txt": "loss"})
    write_files(code, {"train.py": "fixed", "best.pt": "trial"})
    (code / "old.py").unlink()
    (code / "log.txt").unlink()
    for _ in range(2):
        assert transfer_code(tmp_path) == ["best.pt", "last.pt"]
    assert {path.name: path.read_text() for path in work.iterdir()} == {
        "train.py": "fixed",
        "last.pt": "step 900",
        "best.pt": "step 800",
        "log.txt": "loss",
    }


def test_size_error_names_the_largest_directory(tmp_path, monkeypatch):
    write_files(tmp_path, {"train.py": "", "data/a.bin": random.Random(0).randbytes(300_000)})
    monkeypatch.setattr(bundle, "MAX_PACKED_BYTES", 100_000)
    with pytest.raises(LaunchpadError, match=r"packed.*most is in data \(293 KB\)"):
        pack_code(tmp_path)
    os.truncate(tmp_path / "data" / "a.bin", 10 * 1024**3)
    with pytest.raises(LaunchpadError, match=r"64 MB.*most is in data \(10 GB\)"):
        pack_code(tmp_path)


def test_render_includes_tracked_files_and_names_those_that_it_withholds(workspace):
    sent = {"train.py": "", ".project-root": "", ".config/a.yaml": "", "out/kept.txt": ""}
    sent["table.bin"] = random.Random(0).randbytes(2_500_000)
    withheld = {".env": "A=1", "hub.py": f"TOKEN = '{SECRET}'", ".large": "x" * 2 * 1024**2}
    write_files(workspace.path, sent | withheld)
    commit_all(workspace.path)
    write_files(workspace.path, {".gitignore": "out/", ".config/untracked": "", "out/last.pt": ""})
    result = workspace.cli("render", "--on=k8s", "train.py", "--image=x", "--volume=v:/data")
    parts = [
        base64.b64decode(part)
        for manifest in yaml.load_all(result.stdout, yaml.CSafeLoader)
        if manifest["kind"] == "Secret" and "-code-" in manifest["metadata"]["name"]
        for part in manifest["data"].values()
    ]
    assert [len(part) < 1024**2 for part in parts] == [True] * 3
    with tarfile.open(fileobj=io.BytesIO(b"".join(parts))) as archive:
        assert set(archive.getnames()) == set(sent)
    assert (
        "not sent: .env (has the name of a credential file), .large (has 2 MB, and is ignored), "
        "hub.py (holds a secret on line 1)"
    ) in result.stderr


def test_submit_sends_a_module_with_a_secret_and_warns(tmp_path):
    write_files(tmp_path, {"hub.py": f"TOKEN = '{SECRET}'"})
    packed = pack_code(tmp_path)
    assert list(packed.digests) == ["hub.py"]
    assert "hub.py (holds a secret on line 1)" in packed.format_warnings()[0]


def test_resubmission_records_the_commit_and_names_the_changed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    code, run_directory = tmp_path / "code", create_run(tmp_path / "runs")
    write_files(code, {"train.py": "old", "gone.py": "", "same.py": ""})
    commit = commit_all(code)
    first = record_bundle(pack_code(code), code, run_directory)
    assert (first.event["git_commit"], first.event["git_dirty"]) == (commit, False)
    write_files(code, {"train.py": "new", "new.txt": ""})
    (code / "gone.py").unlink()
    second = record_bundle(pack_code(code), code, run_directory)
    assert second.event["git_dirty"]
    assert second.messages[0].endswith("gone.py (deleted), train.py (modified), new.txt (added)")
