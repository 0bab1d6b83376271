"""How a job declares a SQL table."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from adflow.engine.state.table import Retention, Table, split_key
from adflow.outputs.mysql.connection import Database, SqlRow
from adflow.outputs.sink import Log
from adflow.runtime.task_context import TaskContext


def one_row(key: str, row: Any) -> list[SqlRow]:
    """The parts of the key, and then the row's value, or its values if it is a list."""
    return [(*split_key(key), *(row if isinstance(row, list) else [row]))]


@dataclass(frozen=True, eq=False)
class SqlTable:
    """A table whose rows are made from those of one of the job's tables."""

    name: str
    source: Table
    # The columns of the primary key, and the others.
    key: tuple[str, ...]
    values: tuple[str, ...]
    # From a source row and its key, the SQL rows, with the columns of `key` first.
    rows: Callable[[str, Any], list[SqlRow]] = one_row
    # A CREATE TABLE, and then each later ALTER TABLE. Only ever append. adflow adds the engine and character
    # set, and fills the table again after each. Empty for a table that the files in tables/mysql make.
    migrations: Sequence[str] = ()
    # For a source row that can come to have fewer SQL rows: a condition that finds them all, and from the
    # parts of its key, the condition's arguments (or None if it has no SQL rows).
    scope: str = ""
    scope_arguments: Callable[[list[str]], SqlRow | None] = tuple
    # From a source row's last written value and its new one, a value that gives only the changed SQL rows.
    # None has the row written whole.
    difference: Callable[[Any, Any], Any] | None = None
    # Which part of the source's key the first column holds. If the source is kept by day, 0 is the day.
    first_part: int = 0
    # For a table that other programs write to as well: a condition that finds adflow's own rows, and what
    # takes in the others. The worker that holds shard 0 calls it every second.
    ours: str = "TRUE"
    intake: Callable[[Database, TaskContext], Awaitable[None]] | None = None
    # The work of writing one row of the source, counted in plain rows.
    weight: int = 1

    @property
    def column_list(self) -> str:
        return ", ".join(f"`{column}`" for column in (*self.key, *self.values))

    @property
    def log(self) -> Log:
        return "results" if self.source.result else "changelog"

    @property
    def outlives_source(self) -> bool:
        """Whether rows stay when adflow deletes their day. MySQL keeps results for good."""
        return self.source.result and self.source.keep is not Retention.ALWAYS
