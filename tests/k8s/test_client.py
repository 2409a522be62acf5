"""Error responses of the API server, from a stateful fake server on loopback."""

import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from harness import wait_for
from k8s.helpers import remove_cluster_variables

SUBMIT = ("submit", "--on=k8s", "--image=trainer:1", "--volume=training:/data", "train.py")


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        path, _, query = self.path.partition("?")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        verb = "TRY" if "dryRun" in query else self.command
        kind = path.partition("/namespaces/team/")[2].partition("/")[0]
        fault = self.server.fault(verb, kind)
        status, response = (
            fault if isinstance(fault, tuple) else self.apply_request(verb, path, kind, body)
        )
        if status and fault != "drop the response":
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                (response if isinstance(response, str) else json.dumps(response)).encode()
            )

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def apply_request(self, verb, path, kind, body):
        store = self.server.store
        if kind == "persistentvolumeclaims":
            return 200, {"spec": {"accessModes": ["ReadWriteMany"]}}
        if verb == "TRY" or (path.endswith(kind) and verb == "GET"):
            return 200, {}
        if verb == "POST":
            if (path := f"{path}/{body['metadata']['name']}") in store:
                return 409, {"message": "already exists"}
            store[path] = body | {"metadata": body["metadata"] | {"uid": "uid-1"}}
        elif path not in store:
            return 404, {"message": "not found"}
        elif verb == "PATCH":
            store[path]["spec"] |= body["spec"]
        return 200, store.pop(path) if verb == "DELETE" else store[path]

    def log_message(self, *args):
        pass


def write_kubeconfig(workspace, port):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "c", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
    }
    path = workspace.write(".kubeconfig", yaml.safe_dump(config))
    workspace.env = remove_cluster_variables(workspace.env) | {"KUBECONFIG": str(path)}
    workspace.write("train.py", "")
    return path


@pytest.fixture
def server(workspace):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.store, server.fault = {}, lambda verb, kind: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        write_kubeconfig(workspace, server.server_port)
        yield server
        server.shutdown()


def submit_expecting_error(workspace, *options):
    result = workspace.cli(*SUBMIT[:-1], *options, SUBMIT[-1])
    assert result.returncode in (1, 2)
    assert "Traceback" not in result.stderr
    assert "there is no run yet" in workspace.cli("status").stderr
    return result.stderr


def test_transient_errors_and_lost_responses_are_retried(workspace, server):
    faults = {
        ("TRY", "jobs"): [(503, "<html>"), (429, {"message": "slow down"})],
        ("POST", "jobs"): ["drop the response"],
        ("POST", "secrets"): ["drop the response"],
    }
    server.fault = lambda *call: faults[call].pop() if faults.get(call) else None
    workspace.cli(*SUBMIT, check=True)
    job, *owned = server.store.values()
    assert not any(faults.values())
    assert job["spec"]["suspend"] is False
    owner_uids = [resource["metadata"]["ownerReferences"][0]["uid"] for resource in owned]
    assert owner_uids == ["uid-1"] * 4


@pytest.mark.parametrize("call", [("POST", "networkpolicies"), ("PATCH", "jobs")])
def test_failure_during_creation_leaves_no_objects(workspace, server, call):
    denied = 403, {"message": 'forbidden: User "me" cannot do that'}
    server.fault = lambda *request: denied if request == call else None
    assert "k8s/rbac.yaml in team" in submit_expecting_error(workspace)
    assert server.store == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_submit_leaves_no_objects(workspace, server, number):
    arrived, release = threading.Event(), threading.Event()

    def stall(*call):
        if call != ("POST", "secrets"):
            return None
        arrived.set()
        release.wait()
        return None, None

    server.fault = stall
    reset_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    submit = workspace.start(*SUBMIT, preexec_fn=reset_sigint)
    wait_for(arrived.is_set, "the Job to be made")
    submit.process.send_signal(number)
    assert submit.process.wait(120) != 0
    release.set()
    assert server.store == {}
    assert "Traceback" not in submit.output


def test_expired_token_and_login_page_give_different_errors(workspace, server):
    server.fault = lambda *call: (401, {"message": "Unauthorized"})
    assert "credentials: they may have expired" in submit_expecting_error(workspace)
    server.fault = lambda *call: (200, "<html>Sign in</html>")
    assert "no Kubernetes API response" in submit_expecting_error(workspace)


def test_unreachable_cluster_and_invalid_kubeconfig_are_explained(workspace):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = write_kubeconfig(workspace, closed.getsockname()[1])
        assert "cannot reach the cluster at http://127.0.0.1" in submit_expecting_error(workspace)
        assert "cannot use context 'other'" in submit_expecting_error(workspace, "--context=other")
    config.write_text("users: [{user: {token: abc123 ]")
    message = submit_expecting_error(workspace)
    assert "cannot use" in message
    assert "abc123" not in message
    config.unlink()
    assert "no cluster is set up" in submit_expecting_error(workspace)
