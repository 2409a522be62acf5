"""Notifications from a job that was submitted to Kubernetes."""

import sys

import pytest
import yaml
from daily import inbox
from harness import wait_for

pytestmark = [pytest.mark.k8s, pytest.mark.timeout(600)]


def test_job_sends_notifications_before_and_after_resume(client, namespace):
    """The server is a second container, which shares the pod's loopback."""
    url, settings = f"json://127.0.0.1:8765/{inbox.SECRET}", namespace.build_settings()
    paths = [volume.split(":")[1] for volume in settings["volume"]]
    server = {
        "name": "inbox",
        "image": settings["image"],
        "restartPolicy": "Always",
        "command": [sys.executable, inbox.__file__, "8765", "/data/titles"],
        "volumeMounts": [{"name": f"volume-{n}", "mountPath": p} for n, p in enumerate(paths)],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    client.workspace.write("patch.yaml", yaml.safe_dump({"initContainers": [server]}))
    client.workspace.write("launchpad.yaml", yaml.safe_dump(settings | {"notify": url}))
    client.workspace.write(
        "job.py", "import os\nassert 'LAUNCHPAD_NOTIFY' not in os.environ\nopen('go')"
    )
    job = client.submit("--pod-patch=patch.yaml", "--no-standby", "job.py")
    assert inbox.SECRET not in str(job.wait_for_end())
    job.write_file("go", "")
    client.cli("resume", check=True)
    titles = namespace.data_directory / "titles"
    wait_for(lambda: "succeeded" in titles.read_text(), "the second message")
    assert titles.read_text() == "job.py failed: user-error on rank 0\njob.py succeeded\n"
    assert inbox.files_with_secret(namespace.data_directory) == []
    job.wait_for_end()
    assert "removed 1 record" in client.cli("clean", job.id, "--yes", check=True).stdout
