"""Compares an output with the tables, and repairs it.

An output holds absolute values. Once it has passed a point in the logs, each of its cells must be one that
the tables have had since that point, however busy they are.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import orjson

from adflow.admin.replica import ChangelogReplica
from adflow.outputs.findings import Check, Difference
from adflow.outputs.output import Cell, Output

_TABLES = """
DROP TABLE IF EXISTS found;
DROP TABLE IF EXISTS allowed;
CREATE TABLE found (place, row, value);
CREATE TABLE allowed (place, row, value);
"""
_INDEXES = "CREATE INDEX found_row ON found (row, place); CREATE INDEX allowed_row ON allowed (row, place);"
_SAME_ROW = "allowed.row = found.row AND allowed.place = found.place"
_WRONG = f"""
SELECT place, row, (SELECT value FROM allowed WHERE {_SAME_ROW}), value FROM found
WHERE NOT EXISTS (SELECT 1 FROM allowed WHERE {_SAME_ROW} AND allowed.value = found.value)
"""
_MISSING = f"""
SELECT place, row, value, NULL FROM allowed WHERE NOT EXISTS (SELECT 1 FROM found WHERE {_SAME_ROW})
GROUP BY row, place HAVING count(value) = count(*)
"""
_REMOVED_AT_ONCE = 1000


async def compare(mirror: ChangelogReplica, output: Output, check: Check) -> None:
    await mirror.catch_up()
    mirror.watch()
    goals = dict(mirror.reached)

    async def unwritten() -> int:
        return sum(max(0, goals[p] - offset) for p, offset in (await output.offsets()).items())

    left = await mirror.wait_for(unwritten)
    check.notes += await _read(mirror, output)
    [(check.compared,)] = mirror.sql.execute("SELECT count(*) FROM found")
    for query in (_WRONG, _MISSING):
        for difference in _differences(mirror.sql, query):
            check.add(difference)
    # With no difference, what is left of the logs holds nothing for this output.
    if left and check.different:
        cause = "see `adflow status`" if await mirror.app.count_workers() else "no worker is running"
        check.problem = f"it is up to {left:,} changes behind, and not catching up; {cause}"
    if others := await other_apps(mirror, output):
        check.notes.append(f"The app {others} writes there too.")


async def repair(mirror: ChangelogReplica, output: Output, check: Check) -> None:
    """Remove what does not belong, and have the rest written again, which also mends a hasty removal."""
    if others := await other_apps(mirror, output):
        check.notes.append(f"Nothing was removed, since it may belong to the app {others}.")
    else:
        await mirror.catch_up()
        mirror.watch()
        await _read(mirror, output)
        wrong = _differences(mirror.sql, _WRONG)
        strays = (Cell(where, row, found) for where, row, expected, found in wrong if expected is None)
        while cells := list(islice(strays, _REMOVED_AT_ONCE)):
            await output.remove(cells)
    await output.rewind()


async def other_apps(mirror: ChangelogReplica, output: Output) -> str:
    return ", ".join(sorted(await output.apps() - {mirror.app.settings.app_id}))


async def _read(mirror: ChangelogReplica, output: Output) -> list[str]:
    sql, reading = mirror.sql, output.read(mirror)
    sql.executescript(_TABLES)
    async for cells in reading.found():
        sql.executemany("INSERT INTO found VALUES (?, ?, ?)", _encode(cells))
        # After every page, or compaction could take a version from the log that the page has shown.
        await mirror.catch_up()
    sql.executemany("INSERT INTO allowed VALUES (?, ?, ?)", _encode(reading.allowed()))
    sql.executescript(_INDEXES)
    return reading.notes


def _encode(cells: Iterable[Cell]) -> Iterator[tuple[Any, ...]]:
    dumps = orjson.dumps
    return ((where, dumps(row), None if value is None else dumps(value)) for where, row, value in cells)


def _differences(sql: sqlite3.Connection, query: str) -> Iterator[Difference]:
    for where, *texts in sql.execute(query):
        yield Difference(where, *(text and orjson.loads(text) for text in texts))
