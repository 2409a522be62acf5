"""Starts the probe in a rank's child, with the state that a fork would inherit. See `children`."""

from __future__ import annotations

import importlib
import os
from typing import Any

from . import checkpointing, children
from .code_snapshot import startup as code_snapshot
from .handshake import allow_tracing_by
from .rank import Probe
from .wire import Message


def start(config_text: str) -> None:
    """Start the probe. `sitecustomize` calls this before any of the child's own code runs."""
    config = children.decode_config(config_text)
    if config["python_path"] == "":  # `sitecustomize` cannot distinguish empty from unset
        os.environ["PYTHONPATH"] = ""
    is_new = Probe.current is None  # each process of a wrapped command has a RankDetector
    probe = Probe.current or Probe(None, config)
    _inherit_state(probe, config)
    if is_new:
        probe.install_capability("file-events", lambda: checkpointing.install(probe))
    snapshot_config = config["shared"].get(code_snapshot.SHARED_STATE_NAME)
    probe.install_capability("code-snapshot", lambda: code_snapshot.start(probe, snapshot_config))


def inherit(config: Message) -> None:
    """Apply the parent's state. It must not raise: multiprocessing calls it while unpickling."""
    probe = Probe.current
    if probe is not None:
        probe.install_capability("child-processes", lambda: _inherit_state(probe, config))


def _inherit_state(probe: Any, config: Message) -> None:
    if probe.is_rank_detector:
        is_another_rank = children.get_rank_variables() != config["rank_variables"]
        if probe.has_joined or (is_another_rank and not config["is_multiprocessing"]):
            return
        probe.is_rank = True  # as in a rank's forked worker, so that it never joins the job
    probe.inherit_state(config)
    children.install(probe)
    allow_tracing_by(probe.agent_pid)
    if config["is_multiprocessing"] and "signal-filter" in config["shared"]:
        signal_filter = importlib.import_module(".signal_filter", __package__)
        torchrun_pid = config["shared"]["signal-filter"]
        probe.install_capability(
            "signal-shield", lambda: signal_filter.install_in_child(probe, torchrun_pid)
        )
