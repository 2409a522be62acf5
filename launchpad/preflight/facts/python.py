"""Describes the job's Python, its torch build and the script, without importing torch."""

import mmap
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from launchpad.host.memory import read_text
from launchpad.preflight.helper_process import HelperError, run_helper
from launchpad.serialization import Key, decode_record
from launchpad.spec.job import JobSpec

TIMEOUT_S = 30
Version = tuple[int, ...]
_ARCHITECTURE_LIST = rb"sm_(?<=\0sm_)[0-9]+[a-z]?(?: (?:sm|compute)_[0-9]+[a-z]?)*(?=\0)"


class TorchBuild(NamedTuple):
    version: str
    directory: str
    cuda: Version | None = None
    other_vendor: str | None = None
    nccl: Version | None = None
    """None where NCCL is linked into torch or comes from the system."""
    architectures: tuple[str, ...] = ()


class ScriptInfo(NamedTuple):
    fault: Annotated[str, Key("fault")] = ""
    detail: Annotated[str, Key("detail")] = ""
    verified: Annotated[str, Key("verified")] = ""
    """What was verified about the script, such as that it compiles."""
    text: Annotated[str, Key("text")] = ""
    is_uncertain: Annotated[bool, Key("doubtful")] = False
    """The script may start despite `fault`."""


class PythonInfo(NamedTuple):
    path: str
    version: Version = ()
    error: str = ""
    torch: TorchBuild | None = None
    script: ScriptInfo = ScriptInfo()


def read_python(python: str, spec: JobSpec, env: Mapping[str, str], for_nvidia: bool) -> PythonInfo:
    # torchrun passes `-- -O train.py` through to Python, and expands the macro for each rank.
    names_one_script = (
        bool(spec.script) and spec.script[0] != "-" and "${local_rank}" not in spec.script
    )
    is_program = spec.no_python and not spec.run_path
    kind = "module" if spec.module else "file"
    arguments = [kind, spec.script] if names_one_script and not is_program else []
    try:
        report = run_helper(python, "inspect_python.py", arguments, env, TIMEOUT_S, spec.cwd)
    except HelperError as error:
        return PythonInfo(python, error=str(error))
    script_report = report["script"]
    if names_one_script and is_program:
        script = _read_program(spec.script, spec.cwd, env)
    elif "file" in script_report:
        script = ScriptInfo(verified="compiles", text=read_text(script_report["file"]))
    else:
        script = decode_record(ScriptInfo, script_report)
    torch = _read_torch(report["torch"], report["path"], for_nvidia) if report["torch"] else None
    return PythonInfo(python, report["version"], torch=torch, script=script)


def count_devices(python: str, env: Mapping[str, str]) -> int:
    """Return torch's device count. This is slow, because the helper imports torch."""
    try:
        return int(run_helper(python, "count_devices.py", [], env, 4 * TIMEOUT_S)["count"])
    except HelperError:
        return 0


def parse_version(text: str) -> Version:
    match = re.match(r"[0-9]+(\.[0-9]+)*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def _read_torch(directory: str, search_path: list[str], for_nvidia: bool) -> TorchBuild:
    assignment = r"""(?m)^(\w+)(?::[^=\n]*)? *= *['"]([^'"\n]*)"""
    build = dict(re.findall(assignment, read_text(f"{directory}/version.py")))
    cuda = parse_version(build.get("cuda", "")) or None
    vendor = "AMD" if build.get("hip") else "Intel" if build.get("xpu") else None
    torch = TorchBuild(build.get("__version__", ""), directory, cuda, vendor)
    if not (cuda and for_nvidia):
        return torch
    return torch._replace(
        nccl=_find_nccl_version([os.path.dirname(directory), *search_path], cuda[0]),
        architectures=_read_architectures(f"{directory}/lib/libtorch_python.so"),
    )


def _find_nccl_version(directories: list[str], cuda_major: int) -> Version | None:
    """Read the version from the name of the NCCL wheel that torch's wheel depends on."""
    for directory in directories:
        for dist_info in Path(directory).glob(f"nvidia_nccl_cu{cuda_major}-*.dist-info"):
            return parse_version(dist_info.name.partition("-")[2])
    return None


def _read_architectures(library: str) -> tuple[str, ...]:
    """Read the string that `torch.cuda.get_arch_list()` splits, such as `sm_80 compute_90`."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            matches = re.finditer(_ARCHITECTURE_LIST, image)
            longest = max([match[0] for match in matches], key=len, default=b"")
    except OSError, ValueError:
        return ()
    return tuple(longest.decode().split())


def _read_program(name: str, cwd: Path, env: Mapping[str, str]) -> ScriptInfo:
    """Resolve the program of --no-python, which is searched on PATH unless `name` has a slash."""
    directories = [""] if "/" in name else os.get_exec_path(env)
    paths = filter(None, (shutil.which(str(cwd / directory / name)) for directory in directories))
    if programs := [_read_executable(path, cwd) for path in paths]:
        # A program that cannot start is skipped in favor of the next one on PATH.
        return next((program for program in programs if not program.fault), programs[0])
    if not os.path.isfile(cwd / name):
        return ScriptInfo("missing" if "/" in name else "not-on-path", name)
    return ScriptInfo("not-executable" if "/" in name else "needs-dot-slash", name)


def _read_executable(path: str, cwd: Path) -> ScriptInfo:
    try:
        with open(path, "rb") as file:
            header = file.read(256 * 1024)
    except OSError:
        return ScriptInfo()
    if interpreter := re.match(rb"#![ \t]*([^ \t\n]+)([^\n]*)", header):
        if interpreter[0].endswith(b"\r"):
            # `env -S` treats the carriage return as whitespace, and an option may tolerate it.
            return ScriptInfo("crlf", path, is_uncertain=b"-" in interpreter[2])
        if not os.path.exists(cwd / os.fsdecode(interpreter[1])):
            return ScriptInfo("no-interpreter", os.fsdecode(interpreter[1]))
        return ScriptInfo(verified="can be run", text=header.decode(errors="replace"))
    return ScriptInfo(verified="can be run") if b"\0" in header else ScriptInfo("no-shebang", path)
