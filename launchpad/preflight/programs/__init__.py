"""Helper programs that are run by file path, each in its own process, and are never imported.

All except query_nvml.py run in the job's Python, so they use Python 3.7 syntax and import nothing
from launchpad. They share no module: each removes this directory from `sys.path` and prints its own
report line.
"""
