"""Checks the job's Python and script, and whether py-spy can capture its stacks."""

import shlex

from launchpad.preflight.check_result import CheckMessages, report_ok, report_problem, report_skip
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.python import format_version, parse_version
from launchpad.preflight.facts.system import CAP_SYS_PTRACE
from launchpad.preflight.job_requirements import JobRequirements

_MIN_PYTHON, _MIN_TORCH = (3, 7), (1, 12)
# For each fault code: the message and the fix.
_SCRIPT_FAULTS = {
    "missing": ("there is no {detail} (searched from {cwd})", "check the script's path"),
    "unreadable": ("cannot read {detail}", "check the file's owner and mode with `ls -l`"),
    "no-main": ("{detail} has no __main__.py to run", "name a script inside it"),
    "no-module": (
        "{python} finds no module {detail} (searched from {cwd})",
        "give -m a dotted name, without .py, of a module that is installed or in this directory",
    ),
    "syntax": (
        "Python {version} cannot compile {detail}",
        "correct that line; if it is newer syntax, choose a newer Python with --python",
    ),
    "not-on-path": ("there is no program {detail} on PATH", "check its name, or give its path"),
    "needs-dot-slash": ("--no-python looks for {detail} on PATH, not here", "write ./{quoted}"),
    "not-executable": ("{detail} is not executable", "chmod +x {quoted}"),
    "crlf": (
        "{detail} has Windows line endings, which break its #! line",
        r"sed -i 's/\r$//' {quoted}",
    ),
    "no-interpreter": (
        "the script's #! line names {detail}, which does not exist",
        "correct that line",
    ),
    "no-shebang": (
        "{detail} does not begin with #!, so it cannot be run as a program",
        "make `#!/bin/bash` or the like its very first bytes, with no byte-order mark",
    ),
}


def check_python(host: HostFacts, job: JobRequirements) -> CheckMessages:
    python, torch = host.python, host.python.torch
    if job.spec.wrap and (python.error or torch is None):
        yield report_skip(f"{python.path} has no torch, so the command must choose its own Python")
    elif python.error:
        yield report_problem(
            f"{python.path} could not be inspected: {python.error}",
            fix="choose a working Python, 3.7 or newer, with --python",
        )
    elif torch is None:
        yield report_problem(
            f"{python.path} has no torch, which starts the ranks",
            fix=f"activate the job's environment, or give --python, or: "
            f"{shlex.quote(python.path)} -m pip install torch",
            certain=True,
        )
    else:
        message = f"Python {format_version(python.version)}, "
        message += f"torch {torch.version or 'of unknown version'}"
        if python.version < _MIN_PYTHON or () < parse_version(torch.version) < _MIN_TORCH:
            yield report_problem(
                f"{message}, but launchpad supports Python 3.7 and torch 1.12 or newer",
                fix="choose a newer environment with --python",
            )
        yield report_ok(message + (f", NCCL {format_version(torch.nccl)}" if torch.nccl else ""))


def check_script(host: HostFacts, job: JobRequirements) -> CheckMessages:
    script, python = host.python.script, host.python
    if script.fault:
        message, fix = _SCRIPT_FAULTS[script.fault]
        template_values = {
            "detail": script.detail,
            "quoted": shlex.quote(script.detail),
            "cwd": job.spec.cwd,
            "python": python.path,
            "version": format_version(python.version),
        }
        # torchrun starts the ranks with PYTHON_EXEC: another Python, or a wrapper with other files.
        uses_other_python = "PYTHON_EXEC" in host.variables and not job.spec.no_python
        certain = not (uses_other_python or script.is_uncertain)
        yield report_problem(
            message.format(**template_values), fix=fix.format(**template_values), certain=certain
        )
    elif script.verified:
        yield report_ok(f"{job.spec.script} {script.verified}")
    else:
        yield report_skip(
            f"{job.spec.script} could not be compiled in advance"
            if job.spec.script
            else "none was given"
        )


def check_stacks(host: HostFacts, job: JobRequirements) -> CheckMessages:
    stacks, system = host.stacks, host.system
    consequence = "so a rank that hangs inside C code may show no stack"
    if stacks is None:
        yield report_skip("py-spy could not be started")
    elif stacks.path is None:
        yield report_problem(f"py-spy is not installed, {consequence}", fix="pip install py-spy")
    elif system.ptrace_scope == 3 or (
        system.ptrace_scope == 2 and not system.has_capability(CAP_SYS_PTRACE)
    ):
        yield report_problem(
            f"kernel.yama.ptrace_scope is {system.ptrace_scope}, "
            f"where py-spy needs 0 or 1, {consequence}",
            fix="sudo sysctl kernel.yama.ptrace_scope=1"
            if system.ptrace_scope == 2
            else "set it to 1 in /etc/sysctl.d, and reboot",
        )
    elif stacks.error:
        yield report_problem(
            f"py-spy cannot read {host.python.path} ({stacks.error}), {consequence}",
            fix="pip install -U py-spy; in a container, also add the capability SYS_PTRACE",
        )
    elif job.thorough and not stacks.was_tested:
        yield report_skip("py-spy could not be tried")
    else:
        yield report_ok(
            "py-spy captured a stack" if stacks.was_tested else "py-spy is installed and permitted"
        )
