"""A wrapped process reports its true exit code, however it exits."""

import subprocess
import sys

import pytest
from harness import ROOT, old_python

PROGRAM = """
import os, sys
module = {}
exec(open(sys.argv[1]).read(), module)
def send_message(message, files):
    if files:  # pass the pipe to a reader that outlives this process
        import subprocess
        subprocess.Popen(["od", "-An", "-tu1"], stdin=files[0])
    else:
        os.write(1, b"%d" % message["code"])
module["ExitCodeReporter"](send_message).enable()
exec(sys.argv[2])
"""


@pytest.mark.parametrize("get_python", [lambda: sys.executable, old_python], ids=["new", "old"])
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("pass", 0),
        ("raise SystemExit(3)", 3),
        ("exit('no such file')", 1),
        ("1 / 0", 1),
        ("os._exit(7)", 7),
        ("os.fork() or sys.exit(5); os.wait()", 0),
    ],
)
def test_reported_exit_code_is_the_actual_one(get_python, statement, expected):
    module_path = ROOT / "launchpad/probe/wrapped/exit_code.py"
    command = [get_python(), "-c", PROGRAM, module_path, statement]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert result.returncode == int(result.stdout) == expected
