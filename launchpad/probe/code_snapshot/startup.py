"""Installs the code snapshot's hooks in a process, before any of the job's code runs."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from ..wire import WRAP_VARIABLE
from . import file_access, import_hooks
from .client import SnapshotClient
from .main_script import install_main_script
from .protocol import VARIABLE

SHARED_STATE_NAME = "code-snapshot"
_SITE_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "site")


def start(probe: Any = None, parent_config_text: str | None = None) -> None:
    """Install the hooks. `probe`, if given, passes the configuration to Python child processes."""
    is_wrapped = WRAP_VARIABLE in os.environ
    environment_config = os.environ.get(VARIABLE) if is_wrapped else os.environ.pop(VARIABLE, None)
    config_text = environment_config or parent_config_text
    if not config_text:
        return
    client = _install_hooks(config_text)
    if is_wrapped:  # all processes of the command inherit both variables
        return
    if probe is not None:
        probe.share_with_children(SHARED_STATE_NAME, lambda: config_text, lambda _: None)
    if client.restored or client.added:
        _export_to_shell_commands(config_text)


@functools.lru_cache(maxsize=None)
def _install_hooks(config_text: str) -> SnapshotClient:
    client = SnapshotClient(json.loads(config_text))
    import_hooks.install_loader_hook(client)
    import_hooks.install_linecache_hook(client)
    file_access.install_access_tracking(client)
    if client.is_restoring:
        import_hooks.install_finder_hooks(client)
        import_hooks.install_run_path_hook(client)
    if client.restored or client.added:
        file_access.install_open_hook(client)
        file_access.DirectoryView(client).install()
    install_main_script(client)
    return client


def _export_to_shell_commands(config_text: str) -> None:
    """Cover `os.system("python evaluate.py")`. `putenv` leaves `os.environ` unchanged."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    user_path = os.pathsep.join(entry for entry in entries if entry != _SITE_DIRECTORY)
    if user_path:
        os.environ["PYTHONPATH"] = user_path
    elif _SITE_DIRECTORY in entries:
        del os.environ["PYTHONPATH"]
    os.putenv("PYTHONPATH", os.pathsep.join(filter(None, [_SITE_DIRECTORY, user_path])))
    os.putenv(VARIABLE, config_text)
