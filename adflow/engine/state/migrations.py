"""Brings the rows that an earlier release stored up to this release's format.

Prefer a new table or an optional trailing item, which need no migration. Otherwise append a step to `STEPS`,
which raises the format. The owner of each shard runs the missing steps after its restore and before its first
round, one page of rows in a transaction. The position commits with the page, so a crash repeats nothing.

A step cannot change what is still on its way. Agents must accept the messages of earlier formats, and outputs
must accept the earlier rows of a result table.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from adflow.engine.batch import ROUND_ROWS
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Spread, Table

FORMATS = Table(
    "formats",
    "j",
    ("part",),
    "The format of the partition's rows, and how far the next migration has come.",
    sharded_by=Spread.LOCAL,
)
_KEY = "rows"


class Step(NamedTuple):
    # Declare it anew beside the step, with the stored table's code, so that the step outlives the table.
    table: Table
    # Called once with each key and value of the table. It may put or delete that row, and any row of the
    # shard's other tables.
    convert: Callable[[Shard, str, Any], None]


# The first step leads from format 1 to format 2. Never change or remove a released step.
STEPS: list[Step] = []


def current_format() -> int:
    return 1 + len(STEPS)


def migrate_page(shards: Iterable[Shard]) -> bool:
    """Convert the next page of rows. The caller commits and calls again, until this returns False."""
    for shard in shards:
        position = shard.rows(FORMATS).get(_KEY, {"format": 1, "after": ""})
        if (stored := position["format"]) < current_format():
            step = STEPS[stored - 1]
            page = list(islice(shard.rows(step.table).scan(after=position["after"]), ROUND_ROWS))
            last_key = ""
            for last_key, value in page:
                step.convert(shard, last_key, value)
            shard.rows(FORMATS).put(_KEY, {"format": stored if page else stored + 1, "after": last_key})
            return True
    return False
