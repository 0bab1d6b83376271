"""What the routes that change something share: the reason, sending the change, and waiting for its effect."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

from pydantic import AfterValidator, BeforeValidator

from adflow.engine.access.audit import Origin
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Id, about
from adflow.errors import UnavailableError

if TYPE_CHECKING:
    from adflow.runtime.worker import Worker

T = TypeVar("T")

_MAX_REASON_CHARACTERS = 1000
_POLL_S = 0.1


class LiveCluster(Cluster, Protocol):
    """The shards as a running worker sees them. A query that changes something sends through that worker."""

    @property
    def worker(self) -> "Worker": ...


def _read_reason(text: str) -> str:
    if not 0 < len(reason := text.strip()) <= _MAX_REASON_CHARACTERS:
        raise ValueError(f"say why, in at most {_MAX_REASON_CHARACTERS:,} characters")
    return reason


Reason = Annotated[str, AfterValidator(_read_reason), about("Why. It is kept in the history.")]
OptionalReason = Annotated[
    str | None,
    AfterValidator(lambda text: _read_reason(text) if text and text.strip() else None),
    about("Why. It is kept in the audit."),
]
CommandId = Annotated[
    Id | None,
    BeforeValidator(lambda id_: None if id_ == "" else id_),
    about("A repeat with the same id changes nothing, and gives the figures as they are by then."),
]


def origin(cluster: Cluster, reason: str | None) -> Origin:
    return Origin(time_ms=cluster.now_ms(), actor=cluster.actor, reason=reason)


async def submit(
    cluster: LiveCluster,
    messages: Iterable[tuple[Any, ...]],
    read_effect: Callable[[], Awaitable[T | None]],
    advice: str,
    within_s: float = 30,
) -> T:
    """Send each of the messages, which are the arguments of `Worker.send`, and wait until there is an effect.

    Raises UnavailableError with the advice if that takes too long. The change may then still be made.
    """
    state = "Kafka has not confirmed the change, which may still take effect"
    try:
        async with asyncio.timeout(within_s):
            for message in messages:
                await cluster.worker.send(*message)
            state = "The change is queued, but no worker has confirmed it yet"
            return await _wait_for(read_effect)
    except TimeoutError:
        raise UnavailableError(f"{state}; {advice}") from None


async def comes_true(test: Callable[[], Awaitable[bool]], within_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            return await _wait_for(test)
    return False


async def _wait_for(read: Callable[[], Awaitable[T | None]]) -> T:
    """Ask until the result is true. A change survives a rebalance, so the wait goes on through one."""
    while True:
        with suppress(UnavailableError):
            if result := await read():
                return result
        await asyncio.sleep(_POLL_S)
