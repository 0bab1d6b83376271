"""The queries that every app has: the days' deadlines, the rejects, and any table's size and rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

import orjson
from pydantic import Field

from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, deadlines
from adflow.engine.intake import REPLAYED
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Limit, NotFoundError, about
from adflow.engine.rejects import INTAKE, RECENT_REJECTS, reject_key
from adflow.engine.state.shard import View
from adflow.engine.state.table import DECLARED, Table, join_key, split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.registry import JOBS, OWN_INPUTS

_NEWEST = 100
_COUNTERS = ("read", "rejected", "skipped", "replayed", "lost", "truncated")

TableName = Annotated[str, about("The table's name.")]

# A local query counts this many rows and then returns, so that no call outlasts a timeout between workers.
_SIZE_STEP_ROWS = 50_000
# This joins a key to its shard's number. It sorts before a tab, so all the shards' rows of one key come ahead
# of the longer keys that start with it.
_BEFORE_SHARD = "\0"


def calendar_part(view: View, job: str) -> dict[str, tuple[int, int]]:
    rows = view.rows(CALENDAR).scan(job)
    return {split_key(key)[1]: deadlines(row, view.settings) for key, row in rows}


def expired_part(view: View, job: str) -> list[str]:
    rows = view.rows(CALENDAR).scan(job)
    return [split_key(key)[1] for key, row in rows if row["step"] in ("expire", "expired")]


async def expired_days(cluster: Cluster, job: str) -> list[str]:
    """The days whose results are gone or are being deleted, oldest first.

    Call it after reading the results. A day that it does not name was then still whole when it was read.
    """
    return await cluster.ask(0, expired_part, job)


def closed_through_part(view: View, job: str) -> str:
    commands = {split_key(key)[1]: row for key, row in view.rows(CLOSED_THROUGH).scan(job)}
    # A stage reports the days that it has opened before it confirms a command, so the calendar has them all.
    entries = view.rows(CALENDAR).scan(job) if commands else ()
    open_days = (
        split_key(key)[1] for key, row in entries if row["step"] not in ("final", "expire", "expired")
    )
    first_open = next(open_days, "9999")
    final = [day for day, row in commands.items() if not row["waiting"] and day < first_open]
    return max(final, default="")


async def closed_through(cluster: Cluster, job: str) -> str:
    """Every day through this one is final, with records or not; "" if there is no such day.

    Call it before reading the results. What is read afterwards for those days can no longer change.
    """
    return await cluster.ask(0, closed_through_part, job)


async def day_deadlines(cluster: Cluster, job: str) -> dict[str, tuple[int, int]]:
    """For each day that the calendar has heard of: when it closes and when its results expire."""
    return await cluster.ask(0, calendar_part, job)


def rejects_part(view: View, stages: list[str]) -> dict[str, Any]:
    recent = {
        reject_key(stage, reject): reject
        for stage in stages
        for _, reject in view.rows(RECENT_REJECTS).scan(stage)
    }
    replayed = view.rows(REPLAYED).load(recent)
    return {
        "intake": view.rows(INTAKE).load(stages),
        "rejects": [reject | {"replayed": key in replayed} for key, reject in recent.items()],
    }


async def rejects(
    cluster: Cluster,
    *,
    job: Annotated[
        AnyOf[Annotated[str, Field(json_schema_extra={"enum": [*JOBS, *OWN_INPUTS]})]],
        about("Only these jobs."),
    ] = (),
    reason: Annotated[AnyOf[str], about("Only the rejects with these reasons.")] = (),
    limit: Annotated[int, Field(ge=1, le=_NEWEST, description="The most rejects to give.")] = _NEWEST,
) -> Answer:
    """The newest rejects first. The counts are over all time, less what a replay has taken in."""
    topology = cluster.topology
    # These inputs of a job are named by themselves, and are listed only if they are or have been read.
    inputs = {stage: stage if stage in OWN_INPUTS else name for stage, name in topology.job_of.items()}
    known = [*topology.jobs, *(name for name in OWN_INPUTS if name in inputs)]
    if unknown := [name for name in job if name not in known]:
        raise UserError(f"job: {quote(unknown[0])} is not one of {', '.join(known)}")
    parts = await cluster.gather(rejects_part, [s for s, name in inputs.items() if name in (job or known)])
    counters: defaultdict[str, Counter[str]] = defaultdict(Counter)
    reasons: Counter[tuple[str, str]] = Counter()
    for stage, intake in (row for part in parts for row in part["intake"].items()):
        name = inputs[stage]
        counters[name].update({counter: intake.get(counter, 0) for counter in _COUNTERS})
        reasons.update({(name, why): count for why, count in intake["reasons"].items()})
    newest = [
        reject for part in parts for reject in part["rejects"] if reject["reason"] in reason or not reason
    ]
    newest.sort(key=lambda reject: (reject["time_ms"], reject["offset"]), reverse=True)
    jobs = [n for n in known if n in job] or [
        n for n in known if n in topology.jobs or n in counters or topology.stages[n].source
    ]
    return {
        "rejects": newest[:limit],
        "reasons": [
            {"job": name, "reason": why, "count": count}
            for (name, why), count in sorted(reasons.items(), key=lambda item: (-item[1], item[0]))
            if count > 0
        ],
        "intake": [{"job": name} | {key: counters[name][key] for key in _COUNTERS} for name in jobs],
    }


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


LOCAL_QUERIES = (
    closed_through_part,
    calendar_part,
    expired_part,
    rejects_part,
    table_row_part,
    table_rows_part,
    table_size_part,
)
