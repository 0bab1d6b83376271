"""Running tasks together."""

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any

_CANCEL_AGAIN_S = 3


async def run_beside(main: Awaitable[Any], *others: Awaitable[Any]) -> None:
    """Run all until `main` ends or any raises. Unlike a TaskGroup, this raises the first error as it is."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in (main, *others)]
    try:
        pending = set(tasks)
        while tasks[0] in pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if task.cancelled():
                    raise ConnectionError("a Kafka client was closed while in use")
                task.result()
    finally:
        await cancel(tasks)


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Return only once the tasks have ended, even if they swallow a cancellation or the caller gets one."""
    interrupted = False
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        try:
            await asyncio.wait(pending, timeout=_CANCEL_AGAIN_S)
        except asyncio.CancelledError:
            interrupted = True
    for task in tasks:
        if not task.cancelled():
            task.exception()  # or asyncio would log it
    if interrupted:
        raise asyncio.CancelledError
