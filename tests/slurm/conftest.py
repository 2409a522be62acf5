import pytest
from harness import plain_torchrun
from slurm.helpers import STAGED_SCRIPT, SlurmCluster


@pytest.fixture
def slurm(workspace):
    with SlurmCluster(workspace).start() as slurm:
        yield slurm
    for file in (*slurm.path.glob("slurm-*.out"), *slurm.path.glob(".launchpad/*/slurm.out")):
        print(f"--- {file}\n{file.read_text(errors='replace')[-12000:]}")


@pytest.fixture(scope="session")
def reference_weights(tmp_path_factory):
    """The final weights of two ranks under plain torchrun."""
    directory = tmp_path_factory.mktemp("reference_weights")
    plain_torchrun(STAGED_SCRIPT, cwd=directory)
    return (directory / "weights.pt").read_text()
