"""Loads the probe in the job's Python, as a rank does, and reports which hooks can be installed."""

import importlib
import importlib.util
import os
import sys

_PACKAGE = "_launchpad_probe"


def main(package_file: str) -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    spec = importlib.util.spec_from_file_location(_PACKAGE, package_file)
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    statuses = importlib.import_module(_PACKAGE + ".capability_check").check_capabilities()
    print("launchpad-report", ascii(statuses), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
