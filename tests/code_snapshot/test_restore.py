"""What a restarted process reads after the working tree has changed."""

import os
import shutil
import subprocess
import sys

import pytest
from code_snapshot.helpers import FakeAgent, write_files

SECRET = "hf_" + "kQz7Rb2VnXw9LmPa4TyC8dHs3JfGe6UoNi"

PATH_REPORT = """\
import sys, traceback
import helper
print(__file__, sys.argv, sys.path, type(__loader__).__name__, sorted(globals()))
print(helper.__file__, helper.__spec__.origin, type(helper.__loader__).__name__)
print([(frame.filename, frame.line) for frame in traceback.extract_stack()])
helper.fail()
"""


def overwrite_sources(project):
    for path in project.rglob("*.py"):
        path.write_text("\n\nthis is not Python\n")


@pytest.mark.parametrize("change", ["edit", "delete"])
@pytest.mark.parametrize("command", ["./train.py x", "-m train x"])
def test_paths_and_tracebacks_equal_those_without_launchpad(project, python, command, change):
    write_files(project, {"train.py": PATH_REPORT, "helper.py": "def fail():\n    1 / 0\n"})
    expected = subprocess.run([python, *command.split()], capture_output=True, text=True)
    agent = FakeAgent(*command.split(), python=python)
    agent.start_attempt()
    for name in ("train.py", "helper.py"):
        os.unlink(name) if change == "delete" else write_files(project, {name: "\n\n\nedited("})
    agent.start_attempt()
    result = agent.execute()
    assert "1 / 0" in expected.stderr
    assert (result.returncode, result.stdout, result.stderr) == (
        1,
        expected.stdout,
        expected.stderr,
    )
    kind = "deleted" if change == "delete" else "modified"
    assert f"helper.py ({kind}), train.py ({kind})" in agent.messages[-1]


def test_traceback_of_a_first_attempt_shows_the_lines_that_ran(project, python):
    script = "import helper\nopen('helper.py', 'w').write('#\\n# edited\\n')\nhelper.fail()"
    write_files(project, {"train.py": script, "helper.py": "def fail():\n    1 / 0\n"})
    agent = FakeAgent("train.py", python=python)
    agent.start_attempt()
    assert "    1 / 0\n" in agent.execute().stderr
    assert agent.manager.read_source_line(str(project / "helper.py"), 2).strip() == "1 / 0"


def test_every_way_to_load_code_uses_the_snapshot(project, python):
    script = """
    import importlib.util, multiprocessing, os, runpy, subprocess, sys
    def work():
        import top
    if __name__ == '__main__':
        sys.path.insert(0, '.')
        import top, package.deep, namespace.module
        exec(open('top.py').read())
        runpy.run_path('top.py')
        spec = importlib.util.spec_from_file_location('other', 'top.py')
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        subprocess.run([sys.executable, 'top.py'])
        os.system(sys.executable + ' -m top')
        for method in ('spawn', 'forkserver'):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start()
            child.join()
    """
    modules = ("top.py", "src/package/deep.py", "src/namespace/module.py")
    write_files(project, {name: f"print({name!r}, flush=True)" for name in modules})
    write_files(project, {"tools/train.py": script, "src/package/__init__.py": ""})
    agent = FakeAgent("tools/train.py", python=python)
    agent.start_attempt()
    overwrite_sources(project)
    (project / "src/package").rename(project / "src/renamed")
    shutil.rmtree(project / "src/namespace")
    assert agent.run_attempt(PYTHONPATH=str(project / "src")) == [*modules, *["top.py"] * 7]


def test_added_modules_are_neither_imported_nor_listed(project, python):
    script = """
    import glob, importlib, os, pathlib, pkgutil, colorsys, utils
    print(utils.NAME, hasattr(colorsys, 'rgb_to_hsv'), importlib.util.find_spec('overrides'))
    for name in sorted(os.listdir('plugins')):
        if name.endswith('.py'):
            print(importlib.import_module('plugins.' + name[:-3]).NAME)
    print(*[module.name for module in pkgutil.iter_modules(['plugins'])])
    print(*sorted(glob.glob('plugins/*.py')), *sorted(pathlib.Path('plugins').glob('*.py')))
    print(os.path.isfile('plugins/a.py'), os.path.exists('plugins/c.py'))
    """
    files = dict.fromkeys(("utils.py", "plugins/a.py", "plugins/b.py"), "NAME = __name__")
    write_files(project, files | {"train.py": script})
    agent = FakeAgent("train.py", python=python)
    expected = agent.run_attempt()
    added = ("colorsys.py", "overrides.py", "utils/__init__.py")
    write_files(project, dict.fromkeys(added, "NAME = 'added'"))
    (project / "plugins/a.py").rename(project / "plugins/c.py")
    assert agent.run_attempt() == expected
    assert "plugins/a.py (deleted), plugins/c.py (added)" in agent.messages[-1]


def test_edit_during_a_restart_and_its_bytecode_are_ignored(project, python):
    write_files(project, {"train.py": "import late", "late.py": "print('old')"})
    agent = FakeAgent("train.py", python=python)
    agent.start_attempt()
    agent.start_attempt()
    status = (project / "late.py").stat()
    write_files(project, {"late.py": "print('new')"})
    os.utime(project / "late.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    subprocess.run([python, "-m", "py_compile", "late.py"], check=True)
    assert agent.read_output() == ["old"]


def test_script_that_rewrites_and_reloads_a_module_behaves_as_usual(project, python):
    script = """
    import importlib, os, pathlib, settings
    print(settings.VALUE)
    pathlib.Path('draft').write_text('VALUE = ' + os.environ['VALUE'])
    os.replace('draft', 'settings.py')
    print(importlib.reload(settings).VALUE)
    os.system('echo "VALUE = $VALUE" > generated.py')
    importlib.invalidate_caches()
    print(importlib.import_module('generated').VALUE)
    """
    write_files(project, {"train.py": script, "settings.py": "VALUE = 0"})
    agent = FakeAgent("train.py", python=python)
    assert agent.run_attempt(VALUE="11") == ["0", "11", "11"]
    assert agent.run_attempt(VALUE="22") == ["0", "22", "22"]


def test_work_on_other_files_does_not_count_as_writing_a_module(project, python):
    script = """
    import contextlib, os, shutil
    os.makedirs('out')
    shutil.copy('late.py', 'out')
    shutil.rmtree('out')
    with contextlib.suppress(OSError):
        os.rename(os.getcwd() + '/.', os.getcwd() + '/../.')
    import late
    """
    write_files(project, {"train.py": script, "late.py": "print('old')"})
    agent = FakeAgent("train.py", python=python)
    agent.start_attempt()
    overwrite_sources(project)
    assert agent.run_attempt() == ["old"]


def test_module_that_the_first_attempt_generated_is_restored_by_a_new_leader(project, tmp_path):
    script = f"""
    import os, sys
    if not os.path.exists('{tmp_path}/objective.py'):
        open('{tmp_path}/objective.py', 'w').write('print("baseline")')
    sys.path.append('{tmp_path}')
    import objective
    """
    write_files(project, {"train.py": script})
    first = FakeAgent("train.py")
    assert first.run_attempt() == ["baseline"]
    write_files(tmp_path, {"objective.py": "print('the next experiment')"})
    assert FakeAgent("train.py", run_directory=first.run_directory).run_attempt() == ["baseline"]


def test_late_module_of_a_package_outside_the_project_is_restored(project, tmp_path):
    script = "import os, library\nif 'LATE' in os.environ: import library.late"
    write_files(project, {"train.py": script})
    write_files(tmp_path, {"src/library/__init__.py": "", "src/library/late.py": "print('old')"})
    agent = FakeAgent("train.py")
    agent.run_attempt(PYTHONPATH=str(tmp_path / "src"))
    overwrite_sources(tmp_path / "src")
    assert agent.run_attempt(PYTHONPATH=str(tmp_path / "src"), LATE="1") == ["old"]


def test_configuration_is_restored_unless_the_job_writes_it(project, python):
    script = """
    import pathlib, sys
    with open(sys.argv[1].partition('=')[2]) as file:
        print(file.name, file.read(), pathlib.Path('conf/model.yaml').read_text())
    step = int(open('state.yaml').read())
    open('state.yaml', 'w').write(str(step + 1))
    print(step, open('data.json').read())
    """
    names = ("../run.json", "conf/model.yaml", "data.json")
    write_files(project, dict.fromkeys(names, "old") | {"train.py": script, "state.yaml": "0"})
    agent = FakeAgent("train.py", "--config=../run.json", python=python)
    assert agent.run_attempt() == ["../run.json", "old", "old", "0", "old"]
    write_files(project, dict.fromkeys(names, "new"))
    (project / "conf/model.yaml").unlink()
    assert agent.run_attempt() == ["../run.json", "old", "old", "1", "new"]
    assert agent.messages[-1].endswith("read as they are now: state.yaml (modified)")


@pytest.mark.parametrize("command", ["bash -e run.sh", "./run.sh"])
def test_shell_script_keeps_its_name_and_its_own_edits(project, command):
    shell_script = f"""\
    #!/usr/bin/env bash
    echo "$0" "${{BASH_SOURCE[0]}}" "$1" $LINENO
    echo "$VALUE" > config.yaml
    {sys.executable} train.py
    """
    files = {"run.sh": shell_script, "other.sh": "", "config.yaml": "0"}
    write_files(project, files | {"train.py": "print(open('config.yaml').read())"})
    (project / "run.sh").chmod(0o755)
    agent, name = FakeAgent("--wrap", "--", *command.split(), "x"), command.split()[-1]
    assert agent.run_attempt(VALUE="1") == [name, name, "x", "2", "1"]
    write_files(project, dict.fromkeys(("run.sh", "other.sh", "train.py"), "exit(1)"))
    assert agent.run_attempt(VALUE="2") == [name, name, "x", "2", "2"]
    assert agent.messages[-1].endswith("read as they are now: other.sh (modified)")


def test_secrets_are_restored_from_memory_and_never_stored(project, tmp_path):
    source = f"TOKEN = '{SECRET}'\nprint('old')"
    files = {"keys.py": source, "../outside/more.py": source, "hub.yaml": f"token: {SECRET}"}
    files |= {".env": f"HF_TOKEN={SECRET}", "long.py": "#\n" * 200_000 + source}
    write_files(project, files | {"train.py": "import keys, more"})
    agent, search_path = FakeAgent("train.py"), str(project.parent / "outside")
    agent.run_attempt(PYTHONPATH=search_path)
    overwrite_sources(project.parent)
    assert agent.run_attempt(PYTHONPATH=search_path) == ["old", "old"]
    stored = [path.read_bytes() for path in agent.run_directory.path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in content for content in stored)
    (event,) = [e for e in agent.run_directory.read_events() if e["type"] == "code-snapshot"]
    assert event["withheld"] == ["hub.yaml", "keys.py", "long.py"]


def test_snapshot_stays_in_memory_when_the_disk_is_nearly_full(project, monkeypatch):
    monkeypatch.setattr("launchpad.host.disk_budget.MAX_SHARE", 0)
    write_files(project, {"train.py": "print('old')"})
    agent = FakeAgent("train.py")
    agent.start_attempt()
    overwrite_sources(project)
    assert agent.run_attempt() == ["old"]
    assert list(agent.run_directory.path.rglob("*.pax")) == []


def test_without_a_snapshot_a_restart_runs_the_current_code(project):
    write_files(project, {"train.py": "print('old')"})
    agent = FakeAgent("--no-code-snapshot", "train.py")
    agent.start_attempt()
    write_files(project, {"train.py": "print('new')"})
    assert agent.run_attempt() == ["new"]
    assert not (agent.run_directory.path / "code-snapshot").exists()
