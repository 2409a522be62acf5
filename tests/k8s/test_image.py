"""The installation of k8s/Dockerfile: a launcher without torch, and an older Python for the job."""

import os
from pathlib import Path

import pytest
from harness import blame, middle_python, require
from k8s.helpers import Namespace, get_cluster_directory

pytestmark = [pytest.mark.k8s, pytest.mark.timeout(600)]


@pytest.fixture
def image_root():
    require(
        get_cluster_directory() and middle_python(),
        "the cluster and the image that k8s/test creates",
    )
    return Path(os.environ["LAUNCHPAD_TEST_IMAGE"])


@pytest.fixture
def namespace(image_root):
    namespace = Namespace([image_root, Path(middle_python()).parent.parent])
    settings = namespace.build_settings()
    settings["env"] = [f"PATH={image_root}/usr/local/bin:{image_root}/base/bin:/usr/bin"]
    namespace.build_settings = lambda: settings
    yield namespace
    print(namespace.describe())
    namespace.close()


@pytest.mark.parametrize(
    "command",
    [["job.py"], ["--", "sh", "-c", "PYTHONPATH=. python -m torch.distributed.run job.py"]],
    ids=["run", "wrap-with-overwritten-pythonpath"],
)
def test_pods_recover_from_a_kill_with_the_images_python(
    client, image_root, reference_weights, command
):
    assert not [*image_root.glob("opt/launchpad/*/lib/*/site-packages/torch")]
    job = client.submit("--nodes=2", *command)
    job.train_to(7, attempt=0)
    job.write_file("fault", "kill")
    job.train_to(7, attempt=1)
    job.write_file("allowed", 60)
    job.wait_for_end()
    assert blame(job.get_report()) == [("killed", [1]), (None, [])]
    assert job.read_weights() == reference_weights
    assert "torch 2.13" in client.cli("logs", job.id, check=True).stdout
