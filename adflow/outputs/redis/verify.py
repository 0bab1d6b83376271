"""Redis, as `verify`, `resync` and `reset` see it."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import orjson

from adflow.admin.app import App, Offsets
from adflow.admin.replica import ChangelogReplica, Days
from adflow.engine.state.table import Table, split_key
from adflow.jobs.clicks.tables import TREND
from adflow.outputs.output import Cell, cells_of
from adflow.outputs.redis.connection import connect_redis
from adflow.outputs.redis.keys import ENTRY_OF, LAST_HOUR, RESULT_KEYS, Key, minute_label
from adflow.outputs.redis.places import RedisPlaces
from adflow.outputs.sink import Topic
from adflow.settings import Settings

# How late a busy worker may be in moving the last hour on.
_SLIDE_S = 30


class RedisOutput:
    logs: Sequence[Topic] = ("results",)

    def __init__(self, app: App, client: Any) -> None:
        self._app = app
        self._client = client
        self._places = RedisPlaces(client, app.settings)

    async def offsets(self) -> Offsets:
        partitions = self._app.shards_of("results")
        places = await self._places.read(self._app.epoch or "", range(len(partitions)))
        return {partition: places[partition.partition].offset for partition in partitions}

    def read(self, mirror: ChangelogReplica) -> "_Reading":
        return _Reading(self._client, mirror)

    async def apps(self) -> set[str]:
        return await self._places.apps()

    async def remove(self, cells: Sequence[Cell]) -> None:
        async with self._client.pipeline(transaction=False) as commands:
            for name, row, _ in cells:
                if "member" in row:
                    commands.srem(name, row["member"])
                elif "field" in row:
                    commands.hdel(name, row["field"])
                else:
                    commands.delete(name)
            await commands.execute()

    async def rewind(self) -> None:
        await self._places.rewind()

    async def contents(self, days: Days) -> list[str]:
        keys = _keys(self._app.settings, days)
        return [name for name, key in keys.items() if await self._client.type(name) == key.kind]

    async def clear(self, contents: Sequence[str]) -> None:
        if contents:
            await self._client.unlink(*contents)
        await self._places.forget()


def _keys(settings: Settings, days: Days) -> dict[str, Key]:
    """The app's keys by name. Those of a day that it never had are another program's."""
    return {
        settings.redis_prefix + key.name + day: key
        for key in RESULT_KEYS
        if key.job in settings.jobs or days.get(key.job)
        for day in (sorted(days.get(key.job, ())) if key.daily else [""])
    }


class _Reading:
    def __init__(self, client: Any, mirror: ChangelogReplica) -> None:
        self.notes: list[str] = []
        self._client = client
        self._mirror = mirror
        self._settings = mirror.app.settings
        keys = _keys(self._settings, mirror.all_days())
        self._keys = {name: key for name, key in keys.items() if key.job in self._settings.jobs}
        self._last_hour = self._settings.redis_prefix + LAST_HOUR.name
        # The first and the last minute that the last hour may have ended with while it was read.
        self._ends = (0, 0)

    async def found(self) -> AsyncIterator[list[Cell]]:
        cells = []
        for name, key in self._keys.items():
            began = time.time()
            kind = await self._client.type(name)
            if kind == key.kind:
                cells += await self._read(name, key)
            elif kind != "none":
                cells.append(Cell(name, {}, {"type": kind}))
            if key is LAST_HOUR:
                self._ends = (int(began - _SLIDE_S) // 60, int(time.time()) // 60)
        yield cells

    async def _read(self, name: str, key: Key) -> list[Cell]:
        if key.kind == "string":
            text = await self._client.get(name)
            return [] if text is None else [_cell(name, key, "", text)]
        if key.kind == "set":
            return [
                _cell(name, key, member, "") async for member in self._client.sscan_iter(name, count=2000)
            ]
        fields = [field async for field in self._client.hscan_iter(name, count=2000)]
        if key is LAST_HOUR:
            return [cell for ad, text in fields for cell in self._shown_minutes(ad, text)]
        return [_cell(name, key, field, text) for field, text in fields]

    def _shown_minutes(self, ad: str, text: str) -> list[Cell]:
        """An ad's hour comes from several rows that change apart, so each minute is a cell."""
        try:
            cells = [self._minute(ad, *pair) for shown in orjson.loads(text) for pair in shown.items()]
        except (ValueError, TypeError, AttributeError):
            cells = []
        return cells or [_cell(self._last_hour, LAST_HOUR, ad, text)]

    def allowed(self) -> Iterator[Cell]:
        for table in ENTRY_OF:
            for key, versions in self._mirror.versions(table):
                yield from cells_of(versions, partial(self._entry, table, key))
        if self._last_hour not in self._keys:
            return
        earliest, latest = self._ends
        window = range(earliest - 59, latest + 1)
        for key, versions in self._mirror.versions(TREND):
            _, hour, ad = split_key(key)
            for minute in range(max(window.start, int(hour) * 60), min(window.stop, int(hour) * 60 + 60)):
                counts = {version[minute % 60] if version else 0 for version in versions}
                if not latest - 59 <= minute <= earliest:
                    counts.add(0)
                if any(counts):
                    label = minute_label(minute, self._settings.zone)
                    yield from (self._minute(ad, label, clicks) for clicks in counts)

    def _entry(self, table: Table, key: str, value: Any) -> list[Cell]:
        entry = ENTRY_OF[table](key, value)
        name = self._settings.redis_prefix + entry.key.name + entry.day
        if entry.value is None or name not in self._keys:
            return []
        return [_cell(name, entry.key, entry.field, entry.value)]

    def _minute(self, ad: str, label: str, clicks: int) -> Cell:
        return Cell(self._last_hour, {"field": ad, "minute": label}, {"clicks": clicks} if clicks else None)


def _cell(name: str, key: Key, field: str, text: str) -> Cell:
    if key.kind == "set":
        return Cell(name, {"member": field}, {"listed": True})
    return Cell(name, {"field": field} if key.kind == "hash" else {}, {"value": text})


@asynccontextmanager
async def open_redis(app: App) -> AsyncIterator[RedisOutput]:
    async with connect_redis(app.settings) as client:
        yield RedisOutput(app, client)
