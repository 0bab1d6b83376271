"""How a job declares a Redis key."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import orjson

from adflow.admin.replica import ChangelogReplica
from adflow.engine.state.table import Retention, Table, split_key
from adflow.outputs.output import Cell, cells_of
from adflow.runtime.context import TaskContext


class Entry(NamedTuple):
    """A hash's field, a set's member or a whole string. The value None removes it."""

    # The end of a daily key's name, or empty.
    day: str
    field: str
    value: str | None


def as_json(row: Any) -> str:
    return orjson.dumps(row).decode()


def ranking(pairs: Sequence[Sequence[Any]]) -> str | None:
    """Names and counts as `[{"name":count}]`, or None if there are none."""
    return as_json([{name: count} for name, count in pairs]) if pairs else None


@dataclass(frozen=True, eq=False)
class RedisKey:
    """A key that holds one entry for each row of a result table.

    Its full name is ADFLOW_REDIS_PREFIX, then `name`, then the row's day if the table's key starts with one.
    """

    name: str
    kind: Literal["hash", "set", "string"]
    source: Table
    # From the parts of a row's key, the hash's field or the set's member. None leaves the row out.
    field: Callable[..., str | None] = lambda *parts: ""
    # From a row, the text to store. None stores nothing, and any text puts a member in a set.
    value: Callable[[Any], str | None] = as_json
    # The work of writing one row of the source, counted in plain rows.
    weight: int = 1

    @property
    def daily(self) -> bool:
        return self.source.keep is not Retention.ALWAYS

    def entries(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Entry]:
        for key, row in rows:
            parts = split_key(key)
            if (field := self.field(*parts)) is not None:
                yield Entry(parts[0] if self.daily else "", field, None if row is None else self.value(row))

    def changed(self, rows: Mapping[str, Any], context: TaskContext, minute: int) -> Iterator[Entry]:
        """The entries that the sink writes for changed rows of the source, in the given minute."""
        return self.entries(rows.items())

    def found(self, name: str, field: str, text: str) -> list[Cell]:
        """A stored entry, as `verify` compares it."""
        if self.kind == "set":
            return [Cell(name, {"member": field}, {"listed": True})]
        return [Cell(name, {"field": field} if self.kind == "hash" else {}, {"value": text})]

    def allowed(self, replica: ChangelogReplica, minutes: tuple[int, int]) -> Iterator[Cell]:
        """Every cell that a sink may have written between the first and the last of two minutes."""
        name = replica.app.settings.redis_prefix + self.name

        def cells(key: str, row: Any) -> list[Cell]:
            for day, field, text in self.entries([(key, row)]):
                if text is not None:
                    return self.found(name + day, field, text)
            return []

        for key, versions in replica.versions(self.source):
            yield from cells_of(versions, partial(cells, key))


class SlidingHash(RedisKey):
    """A hash whose values change with the clock. A subclass also overrides `changed` and `allowed`."""

    @property
    def daily(self) -> bool:
        return False

    async def due(self, fields: Collection[str], context: TaskContext, minute: int) -> list[str]:
        """The source's keys to treat as changed when a minute begins. The hash now holds `fields`."""
        raise NotImplementedError
