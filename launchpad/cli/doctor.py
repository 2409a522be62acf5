"""`launchpad doctor`: runs all preflight checks without starting a job."""

import json
import os
import sys
from typing import Annotated

import typer

from launchpad.errors import ExitCode
from launchpad.serialization import encode_record
lazy from launchpad.preflight.capabilities import format_capabilities, list_capabilities
lazy from launchpad.preflight.check_result import format_result_table
lazy from launchpad.preflight.check_runner import run_checks
lazy from launchpad.record.ram_history import find_peak_ram_per_rank
lazy from launchpad.spec.interpreter import find_python
lazy from launchpad.spec.job import JobSpec
lazy from launchpad.spec.load import load_options

EXAMPLES = """\b
Examples:
  launchpad doctor
  launchpad doctor --gpus 4 --ram-per-rank 24G
  launchpad doctor train.py --gpus 8 --nodes 2 --json
  launchpad doctor train.py --gpus 4 -- --num-workers 16

Exits with 3 if a check fails, and with 0 if there are only warnings.
"""


def register(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLES)(doctor)


def doctor(
    script: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SCRIPT [-- ARGS]]", help="Checked too, but never run."),
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="N", help="GPUs on each node. Default: all that are visible."),
    ] = None,
    nproc_per_node: Annotated[
        str | None,
        typer.Option(
            "--nproc-per-node", "--nproc_per_node", metavar="N", help="Ranks on each node."
        ),
    ] = None,
    nodes: Annotated[
        str | None,
        typer.Option(
            "--nodes", "--nnodes", metavar="N", help="The job's nodes. Only this one is checked."
        ),
    ] = None,
    master_addr: Annotated[
        str | None,
        typer.Option(
            "--master-addr",
            "--master_addr",
            metavar="HOST",
            help="Node 0. Give 127.0.0.1 if all nodes share this host.",
        ),
    ] = None,
    python: Annotated[str | None, typer.Option(metavar="PATH", help="The job's Python.")] = None,
    ram_per_rank: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Host RAM that one rank needs.")
    ] = None,
    checkpoint_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where checkpoints will be written.")
    ] = None,
    run_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where SCRIPT's earlier runs are recorded.")
    ] = None,
    skip_checks: Annotated[
        list[str] | None,
        typer.Option(metavar="IDS", help="Comma-separated checks to skip."),
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="A profile of launchpad.yaml.")
    ] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT is a module's name.")
    ] = False,
    no_python: Annotated[bool, typer.Option("--no-python", help="SCRIPT is a program.")] = False,
    with_capabilities: Annotated[
        bool,
        typer.Option(
            "--capabilities/--no-capabilities",
            help="Test launchpad's hooks, which imports torch and each installed framework.",
        ),
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check this machine, and test that its GPUs can communicate."""
    flags = {
        "gpus": gpus,
        "nproc_per_node": nproc_per_node,
        "nodes": nodes,
        "master_addr": master_addr,
        "python": python,
        "ram_per_rank": ram_per_rank,
        "checkpoint_dir": checkpoint_dir,
        "run_dir": run_dir,
        "skip_checks": ",".join(skip_checks) if skip_checks else None,
        "module": module or None,
        "no_python": no_python or None,
    }
    loaded_options = load_options(flags, profile)
    options = dict(loaded_options)
    if "master_addr" not in loaded_options.model_fields_set:
        options["master_addr"] = ""  # unknown, so assume that the nodes are different hosts
    if not (options["gpus"] or options["nproc_per_node"]):
        options["gpus"] = "all"
    script_path, *arguments = script or [""]
    spec = JobSpec.model_construct(**{**options, "script": script_path, "args": tuple(arguments)})
    peak_ram_bytes = (
        find_peak_ram_per_rank(script_path, spec.cwd, spec.run_dir) if script_path else None
    )
    python = find_python(spec.python, os.environ)
    requirements, check_results, workaround_env, host = run_checks(
        spec,
        python,
        os.environ,
        peak_ram_bytes,
        lambda line: print(f"launchpad: {line}", file=sys.stderr),
        thorough=True,
    )
    has_failed = any(check_result.status == "fail" for check_result in check_results)
    # The `python` check has already explained an interpreter that has no torch.
    is_testable = with_capabilities and host.python and host.python.torch
    capabilities = list_capabilities(python, os.environ, spec.cwd) if is_testable else []
    if as_json:
        result = {
            "ok": not has_failed,
            "ranks": requirements.rank_count,
            "checks": [check_result.to_json() for check_result in check_results],
            "env": workaround_env,
            "capabilities": [encode_record(capability) for capability in capabilities],
        }
        print(json.dumps(result, indent=2))
    else:
        if capabilities:
            print(format_capabilities(capabilities), end="\n\n")
        print(format_result_table(check_results))
    if has_failed:
        raise typer.Exit(ExitCode.PREFLIGHT_FAILED)
