"""Expands `~` and `$VARIABLE` in option values that no shell has expanded.

Expansion happens once, on the submitting host. Run records and the nodes' commands hold the result,
and are not expanded again.
"""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

LOCAL_PATH_FIELDS = frozenset(
    {"run_dir", "log_dir", "checkpoint_dir", "extra_causes", "template", "code", "pod_patch"}
)
_NODE_PATH_FIELDS = frozenset(
    {"python", "container", "apptainer", "container_mounts"}
    | {"workdir", "volume", "secret", "launchpad_path"}
)
_SHELL_WORD_FIELDS = frozenset({"resume_with", "srun"})
_ARGUMENT_FIELDS = _SHELL_WORD_FIELDS | {"sbatch", "env"}

_PATH_VARIABLE = re.compile(
    r"(?P<escape>\$\$)|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}|\$", re.ASCII
)
# Only upper-case names, so that ${local_rank}, Hydra's ${paths.out} and pa$$word stay as they are.
_ARGUMENT_VARIABLE = re.compile(
    r"(?P<escape>\$\$(?=\{?[A-Z_][A-Z0-9_]*\b))"
    r"|\$(?P<name>[A-Z_][A-Z0-9_]*)\b|\$\{(?P<braced>[A-Z_][A-Z0-9_]*)\}"
)
_PATH_HOME = re.compile(r"(?:^|(?<=[:,]))~[\w.-]*(?=[/:,]|$)")
_ARGUMENT_HOME = re.compile(r"(?:^|(?<=[=:, ]))~(?:[\w.-]*(?=/)|$)")
_MACHINE_VARIABLE = re.compile(r"HOME|PWD|TMPDIR|HOSTNAME|VIRTUAL_ENV|CONDA_PREFIX|\w*PATH")


@dataclass(frozen=True)
class Expander:
    env: Mapping[str, str]
    scheduler: str | None = None

    def expand_value(self, field: str, value: object, *, is_from_file: bool) -> object:
        """Raises ValueError, with a message that says what to write instead."""
        if field not in LOCAL_PATH_FIELDS | _NODE_PATH_FIELDS | _ARGUMENT_FIELDS:
            return value
        if field in _SHELL_WORD_FIELDS and isinstance(value, str) and re.search("[~$]", value):
            with suppress(ValueError):  # validation reports an unclosed quote
                value = tuple(shlex.split(value))
        if isinstance(value, list | tuple):
            return type(value)(self._expand_text(field, item, is_from_file) for item in value)
        return self._expand_text(field, value, is_from_file) if isinstance(value, str) else value

    def _expand_text(self, field: str, text: str, is_from_file: bool) -> str:
        is_argument = field in _ARGUMENT_FIELDS
        is_in_pod = self.scheduler == "k8s" and field not in LOCAL_PATH_FIELDS
        # The shell has already expanded a flag, so expand only a path that still starts with `$`.
        if is_from_file or (text.startswith("$") and not is_argument):
            variable = _ARGUMENT_VARIABLE if is_argument else _PATH_VARIABLE
            text = variable.sub(lambda match: self._expand_variable(match, is_in_pod), text)
        home = _ARGUMENT_HOME if is_argument else _PATH_HOME
        is_literal_flag = is_argument and not is_from_file and "/" not in text  # --env=SEP=~
        if is_literal_flag or (field in LOCAL_PATH_FIELDS and not text.startswith("~")):
            return text
        return home.sub(lambda match: _expand_home(match[0], is_in_pod, is_argument), text)

    def _expand_variable(self, match: re.Match[str], is_in_pod: bool) -> str:
        if match["escape"]:
            return "$"
        if not (name := match["name"] or match["braced"]):
            raise ValueError("only $NAME and ${NAME} are expanded; write $$ for a literal $")
        if is_in_pod and _MACHINE_VARIABLE.fullmatch(name):
            raise ValueError(f"${name} differs in the pod, so write the pod's absolute path")
        if self.scheduler and name.startswith("SLURM_"):
            raise ValueError(
                f"${name} belongs to a running job, and options are expanded at submission; "
                "use a fixed path, or export the variable that needs it with `setup`"
            )
        if not self.env.get(name):
            raise ValueError(f"${name} is empty or not set; export it, or write $$ for a literal $")
        return self.env[name]


def _expand_home(prefix: str, is_in_pod: bool, is_argument: bool) -> str:
    home = os.path.expanduser(prefix)
    if home == prefix and is_argument:  # Hydra's ~group/option
        return prefix
    if is_in_pod:
        raise ValueError(f"{prefix} differs in the pod, so write the pod's absolute path")
    if home == prefix:
        raise ValueError(f"{prefix} is no user's home directory; for that name, write ./{prefix}")
    return home
