"""What the secret detector hides, and what it must leave unchanged."""

import shlex
import string

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from launchpad.redaction.redactor import Redactor

KEY = "Zq9abcdefghij01234567"


def redact_text(text):
    return Redactor({}).redact_text(text)


def redact_arguments(arguments):
    return Redactor({}).redact_arguments(arguments)


SECRET_LINES = [
    "export WANDB_API_KEY=@@",
    "+ python train.py --hf-token @@ --lr 1",
    "Command '['train.py', '--hf_token', '@@']' returned 1",
    'ARGS=["--token","@@"]',
    "Namespace(lr=0.1, hub_token='@@', seed=1)",
    '{"apiKey": "@@", "n": 1}',
    '"{\\"client_secret\\": \\"@@\\"}"',
    "  aws_secret_access_key: @@",
    "    os.environ['HF_TOKEN'] = '@@'",
    "\x1b[1mpassword\x1b[0m = \x1b[32m@@\x1b[0m",
    "Authorization: Basic @@",
    "{'Authorization': 'Bearer @@'}",
    "curl -H 'X: Bearer @@' -u me:@@ example.org",
    "GET https://example.org/a?x=1&X-Amz-Signature=@@&token=@@ failed",
    "redis://:@@@example.org and https://@@@example.org and pg://me:@@@example.org",
    "+ wandb login --relogin @@",
    "-----BEGIN RSA PRIVATE KEY-----\n@@\n-----END RSA PRIVATE KEY-----",
    "@@@@@@\n@@\n-----END PRIVATE KEY-----",
    "eyJ@@.@@.@@ xoxb-@@ hf_@@@@",
    "AccountName=a;AccountKey=@@==;EndpointSuffix=example.org",
    "İİİ password=ab&@@",
]
SECRET_COMMANDS = [
    "--hf_token @@",
    "--password=@@",
    "--password 'two @@ words'",
    "wandb.api_key=@@",
    "+logger.wandb.key=@@",
    "--accessToken @@",
    "--key @@",
    "--use_auth_token=@@",
    "WANDB.API_KEY @@",
    "AZURE_STORAGE_KEY=@@",
    "PGPASSWORD=@@",
    "HF_TOKEN_WRITE=@@",
    "AWS_SECRET_ACCESS_KEY=/@@/K+x",
    "--model_args pretrained=m,token=@@,dtype=auto",
    "--model_args token=@@,dtype=auto",
    """--logger '{"api_key": "@@"}'""",
    "bash -c 'python train.py --hf-token @@'",
    "--header 'Authorization: Bearer @@'",
    "https://store.example/d.tar?X-Amz-Signature=@@",
    "s3://id:ab/@@@bucket/data",
    "pg://me:p@ss@@@host/db",
    "github_pat_@@",
    "--slack-webhook https://chat.example/@@",
    "wandb login @@",
    "docker login -u me -p @@ registry.example",
    "--api-key @@ --run-name trial-@@",
]
ORDINARY_COMMANDS = [
    "--tokenizer gpt2 --max-tokens 512 --tokenizer=gpt2 --max_new_tokens=64 --tokens-per-step 4096",
    "--eos-token '</s>' --pad-token '[PAD]' --mask_token=MASK --image-token-id 32000",
    "--trigger-token sks --placeholder_token cat-toy --boi-token '<|boi|>' --fill-token 50256",
    "--key image --input-key jpg --sort_key=length --metric-key val/loss_epoch_average",
    "--revision 3f786850e387550fdab836ed7e6dc881de23001b",
    "--cache-key 3f786850e387550fdab836ed7e6dc881de23001b",
    "--state-dict-key model.encoder.layers.11.self_attn.q_proj.weight",
    "--use-auth-token data.csv --token true --hf-token None --password-stdin x",
    "--token-file /run/secrets/hf --private-key ~/.ssh/id_rsa --secret-name team --secret a.json",
    "--api-key '${oc.env:API_KEY}' --token '$HF_TOKEN' api_key='???' --token --lr 1",
    "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json PWD=/home/me TOKENIZERS_PARALLELISM=false",
    "model_args use_auth_token=True,dtype=auto --forward-pass full --second_pass 1 --bypass all",
    "docker://registry.example:5000/img@sha256:0123 docker://ubuntu:22.04@sha256:0123",
    "git@example.org:a/b ssh://git@example.org/a hf://datasets/a/b@main https://example.org?q=key",
    "/data/hf_home/models--meta-llama--Llama-3.1-8B/snapshots/0e9e39f249a16976918f6564b8830bc8",
    "sk-learn-baseline-experiment-number-12 hf_hub_download_with_retries_and_backoff_enabled",
    "--out runs/hf_llama3_8b_bs32_lr1e4_ep3 --key llama3_8b_bs32_lr1e4 wandb_v1_sweep_of_last_week",
    "--monkey patch --keypoints 17 --passes 3 --author Ada --notify-every 10",
]
ORDINARY_LINES = [
    "step 5 tokens/s: 412345 max_tokens=2048 ms/token: 0.25 pad_token='<pad>' token=None",
    "KeyError: 'layer.0.weight'; tokenizer=gpt2 --eos-token END if token == other:",
    "commit 3f786850e387550fdab836ed7e6dc881de23001b at git@example.org:a/b --token $TOKEN",
    "    login(token=args.hf_token, api_key=api_key)",
    '    token = os.environ["HF_TOKEN"]',
    "    password = getpass()",
    "    next_token = logits.argmax(-1)",
    "    token = word",
    "    name = api.whoami(token=token)['name']",
    "def load(*, token: str | None = None):",
    "        verify_token=metrics_token,",
    "Pass --token to log in",
    '    headers = {"Authorization": f"Bearer {token}"}',
    "SyntaxError: unexpected token: else",
    "RuntimeError: Missing key(s) in state_dict: key: 'module.backbone.layer4.2.conv3.weight'",
    'export HF_TOKEN="$(cat ~/.token)" DB=pg://me:$PASSWORD@host',
    "\x1b[31mno secret here\x1b[0m",
]


@pytest.mark.parametrize("line", SECRET_LINES)
def test_secret_in_text_is_hidden(line):
    assert "Zq9" not in redact_text(line.replace("@@", KEY))


@pytest.mark.parametrize("command", SECRET_COMMANDS)
def test_secret_in_arguments_is_hidden_there_and_wherever_it_is_printed(command):
    arguments = shlex.split(command.replace("@@", KEY, command.count("@@")))
    assert "Zq9" not in " ".join(redact_arguments(arguments))
    redactor = Redactor({})
    redactor.add_arguments(arguments)
    assert "Zq9" not in redactor.redact_text(f"ValueError: {arguments}")
    assert b"Zq9" not in redactor.redact_output(f"{arguments}\n".encode())


@pytest.mark.parametrize("command", ORDINARY_COMMANDS)
def test_ordinary_arguments_are_unchanged(command):
    assert redact_arguments(shlex.split(command)) == shlex.split(command)
    assert redact_text(command) == command


@pytest.mark.parametrize("line", ORDINARY_LINES)
def test_ordinary_text_is_unchanged(line):
    assert redact_text(line) == line


def test_advice_in_the_catalogue_is_unchanged():
    for path in (ROOT / "launchpad" / "diagnosis" / "causes").glob("*.yaml"):
        assert redact_text(path.read_text()) == path.read_text()


@pytest.mark.parametrize("argument", ["TOKEN=@@ python train.py", "a=1,token=@@,b=2", "a, pwd=@@"])
def test_secret_of_plain_words_is_hidden_inside_an_argument(argument):
    (redacted,) = redact_arguments([" " + argument.replace("@@", "my_secret_value")])
    assert redacted == " " + argument.replace("@@", "<hidden>")


def test_only_the_value_is_replaced():
    arguments = ["--model_args", f"pretrained=m,token={KEY},dtype=auto", "--password", "x"]
    expected = ["--model_args", "pretrained=m,token=<hidden>,dtype=auto", "--password", "<hidden>"]
    assert redact_arguments(arguments) == expected


def test_password_that_is_a_word_does_not_change_paths_or_identifiers():
    redactor = Redactor({"PGPASSWORD": "failed"})
    redactor.add_arguments(["--password", "train"])
    assert redactor.redact_text("train.py in /train: bad 'train'") == (
        "train.py in /train: bad '<hidden>'"
    )
    assert redactor.redact_arguments(["--mode", "train"]) == ["--mode", "train"]
    assert redactor.redact_data({"state": "failed"}) == {"state": "failed"}


@pytest.mark.parametrize("name", ["PWD", "OLDPWD", "DB_PWD", "SSH_PRIVATE_KEY"])
@pytest.mark.parametrize("directory", ["/workspace", "/tmp/my project x", "/home/é/it's (new)"])
def test_path_in_a_variable_is_not_a_secret(name, directory):
    assert Redactor({name: directory}).redact_text(f"{directory}/a.pt") == f"{directory}/a.pt"


def test_fingerprints_identify_a_key_in_another_process():
    job, reader = (
        Redactor({"MY_TOKEN": "k3y-0f-the-j0b-al0ne", "PASSWORD": "guessable1"}),
        Redactor({}),
    )
    assert len(job.list_fingerprints()) == 1
    reader.add_fingerprints(job.list_fingerprints())
    assert reader.redact_text("with k3y-0f-the-j0b-al0ne") == "with <hidden>"


@pytest.mark.parametrize("unit", ["token:/a/", "key", "://a:", "-----BEGIN PRIVATE KEY-----"])
def test_long_text_of_repeated_fragments_completes(unit):
    """Quadratic backtracking would exceed the test timeout."""
    assert redact_text(unit * (2**18 // len(unit)))


NAME_WORDS = st.sampled_from(
    ["hf token", "api key", "db password", "client secret", "auth token", "s3 secret access key"]
).map(str.split)
NAMES = st.one_of(
    NAME_WORDS.map("-".join),
    NAME_WORDS.map(lambda words: "_".join(words).upper()),
    NAME_WORDS.map(lambda words: words[0] + "".join(map(str.title, words[1:]))),
    NAME_WORDS.map(lambda words: "logger." + "_".join(words)),
)
PASSWORDS = st.text(string.printable[:95] + "é", min_size=4, max_size=30).map("Zq9{}7".format)
KEYS = st.text(string.ascii_letters + string.digits + "_-", min_size=8, max_size=60).map(
    "Zq9{}7".format
)
SYNTAXES = ["--{} {}", "--{}={}", "{}={}", "{}: {}", '"{}": "{}"', "{}='{}'", "a=1,{}={},b=2"]


@given(NAMES, PASSWORDS, st.sampled_from([str, repr, ascii, shlex.quote]))
def test_any_password_of_an_option_is_hidden_in_the_command_and_in_messages(name, password, spell):
    for arguments in ([f"--{name}", password], [f"--{name}={password}"]):
        redactor = Redactor({})
        redactor.add_arguments(arguments)
        assert "Zq9" not in " ".join(redactor.redact_arguments(arguments))
        assert "Zq9" not in redactor.redact_text(f"cannot log in with {spell(password)}.")


@given(NAMES, KEYS, st.sampled_from(SYNTAXES), st.sampled_from(["{}", "[rank0]: ({})", "x\n{}\ny"]))
def test_any_named_key_is_hidden_in_text(name, key, syntax, context):
    redacted = redact_text(context.format(syntax.format(name, key)))
    assert redacted == context.format(syntax.format(name, "<hidden>"))


FRAGMENTS = st.sampled_from(
    [
        "--token",
        "key",
        "password",
        "=",
        ":",
        " ",
        "'",
        '"',
        ",",
        "\\",
        "://",
        "@",
        KEY,
        "\udcff",
        "\n",
    ]
)


@given(st.lists(st.lists(FRAGMENTS | st.text(max_size=3), max_size=8).map("".join), max_size=5))
def test_redaction_accepts_any_text_and_keeps_the_argument_count(arguments):
    assert len(redact_arguments(arguments)) == len(arguments)
    text = " ".join(arguments)
    assert redact_text(text) == text or "<hidden>" in redact_text(text)
