"""Forwards output and holds the parent-death pipes of children that outlive a successful run.

Run as `python -I -S relay.py JSON`. It takes over when launchpad exits, and exits when the children
have closed every inherited pipe.
"""

import json
import os
import select
import sys
import threading
from contextlib import suppress


def copy_output(reader: int, targets: list[int]) -> None:
    """Close the files at the end, so that a pipeline ends when the child's output does."""
    os.set_blocking(reader, True)
    with suppress(BrokenPipeError):  # closing `reader` passes the error on to the child
        while data := os.read(reader, 64 * 1024):
            for target in targets:
                write_all(target, data)
    for fd in (reader, *targets):
        os.close(fd)


def write_all(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            wait_for_event(target, select.POLLOUT)
        except BrokenPipeError:
            raise
        except OSError:  # a closed terminal or a full disk must not terminate the child
            return


def wait_for_event(fd: int, event: int) -> None:
    poller = select.poll()
    poller.register(fd, event)
    poller.poll()


def main(request: str) -> None:
    config = json.loads(request)
    os.read(config["exit_pipe"], 1)  # launchpad first writes the output that it has buffered
    for reader, targets in config["streams"]:
        threading.Thread(target=copy_output, args=(reader, targets)).start()
    for pipe in config["parent_death_pipes"]:
        wait_for_event(pipe, select.POLLERR)  # no process has the read end any more


if __name__ == "__main__":
    main(sys.argv[1])
