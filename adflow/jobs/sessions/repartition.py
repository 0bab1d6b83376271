"""How the session job's tables move to another number of shards."""

from collections import Counter

from adflow.engine.state.spread import Move, Rule
from adflow.engine.state.table import Table, split_key
from adflow.jobs.sessions.tables import SESSION_DAYS, SESSIONS


def _count_rows_again(move: Move, table: Table) -> None:
    """A task reads only the days that a shard has counted, so each shard needs its own true share."""
    rows: Counter[tuple[int, str]] = Counter()
    for shard in move.old:
        for key, _ in shard.rows(SESSIONS).scan():
            day, _, user, *_ = split_key(key)
            rows[move.shard_of(user), day] += 1
    for (index, day), count in rows.items():
        move.put(table, index, day, count)


RULES: dict[Table, Rule] = {SESSION_DAYS: _count_rows_again}
