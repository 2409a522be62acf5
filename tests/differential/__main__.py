"""Compares launchpad with torchrun on seeded combinations of script habits and faults.

python tests/differential --count 300 --seed 1 --jobs 2
python tests/differential 1-17-2          # rerun one combination
python tests/differential --script 1-17   # print its training script
"""

import argparse
import itertools
import os
import random
import shlex
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Replace this directory with tests/, from which pytest imports the same modules.
sys.path.pop(0)
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import harness
from differential.combinations import COMBINATIONS_PER_SCRIPT, ScriptRunner
from differential.habits import DIMENSIONS, draw_habits, render_script

_PYTHON_VARIABLES = {"old": "LAUNCHPAD_OLD_PYTHON", "middle": "LAUNCHPAD_MIDDLE_PYTHON"}


def parse_combination_id(text):
    seed, script_index, index = map(int, text.split("-"))
    return f"{seed}-{script_index}", index


def parse_override(text):
    dimension, _, value = text.partition("=")
    if value not in DIMENSIONS.get(dimension, ()):
        choices = ", ".join(DIMENSIONS.get(dimension, DIMENSIONS))
        raise argparse.ArgumentTypeError(f"unknown habit {text!r}; choose from {choices}")
    return dimension, value


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("ids", nargs="*", type=parse_combination_id, metavar="ID", help="SEED-SCRIPT-INDEX")
    add("--count", type=int, default=20, help="number of combinations (default: 20)")
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=1, help="number of scripts to run in parallel")
    add("--set", type=parse_override, action="append", default=[], metavar="DIMENSION=VALUE")
    add("--script", metavar="SEED-SCRIPT", help="print this training script, and exit")
    add("--directory", type=Path, help="where to run (default: a new temporary directory)")
    add("--keep", action="store_true", help="also keep the directories of passing combinations")
    add("--launchpad", type=shlex.split, default=harness.LAUNCHPAD, metavar="COMMAND")
    args = parser.parse_args()
    args.overrides = dict(args.set)
    stacks = [args.overrides["stack"]] if "stack" in args.overrides else _PYTHON_VARIABLES
    for variable in filter(None, map(_PYTHON_VARIABLES.get, stacks)):
        if variable not in os.environ and not args.script:
            parser.error(f"set {variable} (see .ci/run), or pass --set stack=current")
    return args


def run_script(args, script_id, indices):
    runner = ScriptRunner.from_seed(
        script_id, args.directory, args.overrides, launchpad_command=args.launchpad
    )
    combinations = []
    for index in indices:
        combinations.append(combination := runner.run_combination(index))
        is_verbose = combination.verdict.violations or args.ids
        line = combination if is_verbose else f"{combination.id}: {combination.verdict.outcome}"
        print(f"{line}\n", end="", flush=True)
    if not args.keep and not any(combination.verdict.violations for combination in combinations):
        shutil.rmtree(runner.directory)
    return combinations


def print_summary(combinations, elapsed_s):
    times = os.times()
    cpu_s = times.user + times.system + times.children_user + times.children_system
    print(f"\n{len(combinations)} combinations in {elapsed_s:.0f} s, {cpu_s:.0f} CPU s")
    counters = {
        "outcomes": Counter(c.verdict.outcome for c in combinations),
        "stacks": Counter(c.habits["stack"] for c in combinations),
        "ranks": Counter(c.habits["rank_count"] for c in combinations),
        "violated rules": Counter(
            rule for c in combinations for rule in {v.rule for v in c.verdict.violations}
        ),
    }
    for title, counter in counters.items():
        counts = ", ".join(f"{name}: {count}" for name, count in counter.most_common())
        print(f"  {title}: {counts or 'none'}")
    print(f"  waited for the standby: {sum(c.has_waited_for_standby for c in combinations)}")


def main():
    args = parse_arguments()
    if args.script:
        print(render_script(draw_habits(random.Random(args.script), args.overrides)), end="")
        return 0
    args.directory = args.directory or Path(tempfile.mkdtemp(prefix="launchpad-differential-"))
    ids = args.ids or [
        (f"{args.seed}-{number // COMBINATIONS_PER_SCRIPT}", number % COMBINATIONS_PER_SCRIPT)
        for number in range(args.count)
    ]
    indices_by_script = {}
    for script_id, index in ids:
        indices_by_script.setdefault(script_id, []).append(index)
    start_time = time.monotonic()
    with ThreadPoolExecutor(args.jobs) as executor:
        results = executor.map(lambda item: run_script(args, *item), indices_by_script.items())
        combinations = list(itertools.chain.from_iterable(results))
    print_summary(combinations, time.monotonic() - start_time)
    mismatch_ids = [c.id for c in combinations if c.verdict.violations]
    if mismatch_ids:
        print(f"  mismatches, kept in {args.directory}: {' '.join(mismatch_ids)}")
    return 1 if mismatch_ids else 0


if __name__ == "__main__":
    sys.exit(main())
