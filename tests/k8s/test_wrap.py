"""A submitted shell script that calls torchrun, with the node settings that launchpad provides."""

import pytest
from harness import blame

pytestmark = [pytest.mark.k8s, pytest.mark.timeout(600)]


def test_wrapped_command_recovers_from_a_kill_and_an_eviction(client, namespace, reference_weights):
    client.workspace.write("launch.sh", "torchrun job.py")
    job = client.submit("--nodes=2", "--", "bash", "launch.sh")
    job.train_to(7, attempt=0)
    job.write_file("fault", "kill")
    job.train_to(7, attempt=1)
    job.train_to(12, attempt=1)
    namespace.evict(namespace.get_running_pod(1))
    job.train_to(12, attempt=2)
    job.write_file("allowed", 60)
    job.wait_for_end()
    assert blame(job.get_report()) == [("killed", [1]), ("preempted", [1]), (None, [])]
    assert job.read_weights() == reference_weights
