"""Routes one rank's stdout and stderr to its log, the console and torchrun's log files."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from launchpad.redaction import redact_output
from launchpad.spec.job import JobSpec
from launchpad.supervisor.runtime.console import STDERR, STDOUT, STREAM_NAMES, Console
from launchpad.supervisor.runtime.file_output import FileSink, FileView
from launchpad.supervisor.runtime.line_prefix import FilteredLog, choose_prefix
from launchpad.supervisor.runtime.output_pipe import OutputPipe, OutputRoute
from launchpad.supervisor.runtime.terminal_output import TerminalView

TAIL_BYTES = 256 * 1024


def parse_stream_mask(option_value: str, local_rank: int) -> int:
    """Return a rank's mask from torchrun's --redirects or --tee: 1 is stdout, 2 is stderr."""
    if ":" not in option_value:
        return int(option_value)
    pairs = (pair.split(":") for pair in option_value.split(","))
    return {int(rank): int(streams) for rank, streams in pairs}.get(local_rank, 0)


class RankOutput:
    def __init__(
        self,
        spec: JobSpec,
        console: Console,
        rank: int | None,
        local_rank: int,
        torchrun_fds: Sequence[int | None] = (None, None),
    ) -> None:
        """Take ownership of `torchrun_fds`, the stdout and stderr that torchrun gave the rank.

        A `rank` of None stands for the output of a wrapped command itself.
        """
        self.total_bytes = 0
        self.tail = bytearray()
        self._spec, self._console, self._rank, self._local_rank = spec, console, rank, local_rank
        self._on_lines: Callable[[bytes], None] | None = None
        self._is_started = False
        self._tee_mask = parse_stream_mask(spec.tee, local_rank)
        self._redirect_mask = parse_stream_mask(spec.redirects, local_rank) | self._tee_mask
        routes = {
            stream: self._create_route(stream, fd)
            for stream, fd in zip((STDOUT, STDERR), torchrun_fds, strict=True)
        }
        if console.has_merged_streams and not self._redirect_mask:
            del routes[STDERR]  # one pipe for both keeps their order, as a terminal would
        self._pipes = [
            OutputPipe(
                route,
                on_data=partial(self._record_data, route),
                on_marker=partial(console.logs.write_marker, rank, stream),
                on_blocked=console.record_blocked_writer,
            )
            for stream, route in routes.items()
        ]

    def _create_route(self, stream: int, torchrun_fd: int | None) -> OutputRoute:
        route = OutputRoute(views=[FileView(partial(self._store_lines, stream))])
        spec, is_teed = self._spec, bool(self._tee_mask & stream)
        if torchrun_fd is not None:
            if self._redirect_mask & stream and stat.S_ISREG(os.fstat(torchrun_fd).st_mode):
                route.redirect_file = torchrun_fd
            else:
                os.close(torchrun_fd)
        shown_ranks = spec.local_ranks_filter if self._rank is not None else None
        is_filtered_out = shown_ranks and self._local_rank not in shown_ranks
        if is_filtered_out or (self._redirect_mask & stream and not is_teed):
            return route
        sink = route.sink = self._console.sinks[stream]
        if isinstance(sink, FileSink):
            prefix = os.fsencode(self._choose_prefix(is_teed, sink.is_log))
            route.views.append(FileView(partial(sink.write_output, object(), prefix)))
        else:
            route.views.append(TerminalView(sink, self._choose_prefix(is_teed, is_log=True)))
        filters = (spec.duplicate_stdout_filters, spec.duplicate_stderr_filters)[stream - 1]
        if filters and route.redirect_file is not None:
            attempt_directory = Path(f"/proc/self/fd/{route.redirect_file}").resolve().parent.parent
            path = attempt_directory / f"filtered_{STREAM_NAMES[stream]}.log"
            filtered_log = FilteredLog(path, filters, self._choose_prefix(is_teed, is_log=False))
            route.views.append(FileView(filtered_log.write_lines))
        return route

    def _choose_prefix(self, is_teed: bool, is_log: bool) -> str:
        if self._rank is None:
            return ""
        return choose_prefix(
            self._spec, self._rank, self._local_rank, is_teed=is_teed, is_log=is_log
        )

    def pass_writers(self, send: Callable[[list[int]], None]) -> None:
        send([self._pipes[0].writer, self._pipes[-1].writer])
        for pipe in self._pipes:
            pipe.close_writer()

    def start_reading(self, on_lines: Callable[[bytes], None] | None = None) -> None:
        """Start forwarding. Until then, a standby's output stays in the pipes."""
        self._on_lines, self._is_started = on_lines, True
        self._console.logs.write_output(self._rank, STDOUT, b"")
        for pipe in self._pipes:
            pipe.start_reading()

    def find_stream_index(self, path: str) -> int | None:
        """Return 0 if `path` is this output's stdout pipe, 1 if its stderr pipe, else None."""
        with suppress(OSError):
            path_stat = os.stat(path)
            for index, pipe in enumerate(self._pipes):
                if os.path.samestat(path_stat, os.fstat(pipe.reader)):
                    return index
        return None

    def hide(self) -> None:
        """Stop showing output on a terminal. A pipe, a file and the logs still receive it."""
        for pipe in self._pipes:
            if not isinstance(pipe.route.sink, FileSink):
                pipe.hide()

    def discard_pending(self) -> None:
        for pipe in self._pipes:
            pipe.discard_pending()

    def read_pending(self) -> None:
        for pipe in self._pipes:
            pipe.read_pending()

    def close(self) -> None:
        """Close the pipes, except that the console adopts any that a child still writes to."""
        for pipe in self._pipes:
            pipe.drain()
            if pipe.is_open and self._is_started:
                self._console.adopt_pipe(pipe)
            else:
                pipe.close()
        self._pipes, self._on_lines = [], None

    def _record_data(self, route: OutputRoute, data: bytes) -> None:
        self.total_bytes += len(data)
        self.tail += data
        del self.tail[:-TAIL_BYTES]
        try:
            while data and route.redirect_file is not None:
                data = data[os.write(route.redirect_file, data) :]
        except OSError as error:
            if self._spec.log_dir:  # otherwise the file is temporary
                self._console.report_write_error("the files of --log-dir", error)

    def _store_lines(self, stream: int, lines: bytes) -> None:
        self._console.logs.write_output(self._rank, stream, redact_output(lines))
        if self._on_lines:
            self._on_lines(lines)
