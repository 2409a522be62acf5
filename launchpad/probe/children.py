"""Passes the probe to a rank's child processes that are not forked from it.

A child that runs this interpreter starts as a rank does, through the probe's `sitecustomize`,
which restores the environment. That covers `spawn`, the fork server and `subprocess`. A fork
server's state is stale, so its children get the current state in multiprocessing's preparation
data.
"""

from __future__ import annotations

import binascii
import contextlib
import functools
import json
import os
import re
import sys
import zlib
from typing import Any, Sequence

from .capabilities import describe_error, require_parameters
from .rank import Probe
from .wire import CHILD_VARIABLE, WRAP_VARIABLE, Message

_SITE_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_MAX_VARIABLE_BYTES = 100_000  # Linux refuses an exec with a variable of 128 KiB
_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
# The flags of one argument, and the option that ends it by taking a value.
_OPTION_CLUSTER = re.compile(r"-([^cmWX]*)([cmWX]?)(.*)", re.DOTALL)
# Evaluated in the child, which must still start if it has no probe.
_INHERIT_EXPRESSION = (
    f"{__package__!r} in __import__('sys').modules and "
    f"__import__('{__package__}.child_startup').child_startup.inherit(config)"
)


@functools.lru_cache(maxsize=None)
def install(probe: Probe) -> None:
    for module_name, patch in (
        ("_posixsubprocess", _patch_fork_exec),
        ("subprocess", _patch_subprocess),
        ("multiprocessing.spawn", _patch_preparation_data),
    ):
        probe.after_import(module_name, functools.partial(patch, probe), "child-processes")


def encode_config(config: Message) -> str:
    return binascii.b2a_base64(zlib.compress(json.dumps(config).encode(), 1)).decode().strip()


def decode_config(text: str) -> Message:
    config: Message = json.loads(zlib.decompress(binascii.a2b_base64(text)))
    return config


def get_rank_variables() -> list[str | None]:
    return [os.environ.get(name) for name in _RANK_VARIABLES]


def runs_sitecustomize(arguments: Sequence[str]) -> bool:
    """Return whether Python imports `sitecustomize` from PYTHONPATH when run with `arguments`."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--check-hash-based-pycs":
            next(remaining, None)
            continue
        cluster = _OPTION_CLUSTER.fullmatch(argument)
        if not cluster or argument in ("-", "--"):
            break
        flags, option, value = cluster.groups()
        if set(flags) & set("IES"):
            return False
        if option in ("c", "m"):
            break
        if option and not value:
            next(remaining, None)
    return True


def _has_state_to_pass(probe: Probe) -> bool:
    # The children of a wrapped process that is not a rank may become ranks themselves.
    return bool(probe.settings) and getattr(probe, "is_rank", True)


def _build_config(probe: Probe, is_multiprocessing: bool) -> Message:
    return {
        "cwd": probe.cwd,
        "observe_only": probe.observe_only,
        "is_multiprocessing": is_multiprocessing,
        "rank_variables": get_rank_variables(),
        **probe.export_state(),
    }


def _is_this_interpreter(candidate_paths: Sequence[Any], cwd: Any) -> bool:
    name = os.path.basename(os.fsdecode(candidate_paths[0]))
    if not (name.startswith("python") or name == os.path.basename(sys.executable)):
        return False
    paths = (os.path.join(os.fsdecode(cwd or ""), os.fsdecode(path)) for path in candidate_paths)
    executable = next((path for path in paths if os.access(path, os.X_OK)), None)
    return executable is not None and os.path.samefile(executable, sys.executable)


def _read_process_environment() -> list[bytes]:
    """Return the C environment: `os.environ` lacks the variables that native code has set."""
    import ctypes

    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    environment: list[bytes] = []
    while entries[len(environment)] is not None:
        environment.append(entries[len(environment)])
    return environment


def _build_environment(
    probe: Probe,
    command: Sequence[Any],
    candidate_paths: Sequence[Any],
    cwd: Any,
    entries: list[bytes] | None,
) -> dict[str, str] | None:
    """Return `entries` plus the variables that load the probe, or None to leave them unchanged."""
    if not (_has_state_to_pass(probe) and _is_this_interpreter(candidate_paths, cwd)):
        return None
    arguments = [os.fsdecode(argument) for argument in command[1:]]
    if not runs_sitecustomize(arguments):
        return None
    entries = _read_process_environment() if entries is None else entries
    environment = dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)
    python_path = environment.get("PYTHONPATH")
    if WRAP_VARIABLE not in environment:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_SITE_DIRECTORY, python_path)))
    elif _SITE_DIRECTORY not in (python_path or "").split(os.pathsep):
        return None
    program = arguments[arguments.index("-c") + 1 :][:1] if "-c" in arguments else []
    is_multiprocessing = bool(program) and "from multiprocessing." in program[0]
    config = {**_build_config(probe, is_multiprocessing), "python_path": python_path}
    text = encode_config(config)
    if len(text) > _MAX_VARIABLE_BYTES:
        if not is_multiprocessing:  # its children get the full state with the preparation data
            raise ValueError(f"the probe's state exceeds {_MAX_VARIABLE_BYTES} bytes")
        names = {"signal-filter", "code-snapshot"}.intersection(config["shared"])
        startup_state = {name: config["shared"][name] for name in names}
        text = encode_config({**config, "settings": {}, "shared": startup_state})
    environment[CHILD_VARIABLE] = text
    return environment


@contextlib.contextmanager
def _report_errors(probe: Probe) -> Any:
    try:
        yield
    except Exception as error:
        reason = f"passing the probe to a child failed with {describe_error(error)}"
        probe.report_lost_capability("child-processes", reason)


def _patch_fork_exec(probe: Probe, module: Any) -> None:
    fork_exec = module.fork_exec

    @functools.wraps(fork_exec)
    def fork_exec_with_probe(*args: Any) -> Any:
        with _report_errors(probe):
            command, candidate_paths, _, _, cwd, entries = args[:6]
            environment = _build_environment(probe, command, candidate_paths, cwd, entries)
            if environment is not None:
                entries = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
                args = (*args[:5], entries, *args[6:])
        return fork_exec(*args)

    module.fork_exec = fork_exec_with_probe


def _patch_subprocess(probe: Probe, subprocess: Any) -> None:
    if sys.version_info >= (3, 11):  # it may have been imported before `_patch_fork_exec` ran
        subprocess._fork_exec = sys.modules["_posixsubprocess"].fork_exec
    if sys.version_info < (3, 8):
        return
    posix_spawn = subprocess.Popen._posix_spawn
    require_parameters(posix_spawn, ("args", "executable", "env"))

    @functools.wraps(posix_spawn)
    def posix_spawn_with_probe(popen: Any, args: Any, executable: Any, env: Any, *rest: Any) -> Any:
        # An invalid `env` must raise its usual error, in `posix_spawn`.
        with _report_errors(probe), contextlib.suppress(TypeError):
            entries = env and [os.fsencode(key) + b"=" + os.fsencode(env[key]) for key in env]
            env = _build_environment(probe, args, [executable], None, entries) or env
        return posix_spawn(popen, args, executable, env, *rest)

    subprocess.Popen._posix_spawn = posix_spawn_with_probe


class _InheritOnUnpickling:
    def __init__(self, config: Message) -> None:
        self._config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_INHERIT_EXPRESSION, {"config": self._config})


def _patch_preparation_data(probe: Probe, spawn: Any) -> None:
    get_preparation_data = spawn.get_preparation_data

    @functools.wraps(get_preparation_data)
    def get_preparation_data_with_probe(*args: Any, **kwargs: Any) -> Any:
        data = get_preparation_data(*args, **kwargs)
        with _report_errors(probe):
            if _has_state_to_pass(probe):  # `spawn.prepare` ignores an unknown key
                data["launchpad"] = _InheritOnUnpickling(_build_config(probe, True))
        return data

    spawn.get_preparation_data = get_preparation_data_with_probe
