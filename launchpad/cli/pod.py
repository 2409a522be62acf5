"""The hidden commands that run inside the containers of a Kubernetes job."""

import json
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

lazy from launchpad.record.lookup import find_run
lazy from launchpad.schedulers.k8s.container_init import run_container
lazy from launchpad.schedulers.k8s.log_feed import send_logs
lazy from launchpad.views.page_details import gather_details


class _UnparsedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return []


def pod(ctx: typer.Context) -> None:
    raise typer.Exit(run_container(ctx.args))


def pod_logs(request: str) -> None:
    send_logs(request)


def pod_details(run_directory: Path) -> None:
    print(json.dumps(gather_details(find_run(str(run_directory)))))


def register(app: typer.Typer) -> None:
    app.command(hidden=True)(pod_logs)
    app.command(hidden=True)(pod_details)
    app.command(cls=_UnparsedCommand, hidden=True)(pod)
