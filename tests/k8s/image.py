"""Runs k8s/Dockerfile's COPY and RUN instructions in a directory, with no container engine.

The base image is a virtual environment over the Python of `harness.middle_python`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT


def build_image(image_root):
    base_python = os.environ["LAUNCHPAD_MIDDLE_PYTHON"]
    options = ("--without-pip", "--system-site-packages")
    subprocess.run([base_python, "-m", "venv", *options, image_root / "base"], check=True)
    search_path = [image_root / "usr/local/bin", image_root / "base/bin", os.defpath]
    env = os.environ | {
        "PATH": os.pathsep.join(map(str, search_path)),
        "UV_PYTHON_SEARCH_PATH": str(Path(sys.base_prefix, "bin")),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    text = (ROOT / "k8s/Dockerfile").read_text().replace("\\\n", "")
    text = re.sub(r"(?<=[ =])/(tmp|opt|usr)\b", lambda match: f"{image_root}{match[0]}", text)
    user = {}
    for instruction, _, arguments in (line.partition(" ") for line in text.splitlines()):
        if instruction == "COPY":
            copy_files(
                arguments.replace("--from=uv /uv", str(Path(sys.executable).with_name("uv")))
            )
        elif instruction == "USER" and arguments != "root":
            uid, gid = map(int, arguments.split(":"))
            user = {"user": uid, "group": gid, "extra_groups": []}
        elif instruction == "RUN":
            subprocess.run(arguments, shell=True, check=True, cwd=image_root, env=env, **user)


def copy_files(arguments):
    *sources, destination = arguments.split()
    for source in (ROOT / name for name in sources):
        os.makedirs(destination, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, destination, dirs_exist_ok=True)
        else:
            shutil.copy(source, destination)


if __name__ == "__main__":
    build_image(Path(sys.argv[1]))
