"""`KubernetesJobEnvironment`: placement, termination notices and exit codes inside a pod."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.job_environment import JobEnvironment, RunResult, TerminationNotice
from launchpad.record.run_directory import Event
from launchpad.redaction import redact_text
from launchpad.schedulers.k8s import EXIT_CANCELLED, EXIT_REPLACE, JOB_LABEL
from launchpad.schedulers.k8s.completion_index import CompletionIndex
from launchpad.schedulers.k8s.job_status import get_pod_index, is_stuck_terminating
from launchpad.text import strip_control_codes
lazy from launchpad.schedulers.k8s.client import KubernetesClient
lazy from launchpad.spec.job import JobSpec

RPC_PORT = 29400
TERMINATION_LOG = Path("/dev/termination-log")
_TOKEN_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_MAX_MESSAGE_BYTES = 4096  # the kubelet keeps only the end of a longer message
_EXIT_CODES = {"succeeded": 0, "queued": EXIT_REPLACE, "cancelled": EXIT_CANCELLED}


def write_termination_message(reason: str, details: str = "") -> None:
    """Write the pod's termination message in place, because the file is a mount point."""
    text = redact_text(strip_control_codes(f"{reason}\n\n{details}".strip()))
    truncated_text = text.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    with suppress(OSError), TERMINATION_LOG.open("r+b") as file:
        file.truncate(file.write(truncated_text.encode()))


class KubernetesJobEnvironment(JobEnvironment):
    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        super().__init__(env)
        self._completion_index = CompletionIndex(env)
        self._job_name = env["LAUNCHPAD_POD_JOB"]
        self._client: KubernetesClient | None = None
        self._logged_messages: set[str] = set()
        self.join_timeout_s = float(env["LAUNCHPAD_POD_WAIT_S"])

    def resolve_placement(self, spec: JobSpec) -> JobSpec:
        leader_hostname = f"{self._job_name}-0.{self._job_name}"
        placement = {
            "node_rank": self._completion_index.index,
            "master_addr": leader_hostname if spec.nodes > 1 else "127.0.0.1",
            "master_port": spec.master_port or (RPC_PORT if spec.nodes > 1 else None),
            "run_dir": self._completion_index.run_path.parent,
        }
        return spec.model_copy(update=placement)

    def get_job_key(self) -> str:
        return self._completion_index.job_uid

    def get_job_identity(self) -> dict[str, object]:
        names = ("NAMESPACE", "JOB", "NAME", "NODE")
        return {f"pod_{name.lower()}": self.env[f"LAUNCHPAD_POD_{name}"] for name in names}

    def classify_signal(self, signal_number: int) -> TerminationNotice | None:
        """`launchpad cancel` sends no signal, so SIGTERM always means eviction or deletion."""
        if signal_number != signal.SIGTERM:
            return None
        pod = f"pod {self.env['LAUNCHPAD_POD_NAME']} on {self.env['LAUNCHPAD_POD_NODE']}"
        grace_s = float(self.env["LAUNCHPAD_POD_GRACE_S"])
        return TerminationNotice("preempted", f"Kubernetes is evicting or deleting {pod}", grace_s)

    def explain_previous_termination(
        self, node: int, previous_events: Sequence[Event]
    ) -> TerminationNotice | None:
        return self._completion_index.read_predecessor_notice()

    def check_checkpoint_durability(self, path: str) -> str | None:
        persistent_paths = self.env["LAUNCHPAD_POD_LASTING"].split(":")
        if any(
            Path(path).resolve().is_relative_to(Path(root).resolve()) for root in persistent_paths
        ):
            return None
        alternatives = " or ".join(persistent_paths)
        return f"{path} will be lost with this pod; have the script save in {alternatives}"

    def handle_missing_nodes(self, missing_nodes: Sequence[int]) -> None:
        if not _TOKEN_FILE.exists():
            return
        try:
            self._fail_stuck_pods(missing_nodes)
        except LaunchpadError as error:
            self._log_once(f"cannot check for pods on dead nodes: {error}\n  fix: {error.fix}")
        finally:
            if self._client:  # otherwise every pod stays connected for the rest of the run
                self._client.close_connections()

    def _fail_stuck_pods(self, missing_indices: Sequence[int]) -> None:
        """Mark pods on dead nodes as failed.

        Normally only the kubelet terminates a pod, and the Job replaces only terminated pods.
        """
        self._client = self._client or KubernetesClient.from_service_account(
            self.env["LAUNCHPAD_POD_NAMESPACE"]
        )
        for pod in self._client.list("Pod", labelSelector=f"{JOB_LABEL}={self._job_name}"):
            if get_pod_index(pod) in missing_indices and is_stuck_terminating(pod):
                name = pod["metadata"]["name"]
                message = (
                    f"marked failed by launchpad: {pod['spec'].get('nodeName')} is unreachable"
                )
                status = {"phase": "Failed", "reason": "NodeLost", "message": message}
                self._client.patch("Pod", name, {"status": status}, subresource="status")
                self._log_once(f"pod {name} is on a dead node, and will now be replaced")

    def finalize_node(self, node: int, result: RunResult) -> RunResult:
        if result.state != "succeeded":
            write_termination_message(result.reason or result.state, result.diagnosis_text)
        return replace(result, exit_code=_EXIT_CODES.get(result.state, ExitCode.FAILED))

    def _log_once(self, text: str) -> None:
        if text not in self._logged_messages:
            self._logged_messages.add(text)
            print(strip_control_codes(f"launchpad: {text}"), file=sys.stderr, flush=True)
