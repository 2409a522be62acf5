"""Static analysis of what user code may do before an import, including in untaken branches.

Only the source is read. A function counts as called once reachable code mentions its name.
"""

from __future__ import annotations

import ast
import os
import sys
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from . import sources, state

_MODULE_SCOPE = "<module>"
_RANDOM_STATES = (state.PYTHON_RANDOM, state.NUMPY_RANDOM)
# What a call changes, by the last component of the function's name.
_CHANGING_CALLS: dict[str, tuple[str, ...]] = {
    "chdir": (state.WORKING_DIRECTORY,),
    "addsitedir": (state.SEARCH_PATH,),
    "load_dotenv": (state.ANY_VARIABLE,),
    "set_start_method": (state.START_METHOD,),
    "signal": (state.SIGNAL_HANDLERS,),
    **dict.fromkeys(("seed", "setstate", "set_state"), _RANDOM_STATES),
    **dict.fromkeys(("manual_seed", "set_rng_state"), (state.TORCH_RANDOM,)),
    **dict.fromkeys(("seed_everything", "set_seed"), (*_RANDOM_STATES, state.TORCH_RANDOM)),
    **dict.fromkeys(("basicConfig", "dictConfig", "fileConfig"), (state.ROOT_LOGGER,)),
    **dict.fromkeys(
        ("set_default_dtype", "set_default_device", "set_default_tensor_type"),
        (state.TENSOR_DEFAULTS,),
    ),
}
# What changes when one of these objects is assigned or mutated.
_MUTABLE_OBJECTS = {
    "os.environ": state.ANY_VARIABLE,
    "sys.path": state.SEARCH_PATH,
    "sys.argv": state.ARGUMENTS,
    "sys.modules": state.MODULE_TABLE,
    "sys.meta_path": state.IMPORT_HOOKS,
    "sys.stdout": state.STANDARD_STREAMS,
    "sys.stderr": state.STANDARD_STREAMS,
}
_MUTATING_METHODS = ("append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")
# Calls that have no effect outside the process, so that running them twice is harmless.
_REPEATABLE_CALLS = frozenset(
    {
        *("exists", "isfile", "isdir", "is_file", "is_dir", "listdir", "glob", "read_text"),
        *("Path", "join", "dirname", "basename", "abspath", "realpath", "normpath", "expanduser"),
        *("resolve", "absolute", "getcwd", "getenv", "get", "items", "getLogger"),
        *("bool", "int", "float", "str", "list", "dict", "len", "sorted", "max", "any", "all"),
        *("startswith", "endswith", "split", "strip", "lower", "format", "filterwarnings"),
        *("ArgumentParser", "add_argument", "parse_args", "parse_known_args"),
        *("chdir", "addsitedir", "load_dotenv", "seed", "manual_seed"),
    }
)


class _Fact(NamedTuple):
    line: int
    kind: str  # "mention", "call", "change", "module-test" or "import"
    value: str


class _Scope:
    """The top level of a file, or the body of one function."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self.facts: list[_Fact] = []  # not yet reached, in reverse line order


class _SourceFile:
    def __init__(self, path: str, was_recorded: bool, original: str | None) -> None:
        self.scopes = [_Scope(path, _MODULE_SCOPE)]
        self.scopes_by_name: dict[str, list[_Scope]] = {}
        self._path = path
        self._aliases: dict[str, str] = {}
        try:
            if original is None:
                with open(path, "rb") as file:
                    statements = ast.parse(file.read()).body
            else:
                statements = ast.parse(original.encode("latin-1")).body
            for statement in statements:
                is_replayed = was_recorded and sources.get_constant_assignment(statement)
                if not is_replayed:
                    self._visit(statement, self.scopes[0], None)
        except (OSError, SyntaxError, ValueError, RecursionError):
            self.scopes[0].facts.append(_Fact(0, "call", ""))
        for scope in self.scopes:
            scope.facts.sort(reverse=True)

    def _visit(self, node: Any, scope: _Scope, class_name: str | None) -> None:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            function = _Scope(self._path, node.name)
            self.scopes.append(function)
            name = class_name if class_name and node.name.startswith("__") else node.name
            self.scopes_by_name.setdefault(name, []).append(function)
            for child in children:
                self._visit(child, function if isinstance(child, ast.stmt) else scope, None)
            return
        scope.facts += (_Fact(node.lineno, *fact) for fact in self._find_facts(node))
        for child in children:
            self._visit(child, scope, node.name if isinstance(node, ast.ClassDef) else class_name)

    def _find_facts(self, node: Any) -> Iterator[tuple[str, str]]:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from self._find_imports(node)
        elif isinstance(node, ast.Call):
            yield from self._analyze_call(node)
        elif isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert)):
            yield from (("module-test", name) for name in self._find_tested_modules(node.test))
        elif isinstance(node, ast.Assign) and self._resolve_name(node.value) in _MUTABLE_OBJECTS:
            names = (target.id for target in node.targets if isinstance(target, ast.Name))
            self._aliases.update(dict.fromkeys(names, self._resolve_name(node.value)))
        elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            yield from (("change", key) for key in self._analyze_target(node))
        elif isinstance(node, (ast.Name, ast.Attribute)):
            yield "mention", self._resolve_name(node).rpartition(".")[2]

    def _resolve_name(self, node: Any) -> str:
        """Return the dotted name of an expression, with import aliases expanded."""
        if isinstance(node, ast.Attribute):
            return f"{self._resolve_name(node.value)}.{node.attr}"
        return self._aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _find_imports(self, node: Any) -> Iterator[tuple[str, str]]:
        package = getattr(node, "module", None)
        for alias in node.names:
            name = f"{package}.{alias.name}" if package else alias.name
            bound_name = alias.asname or alias.name.partition(".")[0]
            self._aliases[bound_name] = name if package or alias.asname else bound_name
            yield "import", name

    def _analyze_target(self, node: Any) -> Iterator[str]:
        if isinstance(node, ast.Subscript):
            container = self._resolve_name(node.value)
            if container == "os.environ":
                yield _get_variable_key(sources.get_subscript(node))
            elif container in _MUTABLE_OBJECTS:
                yield _MUTABLE_OBJECTS[container]
        elif isinstance(node, ast.Attribute):
            name = self._resolve_name(node)
            if name in _MUTABLE_OBJECTS:
                yield _MUTABLE_OBJECTS[name]
            elif name.count(".") == 1 and not node.attr.startswith("_"):
                yield state.format_attribute_key(name.partition(".")[0])

    def _analyze_call(self, node: ast.Call) -> Iterator[tuple[str, str]]:
        owner, _, name = self._resolve_name(node.func).rpartition(".")
        is_mutation = owner in _MUTABLE_OBJECTS and name in _MUTATING_METHODS
        keys: Iterable[str] = _CHANGING_CALLS.get(name, ())
        if (is_mutation and owner == "os.environ") or name in ("putenv", "unsetenv"):
            keys = _find_changed_variables(name, node)
        elif is_mutation:
            keys = [_MUTABLE_OBJECTS[owner]]
        yield from (("change", key) for key in keys)
        if not (is_mutation or name in _REPEATABLE_CALLS):
            yield "call", name

    def _find_tested_modules(self, test: ast.AST) -> Iterator[str]:
        for node in ast.walk(test):
            if isinstance(node, ast.Compare):
                name = _get_string(node.left)
                if name and self._resolve_name(node.comparators[0]) == "sys.modules":
                    yield name


def _get_string(node: Any) -> str | None:
    try:
        value = ast.literal_eval(node)
    except (TypeError, ValueError):
        return None
    return value if isinstance(value, str) else None


def _get_variable_key(name_node: Any) -> str:
    name = _get_string(name_node)
    return state.format_variable_key(name) if name else state.ANY_VARIABLE


def _find_changed_variables(method: str, call: ast.Call) -> list[str]:
    name_nodes: list[Any] = call.args[:1]
    if method == "update" and name_nodes and isinstance(name_nodes[0], ast.Dict):
        name_nodes = name_nodes[0].keys
    elif method == "setdefault" and name_nodes and (_get_string(name_nodes[0]) or "") in os.environ:
        return []
    keys = [*map(_get_variable_key, name_nodes)]
    for keyword in call.keywords if method == "update" else ():
        keys.append(state.format_variable_key(keyword.arg) if keyword.arg else state.ANY_VARIABLE)
    return keys or [state.ANY_VARIABLE]


class ScriptAnalysis:
    """Advances through the script from one import to the next. Its result sets only grow."""

    def __init__(
        self,
        script_directory: str,
        recorded_paths: Iterable[str],
        originals: dict[str, str] | None = None,
    ) -> None:
        """`originals` has the code snapshot's version, as Latin-1, of each file that was edited."""
        self._originals = originals or {}
        self.possible_changes: set[str] = set()  # keys of `state`
        self.tested_modules: set[str] = set()  # a branch depends on their being in sys.modules
        self._script_directory = script_directory
        self._recorded_paths = set(map(os.path.normpath, recorded_paths))
        self._files: dict[str, _SourceFile] = {}
        self._mentioned_names: set[str] = set()
        self._called_names: set[str] = set()
        self._defined_names: set[str] = set()
        self._reachable_scopes: dict[_Scope, None] = {}

    @property
    def is_repeatable(self) -> bool:
        """Whether the code so far can have had no effect outside the process."""
        return self._called_names <= self._defined_names

    def advance(self, loaded_paths: Iterable[str], stack: Sequence[Sequence[Any]]) -> None:
        """`stack` has the path, function name and line of each of the user's frames."""
        for path in loaded_paths:
            self._load_file(path)
        last_lines = {(os.path.normpath(path), name): line for path, name, line in stack}
        has_advanced = True
        while has_advanced:
            has_advanced = False
            for path, file in self._files.items():
                for name in self._mentioned_names.intersection(file.scopes_by_name):
                    self._reachable_scopes.update(dict.fromkeys(file.scopes_by_name[name]))
                for scope in file.scopes:
                    if (path, scope.name) in last_lines:
                        self._reachable_scopes[scope] = None
            for scope in list(self._reachable_scopes):
                last_line = last_lines.get((scope.path, scope.name), sys.maxsize)
                while scope.facts and scope.facts[-1].line <= last_line:
                    fact, has_advanced = scope.facts.pop(), True
                    if fact.kind != "import" or fact.line < last_line:
                        self._record_fact(fact, scope)

    def _load_file(self, path: str) -> None:
        path = os.path.normpath(path)
        if path not in self._files and not path.endswith(".so"):
            original = self._originals.get(path)
            file = self._files[path] = _SourceFile(path, path in self._recorded_paths, original)
            self._reachable_scopes[file.scopes[0]] = None
            self._defined_names.update(file.scopes_by_name)

    def _record_fact(self, fact: _Fact, scope: _Scope) -> None:
        if fact.kind == "import":
            self._load_module(fact.value, os.path.dirname(scope.path))
            return
        collections = {
            "mention": self._mentioned_names,
            "call": self._called_names,
            "change": self.possible_changes,
            "module-test": self.tested_modules,
        }
        collections[fact.kind].add(fact.value)

    def _load_module(self, name: str, importer_directory: str) -> None:
        """Load the user module `name`, which the recorded attempt may not have imported."""
        for directory in (importer_directory, self._script_directory):
            for component in name.split("."):
                directory = os.path.join(directory, component)
                for path in (directory + ".py", os.path.join(directory, "__init__.py")):
                    if os.path.isfile(path):
                        self._load_file(path)
