"""Returns freed memory to the OS after a restart, so that launchpad does not grow per attempt."""

import asyncio
import ctypes
import gc
from contextlib import suppress

_TRIM_DELAY_S = 1.0


def schedule_trim() -> None:
    """Trim the heap after a delay, to keep the work off the restart path."""
    asyncio.get_running_loop().call_later(_TRIM_DELAY_S, _trim_heap)


def _trim_heap() -> None:
    gc.collect()  # reference cycles keep the previous attempt's log tails and dumps alive
    with suppress(AttributeError):  # glibc retains freed memory, also after a burst of output
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
