"""The habits of training scripts, and the generator that composes them into one script."""

import re
from pathlib import Path
from typing import NamedTuple

import jinja2

EPOCH_COUNT = 5


class Habit(NamedTuple):
    weight: int
    source: str | None = None  # a public project with this habit; None for a plain variation


# The first value of each dimension is its default, which `normalize_habits` falls back to.
DIMENSIONS = {
    "stack": {"old": Habit(24), "middle": Habit(1), "current": Habit(2)},
    "rank_count": {"1": Habit(2), "2": Habit(1)},
    "steps_per_epoch": {"4": Habit(2), "24": Habit(1)},
    "best_epoch": {"2": Habit(3), "5": Habit(1)},
    "output_directory": {
        "relative": Habit(6, "DETR"),
        "working_directory": Habit(2, "pytorch/examples imagenet"),
        "outside": Habit(3),
        "symlink": Habit(1),
        "chdir": Habit(1),
        "incremented": Habit(1, "YOLOv5"),
        "always_incremented": Habit(1, "pytorch-deeplab-xception"),
    },
    # What the script does if an earlier start left its output.
    "existing_output": {
        "reuse": Habit(12, "Swin"),
        "exit_unless_resuming": Habit(2, "open_clip"),
        "raise": Habit(1, "ignite"),
        "remove_unless_resuming": Habit(2, "DDIM"),
        "shell_remove": Habit(1),
        "rename": Habit(1),
        "skip_if_done_marker": Habit(1, "DomainBed"),
        "skip_if_checkpoint": Habit(1),
        "skip_training_if_checkpoint": Habit(1),
    },
    "initial_weights": {
        "random": Habit(6),
        "pretrained": Habit(2, "Swin"),
        "overwritten_by_final_model": Habit(1),
    },
    "data": {
        "tensors": Habit(6, "nanoGPT"),
        "loader_workers": Habit(1, "pytorch/examples imagenet"),
        "cached_with_torch_save": Habit(2),
    },
    "state": {
        "full": Habit(10, "DETR"),
        "without_best_score": Habit(3, "Swin"),
        "without_optimizer": Habit(1, "pytorch/examples ddp-tutorial-series"),
        "weights_only": Habit(2, "makemore"),
    },
    "layout": {
        "single": Habit(5, "nanoGPT"),
        "numbered": Habit(6, "Swin"),
        "single_and_periodic": Habit(2, "DINO"),
        "separate_files": Habit(1),
        "numbered_directories": Habit(2, "diffusers"),
        "rank_shards": Habit(2, "nanochat"),
    },
    "schedule": {
        "every_epoch": Habit(8, "DETR"),
        "every_second_epoch": Habit(1, "Swin"),
        "on_improvement": Habit(1, "nanoGPT"),
        "also_before_training": Habit(1, "StyleGAN2-ADA"),
    },
    "writer": {
        "path": Habit(8, "DETR"),
        "file_object": Habit(2, "detectron2 (fvcore)"),
        "buffer": Habit(2, "mmengine"),
        "temporary_and_replace": Habit(2, "open_clip"),
        "temporary_unlink_and_replace": Habit(1, "timm"),
        "temporary_file_and_copy": Habit(1),
        "remove_first": Habit(1),
        "rename_previous_first": Habit(1),
        "legacy_format": Habit(1),
        "pickle": Habit(1, "StyleGAN2-ADA"),
        "thread": Habit(1, "Lightning AsyncCheckpointIO"),
        "forked_process": Habit(1),
        "spawned_process": Habit(1, "torch.distributed.checkpoint"),
    },
    # How the script marks its latest checkpoint.
    "pointer": {
        "none": Habit(6),
        "symlink": Habit(2, "fairseq"),
        "hard_link": Habit(1, "timm"),
        "copy": Habit(1, "fairseq"),
        "text_file": Habit(2, "detectron2 (fvcore)"),
    },
    "rotation": {
        "none": Habit(3),
        "keep_two": Habit(2, "fairseq"),
        "remove_previous": Habit(2, "open_clip"),
        "in_memory_list": Habit(1, "detectron2 (fvcore)"),
        "before_save": Habit(1, "diffusers"),
        "unfiltered_listing": Habit(1),
        "shell_remove": Habit(1),
    },
    "best_model": {
        "none": Habit(4),
        "copy": Habit(3, "pytorch/examples imagenet"),
        "weights": Habit(2, "Demucs"),
        "weights_before_checkpoint": Habit(2),
        "full_state": Habit(1, "YOLOv5"),
        "named_by_epoch": Habit(1, "mmengine"),
        "hard_link": Habit(1, "timm"),
    },
    "resume": {
        "automatic": Habit(8, "DINO"),
        "none": Habit(3, "pytorch/examples word_language_model"),
        "path_option": Habit(4, "DETR"),
        "optional_path_option": Habit(2, "pytorch/examples imagenet"),
        "path_option_already_given": Habit(1),
        "switch": Habit(2, "DDIM"),
        "latest_keyword": Habit(2, "open_clip"),
        "directory_option": Habit(1, "latent-diffusion"),
        "unrecognizable_option": Habit(1, "nanoGPT"),
    },
    "checkpoint_search": {"number": Habit(2, "diffusers"), "mtime": Habit(1, "Swin")},
    "load_error": {"raise": Habit(6), "start_from_scratch": Habit(1)},
    "loading_ranks": {"all": Habit(3, "DETR"), "rank_0": Habit(1, "StyleGAN2-ADA")},
    "final_model": {
        "weights": Habit(6, "DomainBed"),
        "none": Habit(3, "DETR"),
        "strip_optimizer": Habit(1, "YOLOv5"),
        "weights_and_remove_checkpoints": Habit(1),
        "weights_after_evaluation": Habit(1),
        "weights_at_exit": Habit(1),
    },
    "evaluated_model": {
        "last": Habit(2),
        "best": Habit(1, "pytorch/examples word_language_model"),
    },
    "child_process": {
        "none": Habit(6),
        "shell_command": Habit(1, "XLM"),
        "sync_process": Habit(1, "open_clip"),
        "detached_upload": Habit(1),
    },
    "metrics_file": {"none": Habit(3), "append": Habit(1, "DETR")},
    "printing": {
        "rank_0": Habit(4, "DINO"),
        "all_ranks": Habit(2, "pytorch/examples ddp-tutorial-series"),
        "logging": Habit(2, "Swin"),
        "progress_bar": Habit(1, "ignite"),
        "ansi_and_unicode": Habit(1, "YOLOv5"),
        "bulk": Habit(1),
    },
    "on_error": {
        "propagate": Habit(8),
        "print_and_exit": Habit(1),
        "save_and_raise": Habit(2, "latent-diffusion"),
    },
    "exit": {
        "destroy_process_group": Habit(4, "nanoGPT"),
        "return": Habit(2, "DETR"),
        "sys_exit": Habit(1, "DDIM"),
        "os_exit": Habit(1),
    },
}

_NUMBERED_LAYOUTS = {"numbered", "numbered_directories", "rank_shards"}
_DIRECTORY_LAYOUTS = {"separate_files", "numbered_directories", "rank_shards"}
_PATH_OPTIONS = {"path_option", "optional_path_option", "path_option_already_given"}
_OUTPUT_PATHS = {"working_directory": ".", "outside": "../storage/run"}
_STANDARD_MODULES = (
    *("argparse", "atexit", "concurrent.futures", "copy", "glob", "io", "json", "logging"),
    *("multiprocessing", "os", "pickle", "re", "shutil", "subprocess", "sys", "tempfile"),
    *("time", "traceback"),
)
_TEMPLATE = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="%%",
    keep_trailing_newline=True,
).get_template("train.py.j2")


def get_default(dimension):
    return next(iter(DIMENSIONS[dimension]))


def draw_habits(rng, overrides):
    """Draw a value for each dimension, then apply `overrides`."""
    habits = {
        dimension: rng.choices(list(values), [habit.weight for habit in values.values()])[0]
        for dimension, values in DIMENSIONS.items()
    }
    return normalize_habits(habits | overrides)


def normalize_habits(partial_habits):
    """Fill in defaults, and reset each value that the other values make invalid or unused."""
    habits = {dimension: get_default(dimension) for dimension in DIMENSIONS} | partial_habits

    def reset(dimension, *values):
        if not values or habits[dimension] in values:
            habits[dimension] = get_default(dimension)

    removing_habits = ("remove_unless_resuming", "shell_remove", "rename")
    directory_habits = ("exit_unless_resuming", "raise", *removing_habits)
    if habits["resume"] not in ("none", "path_option", "optional_path_option"):
        reset("output_directory", "incremented", "always_incremented")
    if "incremented" in habits["output_directory"]:
        reset("existing_output")
    if habits["output_directory"] == "working_directory":
        reset("existing_output", *directory_habits)
        reset("child_process", "sync_process")
    if habits["resume"] in ("automatic", "latest_keyword", "path_option_already_given"):
        reset("existing_output", *directory_habits)
    if habits["rank_count"] == "1":
        reset("loading_ranks")
    if habits["layout"] == "rank_shards":
        reset("loading_ranks")
        reset("state", "without_optimizer", "weights_only")
    if habits["layout"] in _NUMBERED_LAYOUTS:
        reset("resume", "path_option_already_given")
    else:
        reset("rotation")
        reset("pointer", "symlink", "text_file", "copy")
    if habits["layout"] in _DIRECTORY_LAYOUTS:
        reset("pointer", "hard_link", "copy")
        reset("best_model", "copy", "hard_link")
        reset("final_model", "strip_optimizer")
    if habits["layout"] not in _NUMBERED_LAYOUTS or habits["pointer"] != "none":
        reset("checkpoint_search")
    if habits["schedule"] == "every_second_epoch":
        reset("best_model", "copy", "hard_link")
    if habits["state"] == "weights_only":
        reset("final_model", "strip_optimizer")
    if habits["rotation"] == "unfiltered_listing":
        reset("writer", "rename_previous_first")
    if habits["initial_weights"] == "overwritten_by_final_model":
        reset("final_model", "none", "strip_optimizer")
    if habits["best_model"] == "none":
        reset("evaluated_model")
    if habits["resume"] == "none":
        reset("load_error")
    if habits["final_model"] == "weights_at_exit":
        reset("exit", "os_exit")
    if habits["writer"] == "spawned_process":
        reset("exit", "os_exit")  # os._exit would orphan the executor's worker
    return habits


def format_habits(habits):
    """Return one line for each habit that differs from its default, with its source."""
    lines = []
    for dimension, value in habits.items():
        if value != get_default(dimension):
            source = DIMENSIONS[dimension][value].source
            lines.append(f"{dimension}={value}" + (f" (as in {source})" if source else ""))
    return lines


def render_script(habits):
    """Return the source of a training script that contains only the code of `habits`."""
    source = _TEMPLATE.render(
        habits,
        habit_lines=format_habits(habits),
        epoch_count=EPOCH_COUNT,
        output_path=get_output_path(habits),
        is_distributed=habits["rank_count"] != "1",
        is_numbered=habits["layout"] in _NUMBERED_LAYOUTS,
        is_directory=habits["layout"] in _DIRECTORY_LAYOUTS,
        has_path_option=habits["resume"] in _PATH_OPTIONS,
    )
    header, body = source.split("STANDARD_IMPORTS\n")
    # Jinja removes the blank lines after a line statement.
    body = re.sub(r"\n+(?=def |if __name__)", "\n\n\n", body)
    used_modules = [name for name in _STANDARD_MODULES if re.search(rf"\b{name}\.\w", body)]
    return header + "".join(f"import {name}\n" for name in used_modules) + body


def get_output_path(habits):
    return _OUTPUT_PATHS.get(habits["output_directory"], "output")


def get_script_arguments(habits):
    """Return the arguments with which the user starts the script."""
    if habits["resume"] == "latest_keyword":
        return ["--resume", "latest"]
    if habits["resume"] == "path_option_already_given":
        directory = "." if habits["output_directory"] == "chdir" else get_output_path(habits)
        name = "checkpoint" if habits["layout"] == "separate_files" else "checkpoint.pth"
        return ["--resume", f"{directory}/{name}"]
    return []


def get_resume_arguments(habits, checkpoint_path, output_directory):
    """Return the arguments with which a user would resume the script by hand."""
    return {
        "path_option": ["--resume", checkpoint_path],
        "optional_path_option": ["--resume", checkpoint_path],
        "switch": ["--resume"],
        "directory_option": ["--resume", output_directory],
        "unrecognizable_option": ["--init-from", "resume"],
    }.get(habits["resume"], get_script_arguments(habits))


def can_resume(habits):
    """Whether the script restores its full state, by itself or through a plain `--resume`."""
    return (
        habits["state"] in ("full", "without_best_score")
        and habits["resume"] not in ("none", "unrecognizable_option", "directory_option")
        and habits["existing_output"]
        in ("reuse", "skip_if_done_marker", "exit_unless_resuming", "remove_unless_resuming")
    )
