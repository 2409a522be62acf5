"""`launchpad run`, `launchpad wrap` and `launchpad resume`."""

import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

lazy from launchpad.schedulers.local import supervise_locally
lazy from launchpad.schedulers.node_command import restore_hidden_arguments
lazy from launchpad.schedulers.scheduler import open_run
lazy from launchpad.schedulers.slurm.allocation import exec_srun_if_needed
lazy from launchpad.spec.command_line import format_flag
lazy from launchpad.spec.job import Options, TorchrunOptions
lazy from launchpad.spec.load import UNSUPPORTED_WRAP_FIELDS, load_job

_METAVARS = {
    **dict.fromkeys(("gpus", "nodes", "nproc_per_node", "max_restarts"), "N"),
    **dict.fromkeys(("hang_timeout", "idle_timeout", "shutdown_timeout"), "TIME"),
    **dict.fromkeys(("run_dir", "checkpoint_dir"), "DIR"),
    **dict.fromkeys(("python", "extra_causes"), "PATH"),
    "ram_per_rank": "SIZE",
    "resume_with": "ARGS",
    "save_signal": "NAME",
    "skip_checks": "IDS",
}


def build_option_rows(
    fields: Mapping[str, Any], only_before_script: Collection[str] = ()
) -> list[tuple[str, str]]:
    return [
        (
            f"{format_flag(name, field)} {field.title or _METAVARS.get(name, '')}".strip(),
            field.description + " Only before SCRIPT." * (name in only_before_script),
        )
        for name, field in fields.items()
        if field.description
    ]


class ScriptCommand(TyperCommand):
    """Delegates parsing to `spec.command_line`, where position decides who receives an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        help_arguments = args[2:3] if args[:1] == ["--on"] else args[:1]
        if help_arguments in (["-h"], ["--help"]):
            return list(super().parse_args(ctx, help_arguments))
        ctx.args = args
        return []

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["SCRIPT [OPTIONS] [--] [SCRIPT'S ARGUMENTS]"]

    def get_excluded_options(self) -> Collection[str]:
        return ("wrap", "rerun")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        fields = sorted(
            Options.model_fields.items(), key=lambda f: f[0] in TorchrunOptions.model_fields
        )
        excluded = self.get_excluded_options()
        rows = build_option_rows({name: field for name, field in fields if name not in excluded})
        rows.append(("--profile NAME", "A profile of launchpad.yaml (only before SCRIPT)."))
        with formatter.section("Options"):
            formatter.write_dl(rows)


class _WrapCommand(ScriptCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS] -- COMMAND [ARGUMENTS]"]

    def get_excluded_options(self) -> Collection[str]:
        return {*UNSUPPORTED_WRAP_FIELDS, "wrap", "standby"}


def run(ctx: typer.Context) -> None:
    """Run a training script, and restart it from its last checkpoint when it fails.

    Put options before the script or directly after it. The remaining arguments are passed to the
    script. torchrun's flags are also accepted.

    \b
      launchpad run train.py --gpus 4
      launchpad run train.py --gpus 4 --resume-with '--resume {checkpoint}' --lr 3e-4
      launchpad run --standalone --nproc_per_node=8 -m project.train --epochs 10
    """
    _supervise(ctx.args)


def wrap(ctx: typer.Context) -> None:
    """Supervise a command that starts its own ranks, and run it again when its job fails.

    The command may be a shell script, another launcher, or a script that spawns its ranks.

    \b
      launchpad wrap -- bash tools/dist_train.sh configs/base.py 4
      launchpad wrap -- accelerate launch train.py --lr 3e-4
      launchpad wrap --resume-with '--ckpt {checkpoint}' -- python main.py
    """
    _supervise(["--wrap", *ctx.args])


def _supervise(arguments: list[str]) -> None:
    env = dict(os.environ)
    spec = load_job(restore_hidden_arguments(arguments, os.environ))
    if env.get("SLURM_JOB_ID") and not env.get("LAUNCHPAD_SITE"):
        exec_srun_if_needed(spec, arguments, env)
    raise typer.Exit(supervise_locally(spec))


def _create_override_option(metavar: str, description: str, *flags: str) -> Any:
    return typer.Option(
        *flags, metavar=metavar, help=f"{description}. Overrides the recorded value."
    )


def resume(
    run: Annotated[
        str | None, typer.Argument(help="A run's id or directory. Default: the latest.")
    ] = None,
    args: Annotated[
        list[str] | None, typer.Argument(help="After --, the script's arguments, if they change.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background.")] = False,
    resume_with: Annotated[
        str | None, _create_override_option("ARGS", "Arguments that make the script resume")
    ] = None,
    checkpoint_dir: Annotated[
        str | None, _create_override_option("DIR", "The checkpoint directory")
    ] = None,
    max_restarts: Annotated[str | None, _create_override_option("N", "The restart limit")] = None,
    hang_timeout: Annotated[
        str | None, _create_override_option("TIME", "The timeout without progress")
    ] = None,
    restart_from_scratch: Annotated[
        bool, typer.Option("--restart-from-scratch", help="Even if the script cannot resume.")
    ] = False,
    no_auto_resume: Annotated[
        bool, typer.Option("--no-auto-resume", help="Pass no checkpoint automatically.")
    ] = False,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Even a wrapped command that launched several jobs.")
    ] = False,
    notify: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Where to send notifications, or none.")
    ] = None,
    metrics_port: Annotated[
        str | None, _create_override_option("PORT", "The port for metrics")
    ] = None,
    time: Annotated[str | None, _create_override_option("TIME", "Slurm's time limit")] = None,
    memory: Annotated[
        str | None, _create_override_option("SIZE", "Slurm's RAM on each node", "--memory", "--mem")
    ] = None,
    partition: Annotated[str | None, _create_override_option("NAME", "Slurm's partition")] = None,
) -> None:
    """Resume a failed or cancelled run from its last checkpoint.

    A run that was submitted is submitted again.

    \b
      launchpad resume
      launchpad resume 20270102-160455-120f3a1 -- --lr 1e-4
    """
    if run is not None and run.startswith("-"):  # `launchpad resume -- --lr 1e-4`
        args = [run, *(args or [])]
        run = None
    args = args and restore_hidden_arguments(args, dict(os.environ))
    urls = restore_hidden_arguments(notify or (), os.environ)
    overrides = {
        "notify": urls or None,
        "metrics_port": metrics_port,
        "resume_with": resume_with,
        "checkpoint_dir": checkpoint_dir,
        "max_restarts": max_restarts,
        "hang_timeout": hang_timeout,
        "restart_from_scratch": restart_from_scratch or None,
        "auto_resume": False if no_auto_resume else None,
        "rerun": rerun or None,
        "time": time,
        "memory": memory,
        "partition": partition,
    }
    handle = open_run(run)
    handle.option_overrides = {
        name: value for name, value in overrides.items() if value is not None
    }
    raise typer.Exit(handle.resume(args, detach))


def register(app: typer.Typer) -> None:
    app.command(cls=ScriptCommand)(run)
    app.command(cls=_WrapCommand)(wrap)
    app.command()(resume)
