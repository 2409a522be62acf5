"""Determines statically whether a script always initializes a given torch.distributed backend.

A communication fault prevents a launch only if it does; otherwise the fault is a warning. Jobs
often correct a setting in one of their own modules, or create a process group only on request, and
those succeed on a host that fails the checks. Any uncertainty therefore gives False.
"""

import ast
import re
import sys
import warnings
from collections.abc import Mapping, Sequence

_SETTING_NEUTRAL_MODULES = (sys.stdlib_module_names | {"torch", "torchvision", "numpy", "tqdm"}) - {
    "importlib",
    "runpy",
}
_MAY_CHANGE_SETTINGS = (
    r"environ\.(?:update|pop|clear|setdefault\((?!['\"]))|environ\[[^'\"]|putenv|unsetenv"
    r"|\bexec\w*\(|__import__"
)
_MAIN_GUARD = "__name__ == '__main__'"


def always_initializes_backend(
    source: str, arguments: Sequence[str], backend: str, default_backend: str
) -> bool:
    """`default_backend` is the backend that torch selects when the script specifies none."""
    if f"{backend.upper()}_" in source or re.search(_MAY_CHANGE_SETTINGS, source):
        return False
    if {"-h", "--help"}.intersection(arguments):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.removeprefix("\ufeff"))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    if any(map(_imports_unknown_code, ast.walk(tree))):
        return False
    functions = {
        node.name: node
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and not node.decorator_list
    }
    call = _find_unconditional_init_call(tree.body, functions)
    if call is None or any(keyword.arg is None for keyword in call.keywords):
        return False
    backend_arguments = [
        *call.args[:1],
        *(keyword.value for keyword in call.keywords if keyword.arg == "backend"),
    ]
    if not backend_arguments:
        return backend == default_backend
    return isinstance(backend_arguments[0], ast.Constant) and backend_arguments[0].value == backend


def _imports_unknown_code(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = ["." * node.level + (node.module or "")]
    else:
        return False
    return any(name.partition(".")[0] not in _SETTING_NEUTRAL_MODULES for name in names)


def _find_unconditional_init_call(
    body: list[ast.stmt], functions: Mapping[str, ast.FunctionDef]
) -> ast.Call | None:
    """Return the call of init_process_group that is reached for any script arguments, if any."""
    pending, visited_functions = body[::-1], set()
    while pending:
        statement = pending.pop()
        call = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
        if isinstance(call, ast.Call):
            name = _get_called_name(call)
            if name == "init_process_group" and name not in functions:
                return call
            if (
                isinstance(call.func, ast.Name)
                and name in functions
                and name not in visited_functions
            ):
                visited_functions.add(name)
                function_body = functions[name].body
                pending += (
                    function_body[:-1]
                    if isinstance(function_body[-1], ast.Return)
                    else function_body
                )[::-1]
                continue
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == _MAIN_GUARD:
            pending += statement.body[::-1]
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _may_exit(statement):
            return None
    return None


def _get_called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _may_exit(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Return | ast.Raise)
        or (isinstance(node, ast.Call) and _get_called_name(node) in ("exit", "_exit", "quit"))
        for node in ast.walk(statement)
    )
