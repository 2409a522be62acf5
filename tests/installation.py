"""Installs launchpad in an environment of its own, as `uv tool` and `pipx` do, with no download."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

from harness import ROOT
from packaging.requirements import Requirement


def find_dependencies(requirements):
    """Return the installed distributions that `requirements` need, transitively, except torch."""
    distributions, visited = {}, set()
    pending = [(Requirement(text), "") for text in requirements]
    for requirement, extra in pending:
        is_required = not requirement.marker or requirement.marker.evaluate({"extra": extra})
        if not is_required or requirement.name == "torch" or requirement in visited:
            continue
        visited.add(requirement)
        distribution = importlib.metadata.distribution(requirement.name)
        distributions[distribution.name] = distribution
        pending += [
            (Requirement(text), extra)
            for text in distribution.requires or ()
            for extra in ("", *requirement.extras)
        ]
    return list(distributions.values())


def create_environment(directory, distributions):
    """Create a virtual environment with links to `distributions`, and return its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    for distribution in distributions:
        for file in distribution.files:
            is_program = file.parts[0] == ".."
            link = directory / "bin" / file.name if is_program else site_packages / file.parts[0]
            if not link.exists():
                link.symlink_to(
                    file.locate() if is_program else distribution.locate_file(link.name)
                )
    (site_packages / "__pycache__").unlink(missing_ok=True)  # nothing may write through a link
    return site_packages


def install_launcher(directory, source):
    """Install `source` with only its declared dependencies, and return the `launchpad` program."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wheel = build_wheel(source, directory.with_name(f"{directory.name}-wheel"))
    create_environment(directory, find_dependencies(project["dependencies"]))
    run_pip("--python", directory / "bin/python", "install", "--no-index", "--no-deps", wheel)
    return directory / "bin/launchpad"


def build_wheel(source, output_directory):
    """`source` is anything that pip installs: a directory, or a git URL."""
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run_pip("wheel", *options, "--wheel-dir", output_directory, source)
    (wheel,) = Path(output_directory).glob("*.whl")
    return wheel


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True, cwd="/")
