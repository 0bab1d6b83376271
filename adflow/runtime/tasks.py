"""Running tasks together."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

# In Python 3.11, `asyncio.wait_for` loses a cancellation that comes just as its work ends, and the Redis
# client sends through it. A rebalance holds up every worker until such a task is cancelled again.
_CANCEL_AGAIN_S = 0.25
# Always the same thread, because malloc keeps what a thread has freed for that thread alone.
_AGENT_THREAD = ThreadPoolExecutor(1, "adflow-agents")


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


async def run_all(awaitables: Iterable[Awaitable[_T]]) -> list[_T]:
    """Like `asyncio.gather`, but the first error also cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def run_in_thread(function: Callable[[], None]) -> None:
    """Keep the event loop free while an agent runs. A cancellation takes effect once it has returned."""
    await uninterrupted(asyncio.get_running_loop().run_in_executor(_AGENT_THREAD, function))


async def uninterrupted(work: Awaitable[None]) -> None:
    """Await `work` to its end. A cancellation of the caller is raised only afterwards."""
    task, interrupted = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            interrupted = True
    if interrupted:
        await cancel([task])
        raise asyncio.CancelledError
    task.result()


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
            task.exception()  # asyncio logs an exception that nobody has retrieved.
    if interrupted:
        raise asyncio.CancelledError
