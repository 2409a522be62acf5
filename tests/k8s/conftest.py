import shutil

import pytest
from harness import plain_torchrun, require
from k8s.helpers import SCRIPT, Client, Namespace, get_cluster_directory


@pytest.fixture
def namespace():
    require(get_cluster_directory(), "the cluster that k8s/test starts")
    namespace = Namespace()
    yield namespace
    print(namespace.describe())
    namespace.close()


@pytest.fixture
def client(workspace, namespace):
    return Client(workspace, namespace)


@pytest.fixture(scope="session")
def reference_weights(tmp_path_factory):
    """The final weights of scripts/job.py under plain torchrun."""
    directory = tmp_path_factory.mktemp("reference_weights")
    shutil.copy(SCRIPT, directory)
    (directory / "allowed").write_text("60")
    plain_torchrun("job.py", cwd=directory)
    return {(directory / "weights-0.txt").read_text()}
