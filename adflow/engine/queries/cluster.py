"""How an answer reads the shards, wherever they are."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from adflow.engine.state.shard import View
from adflow.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

# Reads one shard. Its arguments and result may cross HTTP as JSON, which turns tuples into lists and allows
# only text as a dict's keys. It is found there by its name, so its job lists it and no two share a name.
LocalQuery = Callable[Concatenate[View, P], T]


class Cluster(Protocol):
    """All the shards. A call raises UnavailableError when one that it needs cannot be read."""

    @property
    def settings(self) -> Settings: ...

    def now_ms(self) -> int: ...

    async def gather(self, probe: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """The probe's result on every shard, in the shards' order."""

    async def ask(self, shard: int, probe: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """The probe's result on one shard."""
