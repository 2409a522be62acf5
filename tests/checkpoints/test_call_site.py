"""How the call site identifies a trainer's call."""

import importlib

import pytest

from launchpad.probe.checkpointing import call_site


@pytest.mark.parametrize(
    ("library", "is_search"),
    [
        ("def call(trial):\n    while True:\n        return trial()", True),
        ("def call(trial):\n    return [trial() for _ in 'a'][0]", True),
        ("def call(trial):\n    for _ in 'ab':\n        pass\n    return trial()", False),
    ],
)
def test_a_call_from_any_librarys_loop_is_a_search(workspace, monkeypatch, library, is_search):
    name = f"tuner_{workspace.mark}"
    monkeypatch.syspath_prepend(workspace.write(f"site-packages/{name}.py", library).parent)
    get_stack = call_site.frames.get_stack
    monkeypatch.setattr(call_site.frames, "get_stack", lambda frame: get_stack(frame)[:3])
    call = importlib.import_module(name).call(lambda: call_site.get_call_site())
    assert call["searching"] == is_search
