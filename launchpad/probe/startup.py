"""Starts the probe in a rank: connects, installs the hooks, and waits for the `go` message."""

from __future__ import annotations

import atexit
import functools
import importlib
import json
from typing import Any

from . import checkpointing, children, wire
from .code_snapshot import startup as code_snapshot
from .handshake import apply_start_message, send_handshake
from .rank import Probe
from .rank_reporter import RankReporter
from .standby.import_preloader import ImportPreloader
from .standby.import_recorder import ImportRecorder
from .store_routing import route_to_agent_store


def start(config_text: str, launch_env: dict[str, str]) -> None:
    config = json.loads(config_text)
    channel = wire.Channel.connect(config["address"])
    probe = Probe(channel, config)
    send_handshake(channel, {"rank": probe.rank}, config["group"])
    atexit.register(RankReporter(probe).handle_exit)  # the first one registered runs last
    probe.install_capability("file-events", lambda: checkpointing.install(probe))
    children.install(probe)
    install_rank_hooks(probe, config)
    preloader = ImportPreloader(probe, channel, launch_env)
    start_message, *early_messages = preloader.wait_for_start()
    probe.settings = start_message["settings"]
    apply_start_message(start_message)
    probe.install_capability("code-snapshot", lambda: code_snapshot.start(probe))
    probe.start_listener(early_messages)
    if start_message["record_imports"] and not preloader.preloaded_count:
        ImportRecorder(probe, config["own_package"])
    probe.install_capability("standby-imports", preloader.start_verifying)


def install_rank_hooks(probe: Probe, config: wire.Message) -> None:
    """Install the hooks that the ranks of a wrapped command do not have."""
    if not probe.observe_only:
        probe.after_import(
            "torch.distributed.rendezvous",
            lambda module: route_to_agent_store(module, *config["store"]),
            "store-routing",
        )
    if config["shielded"] and not probe.observe_only:
        probe.install_capability(
            "signal-shield",
            lambda: importlib.import_module(".signal_filter", __package__).install(probe),
        )
    if config["pass_local_rank"]:
        probe.after_import("argparse", _alias_local_rank_option, "local-rank-option")


def _alias_local_rank_option(argparse: Any) -> None:
    """Accept both spellings: torch 2.0 renamed --local_rank, and most parsers define only one."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_known_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        options = parser._option_string_actions
        if "--local-rank" in options:
            options.setdefault("--local_rank", options["--local-rank"])
        return parse(parser, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_known_args
