"""Imports the benchmark's simulated run by path: on sys.path, its k8s.py would shadow tests/k8s."""

import runpy

from harness import ROOT

_benchmark = runpy.run_path(str(ROOT / "benchmarks" / "records.py"))
Simulation, build_live_status = _benchmark["Simulation"], _benchmark["build_live_status"]
