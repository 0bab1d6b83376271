"""What an output must offer: its sinks, its check, and what `verify`, `resync` and `reset` need."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from adflow.admin.findings import Finding
from adflow.admin.replica import ChangelogReplica, Days
from adflow.outputs.sink import OffsetStore, SinkSpec
from adflow.registry import declared
from adflow.settings import Settings

_Export = TypeVar("_Export")


def exports(kind: type[_Export], settings: Settings) -> dict[_Export, str]:
    """What the jobs' `outputs.build` declare of one kind, each with its job, whether or not the job is on."""
    builds = declared("outputs", "build").items()
    return {export: job for job, build in builds for export in build(settings) if isinstance(export, kind)}


class Cell(NamedTuple):
    """The unit that `verify` compares: a row of a table, a field of a hash or a member of a set."""

    where: str
    row: dict[str, Any]
    # None for no such row.
    value: dict[str, Any] | None


class Scan(Protocol):
    """One pass over an output, for the days that the tables held when it began."""

    # What the pass left out. Read them once it is over.
    notes: list[str]

    def found(self) -> AsyncIterator[list[Cell]]:
        """The cells that the output holds, a page at a time."""

    def allowed(self) -> Iterator[Cell]:
        """Every cell that a sink may have written while `found` ran. Call it afterwards."""


class Output(ABC):
    """The class describes a kind of output. An instance is a command's connection to one."""

    name: ClassVar[str]
    # By the name of each of its sinks, the setting that switches it on. The first switches the output on.
    switches: ClassVar[Mapping[str, str]]

    settings: Settings
    offset_store: OffsetStore
    # The tables or keys that take input from other programs, which `resync` never empties without asking.
    guarded: Collection[str] = ()

    @classmethod
    def variable(cls) -> str:
        return f"ADFLOW_{next(iter(cls.switches.values())).upper()}"

    @classmethod
    def is_on(cls, settings: Settings) -> bool:
        return bool(getattr(settings, next(iter(cls.switches.values()))))

    @staticmethod
    @abstractmethod
    def sinks(settings: Settings) -> list[SinkSpec]:
        """What each worker runs for this output."""

    @classmethod
    @abstractmethod
    def connect(cls, settings: Settings) -> AbstractAsyncContextManager[Self]:
        """Changes nothing. A server's error in the block becomes a UserError."""

    @abstractmethod
    def check(self) -> AsyncIterator[Finding]:
        """The findings of `adflow check`. A UserError becomes the last one."""

    @abstractmethod
    def scan(self, replica: ChangelogReplica) -> Scan: ...

    @abstractmethod
    async def remove(self, cells: Sequence[Cell]) -> None: ...

    @abstractmethod
    async def contents(self, days: Days) -> list[str]:
        """The keys or tables that an app with these days has written."""

    @abstractmethod
    async def drop(self, contents: Sequence[str], keep: Days) -> None:
        """`keep` is what `only_copies` gave."""

    async def only_copies(self, held: Days) -> Days:
        """For each job with results that only the output still has, their days. `held` are the app's."""
        return {}

    async def clear(self, contents: Sequence[str], keep: Days) -> None:
        """Drop these, and then the app's offsets, so that a reset that was cut short can be run again."""
        await self.drop(contents, keep)
        stored = await self.offset_store.all()
        await self.offset_store.delete([key for key in stored if key.app_id == self.settings.app_id])


def cells_of(versions: Sequence[Any], render: Callable[[Any], list[Cell]]) -> Iterator[Cell]:
    """The cells of each version of a row. A cell that some version lacks also comes with the value None."""
    if len(versions) == 1:
        yield from render(versions[0]) if versions[0] is not None else ()
        return
    seen: dict[tuple[Any, ...], list[Cell]] = {}
    for version in versions:
        for cell in render(version) if version is not None else ():
            seen.setdefault((cell.where, *cell.row.values()), []).append(cell)
    for cells in seen.values():
        yield from cells
        if len(cells) < len(versions):
            yield cells[0]._replace(value=None)
