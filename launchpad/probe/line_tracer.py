"""Detects that a restarted script executes the source lines at which an earlier attempt failed."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import sys
from types import CodeType, FrameType
from typing import Any, Callable

from . import frames

_UNRESERVED_TOOL_IDS = (3, 4)  # sys.monitoring assigns the others to debuggers and profilers
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def find_guard_lines(source: str, line: int, only_raise: bool) -> set[int]:
    """Return the lines that decide whether the statement at `line` runs.

    A `raise` is never executed by a successful attempt, so it counts as passed once its nearest
    `if` condition or `try` body has run. A branch with a loop may hold training, and is no guard.
    """
    ancestors: list[Any] = []
    node: Any = ast.parse(source)
    while node is not None:
        ancestors.append(node)
        blocks = (
            c for c in ast.iter_child_nodes(node) if isinstance(c, (ast.stmt, ast.excepthandler))
        )
        node = next((child for child in blocks if line in _get_lines(child)), None)
    if only_raise and not isinstance(ancestors[-1], ast.Raise):
        return set()
    for parent, child in reversed(list(zip(ancestors, ancestors[1:]))):
        if isinstance(child, ast.excepthandler):
            return _get_lines(parent.body[-1])
        if isinstance(parent, ast.If):
            branch = parent.body if child in parent.body else parent.orelse
            has_loop = any(
                isinstance(n, _LOOPS) for statement in branch for n in ast.walk(statement)
            )
            return set() if has_loop else {parent.lineno, *_get_lines(parent.test)}
        if isinstance(parent, _SCOPES + _LOOPS):
            break
    return set()


def _get_lines(node: Any) -> set[int]:
    """Python 3.7 has no `end_lineno`."""
    last_line = max(getattr(inner, "lineno", 0) for inner in ast.walk(node))
    return set(range(node.lineno, (getattr(node, "end_lineno", None) or last_line) + 1))


class LineTracer:
    def __init__(
        self, stack: list[str], is_exception: bool, cwd: str, on_passed: Callable[[], None]
    ) -> None:
        """`stack` has the user's frames as FILE:LINE, outermost first."""
        self._cwd, self._on_passed = cwd, on_passed
        self._tool_id: int | None = None
        self._pending: list[tuple[str, set[int]]] = []  # any one line satisfies a frame
        for location in stack:
            path, _, line = location.rpartition(":")
            self._pending.append((self._resolve_path(path), {int(line)}))
        self._paths = {path for path, _ in self._pending}
        self._matches_by_filename: dict[str, bool] = {}
        path, lines = self._pending[-1]
        with contextlib.suppress(SyntaxError, ValueError):
            lines |= find_guard_lines("".join(linecache.getlines(path)), min(lines), is_exception)

    def start(self) -> None:
        """Start tracing, on the main thread. Frames that are already running count as executed."""
        running = [
            frame
            for frame in frames.get_stack(sys._getframe())
            if self._is_traced_file(frame.f_code)
        ]
        monitoring = getattr(sys, "monitoring", None)
        if monitoring is not None:
            self._tool_id = next(n for n in _UNRESERVED_TOOL_IDS if not monitoring.get_tool(n))
            monitoring.use_tool_id(self._tool_id, "launchpad")
            monitoring.register_callback(self._tool_id, monitoring.events.PY_START, self._on_start)
            monitoring.register_callback(self._tool_id, monitoring.events.LINE, self._on_line)
            monitoring.set_events(self._tool_id, monitoring.events.PY_START)
            for frame in running:
                self._on_start(frame.f_code, 0)
        elif sys.gettrace() is None:
            sys.settrace(self._trace)
            for frame in running:
                frame.f_trace = self._trace
        for frame in running:
            self._record_line(frame.f_code, frame.f_lineno)

    def stop(self) -> None:
        self._pending = []
        tool_id, self._tool_id = self._tool_id, None
        if tool_id is not None:
            monitoring = sys.monitoring
            monitoring.set_events(tool_id, 0)
            monitoring.register_callback(tool_id, monitoring.events.LINE, None)
            monitoring.free_tool_id(tool_id)
        elif sys.gettrace() == self._trace:
            sys.settrace(None)
            # Before Python 3.10, a frame that keeps its trace function reports a stale line.
            for frame in frames.get_stack(sys._getframe()):
                frame.f_trace = None

    def _resolve_path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, path))

    def _is_traced_file(self, code: CodeType) -> bool:
        filename = code.co_filename
        if filename not in self._matches_by_filename:
            self._matches_by_filename[filename] = self._resolve_path(filename) in self._paths
        return self._matches_by_filename[filename]

    def _on_start(self, code: CodeType, _offset: int) -> object:
        if self._tool_id is not None and self._is_traced_file(code):
            sys.monitoring.set_local_events(self._tool_id, code, sys.monitoring.events.LINE)
        return sys.monitoring.DISABLE

    def _on_line(self, code: CodeType, line: int) -> object:
        self._record_line(code, line)
        return sys.monitoring.DISABLE

    def _trace(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            self._record_line(frame.f_code, frame.f_lineno)
        if event != "return" and self._pending and self._is_traced_file(frame.f_code):
            return self._trace
        frame.f_trace = None  # a generator's frame outlives this event
        return None

    def _record_line(self, code: CodeType, line: int) -> None:
        if not self._pending:
            return
        path = self._resolve_path(code.co_filename)
        self._pending = [item for item in self._pending if item[0] != path or line not in item[1]]
        if not self._pending:
            with contextlib.suppress(Exception):
                self.stop()
                self._on_passed()
