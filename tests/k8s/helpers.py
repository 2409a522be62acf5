"""A test namespace on the cluster of k8s/cluster, and a client that has only its kubeconfig."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import harness
import yaml
from harness import ROOT

IMAGE = "localhost/host:1"
KINDS = "jobs,pods,services,secrets,networkpolicies"
SCRIPT = Path(__file__).parent / "scripts" / "job.py"
PARTITIONED_NODE = "node3"  # tainted, and reserved for the network partition test
_JOB_POD_SELECTOR = {
    "matchExpressions": [{"key": "batch.kubernetes.io/job-name", "operator": "Exists"}]
}
_HOSTNAME_AFFINITY_TERMS = [
    {"labelSelector": _JOB_POD_SELECTOR, "topologyKey": "kubernetes.io/hostname"}
]
ONE_POD_PER_NODE = {
    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": _HOSTNAME_AFFINITY_TERMS}
}
SHORT_TOLERATION = {
    "key": "node.kubernetes.io/unreachable",
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 1,
}


def wait_for(condition, description):
    """Poll less often than the harness does, because most conditions start a process."""

    def poll_slowly():
        return condition() or time.sleep(0.4)

    return harness.wait_for(poll_slowly, description)


def get_cluster_directory():
    """Return None outside `k8s/cluster exec`, so that tests never touch another cluster."""
    directory = Path(os.environ.get("KUBECONFIG", "/")).parent
    return directory if (directory / ".k8s-cluster").exists() else None


def set_link_state(node, state):
    """Set the node's network link `up` or `down`."""
    cluster = ROOT / "k8s" / "cluster"
    subprocess.run([cluster, "exec", "ip", "link", "set", node, state], check=True)


def remove_cluster_variables(env):
    """Remove the KUBE* and proxy variables, which could send requests to another cluster."""
    return {
        name: value
        for name, value in env.items()
        if not name.lower().endswith("_proxy") and not name.startswith("KUBE")
    }


class Namespace:
    """Enforces the restricted profile. Pods run this Python, mounted from read-only claims."""

    def __init__(self, extra_directories=()):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.data_directory = get_cluster_directory() / "volumes" / self.name
        self.data_directory.mkdir(parents=True)
        os.chown(self.data_directory, 1000, 1000)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        paths = ("/usr", sys.prefix, sys.base_prefix, ROOT, *extra_directories)
        directories = {Path(path) for path in paths}
        root_directories = sorted(
            path for path in directories if not directories.intersection(path.parents)
        )
        self.software_mounts = {
            f"software-{index}": path for index, path in enumerate(root_directories)
        }
        claims = {"data": self.data_directory, **self.software_mounts}
        self.create(
            *(
                resource
                for name, path in claims.items()
                for resource in self.build_claim(name, path)
            )
        )
        self.kubectl("apply", "-f", ROOT / "k8s" / "rbac.yaml")
        self.kubectl("create", "serviceaccount", "person")
        user_option = f"--serviceaccount={self.name}:person"
        self.kubectl("create", "rolebinding", "person", "--role=launchpad-user", user_option)
        if PARTITIONED_NODE in self.kubectl("get", "nodes", "-o", "name"):
            self.kubectl(
                "taint", "node", PARTITIONED_NODE, "partition-test=yes:NoSchedule", "--overwrite"
            )
        wait_for(
            lambda: {claim["status"]["phase"] for claim in self.get("pvc")} == {"Bound"},
            "the claims to be bound",
        )

    def build_claim(self, name, path, mode="ReadWriteMany"):
        size, volume = {"storage": "1Gi"}, f"{self.name}-{name}"
        common = {"accessModes": [mode], "storageClassName": ""}
        owner = {"namespace": self.name, "name": name}
        source = {"capacity": size, "hostPath": {"path": str(path)}, "claimRef": owner}
        request = {"volumeName": volume, "resources": {"requests": size}}
        return [
            {
                "apiVersion": "v1",
                "kind": kind,
                "metadata": {"name": object_name},
                "spec": common | spec,
            }
            for kind, object_name, spec in (
                ("PersistentVolume", volume, source),
                ("PersistentVolumeClaim", name, request),
            )
        ]

    def kubectl(self, *args, input=None):
        result = subprocess.run(
            ["kubectl", f"--namespace={self.name}", *map(str, args)],
            env=remove_cluster_variables(os.environ),
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create(self, *resources):
        self.kubectl("create", "-f", "-", input=yaml.safe_dump_all(resources))

    def get(self, kinds, *args):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *args))["items"]

    def list_objects(self):
        return self.kubectl("get", KINDS, "-o", "name").split()

    def get_running_pod(self, index):
        selector = f"batch.kubernetes.io/job-completion-index={index}"
        [pod] = self.get("pods", "-l", selector, "--field-selector=status.phase=Running")
        return pod

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))

    def write_kubeconfig(self, path, account="person", token=None):
        config = yaml.safe_load((get_cluster_directory() / "kubeconfig").read_text())
        config["contexts"][0]["context"]["namespace"] = self.name
        config["users"][0]["user"] = {"token": token or self.kubectl("create", "token", account)}
        path.write_text(yaml.safe_dump(config))
        return str(path)

    def build_settings(self):
        """Return the content of a launchpad.yaml for this namespace."""
        return {
            "image": IMAGE,
            "volume": [
                "data:/data",
                *(f"{n}:{path}:ro" for n, path in self.software_mounts.items()),
            ],
            "env": [f"PATH={Path(sys.executable).parent}:/usr/bin"],
            "cpus": "0.1",
            "memory": "2G",
        }

    def describe(self):
        lines = [self.kubectl("get", "jobs,pods", "-o", "wide")]
        for log in sorted(self.data_directory.glob("launchpad/*/attempt-*/console-*.log")):
            lines.append(f"--- {log.relative_to(self.data_directory)}\n{log.read_text()[-3000:]}")
        return "\n".join(lines)

    def close(self):
        self.kubectl("delete", "jobs,pods", "--all", "--wait=false", "--grace-period=1")


class Client:
    def __init__(self, workspace, namespace):
        self.workspace, self.namespace, self.cli = workspace, namespace, workspace.cli
        config = namespace.write_kubeconfig(workspace.path / ".kubeconfig")
        workspace.env = remove_cluster_variables(workspace.env) | {"KUBECONFIG": config}
        workspace.write("launchpad.yaml", yaml.safe_dump(namespace.build_settings()))
        workspace.write("allowed", "0")
        shutil.copy(SCRIPT, workspace.path)

    def submit(self, *args, **options):
        result = self.cli("submit", "--on", "k8s", *args, check=True, **options)
        return SubmittedJob(self, result.stdout.strip())

    def submit_expecting_error(self, *args, **options):
        result = self.cli("submit", "--on", "k8s", *args, **options)
        assert result.returncode in (1, 2), result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        assert "fix: " in result.stderr
        return result.stderr


class SubmittedJob:
    """Controls scripts/job.py through files on the volume, which the client cannot access."""

    def __init__(self, client, run_id):
        self.client, self.id = client, run_id
        self.work_directory = client.namespace.data_directory / "launchpad" / run_id / "work"

    def get_report(self):
        return json.loads(self.client.cli("report", "--json", self.id, check=True).stdout)

    def get_status(self):
        return self.client.cli("status", self.id, check=True).stdout

    def write_file(self, name, text):
        wait_for((self.work_directory.parent / "pods" / "ready").exists, "the code to be unpacked")
        (self.work_directory / "draft").write_text(str(text))
        (self.work_directory / "draft").replace(self.work_directory / name)

    def train_to(self, step, attempt):
        self.write_file("allowed", step)
        held = self.work_directory / "held"
        wait_for(
            lambda: held.exists() and held.read_text() == f"{attempt} {step}",
            f"attempt {attempt} to reach step {step}",
        )

    def get_ended_job(self):
        """Return the Job if it has ended, and otherwise None."""
        [job] = self.client.namespace.get("jobs", "-l", f"launchpad/run={self.id}")
        condition_types = {
            c["type"] for c in job["status"].get("conditions", []) if c["status"] == "True"
        }
        return job if condition_types & {"Complete", "Failed"} else None

    def wait_for_end(self):
        return wait_for(self.get_ended_job, "the Job to end")

    def read_weights(self):
        return {(self.work_directory / f"weights-{rank}.txt").read_text() for rank in range(2)}
