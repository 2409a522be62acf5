"""Runs the snapshot's version of the main script, which the interpreter would read in C.

If `sys.path_importer_cache` has a finder for the script's path, as for a zip application, the
interpreter does not open the script. It puts that path on `sys.path`, and calls
`runpy._run_module_as_main("__main__", False)`. This module replaces that function for one call.
"""

from __future__ import annotations

import collections
import functools
import importlib.machinery
import os
import sys
from typing import Any

from .client import SnapshotClient


def install_main_script(client: SnapshotClient) -> None:
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if script in ("", "-", "-c", "-m") or script.endswith((".pyc", ".pyz", ".zip")):
        return
    source = client.call_safely(client.select_code, script)
    if source is None:
        return
    import runpy

    # From Python 3.9, the interpreter makes the path absolute without normalizing it.
    filename = os.path.join(os.getcwd(), script) if sys.version_info[:2] >= (3, 9) else script
    code = compile(source, filename, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    runpy_namespace: dict[str, Any] = vars(runpy)
    run_module_as_main = runpy_namespace["_run_module_as_main"]

    def prepare() -> None:
        runpy_namespace["_run_module_as_main"] = run_module_as_main
        sys.path_importer_cache[filename] = None
        is_path_safe = getattr(sys.flags, "safe_path", False)
        sys.path[:1] = [] if is_path_safe else [os.path.dirname(os.path.realpath(script))]
        loader = importlib.machinery.SourceFileLoader("__main__", filename)
        namespace.update(__file__=filename, __loader__=loader)
        if sys.version_info[:2] < (3, 15):
            namespace["__cached__"] = None

    # A Python function would be the outermost frame of every stack and traceback. These are all
    # implemented in C: `format` ignores surplus arguments, and each lookup calls a factory.
    runpy_namespace["_run_module_as_main"] = functools.partial(
        "{0[prepare]}{1[execute]}".format,
        collections.defaultdict(prepare),
        collections.defaultdict(functools.partial(exec, code, namespace)),
    )
    sys.path_importer_cache[filename] = importlib.machinery.FileFinder(filename)
