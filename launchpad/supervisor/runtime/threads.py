"""Runs a blocking function in a daemon thread, so that it does not block the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a thread that hangs in a driver does not block exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
