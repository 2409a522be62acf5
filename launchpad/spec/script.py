"""Finds the script among a job's arguments: a wrapped command may start with `bash`."""

from launchpad.spec.job import JobSpec


def find_script_index(spec: JobSpec) -> int:
    arguments = enumerate([spec.script, *spec.args] if spec.wrap else [])
    return next(
        (index for index, argument in arguments if argument.endswith((".sh", ".bash", ".py"))), 0
    )


def get_script_argument(spec: JobSpec) -> str:
    return [spec.script, *spec.args][find_script_index(spec)]


def replace_script_argument(spec: JobSpec, argument: str) -> JobSpec:
    arguments = [spec.script, *spec.args]
    arguments[find_script_index(spec)] = argument
    return spec.model_copy(update={"script": arguments[0], "args": tuple(arguments[1:])})
