"""A preloaded import gives the result of a cold one, even if only a restart changes its inputs."""

import sys
import textwrap

import pytest
from harness import blame, middle_python, old_python
from standby_rig import StandbyRig

LIBRARY = """
import logging, os, random, sys
import helper
try:
    import plugin
except ImportError:
    plugin = None
VALUE = {expression}
"""
SCRIPT = """
import os, sys
is_resuming = os.path.exists("checkpoint")
{side_effect}
if is_resuming:
{change}
import library
print("library value", library.VALUE)
"""
SIDE_EFFECT = "print('started'); open('log', 'a').write('started\\n')"
READS_MODE = "os.environ.get('MODE')"
# The change that only a resumed attempt makes, and the library's expression that it alters.
CHANGES = {
    "variable": ("os.environ['MODE'] = 'resume'", READS_MODE),
    "setdefault": ("os.environ.setdefault('MODE', 'resume')", READS_MODE),
    "update": ("os.environ.update(MODE='resume')", READS_MODE),
    "alias": ("from os import environ as env; env['MODE'] = 'resume'", READS_MODE),
    "computed-name": ("os.environ['MO' + 'DE'] = 'resume'", READS_MODE),
    "removed-variable": ("del os.environ['PATH']", "'PATH' in os.environ"),
    "function": ("import setup; setup.configure()", READS_MODE),
    "module": ("import resume_settings", READS_MODE),
    "after-a-dependency": ("import helper; os.environ['MODE'] = 'resume'", READS_MODE),
    "seed": ("import random; random.seed(1)", "random.random() == random.Random(1).random()"),
    "shadowing-path": ("sys.path.insert(0, 'patched')", "helper.NAME"),
    "optional-module": ("sys.path.append('plugins')", "plugin is None"),
    "working-directory": ("os.chdir('patched')", "os.path.basename(os.getcwd()) == 'patched'"),
    "arguments": ("sys.argv.append('--resume')", "'--resume' in sys.argv"),
    "stub-module": ("sys.modules['plugin'] = os", "plugin is None"),
    "root-logger": (
        "import logging; logging.basicConfig(level=10)",
        "logging.basicConfig(level=40), logging.root.level",
    ),
}


@pytest.fixture
def rig(tmp_path, request):
    rig = StandbyRig(tmp_path, getattr(request, "param", lambda: sys.executable)())
    rig.write("env/site-packages/helper.py", "NAME = 'installed'")
    rig.write("patched/helper.py", "NAME = 'patched'")
    rig.write("plugins/plugin.py", "")
    rig.write("setup.py", "import os\ndef configure():\n    os.environ['MODE'] = 'resume'")
    rig.write("resume_settings.py", "import os\nos.environ['MODE'] = 'resume'")
    yield rig
    rig.close()


def write_job(rig, change, expression, side_effect=""):
    rig.write("env/site-packages/library.py", LIBRARY.format(expression=expression))
    change = textwrap.indent(change, "    ")
    rig.write("train.py", SCRIPT.format(change=change, side_effect=side_effect))


def resume_from_standby(rig, **options):
    plan = rig.record_plan()
    return rig.run_from_standby(plan, (rig.directory / "checkpoint").touch, **options)


def check_resumed_attempt(rig, name, side_effect):
    write_job(rig, *CHANGES[name], side_effect)
    first_output = rig.run_without_probe()
    result = resume_from_standby(rig)
    if side_effect:
        assert (rig.directory / "log").read_text() == "started\n" * 3
        assert "may change in a later attempt" in result.refusal
    assert result.exit_code == 0
    assert result.output == rig.run_without_probe() != first_output
    return result


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_any_side_effect_leads_to_a_cold_import(rig, name):
    result = check_resumed_attempt(rig, name, "")
    assert "library" in (result.invalidation or result.refusal)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_a_side_effect_is_refused_during_preloading(rig, name):
    check_resumed_attempt(rig, name, SIDE_EFFECT)


@pytest.mark.parametrize("rig", [middle_python, old_python], indirect=True, ids=["middle", "old"])
@pytest.mark.parametrize("side_effect", ["", SIDE_EFFECT], ids=["verified", "refused"])
def test_older_interpreters_detect_a_change(rig, side_effect):
    result = check_resumed_attempt(rig, "variable", side_effect)
    assert bool(result.invalidation) != bool(side_effect)


@pytest.mark.parametrize("side_effect", ["", SIDE_EFFECT], ids=["verified", "analyzed"])
@pytest.mark.parametrize(
    "change",
    [
        "os.environ['UNRELATED'] = '1'",
        "import random; random.seed(1)",
        "sys.argv.append('--resume')",
        "def unused(): os.environ['MODE'] = 'resume'",
    ],
)
def test_a_change_that_the_import_ignores_keeps_the_standby(rig, change, side_effect):
    write_job(rig, change, READS_MODE, side_effect)
    result = resume_from_standby(rig)
    assert (result.refusal, result.invalidation) == (None, None)
    assert "library" in result.preloaded_modules
    assert result.output == rig.run_without_probe()


def test_conditions_that_every_attempt_evaluates_identically_keep_the_standby(rig):
    rig.write("env/site-packages/library.py", LIBRARY.format(expression=READS_MODE))
    script = """
        import os, sys
        def main():
            os.environ["MODE"] = "set after the import"
        print("started")
        if "src" not in sys.path:
            sys.path.insert(0, "src")
        import library
        main()
    """
    rig.write("train.py", script)
    result = resume_from_standby(rig)
    assert (result.preloaded_modules, result.invalidation) == (["library"], None)


def test_a_replayed_variable_that_a_later_attempt_overrides_is_refused(rig):
    write_job(rig, *CHANGES["variable"], f"os.environ['MODE'] = 'first'\n{SIDE_EFFECT}")
    result = resume_from_standby(rig)
    assert (result.exit_code, result.output) == (0, "started\nlibrary value resume\n")


def test_a_submodule_whose_import_cannot_be_observed_is_refused(rig):
    rig.write("env/site-packages/package/__init__.py", "")
    rig.write("env/site-packages/package/settings.py", f"import os\nVALUE = {READS_MODE}")
    script = """
        import os, package
        if os.path.exists("checkpoint"):
            os.environ["MODE"] = "resume"
        from package import settings
        print(settings.VALUE)
    """
    rig.write("train.py", script)
    result = resume_from_standby(rig)
    assert (result.preloaded_modules, result.output) == (["package"], "resume\n")


@pytest.mark.parametrize("expression", ["sys.argv[1:]", "list(sys.argv)"])
def test_resume_arguments_reach_a_library_that_reads_them(rig, expression):
    write_job(rig, "pass", expression)
    result = resume_from_standby(rig, arguments=["--resume"])
    assert "--resume" in result.output
    assert result.output == rig.run_without_probe("--resume")


def test_a_library_that_creates_a_temporary_file_in_the_project_is_preloaded(rig):
    write_job(rig, "pass", "bool(__import__('tempfile').TemporaryFile(dir='.').close())")
    assert resume_from_standby(rig).refusal is None


def test_a_library_that_opens_a_project_file_is_not_preloaded(rig):
    write_job(rig, "open('settings', 'w').write('resume')", "open('settings').read()")
    rig.write("settings", "first")
    result = resume_from_standby(rig)
    assert result.refusal == "library, as it opens settings"
    assert result.output == "library value resume\n"


def test_a_scan_of_sys_path_for_entry_points_keeps_the_standby(rig):
    expression = "len(__import__('importlib.metadata').metadata.entry_points(group='none'))"
    write_job(rig, "pass", f"sys.path.append('absent'), {expression}")
    assert resume_from_standby(rig).refusal is None


def test_a_fault_in_the_preloader_does_not_start_the_script(rig):
    write_job(rig, "pass", "None")
    plan = rig.record_plan()
    del plan["steps"][0]["must_keep"]
    result = rig.run_from_standby(plan)
    assert "could not be examined (KeyError" in result.refusal
    assert result.output == "library value None\n"


def test_a_script_that_branches_on_sys_modules_sees_no_preloaded_module(rig):
    write_job(rig, "assert 'helper' not in sys.modules", "None")
    result = resume_from_standby(rig)
    assert (result.exit_code, result.preloaded_modules) == (0, [])


def test_lazy_imports_work_cold_and_from_standby(rig):
    rig.write("env/site-packages/library/__init__.py", "lazy import csv\nVALUE = 1")
    rig.write("env/site-packages/library/part.py", "VALUE = 2")
    script = """
        import xml, library
        lazy import xml.dom.minidom
        lazy from wsgiref import headers
        lazy from library import VALUE, part
        print(library.csv.__name__, xml.dom.minidom.parseString("<a/>").toxml())
        print(headers.__name__, VALUE, part.VALUE)
    """
    rig.write("train.py", script)
    result = resume_from_standby(rig)
    assert (result.refusal, result.invalidation) == (None, None)
    assert {"wsgiref", "library.part"} <= set(result.preloaded_modules)
    assert result.output == rig.run_without_probe()


@pytest.mark.parametrize(
    ("change", "expected_causes"),
    [
        ("os.environ['MODE'] = 'resume'", ["killed", None]),
        # No analysis of the source can see this change, and it follows a side effect.
        ("exec(\"os.environ['MODE'] = 'resume'\")", ["killed", "stale-standby", None]),
    ],
    ids=["before-side-effects", "undetectable-in-source"],
)
def test_a_run_continues_cold_after_an_invalid_import(launch, workspace, change, expected_causes):
    workspace.write("env/site-packages/library.py", f"import os\nVALUE = {READS_MODE}")
    script = f"""
        import os, sys, time
        is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
        if is_restart:
            {change}
        import library
        print("library value", library.VALUE)
        sys.modules["_launchpad_probe.rank"].Probe.current.count_step()
        time.sleep(0 if is_restart else 3600)
    """
    environment = {"PYTHONPATH": str(workspace.path / "env/site-packages")}
    run = launch("--max-restarts=1", workspace.write("train.py", script), env=environment)
    run.wait_for_standby()
    run.kill_rank(0)
    assert [cause for cause, _ in blame(run.finish())] == expected_causes
    assert run.output.count("library value resume") == run.output.count("library value None") == 1
    assert "standby dropped: library depends on the variable MODE" in run.output
