"""What the routes that change something share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated, TypeVar

from pydantic import AfterValidator

from adflow.engine.access.audit import Origin
from adflow.engine.queries.parameters import about
from adflow.errors import UnavailableError
from adflow.web.cluster import WorkerCluster
from adflow.web.limits import ConcurrencyLimit

T = TypeVar("T")

_MAX_REASON_CHARACTERS = 1000
_WAIT_S = 30
_POLL_S = 0.1

# A change holds its slot until a worker has applied it, so changes must not take the slots of look-ups.
CHANGES = ConcurrencyLimit("commands", running=8, waiting=64, scans=False)


def _read_reason(text: str | None) -> str | None:
    reason = (text or "").strip()
    if len(reason) > _MAX_REASON_CHARACTERS:
        raise ValueError(f"say why in at most {_MAX_REASON_CHARACTERS:,} characters")
    return reason or None


Reason = Annotated[str | None, AfterValidator(_read_reason), about("Why. It is kept in the audit.")]


def origin(cluster: WorkerCluster, reason: str | None) -> Origin:
    return Origin(time_ms=cluster.now_ms(), actor=cluster.actor, reason=reason)


@asynccontextmanager
async def confirmed(advice: str) -> AsyncIterator[None]:
    """Limits the time for sending a change and seeing it applied. It may still take effect later."""
    try:
        async with asyncio.timeout(_WAIT_S):
            yield
    except TimeoutError:
        raise UnavailableError(f"No worker has confirmed the change in {_WAIT_S} s. {advice}") from None


async def wait_for(read: Callable[[], Awaitable[T | None]]) -> T:
    """Ask until there is a result. A change survives a rebalance, so the wait goes on through one."""
    while True:
        with suppress(UnavailableError):
            if result := await read():
                return result
        await asyncio.sleep(_POLL_S)
