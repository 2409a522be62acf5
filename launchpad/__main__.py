"""The entry point of the `launchpad` command."""

import os
import sys

lazy from launchpad.cli import main as cli


def _deprioritize_pythonpath() -> None:
    """Move PYTHONPATH's entries to the end of `sys.path`, unless launchpad is installed there.

    The variable configures the job's interpreter. It may list packages built for another Python
    version, or a project's `yaml.py`, which must not shadow launchpad's dependencies.
    """
    pythonpath = os.environ.get("PYTHONPATH")
    entries = set(map(os.path.abspath, pythonpath.split(os.pathsep))) if pythonpath else set()
    if os.path.dirname(os.path.dirname(__file__)) not in entries:
        sys.path.sort(key=entries.__contains__)


def main() -> None:
    _deprioritize_pythonpath()
    cli.main()


if __name__ == "__main__":
    main()
