"""Entry point that runs torchrun, whose console script an environment may lack.

The first argument is the descriptor of a bound socket. torchrun's own TCPStore would listen on
every interface, so this starts a `multi_tenant` store on that socket first, which torchrun then
shares.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import socket
import sys


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv.pop(1)))
    listener.set_inheritable(False)
    sys.argv[0] = "torchrun"

    gc.disable()  # saves a seventh of the import time, which delays a cold start
    from torch.distributed import TCPStore
    from torch.distributed.run import main as torchrun

    gc.freeze()
    gc.enable()
    host, port = listener.getsockname()[:2]
    make_store = functools.partial(
        TCPStore,
        "localhost" if host in ("::", "0.0.0.0") else host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.fileno(),
    )
    with contextlib.suppress(TypeError):  # before torch 2.1, TCPStore accepts no socket
        try:
            _store = make_store()
        except RuntimeError:  # libuv, the default from torch 2.4, at first accepted no socket
            _store = make_store(use_libuv=False)
    torchrun()


if __name__ == "__main__":
    main()
