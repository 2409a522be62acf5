from pathlib import Path

import pytest
from harness import Workspace
from views.simulated import Simulation


@pytest.fixture(scope="session")
def recovered_run(tmp_path_factory):
    """A real run with a crash and a hang, once it has succeeded."""
    workspace = Workspace(tmp_path_factory.mktemp("recovered"))
    script = Path(__file__).with_name("scripts") / "timestamped.py"
    workspace.write("train.py", script.read_text())
    options = ("--nproc-per-node=2", "--hang-timeout=8", "--no-standby")
    secret = ("--hf-token", "0pen5esame-0pen5esame")
    try:
        run = workspace.launch(
            *options, "train.py", *secret, env={"JOB_API_KEY": "k3y-0f-the-j0b-al0ne"}
        )
        run.finish()
        yield run
    finally:
        workspace.close()


@pytest.fixture(scope="session")
def large_run(tmp_path_factory):
    """A simulated run of 1,000 ranks in its hundredth attempt, stalled."""
    path = tmp_path_factory.mktemp("large") / "large"
    writer = Simulation(path, days=5, attempts=100, ranks=1000).write(with_logs=False)
    yield path
    writer.close()
