"""Keeps a costly answer from running many times at once, which would starve the rounds."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from aiohttp import web

P = ParamSpec("P")
T = TypeVar("T")


def one_at_a_time(answer: Callable[P, Awaitable[T]], noun: str, wait_s: float) -> Callable[P, Awaitable[T]]:
    """A request waits up to `wait_s` for its turn, and is then refused."""
    turn = asyncio.Lock()

    @wraps(answer)
    async def in_turn(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            await asyncio.wait_for(turn.acquire(), wait_s)
        except TimeoutError:
            raise web.HTTPTooManyRequests(
                text=f"This worker runs one {noun} at a time, and is busy with another; try again"
            ) from None
        try:
            return await answer(*args, **kwargs)
        finally:
            turn.release()

    return in_turn
