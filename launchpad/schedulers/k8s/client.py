"""`KubernetesClient`: API requests for one namespace, with timeouts, retries and error hints.

The official client library provides authentication and transport. Objects stay plain JSON, because
its generated classes take a second to import and reject fields that they do not know.
"""

import builtins
import json
import os
import queue
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import tenacity
import urllib3
import websocket
from kubernetes import client, config
from kubernetes.stream import ws_client

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.schedulers.k8s import CONTAINER_NAME, ApiObject

TIMEOUT_S = 15
_CONNECT_TIMEOUT_S = 5
_MAX_REQUEST_ATTEMPTS = 5
_API_PATHS = {
    "Job": "apis/batch/v1/namespaces/{}/jobs",
    "NetworkPolicy": "apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    **{
        kind: f"api/v1/namespaces/{{}}/{kind.lower()}s"
        for kind in ("Pod", "Service", "Secret", "Event", "PersistentVolumeClaim")
    },
}
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOGIN_FIX = "log in again, or renew the kubeconfig; `kubectl auth whoami` shows whether it works"


class ApiError(LaunchpadError):
    exit_code = ExitCode.FAILED

    def __init__(
        self, message: str, *, fix: str, status: int = 0, is_transient: bool = False
    ) -> None:
        super().__init__(message, fix=fix)
        self.status, self.is_transient = status, is_transient


class QuotaError(ApiError):
    pass


class ExecInterruptedError(ApiError):
    """A command in a pod was interrupted. It may succeed in another pod."""


class KubernetesClient:
    def __init__(self, configuration: Any, namespace: str, context: str | None) -> None:
        configuration.retries = False
        self._configuration, self.namespace, self.context = configuration, namespace, context
        self._http = client.ApiClient(configuration).rest_client.pool_manager

    @classmethod
    def from_kubeconfig(cls, context: str | None, namespace: str | None) -> KubernetesClient:
        files = os.environ.get("KUBECONFIG") or "~/.kube/config"
        if not any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep)):
            if not context and "KUBECONFIG" not in os.environ and _POD_NAMESPACE_FILE.exists():
                return cls.from_service_account(
                    namespace or _POD_NAMESPACE_FILE.read_text().strip()
                )
            raise LaunchpadError(
                f"no cluster is set up: there is no {files}",
                fix="get the cluster's kubeconfig, and name it in KUBECONFIG",
            )
        configuration = client.Configuration(host="")
        try:
            merged = config.kube_config.KubeConfigMerger(files)
            loader = config.kube_config.KubeConfigLoader(
                merged.config, context, config_base_path=None, config_persister=merged.save_changes
            )
            loader.load_and_set(configuration)
            active_context = loader.current_context
            if not configuration.host:
                raise ValueError("its cluster has no server")
            namespace = namespace or active_context["context"].get("namespace") or "default"
            return cls(configuration, namespace, active_context["name"])
        except Exception as error:  # an invalid kubeconfig can raise any exception type
            # A YAML error quotes the line, which may contain a token.
            reason = getattr(error, "problem", None) or error
            raise LaunchpadError(
                f"cannot use {f'context {context!r} of ' if context else ''}{files}: {reason}",
                fix="see `kubectl config get-contexts`, and choose one with --context",
            ) from None

    def format_kubectl_command(self, *arguments: str) -> str:
        context = ["--context", self.context] if self.context else []
        return shlex.join(["kubectl", *context, "--namespace", self.namespace, *arguments])

    @classmethod
    def from_service_account(cls, namespace: str) -> KubernetesClient:
        configuration = client.Configuration()
        try:
            config.load_incluster_config(configuration)
        except config.ConfigException as error:
            raise LaunchpadError(
                f"this pod has no service account credentials: {error}", fix="use a kubeconfig"
            ) from None
        return cls(configuration, namespace, None)

    def close_connections(self) -> None:
        """Close the pooled connections."""
        self._http.clear()

    def get(self, kind: str, name: str) -> ApiObject | None:
        return self._request_unless_missing("GET", kind, name, None)

    def list(self, kind: str, **query: str) -> builtins.list[ApiObject]:
        return builtins.list(self._send_request("GET", kind, "", None, query).get("items") or [])

    def create(self, resource: ApiObject, dry_run: bool = False) -> ApiObject:
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        try:
            return self._send_request("POST", resource["kind"], "", resource, query)
        except ApiError as error:
            # Names are random, so a conflict means that an earlier request succeeded and its
            # response was lost.
            if error.status == 409 and resource["kind"] not in ("Job", "Pod"):
                return resource
            if error.status == 409 and (
                existing := self.get(resource["kind"], resource["metadata"]["name"])
            ):
                return existing
            raise

    def patch(self, kind: str, name: str, changes: ApiObject, subresource: str = "") -> None:
        self._send_request("PATCH", kind, f"{name}/{subresource}".rstrip("/"), changes, {})

    def delete(self, kind: str, name: str, **options: object) -> None:
        self._request_unless_missing("DELETE", kind, name, options)

    def _request_unless_missing(
        self, method: str, kind: str, name: str, body: ApiObject | None
    ) -> ApiObject | None:
        try:
            return self._send_request(method, kind, name, body, {})
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    @tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, ApiError) and error.is_transient
        ),
        wait=tenacity.wait_exponential(0.25) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_after_attempt(_MAX_REQUEST_ATTEMPTS)
        | tenacity.stop_after_delay(TIMEOUT_S),
        reraise=True,
    )
    def _send_request(
        self, method: str, kind: str, name: str, body: ApiObject | None, query: dict[str, str]
    ) -> ApiObject:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._http.request(
                method,
                self._build_url(kind, name, query),
                body=None if body is None else json.dumps(body),
                headers={
                    "Content-Type": content_type,
                    "Accept": "application/json",
                    **self._get_auth_headers(),
                },
                timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT_S, read=TIMEOUT_S),
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._build_connection_error(error) from None
        payload = _parse_json_object(response.data)
        if response.status >= 300 or payload is None:
            raise self._build_http_error(response.status, (payload or {}).get("message"))
        return payload

    def _build_url(self, kind: str, name: str, query: dict[str, Any]) -> str:
        path = f"{_API_PATHS[kind].format(quote(self.namespace, safe=''))}/{quote(name)}".rstrip(
            "/"
        )
        return f"{self._configuration.host}/{path}?{urlencode(query, doseq=True)}".rstrip("?")

    def _get_auth_headers(self) -> dict[str, str]:
        """Call this for each request, so that the library can refresh an expired token."""
        schemes = self._configuration.auth_settings().values()
        return {scheme["key"]: scheme["value"] for scheme in schemes if scheme["value"]}

    def _build_connection_error(self, error: Exception) -> ApiError:
        server = f"{self._configuration.host}" + (
            f" (context {self.context})" if self.context else ""
        )
        if isinstance(error, urllib3.exceptions.SSLError):
            return ApiError(f"no trusted connection to {server}: {error}", fix=_LOGIN_FIX)
        reason = str(error).rpartition(": ")[2] or type(error).__name__
        return ApiError(
            f"cannot reach the cluster at {server}: {reason}",
            fix="check the network or VPN, and --context; `kubectl cluster-info` tests it too",
            is_transient=True,
        )

    def _build_http_error(self, status: int, server_message: str | None) -> ApiError:
        text = str(server_message or f"HTTP {status}, with no Kubernetes API response")[:2000]
        if status == 401 or 'User "system:anonymous"' in text:
            message = f"{self._configuration.host} rejected your credentials: they may have expired"
            return ApiError(message, fix=_LOGIN_FIX, status=status)
        if status == 403 and "exceeded quota" in text:
            return QuotaError(
                f"the job is over a quota of namespace {self.namespace}: "
                + text.partition("exceeded quota: ")[2],
                fix="request less, stop other jobs, or wait in a queue with --kueue-queue",
                status=status,
            )
        if status == 403 and " cannot " in text and "User " in text:
            fix = f"have an administrator grant the roles of k8s/rbac.yaml in {self.namespace}"
        elif status == 403 and "failed quota" in text:
            fix = "set what the quota names, with --memory, --cpus or --pod-patch"
        elif status == 404:
            fix = "check --namespace and --context"
        elif 400 <= status < 500 and status != 429:
            fix = "correct the option or the --pod-patch; `launchpad render` shows what is sent"
        else:
            fix = "try again; `kubectl cluster-info` shows whether the cluster is healthy"
        return ApiError(
            f"Kubernetes rejected the request: {text}",
            fix=fix,
            status=status,
            is_transient=status == 429 or status >= 500,
        )

    def execute_in_pod(
        self, pod: str, command: Sequence[str], idle_timeout_s: float
    ) -> Iterator[bytes]:
        """Stream the stdout of `command`. If it fails, raise an error with its stderr."""
        stream, stderr_bytes = self._open_stream(pod, command), b""
        last_output_at = time.monotonic()
        try:
            stream.sock.settimeout(idle_timeout_s)
            while stream.is_open():
                stream.update(timeout=1)
                stderr_bytes = (stderr_bytes + stream.read_stderr(0))[-8000:]
                if output := stream.read_stdout(0):
                    yield output
                    last_output_at = time.monotonic()
                elif time.monotonic() - last_output_at > idle_timeout_s:
                    raise _build_exec_error(pod, f"no output for {idle_timeout_s:g} s")
            stderr_bytes += stream.read_stderr(0)
            exit_status = _parse_json_object(stream.read_channel(ws_client.ERROR_CHANNEL)) or {}
        except (websocket.WebSocketException, OSError) as error:
            raise _build_exec_error(pod, error) from None
        finally:
            stream.sock.shutdown()
        if exit_status.get("status") != "Success":
            stderr_text = stderr_bytes.decode(errors="replace").strip()
            message, has_fix, fix = stderr_text.removeprefix("launchpad: ").partition("\n  fix: ")
            if has_fix:
                raise ApiError(message, fix=fix)
            raise _build_exec_error(
                pod, stderr_text[-300:] or exit_status.get("message", "it ended")
            )

    def _open_stream(self, pod: str, command: Sequence[str]) -> Any:
        query = {
            "container": CONTAINER_NAME,
            "command": command,
            "stdout": "true",
            "stderr": "true",
        }
        url = "ws" + self._build_url("Pod", f"{pod}/exec", query).removeprefix("http")
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def connect() -> None:
            try:
                results.put(
                    ws_client.WSClient(
                        self._configuration, url, self._get_auth_headers(), False, True
                    )
                )
            except Exception as error:
                results.put(error)

        # The library sets no timeout here, and the call hangs if the pod's node is unreachable.
        threading.Thread(target=connect, daemon=True).start()
        try:
            stream = results.get(timeout=TIMEOUT_S)
        except queue.Empty:
            raise _build_exec_error(pod, "its node is unreachable") from None
        if not isinstance(stream, Exception):
            return stream
        server_message = (_parse_json_object(getattr(stream, "resp_body", None) or b"") or {}).get(
            "message"
        )
        if (status := getattr(stream, "status_code", 0)) in (401, 403):
            raise self._build_http_error(status, server_message)
        raise _build_exec_error(pod, server_message or stream)


def _build_exec_error(pod: str, reason: object) -> ExecInterruptedError:
    return ExecInterruptedError(
        f"no response from pod {pod}: {reason}", fix="try again; see `launchpad status`"
    )


def _parse_json_object(data: bytes) -> ApiObject | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
