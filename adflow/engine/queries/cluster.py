"""How a query reads the shards, wherever they are."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

from adflow.engine.state.shard import View
from adflow.engine.state.table import Table
from adflow.settings import Settings

if TYPE_CHECKING:
    from adflow.engine.topology import Topology

P = ParamSpec("P")
T = TypeVar("T")

# A local query reads one shard. Its arguments and result may cross HTTP as JSON, which turns tuples into
# lists and allows only text as a dict's keys. Another worker finds it by its name, so its job must list it.
LocalQuery = Callable[Concatenate[View, P], T]

# However many questions there are, the rounds share the interpreter with only this thread of theirs.
_THREAD = ThreadPoolExecutor(1, "adflow-frames")


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Run some work on frames. It cannot be stopped, so it should take well under a second."""
    return await asyncio.wrap_future(_THREAD.submit(work, *arguments))


class Cluster(Protocol):
    """All the shards. A call raises UnavailableError when one that it needs cannot be read."""

    @property
    def settings(self) -> Settings: ...

    @property
    def topology(self) -> "Topology": ...

    @property
    def actor(self) -> str | None:
        """The name of the caller's token, if any. What a query changes is stored with it, for the audit."""

    def now_ms(self) -> int: ...

    async def gather(self, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """The local query's result on every shard, in the shards' order."""

    async def ask(self, shard: int, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """The local query's result on one shard."""

    async def fetch(self, table: Table, shard: int, key: str, offset: int | None) -> bytes | None:
        """The value of an archived table's row, by its `Shard.offset_of`. None if it is not there."""
