"""Compares an output with the tables, repairs it, and takes it over from an earlier state of the app.

An output holds absolute values. Once it has passed a point in the logs, each of its cells must be one that
the tables have had since that point, however busy they are.

After a restore the output may hold results that the tables lack, and after a repartition it may have missed
deletions. So the worker of shard 0 does what `adflow resync` would, while the other workers' sinks wait.
"""

import asyncio
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from itertools import islice
from threading import Event
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.admin.app import App, open_app
from adflow.admin.findings import Check, Difference
from adflow.admin.replica import ChangelogReplica, open_replica
from adflow.engine.days.dates import DAY_MS, day_of, next_day
from adflow.errors import UserError
from adflow.outputs.output import Cell, Output
from adflow.outputs.sink import AHEAD, Log, Ownership, refusal
from adflow.runtime.manifest import read_manifest
from adflow.runtime.tasks import run_beside
from adflow.settings import Settings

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


async def take_over(kind: type[Output], settings: Settings) -> None:
    """It runs on a thread with a loop of its own, as it may compute for longer than a heartbeat can wait."""
    cancelled = Event()

    async def until_cancelled() -> None:
        while not cancelled.is_set():
            await asyncio.sleep(0.1)
        raise InterruptedError

    def run() -> None:
        with suppress(InterruptedError):
            asyncio.run(run_beside(_repair_inherited(settings, kind), until_cancelled()))

    try:
        await asyncio.to_thread(run)
    finally:
        cancelled.set()


async def _repair_inherited(settings: Settings, kind: type[Output]) -> None:
    tables = {table for spec in kind.sinks(settings) for table in spec.tables}
    async with (
        open_app(settings) as app,
        open_replica(app, tables) as replica,
        kind.connect(settings) as output,
    ):
        manifest = await read_manifest(settings) or {}
        replica.extra_days = {job: _later_days(replica, job, manifest["copied_ms"]) for job in settings.jobs}
        if (await Ownership.read(output.offset_store, settings.app_id, app.epoch)).is_inherited:
            await repair(replica, output, Check(kind.name), confirm=lambda question: None)


def _later_days(replica: ChangelogReplica, job: str, copied_ms: int) -> set[str]:
    """The days that the earlier state may have begun after the copy. An older unknown day is history."""
    settings = replica.app.settings
    after_newest = next_day(max(replica.steps(job), default=day_of(copied_ms, settings.zone)))
    oldest_open = day_of(copied_ms - int(settings.keep_days * DAY_MS), settings.zone)
    first = date.fromisoformat(min(day_of(copied_ms, settings.zone), max(after_newest, oldest_open)))
    last = date.fromisoformat(next_day(day_of(int(time.time() * 1000), settings.zone)))
    days = {date.fromordinal(n).isoformat() for n in range(first.toordinal(), last.toordinal() + 1)}
    return days - replica.steps(job).keys()
