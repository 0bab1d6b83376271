"""How the enrichment job's tables move to another number of shards."""

from collections import Counter
from heapq import merge

from adflow.engine.batch import split
from adflow.engine.state.spread import Move, Rule, total
from adflow.engine.state.table import Table, split_key
from adflow.jobs.enrichment.channels import FILE_PAGES, LOADING_SHARD
from adflow.jobs.enrichment.layouts import KEY
from adflow.jobs.enrichment.tables import FILES, JOIN_STATE, WAITING
from adflow.jobs.enrichment.waiting import empty_queue, row_key


def _copy_files(move: Move, table: Table) -> None:
    """The loader's own rows stay on its shard. On another they would count as files that have gone silent."""
    for key, entry in move.old[LOADING_SHARD].rows(table).scan():
        if split_key(key)[0] == FILE_PAGES.stage:
            move.put(table, LOADING_SHARD, key, entry)
        else:
            move.put_everywhere(table, key, entry)


def _queue_again(move: Move, table: Table) -> None:
    """Each event keeps the time at which it began to wait, and its place among the events of its key."""
    last: Counter[int] = Counter()
    queues = (shard.rows(table).scan() for shard in move.old)
    for _, (seen_ms, day, events) in merge(*queues, key=lambda row: row[1][0]):
        for shard, part in enumerate(split(events, KEY, len(move.new))):
            if part:
                last[shard] += 1
                move.put(table, shard, row_key(last[shard]), [seen_ms, day, part])


def _describe_queues(move: Move, table: Table) -> None:
    if left := dict(move.rows(table)).get("left"):
        move.put(table, 0, "left", total(left))
    move.flush()
    for shard in move.new:
        last, by_day = 0, Counter[str]()
        for _, (_, day, events) in shard.rows(WAITING).scan():
            last += 1
            by_day[day] += len(events)
        # A file may have ended before some of the old shards had tried their events again.
        queue = empty_queue() | {"last": last, "by_day": by_day, "retry_due": True}
        move.put(table, shard.index, "queue", queue)


RULES: dict[Table, Rule] = {FILES: _copy_files, WAITING: _queue_again, JOIN_STATE: _describe_queues}
