"""The manual's reference pages match the code, and its links and file paths are valid."""

import json
import re
import runpy

import pytest
from harness import ROOT
from recorded_runs import extract_run

from launchpad.diagnosis.result import Diagnosis
from launchpad.preflight.check_runner import CHECK_IDS

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_table_keys(page_name, heading):
    """Return the names in the first column of the table under `heading`."""
    section = (DOCS / page_name).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\|([^|]*)\|", section, re.M)
    return {key for cell in first_cells for key in re.findall(r"`([^`]+)`", cell)}


def test_commands_page_is_up_to_date():
    render_page = runpy.run_path(str(DOCS / "generate_commands.py"))["render_commands_page"]
    assert (DOCS / "commands.md").read_text() == render_page(), (
        "run: python docs/generate_commands.py > docs/commands.md"
    )


def test_checks_page_lists_every_check():
    assert list_table_keys("checks.md", "What is checked") == set(CHECK_IDS)


def test_environment_page_lists_exactly_the_variables_in_the_source():
    def find_variables(text):
        """The page lists the POD_ and HIDDEN_ variables by their prefix."""
        return set(re.findall(r"LAUNCHPAD_(?:POD_|HIDDEN_|[A-Z_]+)", text))

    sources = [*(ROOT / "launchpad").rglob("*.py"), *(ROOT / "templates").rglob("*.*")]
    source_variables = find_variables("\n".join(path.read_text() for path in sources))
    assert find_variables((DOCS / "environment.md").read_text()) == source_variables


def test_json_page_lists_every_key_of_a_diagnosis():
    assert list_table_keys("json.md", "diagnose") == Diagnosis().to_json().keys()


def test_json_page_lists_only_keys_that_the_commands_print(workspace):
    run_directory = extract_run("plain", workspace).run_directory
    report, frame = (
        json.loads(workspace.cli(command, "--json", run_directory, check=True).stdout)
        for command in ("report", "top")
    )
    for heading, printed in (
        ("status and report", report),
        ("An attempt", report["attempts"][0]),
        ("top", frame),
    ):
        documented_keys = {key.partition(".")[0] for key in list_table_keys("json.md", heading)}
        assert documented_keys and documented_keys <= printed.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        target_file = page.parent / path if path else page
        assert target_file.exists(), target
        assert not anchor or anchor in list_anchors(target_file), target


def test_readme_links_to_every_page():
    linked_names = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked_names == {page.name for page in DOCS.glob("*.md")}


@pytest.mark.parametrize("page_path", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_module_paths_exist(page_path):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / page_path).read_text())
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "launchpad" / path).exists(), path
