"""What an output must offer to be checked, repaired and cleared."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from adflow.admin.app import Offsets
from adflow.admin.replica import ChangelogReplica, Days
from adflow.outputs.sink import Topic


class Cell(NamedTuple):
    """The least that is compared: a row of a table, a field of a hash or a member of a set."""

    where: str
    row: dict[str, Any]
    # None for no such row.
    value: dict[str, Any] | None


class Reading(Protocol):
    """One look at an output, over the days that the tables held when it began."""

    # What it left out, once it is over.
    notes: list[str]

    def found(self) -> AsyncIterator[list[Cell]]: ...

    def allowed(self) -> Iterator[Cell]:
        """Call it last. Every cell that the tables may have put there meanwhile."""


class Output(Protocol):
    logs: Sequence[Topic]

    async def offsets(self) -> Offsets:
        """How far it holds each partition of its logs."""

    def read(self, mirror: ChangelogReplica) -> Reading: ...

    async def apps(self) -> set[str]:
        """Every app that writes there."""

    async def remove(self, cells: Sequence[Cell]) -> None: ...

    async def rewind(self) -> None:
        """Have the workers write everything again."""

    async def contents(self, days: Days) -> list[str]:
        """The keys or tables that an app with these days has written."""

    async def clear(self, contents: Sequence[str]) -> None:
        """Delete these, and every other trace of the app."""


def cells_of(versions: Sequence[Any], render: Callable[[Any], list[Cell]]) -> Iterator[Cell]:
    """The cells of each version of a row, and None for those that some version lacks."""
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
