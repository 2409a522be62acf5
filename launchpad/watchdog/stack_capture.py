"""Captures the Python stacks of a process with py-spy, and parses faulthandler dumps."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

from launchpad.host.py_spy import find_py_spy
from launchpad.watchdog.observations import Frame, Stack

_PY_SPY_TIMEOUT_S = 10
_MAX_ATTEMPTS = 3
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class StackCaptureError(Exception):
    """py-spy is missing, failed or timed out."""


async def capture_stacks(pid: int) -> list[Stack]:
    """Return the stacks of process `pid`, main thread first.

    `--nonblocking` only reads memory, so it cannot interrupt the rank's system calls, and it works
    on a stopped rank. On a busy rank it can read a frame while that changes, hence the retries.
    """
    program = find_py_spy()
    if program is None:
        raise StackCaptureError("py-spy is not installed")
    error_text = "no reason given"
    for _ in range(_MAX_ATTEMPTS):
        stdout, stderr = await _run_py_spy(
            program, "dump", "--nonblocking", "--json", "--pid", str(pid)
        )
        with suppress(ValueError):
            return _parse_threads(json.loads(stdout), pid)
        error_text = stderr.decode(errors="replace").strip().partition("\n")[0][:200] or error_text
    raise StackCaptureError(f"py-spy failed ({error_text})")


async def _run_py_spy(*command: str) -> tuple[bytes, bytes]:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        raise StackCaptureError(f"py-spy cannot run ({error.strerror})") from None
    try:
        return await asyncio.wait_for(process.communicate(), _PY_SPY_TIMEOUT_S)
    except TimeoutError:
        raise StackCaptureError("py-spy timed out") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _parse_threads(threads: list[dict[str, Any]], pid: int) -> list[Stack]:
    # Python lists its newest thread first. A forked child keeps only the thread that forked.
    threads.reverse()
    ordered = sorted(threads, key=lambda thread: thread.get("os_thread_id") != pid)
    # From Python 3.13, a specialized constructor call pushes a shim frame with no file or line.
    return [
        tuple(_parse_frame(frame) for frame in thread["frames"] if frame["line"])
        for thread in ordered
    ]


def _parse_frame(frame: dict[str, Any]) -> Frame:
    """Strip the class prefix, which only py-spy adds to a method's name (from Python 3.11)."""
    return Frame(frame["name"].rpartition(".")[2], frame["filename"], frame["line"])


def parse_faulthandler(dump: bytes) -> list[Stack]:
    """Return the stacks in `dump`, main thread first."""
    threads = re.split(r"(?m)^(?:Current t|T)hread 0x", dump.decode(errors="replace"))[1:]
    return [
        tuple(Frame(name, file, int(line)) for file, line, name in _DUMPED_FRAME.findall(thread))
        for thread in reversed(threads)
    ]
