"""Renders the built-in Jinja templates in templates/, or a user's template."""

from collections.abc import Callable, Mapping
from pathlib import Path
from traceback import extract_tb
from typing import Any

import jinja2

import launchpad
from launchpad.errors import LaunchpadError


def get_builtin_template(name: str) -> Path:
    package = Path(launchpad.__file__).parent
    installed_directory = package / "templates"
    return (
        installed_directory if installed_directory.is_dir() else package.parent / "templates"
    ) / name


def render_template(
    path: Path, values: Mapping[str, object], filters: Mapping[str, Callable[..., Any]]
) -> str:
    """Render without autoescaping. A user's template may extend a built-in one."""
    if not path.is_file():
        raise LaunchpadError(f"there is no template {path}", fix="check the path")
    loaders = [
        jinja2.FileSystemLoader(path.parent, encoding="utf-8-sig"),
        jinja2.PrefixLoader({"launchpad": jinja2.FileSystemLoader(get_builtin_template(""))}),
    ]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(filters)
    try:
        return environment.get_template(path.name).render(values)
    except (OSError, UnicodeError) as error:
        raise LaunchpadError(
            f"cannot read the template {path}: {error}", fix="make it a readable file, in UTF-8"
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way
        line_numbers = [
            f.lineno for f in extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        if isinstance(error, LaunchpadError):
            raise
        raise LaunchpadError(
            f"{path}{f' line {line_numbers[-1]}' if line_numbers else ''}: {error}",
            fix=f"correct the template, which is Jinja; it can use {', '.join(sorted(values))}",
        ) from None
