"""Brings the rows that an earlier release stored up to this release's format.

Prefer a new table or an optional trailing item, which need no migration. Otherwise raise `FORMAT`, and append
steps to `STEPS` in the job's `migrations` module. The owner of each shard runs the missing steps after its
restore and before its first round, one page of rows in a transaction. The position commits with the page, so
a crash repeats nothing.

A step may send messages, which commit with its page. It cannot change what is still on its way, so the job's
agents must be given a way to read the messages of earlier formats, and outputs must accept earlier rows.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from adflow.engine.batch import ROUND_ROWS, Batch
from adflow.engine.channel import RepartitionRecord
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Spread, Table
from adflow.registry import declared
from adflow.settings import Settings

FORMAT = 3

FORMATS = Table(
    "formats",
    "j",
    ("part",),
    "The format of the partition's rows, and how far the next migration has come.",
    sharded_by=Spread.LOCAL,
)
_KEY = "rows"


class Step(NamedTuple):
    """Never change, move or remove a released step."""

    # The format that it leads to.
    format: int
    table: Table
    # Called with each page of the table's keys and values, and last with an empty one. It may put or delete
    # those rows, and any row of the shard's other tables.
    convert: Callable[[Batch, list[tuple[str, Any]]], None]
    # A page has fewer rows by this factor, for a step that makes several rows of one.
    weight: int = 1


def migrate_page(
    shards: Iterable[Shard], settings: Settings, now_ms: int, outbox: list[RepartitionRecord]
) -> bool:
    """Convert the next page of rows. The caller commits and calls again, until this returns False."""
    steps = [(job, step) for job, of_job in declared("migrations", "STEPS").items() for step in of_job]
    has_changed = False
    for shard in shards:
        position = shard.rows(FORMATS).get(_KEY, {"format": 1})
        while (stored := position["format"]) < FORMAT:
            index, page = position.get("step", 0), []
            if due := [(job, step) for job, step in steps if step.format == stored + 1][index:]:
                job, step = due[0]
                rows = shard.rows(step.table).scan(after=position.get("after", ""))
                page = list(islice(rows, max(1, ROUND_ROWS // step.weight)))
                step.convert(
                    Batch(shard, settings, now_ms, job, "migration", False, [], (), sent=outbox), page
                )
                position = {
                    "format": stored,
                    "step": index + (not page),
                    "after": page[-1][0] if page else "",
                }
            else:
                position = {"format": stored + 1}
            shard.rows(FORMATS).put(_KEY, position)
            has_changed = True
            if page:
                return True
    return has_changed
