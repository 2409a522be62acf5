"""The built-in catalogue, its generated page, and the validation of site files."""

import re
from pathlib import Path

import pytest

from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.diagnosis.causes_page import render_causes_page
from launchpad.diagnosis.log_diagnosis import diagnose_bytes
from launchpad.errors import LaunchpadError
from launchpad.policy.failure import Failure
from launchpad.policy.restart_limits import check_restart_limits

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def load_site_file(tmp_path):
    def load_site_file(text):
        (tmp_path / "causes.yaml").write_bytes(text.encode())
        return load_catalogue(tmp_path / "causes.yaml")

    return load_site_file


def test_causes_page_is_up_to_date(catalogue):
    assert (DOCS / "causes.md").read_text() == render_causes_page(catalogue), (
        "run: python -m launchpad.diagnosis.causes_page > docs/causes.md"
    )


def test_every_pattern_compiles_and_every_cause_has_a_fix(catalogue):
    catalogue.prepare()
    assert all(cause.title and cause.fix for cause in catalogue.causes.values())


@pytest.mark.parametrize("encode_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_documented_site_file_extends_the_catalogue(load_site_file, encode_text):
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "diagnosis.md").read_text(), re.S)[1]
    catalogue = load_site_file(encode_text(example))

    evicted = b"OSError: [Errno 108] Cannot send after transport endpoint shutdown: '/scratch/a'\n"
    assert diagnose_bytes(evicted, catalogue).cause == "scratch-evicted"
    assert check_restart_limits([Failure("scratch-evicted")], 3, catalogue).excludes_node
    assert "quota-report" in diagnose_bytes(b"OSError: Disk quota exceeded\n", catalogue).fix
    assert "quota-report" not in load_catalogue()["disk-full"].fix


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("- a\n", "one entry for each cause"),
        ("a: [\n", "not valid YAML"),
        pytest.param("a: " + "[" * 3000, "not valid YAML", id="deep"),
        pytest.param("#" * (2 << 20), "at most 1 MB", id="large"),
        ("My Cause: {}", "lower-case"),
        ("mine: {title: t}", "needs a fix"),
        ("mine: text", "expected keys"),
        ("killed: {signature: [abcd]}", "did you mean signatures"),
        ("killed: {restart: never}", "unknown restart rule"),
        ("killed: {follows: [host-ooom]}", "did you mean host-oom"),
        ("killed: {follows: [[a]]}", "list of ids"),
        ("killed: {signatures: abcd}", "must be a list"),
        ("killed: {signatures: [ab]}", "4 to 200 bytes"),
        ("killed:\n  signatures:\n    - Error: gone", "put quotes around"),
        ("killed: {signatures: [{text: abcd, pattern: '('}]}", "not a valid regular expression"),
        ("killed: {signatures: [{text: abcd, weight: sure}]}", "unknown weight"),
    ],
)
def test_invalid_site_file_raises_a_specific_error(load_site_file, text, expected_error):
    with pytest.raises(LaunchpadError, match=expected_error):
        load_site_file(text)


def test_error_names_a_missing_site_file(tmp_path):
    with pytest.raises(LaunchpadError, match=r"gone\.yaml: No such file"):
        load_catalogue(tmp_path / "gone.yaml")
