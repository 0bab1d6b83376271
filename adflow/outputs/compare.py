"""Compares an output with the tables, and repairs it.

An output holds absolute values. Once it has passed a point in the logs, each of its cells must be one that
the tables have had since that point, however busy they are.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.admin.app import App
from adflow.admin.replica import ChangelogReplica
from adflow.errors import UserError
from adflow.outputs.findings import Check, Difference
from adflow.outputs.output import Cell, Output
from adflow.outputs.ownership import AHEAD, Ownership, refusal
from adflow.outputs.sink import Log

_TABLES = """
DROP TABLE IF EXISTS found;
DROP TABLE IF EXISTS allowed;
CREATE TABLE found (location, row, value);
CREATE TABLE allowed (location, row, value);
"""
_INDEXES = (
    "CREATE INDEX found_row ON found (row, location); CREATE INDEX allowed_row ON allowed (row, location);"
)
_SAME_ROW = "allowed.row = found.row AND allowed.location = found.location"
_WRONG = f"""
SELECT location, row, (SELECT value FROM allowed WHERE {_SAME_ROW}), value FROM found
WHERE NOT EXISTS (SELECT 1 FROM allowed WHERE {_SAME_ROW} AND allowed.value = found.value)
"""
_MISSING = f"""
SELECT location, row, value, NULL FROM allowed WHERE NOT EXISTS (SELECT 1 FROM found WHERE {_SAME_ROW})
GROUP BY row, location HAVING count(value) = count(*)
"""
_HAS_ROWS = "SELECT 1 FROM allowed WHERE location = ? AND value NOT NULL LIMIT 1"
_REMOVED_AT_ONCE = 1000


async def find_conflict(app: App, output: Output) -> tuple[Ownership, str | None]:
    """Whose results the output holds, and why the workers leave it untouched, if they do."""
    owners = await _owners(app, output)
    if not owners.ours:
        return owners, None if owners.is_inherited else owners.foreign()
    shards = _shards(app, output)
    ends = await app.ends(shards.values())
    return owners, AHEAD if owners.is_ahead({shard: ends[p] for shard, p in shards.items()}) else None


async def compare(replica: ChangelogReplica, output: Output, check: Check) -> None:
    app = replica.app
    owners, conflict = await find_conflict(app, output)
    if conflict:
        raise UserError(refusal(conflict))
    await replica.catch_up()
    replica.watch()
    goals = {shard: replica.reached[partition] for shard, partition in _shards(app, output).items()}

    async def unwritten() -> int:
        written = {(key.log, key.shard): offset for key, offset in (await _owners(app, output)).ours.items()}
        return sum(max(0, goal - written.get(shard, 0)) for shard, goal in goals.items())

    left = await replica.wait_for(unwritten)
    check.notes += await _read(replica, output)
    [(check.compared,)] = replica.sql.execute("SELECT count(*) FROM found")
    for query in (_WRONG, _MISSING):
        for difference in _differences(replica.sql, query):
            check.add(difference)
    # If nothing differs, the unwritten records hold no rows for this output.
    if left and check.different:
        cause = "see `adflow status`" if await app.count_workers() else "no worker is running"
        check.problem = f"it is up to {left:,} changes behind, and not catching up; {cause}"
    if owners.other_apps:
        check.notes.append(f"The app {owners.other_apps} writes there too.")
    if owners.other_instances and not owners.is_inherited:
        check.notes.append("Another state of this app has written there too, and its rows may remain.")


async def repair(
    replica: ChangelogReplica, output: Output, check: Check, confirm: Callable[[str], None]
) -> None:
    """Remove the surplus cells, and then have the workers write everything again.

    The second step also brings back a cell that became right just before it was removed. `confirm` is called
    before results that may not be the app's own are touched, and raises UserError to refuse.
    """
    owners, conflict = await find_conflict(replica.app, output)

    def surplus() -> Iterator[Cell]:
        wrong = () if owners.other_apps else _differences(replica.sql, _WRONG)
        return (Cell(where, row, found) for where, row, expected, found in wrong if expected is None)

    if owners.other_apps:
        check.notes.append(f"Nothing was removed, since it may belong to the app {owners.other_apps}.")
    else:
        await replica.catch_up()
        replica.watch()
        await _read(replica, output)
    counts = Counter(cell.where for cell in surplus())
    risk = conflict
    if counts and owners.other_instances:
        risk = risk or "another state of this app has written there too"
    for name in counts.keys() & output.guarded:
        if not replica.sql.execute(_HAS_ROWS, [name]).fetchone():
            risk = risk or f"this would empty {name}"
    if risk:
        removed = ", ".join(f"{count:,} from {name}" for name, count in sorted(counts.items())) or "nothing"
        confirm(f"{output.name}: {risk}. This app's values will overwrite those there. To delete: {removed}.")
    cells = surplus()
    while page := list(islice(cells, _REMOVED_AT_ONCE)):
        await output.remove(page)
    await owners.rewind(_shards(replica.app, output))
    await output.offset_store.delete(owners.other_instances)


async def _owners(app: App, output: Output) -> Ownership:
    return await Ownership.read(output.offset_store, app.settings.app_id, app.epoch)


def _shards(app: App, output: Output) -> dict[tuple[Log, int], TopicPartition]:
    logs = [spec.log for spec in output.sinks(app.settings)]
    return {(log, partition.partition): partition for log in logs for partition in app.shards_of(log)}


async def _read(replica: ChangelogReplica, output: Output) -> list[str]:
    """Fill the tables `found` and `allowed`, and return the scan's notes."""
    sql, scan = replica.sql, output.scan(replica)
    sql.executescript(_TABLES)
    async for cells in scan.found():
        sql.executemany("INSERT INTO found VALUES (?, ?, ?)", _encode(cells))
        # Catch up after every page, before Kafka can compact away a value that the page has shown.
        await replica.catch_up()
    sql.executemany("INSERT INTO allowed VALUES (?, ?, ?)", _encode(scan.allowed()))
    sql.executescript(_INDEXES)
    return scan.notes


def _encode(cells: Iterable[Cell]) -> Iterator[tuple[Any, ...]]:
    dumps = partial(orjson.dumps, default=str)  # Money is a Decimal.
    return ((where, dumps(row), None if value is None else dumps(value)) for where, row, value in cells)


def _differences(sql: sqlite3.Connection, query: str) -> Iterator[Difference]:
    for where, *texts in sql.execute(query):
        yield Difference(where, *(text and orjson.loads(text) for text in texts))
