"""From a rank's SIGKILL to the next training step, in a 2-pod Job on a real cluster.

    sudo .venv/bin/python benchmarks/k8s.py [ROUNDS]

launchpad is measured against a plain Indexed Job running torchrun, under both restart policies.
Each round is a new Job, so Kubernetes' back-off is at its shortest.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT / "tests")  # replaces this directory, whose k8s.py shadows tests/k8s

from harness import Workspace  # noqa: E402
from k8s.helpers import Client, Namespace, get_cluster_directory, wait_for  # noqa: E402

from launchpad.record.run_directory import RunDirectory  # noqa: E402

TARGET_SPEEDUP = 10
SCRIPT = """
import os, signal, time
from pathlib import Path
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, is_restart = dist.get_rank(), os.path.exists("killed")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer, step = torch.optim.AdamW(model.parameters()), 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
while True:
    optimizer.zero_grad()
    model(torch.randn(32, 256)).square().mean().backward()
    optimizer.step()
    step += 1
    if rank == 0 and is_restart and not os.path.exists("restarted"):
        Path("restarted").write_text(repr(time.time()))
    if rank == 0 and step % 20 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "last.tmp")
        os.replace("last.tmp", "last.pt")
    if rank == 1 and not is_restart and os.path.exists("kill"):
        Path("killed").write_text(repr(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
"""


def measure_kill(work_directory: Path) -> float:
    wait_for((work_directory / "last.pt").exists, "a checkpoint")
    time.sleep(1)
    (work_directory / "kill").touch()
    restarted_at = wait_for(
        lambda: (
            (work_directory / "restarted").exists() and (work_directory / "restarted").read_text()
        ),
        "a restart",
    )
    return float(restarted_at) - float((work_directory / "killed").read_text())


def measure_launchpad(client: Client) -> float:
    job = client.submit("--nodes=2", "--gpus=8", "--nproc-per-node=1", "--memory=4G", "bench.py")
    run_directory = RunDirectory(job.work_directory.parent)

    def is_standby_ready() -> bool:
        events = run_directory.read_all_events() if run_directory.event_log.exists() else []
        return any(event["type"] == "standby" and event["state"] == "ready" for event in events)

    wait_for(is_standby_ready, "the standby")
    return measure_kill(job.work_directory)


def measure_torchrun(client: Client, restart_policy: str) -> float:
    namespace = client.namespace
    (namespace.data_directory / "bench.py").write_text(SCRIPT)
    mounts = {
        "data": "/data",
        **{name: str(path) for name, path in namespace.software_mounts.items()},
    }
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nnodes=2"]
    rendezvous_options = ["--node-rank=$(JOB_COMPLETION_INDEX)", "--master-addr=plain-0.plain"]
    container = {
        "name": "main",
        "image": namespace.build_settings()["image"],
        "command": [*torchrun, *rendezvous_options, "bench.py"],
        "workingDir": "/data",
        "resources": {"requests": {"cpu": "0.1"}, "limits": {"nvidia.com/gpu": 8, "memory": "4Gi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    user = {"runAsUser": 1000, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    claims = {name: {"claimName": name, "readOnly": name != "data"} for name in mounts}
    pod = {
        "subdomain": "plain",
        "restartPolicy": restart_policy,
        "securityContext": user,
        "containers": [container],
        "volumes": [{"name": name, "persistentVolumeClaim": c} for name, c in claims.items()],
    }
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True}
    metadata = {"metadata": {"name": "plain"}}
    service["selector"], job["template"] = {"job-name": "plain"}, {"spec": pod}
    namespace.create(
        {"apiVersion": "v1", "kind": "Service", **metadata, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", **metadata, "spec": job},
    )
    return measure_kill(namespace.data_directory)


def measure(rounds: int) -> None:
    variants = {
        "launchpad": measure_launchpad,
        "torchrun, restartPolicy: Never": lambda client: measure_torchrun(client, "Never"),
        "torchrun, restartPolicy: OnFailure": lambda client: measure_torchrun(client, "OnFailure"),
    }
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, measure_variant in variants.items():
            with tempfile.TemporaryDirectory() as directory:
                client = Client(Workspace(Path(directory)), Namespace())
                client.workspace.write("bench.py", SCRIPT)
                times[name].append(measure_variant(client))
                client.namespace.close()
                wait_for(
                    lambda namespace=client.namespace: not namespace.get("pods"),
                    "the pods to be deleted",
                )
    launchpad_s, *torchrun_times_s = map(statistics.median, times.values())
    for name, durations_s in times.items():
        print(
            f"{name}: {statistics.median(durations_s):.2f} s "
            f"({min(durations_s):.2f} to {max(durations_s):.2f})"
        )
    print(
        f"{min(torchrun_times_s) / launchpad_s:.0f}x sooner than the better plain Job "
        f"(target: {TARGET_SPEEDUP}x)"
    )


def main() -> None:
    if get_cluster_directory():
        measure(int(sys.argv[1]) if sys.argv[1:] else 3)
        return
    cluster = ROOT / "k8s" / "cluster"
    env = os.environ | {"K8S_CLUSTER_DIR": f"/var/tmp/k8s-cluster-{os.getpid()}"}
    try:
        for verb in (["install"], ["up"], ["exec", sys.executable, *sys.argv]):
            subprocess.run([cluster, *verb], env=env, check=True)
    finally:
        subprocess.run([cluster, "down"], env=env, check=True)


if __name__ == "__main__":
    main()
