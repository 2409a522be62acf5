"""Lets `launchpad wrap` load its probe in a command that overwrites PYTHONPATH.

Python runs this at every start in the environment that holds it. Outside `launchpad wrap` it does
nothing, and it does not need launchpad to be installed in that environment.
"""

from __future__ import annotations

import os
import sys


def add_probe_directory() -> None:
    """Put the probe's `sitecustomize` on `sys.path`. LAUNCHPAD_WRAP is ADDRESS:DIRECTORY."""
    directory = os.environ.get("LAUNCHPAD_WRAP", "").partition(":")[2]
    if directory and not sys.flags.ignore_environment:
        sys.path.insert(0, directory)
