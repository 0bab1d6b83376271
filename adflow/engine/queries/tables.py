"""Inspection of any table: its size, one row, or its rows in key order."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

import orjson

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Limit, NotFoundError, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import DECLARED, Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote

TableName = Annotated[str, about("The table's name.")]

# A local query counts this many rows and then returns, so that no call outlasts a timeout between workers.
_SIZE_STEP_ROWS = 50_000
# This joins a key to its shard's number. It sorts before a tab, so all the shards' rows of one key come ahead
# of the longer keys that start with it.
_BEFORE_SHARD = "\0"


async def list_tables(cluster: Cluster) -> Answer:
    topology = cluster.topology
    jobs = {table: topology.job_of[name] for name, stage in topology.stages.items() for table in stage.tables}
    tables = [
        {
            "name": table.name,
            "job": jobs[table] if jobs.get(table) in topology.jobs else "all",
            "key": list(table.key),
            "kept": table.keep.value,
            "help": table.help,
        }
        for table in topology.tables.values()
    ]
    return {"tables": tables}


def table_size_part(view: View, code: str, after: str) -> dict[str, Any]:
    table = DECLARED[code]
    rows = list(islice(view.inspect(table, after=after), _SIZE_STEP_ROWS))
    sizes = (value["bytes"] if table.is_binary else len(orjson.dumps(value)) for _, value in rows)
    return {
        "shard": view.shard.index,
        "rows": len(rows),
        "bytes": sum(sizes) + sum(1 + len(key.encode()) for key, _ in rows),
        "after": rows[-1][0] if len(rows) == _SIZE_STEP_ROWS else None,
    }


async def table_stats(cluster: Cluster, *, name: TableName) -> Answer:
    """Exact sizes, before compression. It reads every row, so it takes a second or two for each million."""
    table = _find(cluster, name)
    by_shard, size_bytes = {}, 0
    for part in await cluster.gather(table_size_part, table.code, ""):
        steps = [part]
        while (after := steps[-1]["after"]) is not None:
            steps.append(await cluster.ask(part["shard"], table_size_part, table.code, after))
        by_shard[str(part["shard"])] = sum(step["rows"] for step in steps)
        size_bytes += sum(step["bytes"] for step in steps)
    return {
        "stats": [{"name": name, "rows": sum(by_shard.values()), "bytes": size_bytes, "shards": by_shard}]
    }


def table_row_part(view: View, code: str, key: str) -> list[Any]:
    first = islice(view.inspect(DECLARED[code], split_key(key)), 1)
    return [[view.shard.index, key, value] for found, value in first if found == key]


async def table_get(
    cluster: Cluster,
    *,
    name: TableName,
    key: Annotated[tuple[str, ...], about("The parts of the key, in order.")],
) -> Answer:
    """The row with these key parts, from each shard that has one."""
    table = _find(cluster, name)
    parts = await cluster.gather(table_row_part, table.code, _join("key", table, key))
    rows = [_decode(table, *row) for part in parts for row in part]
    if not rows:
        raise NotFoundError(
            f"key: {table.name} has no row for {', '.join(map(quote, key))}; "
            f"the parts of its key are {', '.join(table.key)}"
        )
    return {"table": table.name, "rows": rows}


def table_rows_part(
    view: View, code: str, prefix: str, after: str, limit: int
) -> list[tuple[str, int, str, Any]]:
    table, after_key = DECLARED[code], after.partition(_BEFORE_SHARD)[0]
    # The page before may have ended with the cursor's key on an earlier shard.
    is_within = after_key and (not prefix or f"{after_key}\t".startswith(f"{prefix}\t"))
    found = [row[1:] for row in table_row_part(view, code, after_key)] if is_within else []
    found += islice(view.inspect(table, split_key(prefix) if prefix else (), after_key), limit)
    index = view.shard.index
    keyed = ((f"{key}{_BEFORE_SHARD}{index:04}", index, key, value) for key, value in found)
    return [row for row in keyed if row[0] > after]


async def table_scan(
    cluster: Cluster,
    *,
    name: TableName,
    prefix: Annotated[tuple[str, ...], about("The first parts of the key, in order.")] = (),
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """The rows whose key starts with these parts."""
    table, page = _find(cluster, name), Page(limit, cursor)
    start = _join("prefix", table, prefix) if prefix else ""
    rows, next_ = page.cut(await cluster.gather(table_rows_part, table.code, start, page.after, page.fetch))
    return {"table": table.name, "rows": [_decode(table, *row[1:]) for row in rows], "next": next_}


def _find(cluster: Cluster, name: str) -> Table:
    topology = cluster.topology
    if name not in topology.tables:
        raise NotFoundError(f"name: there is no table {quote(name)}; `adflow table list` names them")
    return topology.tables[name]


def _join(parameter: str, table: Table, parts: Sequence[str]) -> str:
    if not 0 < len(parts) <= len(table.key):
        raise UserError(f"{parameter}: the parts of a key of {table.name} are {', '.join(table.key)}")
    if any(character < " " or "\ud800" <= character <= "\udfff" for character in "".join(parts)):
        raise UserError(f"{parameter}: a key is UTF-8 text with no control character; give each part apart")
    return join_key(*parts)


def _decode(table: Table, shard: int, key: str, value: Any) -> dict[str, Any]:
    return {"shard": shard, "key": dict(zip(table.key, split_key(key), strict=False)), "value": value}
