import os
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def wrap(workspace):
    """`wrap(SHELL_SCRIPT, *OPTIONS)`, with the test scripts in the working directory."""
    shutil.copytree(Path(__file__).with_name("scripts"), workspace.path, dirs_exist_ok=True)
    workspace.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    workspace.env |= {"OMP_NUM_THREADS": "1", "PET_STANDALONE": "1", "PET_NPROC_PER_NODE": "2"}

    def wrap(script, *options, **kwargs):
        workspace.write("launch.sh", script)
        return workspace.start("wrap", *options, "--", "bash", "launch.sh", **kwargs)

    return wrap
