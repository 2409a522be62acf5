"""`report --html`, as rendered by Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from harness import ROOT, require
from hypothesis import given
from hypothesis import strategies as st

from launchpad.record.memory_history import MAX_POINTS, MemoryHistory
from launchpad.views.stack_tree import build_stack_tree

# The page forbids scripts, so an enclosing page inspects it through an iframe.
INSPECTOR_PAGE = """
<iframe src="page.html" width="1000" height="800"></iframe><iframe src="page.html" width="400">
</iframe><pre id="seen"></pre>
<script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const height = page.body.scrollHeight;
  const boxes = all("svg text").map(e => e.getBoundingClientRect());
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  all("details").forEach(details => details.open = true);
  document.getElementById("seen").textContent = JSON.stringify({
    height,
    title: page.title,
    text: page.body.innerText,
    background: getComputedStyle(page.body).backgroundColor,
    foreground: getComputedStyle(page.body).color,
    externalResources:
      all("script, img, link, iframe, object, [src], [href]:not([href^='#'])").length,
    deadLinks: all("[href^='#']").filter(a => !page.querySelector(a.getAttribute("href"))).length,
    overlaps: boxes.filter((a, n) => boxes.slice(0, n).some(b => meet(a, b))).length,
    overflows:
      [0, 1].map(n => frames[n].document.documentElement.scrollWidth > frames[n].innerWidth),
    marks: all("#timeline a.failed").length,
    drawn: all("#timeline .part, .memory .line").filter(path => path.getTotalLength() > 0)
      .map(path => path.textContent),
    suspects: all(".suspect").map(branch => branch.innerText),
  });
};
</script>
"""


def inspect_page(workspace, run, *flags):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    require(browser, "chromium")
    workspace.cli("report", run, "--html", "page.html", check=True)
    disabled_features = "gpu quic background-networking component-update sync"
    command = [
        *(browser, "--headless", "--no-first-run", "--allow-file-access-from-files", *flags),
        *(f"--disable-{feature}" for feature in disabled_features.split()),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={workspace.path / 'profile'}",
        *("--dump-dom", workspace.write("inspector.html", INSPECTOR_PAGE).as_uri()),
    ]
    result = subprocess.run(command, env=workspace.env, capture_output=True, text=True, timeout=180)
    rendered = json.loads(html.unescape(re.search(r'"seen">(.*?)</pre>', result.stdout, re.S)[1]))
    assert (rendered["externalResources"], rendered["deadLinks"], rendered["overlaps"]) == (0, 0, 0)
    assert rendered["overflows"] == [False, False]
    return rendered


def get_brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour))) / 3


def test_a_real_crash_and_hang_are_shown_with_logs_as_text(workspace, recovered_run):
    rendered = inspect_page(workspace, recovered_run.folder.path)
    assert rendered["title"] == f"launchpad run {recovered_run.folder.id}"
    assert "<script>document.title = 'ran'</script> wandb.api_key=<hidden>" in rendered["text"]
    assert not re.search("hunter2|5esame|j0b", (workspace.path / "page.html").read_text())
    assert "logged in with <hidden> and <hidden>" in rendered["text"]
    assert "killed on rank 1" in rendered["text"]
    assert "rank-stalled on rank 1 at train.py:" in rendered["text"]
    assert re.match(r"rank 1\nmain train.py:\d+\nload_batch train.py:\d+", rendered["suspects"][0])
    assert rendered["marks"] == 2
    assert {"training", "redone work", "detection", "restart", "rank 0", "rank 1"} <= {
        *rendered["drawn"]
    }
    assert (
        get_brightness(rendered["background"]) > 200 > 60 > get_brightness(rendered["foreground"])
    )


def test_page_of_a_thousand_ranks_and_a_hundred_attempts_is_legible_in_dark_mode(
    workspace, large_run
):
    rendered = inspect_page(workspace, large_run, "--blink-settings=preferredColorScheme=0")
    assert (workspace.path / "page.html").stat().st_size < 400_000
    assert rendered["height"] < 3500
    assert (rendered["marks"], rendered["text"].count("What\na simulated fault")) == (99, 99)
    assert "rank 666, peak 2" in rendered["text"]
    assert "load_shard data/reader.py:31" in rendered["suspects"][0]
    assert (
        get_brightness(rendered["foreground"]) > 200 > 60 > get_brightness(rendered["background"])
    )


def test_every_text_of_a_record_is_escaped_and_redacted(workspace):
    run = shutil.copytree(ROOT / "tests" / "records" / "format-1", workspace.path / "run")
    events = (run / "events.jsonl").read_text()
    for word in ("a bad batch", "train.py", "node-a", "checkpoint.pt", "compiles", "user-error"):
        events = events.replace(word, "<b id=x> from-the-environment password: 'p4ss word' \\udcff")
    (run / "events.jsonl").write_text(events)
    (run / "attempt-0" / "rank-1.log").write_text("</pre><b id=x> so p4ss word it is\n")
    (run / "attempt-0" / "stacks-0.txt").write_text("rank 1: <b id=x>\n")
    workspace.cli("report", run, "--html=p.html", env={"MY_TOKEN": "from-the-environment"})
    page = (workspace.path / "p.html").read_text()
    assert not re.search("<b id=x|from-the-env|p4ss", page)
    assert "rank 1: &lt;b id=x&gt;" in page
    assert "so &lt;hidden&gt; it is" in page


def test_page_is_written_for_any_state_and_never_overwrites_another_file_type(workspace):
    workspace.write("run/events.jsonl", '{"type": "submitted", "time": 1}\n')
    assert ">queued<" in workspace.cli("report", "run", "--html=-", check=True).stdout
    workspace.write("run/events.jsonl", "")
    workspace.cli("report", "run", "--html=page.html", check=True)
    script = workspace.write("train.py", "precious")
    for target, expected_error in ((script, "is not a page"), ("no/page.html", "cannot write")):
        result = workspace.cli("report", "run", "--html", target)
        assert (result.returncode, expected_error in result.stderr) == (2, True)
    assert script.read_text() == "precious"


@given(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=6), min_size=1, max_size=8))
def test_path_of_each_rank_in_the_tree_equals_its_stack(stacks):
    rank_stacks = [
        {"ranks": [rank], "frames": [[name, "f.py:1", True] for name in reversed(stack)]}
        for rank, stack in enumerate(stacks)
    ]
    for rank, stack in enumerate(stacks):
        branches, path = build_stack_tree(rank_stacks, [0]), []
        while branches:
            (branch,) = (branch for branch in branches if rank in branch.ranks)
            path, branches = path + [row[0] for row in branch.rows], branch.branches
        assert path == stack


def test_memory_history_of_a_month_is_bounded_and_keeps_spikes():
    history, month_s = MemoryHistory(), 30 * 86400
    for now in range(0, month_s, 600):
        history.add(
            now, {rank: (9 if (rank, now) == (13, 600_000) else 1) << 30 for rank in range(20)}
        )
    recorded = history.to_json()
    assert MAX_POINTS / 2 <= len(recorded["times"]) <= MAX_POINTS
    assert (recorded["lines"][0]["rank"], recorded["peaks_mb"][13]) == (13, 9216)
    assert recorded["times"][recorded["most_mb"].index(9216)] == pytest.approx(
        600_000, abs=month_s / 40
    )
    assert set(recorded["median_mb"]) == {1024}
