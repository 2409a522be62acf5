"""The output and the validation errors of `render --on k8s`. No cluster is needed."""

import base64
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.errors import LaunchpadError
from launchpad.schedulers.k8s.manifests import build_manifests
from launchpad.schedulers.k8s.reader_pod import build_reader_spec
from launchpad.schedulers.k8s.scheduler import KubernetesScheduler
from launchpad.schedulers.node_command import restore_hidden_arguments
from launchpad.spec.load import load_job, load_submission

VOLUME = "--volume=training:/data"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("print()\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def render(*args, patch=None, env=None):
    if patch is not None:
        with open("patch.yaml", "wb") as file:
            file.write(patch if isinstance(patch, bytes) else yaml.safe_dump(patch).encode())
        args = ("--pod-patch=patch.yaml", *args)
    _, spec, options = load_submission(["--on=k8s", "--image=trainer:1", *args], {})
    return build_manifests(spec, options, "run-1", env or {}).parse_objects()


def render_expecting_error(*args, **options):
    with pytest.raises(LaunchpadError) as caught:
        render(*args, **options)
    return f"{caught.value}\n{caught.value.fix}"


def get_pod_spec(objects):
    return objects[0]["spec"]["template"]["spec"]


def get_main_container(objects):
    return get_pod_spec(objects)["containers"][0]


def load_pod_inputs(objects):
    """Return the spec and the environment in the pod, after the kubelet's variable expansion."""
    secret = next(resource for resource in objects if resource["kind"] == "Secret")["data"]
    env = {}

    def expand(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)

    for entry in get_main_container(objects)["env"]:
        key = entry.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
        if key in secret:
            env[entry["name"]] = base64.b64decode(secret[key]).decode()
        elif "value" in entry:
            env[entry["name"]] = expand(entry["value"])
    return load_job(
        restore_hidden_arguments(
            [expand(argument) for argument in get_main_container(objects)["args"]], env
        ),
        env,
    ), env


def test_default_objects():
    objects = render(VOLUME, "--nodes=4", "--gpus=8", "--rdma=rdma/hca=2", "train.py")
    kinds = [resource["kind"] for resource in objects]
    assert kinds == ["Job", "Service", "NetworkPolicy", "Secret", "Secret"]
    job, service, policy = (resource["spec"] for resource in objects[:3])
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 4, 4)
    assert get_pod_spec(objects)["subdomain"] == objects[1]["metadata"]["name"]
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": service["selector"]}}]}]
    assert get_main_container(objects)["resources"]["limits"] == {
        "nvidia.com/gpu": 8,
        "rdma/hca": 2,
    }
    assert get_pod_spec(objects)["automountServiceAccountToken"] is False
    spec, env = load_pod_inputs(objects)
    assert (spec.nodes, spec.gpus, spec.script) == (4, 8, "train.py")
    assert env["LAUNCHPAD_RUN"] == "/data/launchpad/run-1"
    second_env = load_pod_inputs(render(VOLUME, "train.py"))[1]
    assert env["LAUNCHPAD_SECRET"] != second_env["LAUNCHPAD_SECRET"]


@pytest.mark.parametrize(
    ("options", "shm", "request_", "limit"),
    [
        ("--gpus=8", "32Gi", "48Gi", None),
        ("--gpus=8 --ram-per-rank=10G", "32Gi", "113Gi", "113Gi"),
        ("--nproc-per-node=2 --ram-per-rank=1G --shm-size=512M", "512Mi", "3584Mi", "3584Mi"),
        ("--gpus=8 --memory=64G", "16Gi", "64Gi", "64Gi"),
    ],
)
def test_shared_memory_is_sized_and_counted(options, shm, request_, limit):
    objects = render(VOLUME, *options.split(), "train.py")
    volume = next(v for v in get_pod_spec(objects)["volumes"] if v["name"] == "launchpad-shm")
    resources = get_main_container(objects)["resources"]
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": shm}
    assert (resources["requests"]["memory"], resources["limits"].get("memory")) == (request_, limit)


ARGUMENTS = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="\0")),
    st.text("$()HOME\\'\"\n: #-"),
    st.sampled_from(["yes", "y", "007", "1e3", "~", "null", "--token=a$$", "$(HOME)", "a" * 300]),
)


@settings(max_examples=40)
@given(st.lists(ARGUMENTS, max_size=6), ARGUMENTS, st.booleans())
def test_arguments_and_variables_reach_the_pod_unchanged(args, value, is_patched):
    patch = {"hostUsers": False} if is_patched else None
    objects = render(VOLUME, f"--env=VALUE={value}", "train.py", *args, patch=patch)
    spec, env = load_pod_inputs(objects)
    assert (list(spec.args), env["VALUE"]) == (args, value)


def test_job_and_reader_pod_contain_no_secrets():
    options = (
        "--env=HF_TOKEN=hush1",
        "--env=DB=pg://me:hush2@db",
        "--env=MINE",
        "--secret=team:/keys",
    )
    objects = render(VOLUME, *options, "train.py", "--api-key", "hush4", env={"MINE": "hush3"})
    assert "hush" not in json.dumps(objects[0])
    spec, env = load_pod_inputs(objects)
    assert (env["HF_TOKEN"], env["MINE"], spec.args[1]) == ("hush1", "hush3", "hush4")
    assert "ecret" not in json.dumps(build_reader_spec(get_pod_spec(objects)))


@pytest.mark.parametrize(
    ("args", "expected_error"),
    [
        ("train.py", "the job has no volume"),
        ("--volume=training:/data:ro train.py", "/data is read-only"),
        ("--volume=/mnt/disk:/data train.py", "the next pod may run on another"),
        (f"{VOLUME} --run-dir=/tmp/../tmp train.py", "/tmp (emptyDir) is deleted with its pod"),
        (f"{VOLUME} --checkpoint-dir=/database train.py", "it is on no volume"),
        (f"{VOLUME} --checkpoint-dir=/data/../out train.py", "it is on no volume"),
        (f"{VOLUME} --workdir=/app train.py", "lost in --workdir /app"),
        (f"{VOLUME} train.py --output_dir /tmp/out", "--output_dir /tmp/out would be lost"),
        (f"{VOLUME} train.py trainer.ckpt_dir=/dev/shm/a", "would be lost"),
    ],
)
def test_non_persistent_output_paths_are_rejected(args, expected_error):
    assert expected_error in render_expecting_error(*args.split())


@pytest.mark.parametrize(
    "args",
    [
        "--volume=/lustre:/data:shared train.py",
        "--volume=/mnt:/data --node-selector=kubernetes.io/hostname=gpu1 train.py",
        f"{VOLUME} --workdir=/app --checkpoint-dir=/data/saves train.py",
        f"{VOLUME} train.py --cache-dir /tmp/cache --init-checkpoint /opt/model",
    ],
)
def test_persistent_output_paths_are_accepted(args):
    assert load_pod_inputs(render(*args.split()))[1]["LAUNCHPAD_RUN"] == "/data/launchpad/run-1"


@pytest.mark.parametrize(
    ("args", "expected_error"),
    [
        ("--gpus=all train.py", "give a number"),
        ("--memory=4G --shm-size=4G train.py", "must hold /dev/shm"),
        ("--env=UNSET train.py", "export UNSET="),
        ("--env=LAUNCHPAD_RUN=/x train.py", "sets LAUNCHPAD_RUN itself"),
        ("--volume=data train.py", "CLAIM:/PATH"),
        ("--volume=other:/data/ train.py", "two volumes"),
        ("--namespace=My_Team train.py", "lower-case"),
        ("--toleration=a:Never train.py", "KEY:NoSchedule"),
        ("--code=. --workdir=/app train.py", "give only one"),
        ("--code=absent train.py", "cannot send"),
        ("absent.py", "absent.py is not in"),
        ("train.py \udcff", "not UTF-8"),
        ("train.py " + "x" * 200_000, "over the limit"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_invalid_options_are_rejected(args, expected_error):
    assert expected_error in render_expecting_error(VOLUME, *args.split())


def test_local_paths_are_translated_to_pod_paths(project, monkeypatch):
    (project / "tools").mkdir()
    monkeypatch.chdir(project / "tools")
    script = str(project / "train.py")
    spec, env = load_pod_inputs(render(VOLUME, "--code=..", "--checkpoint-dir=saves", script))
    assert env["LAUNCHPAD_POD_WORKDIR"] == "/data/launchpad/run-1/work/tools"
    assert str(spec.checkpoint_dir) == "/data/launchpad/run-1/work/tools/saves"
    assert spec.script == "../train.py"


@pytest.mark.parametrize("script", [["/app/train.py"], ["-m", "installed.train"]])
def test_no_code_is_sent_for_a_script_in_the_image(script):
    assert len(render(VOLUME, *script)) == 4


def test_patch_merges_by_name_and_can_add_the_volume():
    main = {
        "name": "main",
        "env": [{"name": "HOME", "value": "/nfs/me"}],
        "volumeMounts": [{"name": "nfs", "mountPath": "/nfs"}],
        "securityContext": {"readOnlyRootFilesystem": None},
    }
    volume = {"name": "nfs", "nfs": {"server": "files", "path": "/"}}
    patch = {"containers": [main], "volumes": [volume], "terminationGracePeriodSeconds": 9}
    objects = render("train.py", patch={"spec": patch})
    _, env = load_pod_inputs(objects)
    assert (env["HOME"], env["LAUNCHPAD_POD_GRACE_S"]) == ("/nfs/me", "9")
    assert env["LAUNCHPAD_RUN"] == "/nfs/launchpad/run-1"
    assert set(get_main_container(objects)["securityContext"]) == {
        "allowPrivilegeEscalation",
        "capabilities",
    }
    assert get_main_container(objects)["image"] == "trainer:1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_patch_accepts_bom_crlf_and_utf16(encoding):
    patch = "# note\r\n\r\nruntimeClassName: nvidia\r\n".encode(encoding)
    assert get_pod_spec(render(VOLUME, "train.py", patch=patch))["runtimeClassName"] == "nvidia"


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize(
    ("patch", "expected_error"),
    [
        ("containers: [{name: trainer, env: []}]", "is named main"),
        ("containers: {name: main}", "list of objects"),
        ("containers: [{name: main, resources: 5}]", "key: value"),
        ("containers: null", "removes the job's container"),
        ("volumes: null", "would be lost"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("a: &a [*a]", "expands to"),
        (ALIAS_BOMB, "expands to"),
        ("[" * 5000, "levels deep"),
        ("#" * 70_000, "over the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_patch_is_rejected(patch, expected_error):
    assert expected_error in render_expecting_error(VOLUME, "train.py", patch=patch.encode())


def test_rendered_text_contains_no_secret():
    arguments = ["--on=k8s", "--image=trainer:1", VOLUME, "--env=HF_TOKEN=hush", "train.py"]
    _, spec, options = load_submission([*arguments, "--api-key", "hush"], {})
    text = KubernetesScheduler().render(spec, options)
    secret = next(resource for resource in yaml.safe_load_all(text) if resource["kind"] == "Secret")
    assert secret["data"] == {"LAUNCHPAD_SECRET": ""}
    assert "hush" not in text
    assert text.count("kubectl patch secret") == 2
