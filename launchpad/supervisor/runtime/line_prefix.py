"""Chooses the prefix of a rank's lines, and selects lines for torchrun's filtered logs."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from string import Template

from launchpad.record.line_splitter import format_rank_prefix
from launchpad.spec.job import JobSpec

_TEMPLATE_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_TORCHRUN_TEMPLATE = "[${role_name}${local_rank}]:"


def choose_prefix(
    spec: JobSpec,
    rank: int,
    local_rank: int,
    *,
    is_teed: bool,
    is_log: bool,
    env: Mapping[str, str] = os.environ,
) -> str:
    """Return the line prefix of a rank.

    `is_log` means that the destination is a terminal or also gets stderr. Any other destination
    gets the same bytes as under torchrun.
    """
    template = spec.log_line_prefix_template
    if template is None:
        template = env.get(_TEMPLATE_VARIABLE) or None
    if is_log and template is None:
        return format_rank_prefix(rank)
    if not is_log and not is_teed:
        return ""
    return Template(template or (_TORCHRUN_TEMPLATE if is_teed else "")).safe_substitute(
        role_name=spec.role or "default",
        rank=rank,
        local_rank=local_rank,
        hostname=socket.gethostname(),
    )


class FilteredLog:
    """torchrun's --duplicate-stdout-filters: the lines of a teed stream that hold a substring."""

    def __init__(self, path: Path, filters: str, prefix: str) -> None:
        self._path, self._prefix = path, os.fsencode(prefix)
        # Commas separate the filters, and a double comma is a literal comma.
        parts = (part.replace("\0", ",") for part in filters.replace(",,", "\0").split(","))
        self._pattern = re.compile(b"|".join(re.escape(os.fsencode(part)) for part in parts))
        self.write_lines(b"")

    def write_lines(self, data: bytes) -> None:
        lines = filter(self._pattern.search, data.splitlines(keepends=True))
        selected = b"".join(self._prefix + line for line in lines)
        if selected or not data:
            with suppress(OSError), self._path.open("ab") as file:
                file.write(selected)
