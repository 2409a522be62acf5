"""Gives plain torchrun ranks the probe's wait for gloo workers, which prevents an abort at exit."""

import atexit
import runpy
from pathlib import Path

source = Path(__file__).parents[3] / "launchpad" / "probe" / "gloo_workers.py"
atexit.register(runpy.run_path(str(source))["wait_until_idle"])
