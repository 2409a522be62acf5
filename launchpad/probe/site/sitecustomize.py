"""Starts the probe in a rank, a rank's child or a wrapped command, and leaves `sys.path` clean.

A wrapped command may run any Python, including Python 2, so this file has no annotations.
"""

import importlib
import os
import sys

# Not `launchpad`: the job may have a package of that name, or another release of this one.
_PACKAGE = "_launchpad_probe"

_site_directory = os.path.dirname(os.path.abspath(__file__))
_launch_env = dict(os.environ)
_rank_config = os.environ.pop("LAUNCHPAD_PROBE", None)
_child_config = os.environ.pop("LAUNCHPAD_PROBE_CHILD", None)
_wrap_config = None if _rank_config else os.environ.get("LAUNCHPAD_WRAP")

sys.path[:] = [entry for entry in sys.path if entry != _site_directory]
sys.path_importer_cache.pop(_site_directory, None)
_first_entry, _separator, _user_python_path = os.environ.get("PYTHONPATH", "").partition(os.pathsep)
# A wrapped command keeps the entry, because the ranks may be children of this process.
if _first_entry == _site_directory and not _wrap_config:
    os.environ["PYTHONPATH"] = _user_python_path
    if not _separator:
        del os.environ["PYTHONPATH"]

_this_module = sys.modules.pop(__name__)  # Python 2 clears the globals of an unreferenced module
try:
    # Import the user's `sitecustomize`. If there is none, `site` expects exactly this ImportError.
    importlib.import_module(__name__)
finally:
    if (
        (_rank_config or _wrap_config or _child_config or "LAUNCHPAD_CODE_SNAPSHOT" in os.environ)
        and sys.version_info[:2] >= (3, 7)
        and _PACKAGE not in sys.modules
    ):
        from importlib.machinery import ModuleSpec

        _package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        _package.__path__ = [os.path.dirname(_site_directory)]
        _package.__spec__ = ModuleSpec(_PACKAGE, None, is_package=True)
        try:
            if _wrap_config:
                importlib.import_module(_PACKAGE + ".wrapped.rank_detector").start(
                    _wrap_config.partition(":")[0]
                )
            if _rank_config:
                importlib.import_module(_PACKAGE + ".startup").start(_rank_config, _launch_env)
            elif _child_config:
                importlib.import_module(_PACKAGE + ".child_startup").start(_child_config)
            if "LAUNCHPAD_CODE_SNAPSHOT" in os.environ:  # in a process that a shell started
                importlib.import_module(_PACKAGE + ".code_snapshot.startup").start()
        except Exception as error:
            sys.stderr.write("launchpad's probe is disabled in this process: " + repr(error) + "\n")
