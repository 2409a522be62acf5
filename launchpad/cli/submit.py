"""`launchpad submit` and `launchpad render`, and the hidden `batch` command of Slurm jobs."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from launchpad.cli.run import ScriptCommand, build_option_rows
from launchpad.spec import SCHEDULERS
from launchpad.text import strip_control_codes
lazy from launchpad.monitoring.notification_sender import check_urls
lazy from launchpad.record.commands import format_run_command
lazy from launchpad.redaction import format_command
lazy from launchpad.schedulers.scheduler import load_scheduler
lazy from launchpad.schedulers.slurm.batch import run_batch
lazy from launchpad.spec.load import load_submission, register_secrets
lazy from launchpad.spec.scheduler_options import get_options_models


class _SchedulerCommand(ScriptCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [f"--on {'|'.join(SCHEDULERS)}", *super().collect_usage_pieces(ctx)]

    def get_excluded_options(self) -> Collection[str]:
        return ()

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for scheduler, model in get_options_models().items():
            with formatter.section(f"Options for --on {scheduler}"):
                formatter.write_dl(build_option_rows(model.model_fields, model.only_before_script))
        super().format_options(ctx, formatter)


def submit(ctx: typer.Context) -> None:
    """Submit a training script to Slurm or Kubernetes, and print the run's id.

    The job survives preemption, time limits and node failures. Every option can also be a key of
    launchpad.yaml.

    \b
      launchpad submit --on slurm train.py --nodes 2 --gpus 8 --time 12h -- --lr 3e-4
      launchpad submit --on k8s --profile prod train.py --lr 3e-4
      launchpad submit --on slurm --gpus 8 --wrap -- bash tools/dist_train.sh 8
    """
    scheduler, spec, options = load_submission(ctx.args)
    register_secrets(spec, options)
    check_urls(spec.notify)
    run_directory = load_scheduler(scheduler).submit(spec, options).run_directory
    command = strip_control_codes(format_command([spec.script, *spec.args]))
    print(f"launchpad: submitted {command}", file=sys.stderr)
    follow_command = format_run_command("logs -f", run_directory)
    print(f"launchpad: follow it with `{follow_command}`", file=sys.stderr)
    print(run_directory.id)


def render(ctx: typer.Context) -> None:
    """Print what `launchpad submit` would submit: an sbatch script, or manifests.

    \b
      launchpad render --on slurm train.py --nodes 2 --gpus 8 --time 12h > train.sbatch
    """
    scheduler, spec, options = load_submission(ctx.args, command="render")
    register_secrets(spec, options)
    sys.stdout.buffer.write(os.fsencode(load_scheduler(scheduler).render(spec, options)))


def batch(command: list[str], run_dir: Annotated[Path | None, typer.Option()] = None) -> None:
    """The main process of the sbatch script that `render` prints. Internal."""
    raise typer.Exit(run_batch(command, run_dir))


def register(app: typer.Typer) -> None:
    for command in (submit, render):
        app.command(cls=_SchedulerCommand)(command)
    app.command(hidden=True)(batch)
