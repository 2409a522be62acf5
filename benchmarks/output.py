"""Measures the cost of forwarding output: the time that two ranks take to print into a pipe.

python benchmarks/output.py [--rows 1000000] [--repeats 3]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
COMMANDS = {"torchrun": [BIN / "torchrun", "--standalone"], "launchpad": [BIN / "launchpad", "run"]}
SCRIPT = """
import os, sys, time
started_at = time.monotonic()
for row_index in range(int(sys.argv[1])):
    sys.stdout.write(f"row {row_index:09} {'x' * 85}\\n")
os.write(2, b"printed in %f s\\n" % (time.monotonic() - started_at))
"""


def measure_printing_s(command: list[Path | str], row_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rows.py").write_text(SCRIPT)
        result = subprocess.run(
            [
                "sh",
                "-c",
                '"$@" | wc -l',
                "sh",
                *command,
                "--nproc-per-node=2",
                "rows.py",
                str(row_count),
            ],
            cwd=directory,
            env=os.environ | {"VIRTUAL_ENV": sys.prefix, "XDG_STATE_HOME": directory},
            capture_output=True,
            text=True,
        )
    if int(result.stdout) != 2 * row_count:
        raise RuntimeError(
            f"{int(result.stdout)} of {2 * row_count} rows arrived:\n{result.stderr}"
        )
    return max(map(float, re.findall(r"printed in (\S+) s", result.stderr)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of 100 bytes, for each rank")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for row_count in (args.rows // 10, args.rows):
        times_s = [
            [measure_printing_s(command, row_count) for command in COMMANDS.values()]
            for _ in range(args.repeats)
        ]
        ratio = statistics.median(launchpad_s / torchrun_s for torchrun_s, launchpad_s in times_s)
        print(f"{row_count} rows per rank: {ratio:.2f} of torchrun's time", flush=True)


if __name__ == "__main__":
    main()
