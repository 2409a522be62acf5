import sys

import pytest
from harness import old_python


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory below the home directory."""
    directory = tmp_path / "home" / "project"
    directory.mkdir(parents=True)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("HOME", str(directory.parent))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return directory


@pytest.fixture(params=["new", "old"])
def python(request):
    return sys.executable if request.param == "new" else old_python()
