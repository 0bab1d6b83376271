"""Inspection of any table: its size, one row, or its rows in key order."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import orjson

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import PAGE_ROWS, Page
from adflow.engine.queries.parameters import Answer, NotFoundError
from adflow.engine.state.rows import Rows
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote

if TYPE_CHECKING:
    from adflow.engine.topology import Topology

# A probe counts this many rows and hands back, so that no call outlasts a timeout between workers.
_SIZE_STEP_ROWS = 50_000
# Sorts before a tab, so a key on every shard comes ahead of the key's extensions.
_BEFORE_SHARD = "\0"


def list_tables(topology: "Topology") -> Answer:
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
    start = (code + after).encode() + b"\0" if after else code.encode()
    rows = view.shard.store.scan(start, bytes([ord(code) + 1]), _SIZE_STEP_ROWS)
    return {
        "shard": view.shard.index,
        "rows": len(rows),
        "bytes": sum(len(key) + len(value) for key, value in rows),
        "after": rows[-1][0][1:].decode() if len(rows) == _SIZE_STEP_ROWS else None,
    }


async def table_stats(cluster: Cluster, topology: "Topology", *, name: str | None = None) -> Answer:
    """Exact sizes, before compression. It reads every row, so it takes a second or two for each million."""
    stats = []
    for table in [_find(topology, name)] if name else topology.tables.values():
        by_shard, size_bytes = {}, 0
        for part in await cluster.gather(table_size_part, table.code, ""):
            steps = [part]
            while (after := steps[-1]["after"]) is not None:
                steps.append(await cluster.ask(part["shard"], table_size_part, table.code, after))
            by_shard[str(part["shard"])] = sum(step["rows"] for step in steps)
            size_bytes += sum(step["bytes"] for step in steps)
        stats.append(
            {"name": table.name, "rows": sum(by_shard.values()), "bytes": size_bytes, "shards": by_shard}
        )
    return {"stats": stats}


def table_row_part(view: View, code: str, key: str) -> list[Any]:
    [value] = view.shard.store.get_many([(code + key).encode()])
    return [] if value is None else [[view.shard.index, key, orjson.loads(value)]]


async def table_get(cluster: Cluster, topology: "Topology", *, name: str, key: Sequence[str]) -> Answer:
    """The row with these key parts, from each shard that has one."""
    table = _find(topology, name)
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
    rows = Rows(Table("", code, (), "", sharded_by=Spread.LOCAL), view.shard.store)
    after_key = after.partition(_BEFORE_SHARD)[0]
    # A scan gives neither the prefix's own row nor the cursor's, which a later shard may still owe.
    edges = [
        key for key in {prefix, after_key} if key and (not prefix or f"{key}\t".startswith(f"{prefix}\t"))
    ]
    found = sorted(rows.load(edges).items())
    found += islice(rows.scan(*split_key(prefix) if prefix else (), after=after_key), limit)
    index = view.shard.index
    placed = ((f"{key}{_BEFORE_SHARD}{index:04}", index, key, value) for key, value in found)
    return [row for row in placed if row[0] > after]


async def table_scan(
    cluster: Cluster,
    topology: "Topology",
    *,
    name: str,
    prefix: Sequence[str] = (),
    limit: int | str = PAGE_ROWS,
    cursor: str | None = None,
) -> Answer:
    """The rows whose key starts with these parts."""
    table, page = _find(topology, name), Page(limit, cursor)
    start = _join("prefix", table, prefix) if prefix else ""
    rows, next_ = page.cut(await cluster.gather(table_rows_part, table.code, start, page.after, page.fetch))
    return {"table": table.name, "rows": [_decode(table, *row[1:]) for row in rows], "next": next_}


def _find(topology: "Topology", name: str) -> Table:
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
