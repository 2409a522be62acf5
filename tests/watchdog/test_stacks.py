"""py-spy's stacks of the current Python."""

import asyncio
import os
import subprocess
import sys

from launchpad.watchdog.rank_activity import find_user_frame
from launchpad.watchdog.stack_capture import capture_stacks

# After many calls, the interpreter runs the constructor of Wave_read behind a shim frame.
SCRIPT = """
import ctypes, wave
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))  # PR_SET_PTRACER, for Yama
with wave.open("clip.wav", "wb") as file:
    file.setparams((1, 2, 8000, 0, "NONE", ""))

def fetch_batch(path):
    wave.open(path).close()

for path in ["clip.wav"] * 500 + ["fifo"]:
    fetch_batch(path)
"""


def test_shim_frame_of_a_constructor_is_not_user_code(workspace):
    script = workspace.write("train.py", SCRIPT)
    os.mkfifo(workspace.path / "fifo")
    process = subprocess.Popen([sys.executable, script], cwd=workspace.path)
    try:
        # This returns once the script has opened the other end; its read then blocks.
        with open(workspace.path / "fifo", "wb"):
            stack = asyncio.run(capture_stacks(process.pid))[0]
    finally:
        process.kill()
        process.wait()
    assert "__init__" in [frame.function for frame in stack]
    assert find_user_frame(stack) == ("fetch_batch", str(script), 8)
