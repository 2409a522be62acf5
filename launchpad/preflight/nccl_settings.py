"""Reads and matches NCCL's settings exactly as NCCL does, including its quirks."""

import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from launchpad.host.memory import read_text

ENVIRONMENT = "the environment"


class NcclSettings(NamedTuple):
    values: dict[str, str]
    sources: dict[str, str]
    """For each variable, the configuration file that sets it, or ENVIRONMENT."""

    def get(self, name: str) -> str:
        return self.values.get(name, "")

    def get_integer(self, name: str, default: int = 0) -> int:
        """Parse the value as C's strtoll does, so `true` is 0."""
        if not self.get(name):
            return default
        digits = re.match(
            r"\s*([-+]?)(?:0[xX]([0-9a-fA-F]{1,16})|(0[0-7]{0,20})|([0-9]{1,18}))", self.get(name)
        )
        if not digits:
            return 0
        sign, hexadecimal, octal, decimal = digits.groups()
        return int(
            sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10
        )

    def format_setting(self, name: str) -> str:
        """Format the variable, its value and its source file for a message."""
        source = self.sources[name]
        return f"{name}={self.values[name][:200]}" + (
            "" if source == ENVIRONMENT else f" (in {source})"
        )

    def format_unset_fix(self, name: str) -> str:
        source = self.sources[name]
        return f"unset {name}" if source == ENVIRONMENT else f"remove {name} from {source}"


def read_settings(
    root: Path, env: Mapping[str, str], version: tuple[int, ...] | None
) -> NcclSettings:
    """The first value takes precedence: the environment, the user's file, then /etc/nccl.conf."""
    values = {
        name: value for name, value in env.items() if re.search("(?i)nccl|gloo|^n[cl]{2,4}_", name)
    }
    sources = dict.fromkeys(values, ENVIRONMENT)
    configured_path = env.get("NCCL_CONF_FILE") if version is None or version >= (2, 23) else None
    is_recent = version is None or version >= (2, 30, 3)
    home = env.get("HOME", "/nonexistent") if is_recent else _get_passwd_home()
    for path in (configured_path or f"{home}/.nccl.conf", "/etc/nccl.conf"):
        file = root / os.path.abspath(path).lstrip("/")
        for line in read_text(file).split("\n") if os.path.isfile(file) else ():
            # NCCL trims nothing but, from 2.30.3, one carriage return.
            name, equals, value = (line.removesuffix("\r") if is_recent else line).partition("=")
            if equals and "NCCL" in name.upper() and "#" not in name and name not in values:
                values[name], sources[name] = value, path
    return NcclSettings(values, sources)


def _get_passwd_home() -> str:
    """Before 2.30.3, NCCL reads the user database and ignores $HOME."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return "/nonexistent"


class NameFilter(NamedTuple):
    """The syntax of NCCL_SOCKET_IFNAME and NCCL_IB_HCA: `[^][=]name[:port],...`."""

    entries: tuple[tuple[str, int | None], ...]
    excludes: bool
    exact: bool

    @classmethod
    def parse(cls, text: str) -> NameFilter:
        body = text.removeprefix("^")
        fields = (entry.split(":") for entry in body.removeprefix("=").split(","))
        entries = tuple(
            (name, int(rest[0]) if rest and re.fullmatch("[0-9]{1,9}", rest[0]) else None)
            for name, *rest in fields
            if name
        )
        return cls(entries, text.startswith("^"), body.startswith("="))

    def matches(self, name: str, port: int | None = None) -> bool:
        is_listed = not self.entries or any(
            (name == entry_name if self.exact else name.startswith(entry_name))
            and (port is None or entry_port in (None, port))
            for entry_name, entry_port in self.entries
        )
        return is_listed != self.excludes


def find_p2p_disabling_variable(settings: NcclSettings) -> str | None:
    """Return the variable that disables peer-to-peer entirely, if any."""
    if settings.get_integer("NCCL_P2P_DISABLE") == 1:
        return "NCCL_P2P_DISABLE"
    return "NCCL_P2P_LEVEL" if settings.get("NCCL_P2P_LEVEL") in ("LOC", "0") else None


def read_known_variables() -> list[str]:
    lines = Path(__file__).with_name("nccl_variables.txt").read_text().splitlines()
    return [name for line in lines if not line.startswith("#") for name in line.split()]
