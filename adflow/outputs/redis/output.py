"""The Redis output, as the registry lists it."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Self

from adflow.admin.checks.finding import Finding
from adflow.admin.replica import ChangelogReplica, Days
from adflow.outputs.output import Cell, Output, exports
from adflow.outputs.redis.check import check_redis
from adflow.outputs.redis.connection import connect_redis
from adflow.outputs.redis.keys import RedisKey
from adflow.outputs.redis.offsets import RedisOffsets
from adflow.outputs.redis.sink import redis_sinks
from adflow.settings import Settings

# How late a busy worker may be in moving a sliding hash on to the next minute.
_SLIDE_S = 30
_SCAN_ENTRIES = 2000


class RedisOutput(Output):
    name = "Redis"
    switches: ClassVar[Mapping[str, str]] = {"redis": "redis_url"}
    sinks = staticmethod(redis_sinks)

    def __init__(self, settings: Settings, client: Any) -> None:
        self.settings = settings
        self.offset_store = RedisOffsets(client, settings)
        self._client = client
        self._jobs = exports(RedisKey, settings)

    @classmethod
    @asynccontextmanager
    async def connect(cls, settings: Settings) -> AsyncIterator[Self]:
        async with connect_redis(settings) as client:
            yield cls(settings, client)

    def check(self) -> AsyncIterator[Finding]:
        return check_redis(self._client, self.settings)

    def scan(self, replica: ChangelogReplica) -> "_Scan":
        keys = self._keys(replica.all_days()).items()
        return _Scan(
            self._client, replica, {n: key for n, key in keys if self._jobs[key] in self.settings.jobs}
        )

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

    async def contents(self, days: Days) -> list[str]:
        return [name for name, key in self._keys(days).items() if await self._client.type(name) == key.kind]

    async def drop(self, contents: Sequence[str], keep: Days) -> None:
        if contents:
            await self._client.unlink(*contents)

    def _keys(self, days: Days) -> dict[str, RedisKey]:
        """The app's keys by full name. A key of a day that the app never had is another program's."""
        return {
            self.settings.redis_prefix + key.name + day: key
            for key, job in self._jobs.items()
            if job in self.settings.jobs or days.get(job)
            for day in (sorted(days.get(job, ())) if key.daily else [""])
        }


class _Scan:
    def __init__(self, client: Any, replica: ChangelogReplica, keys: dict[str, RedisKey]) -> None:
        self.notes: list[str] = []
        self._client = client
        self._replica = replica
        self._keys = keys
        # For each key, the first and the last minute in which a sink may have written what was read.
        self._minutes: dict[RedisKey, tuple[int, int]] = {}

    async def found(self) -> AsyncIterator[list[Cell]]:
        cells = []
        for name, key in self._keys.items():
            began = time.time()
            kind = await self._client.type(name)
            if kind == key.kind:
                cells += [cell for entry in await self._read(name, kind) for cell in key.found(name, *entry)]
            elif kind != "none":
                cells.append(Cell(name, {}, {"type": kind}))
            self._minutes[key] = (int(began - _SLIDE_S) // 60, int(time.time()) // 60)
        yield cells

    async def _read(self, name: str, kind: str) -> list[tuple[str, str]]:
        if kind == "string":
            text = await self._client.get(name)
            return [] if text is None else [("", text)]
        if kind == "set":
            return [(member, "") async for member in self._client.sscan_iter(name, count=_SCAN_ENTRIES)]
        return [entry async for entry in self._client.hscan_iter(name, count=_SCAN_ENTRIES)]

    def allowed(self) -> Iterator[Cell]:
        for key, minutes in self._minutes.items():
            yield from (cell for cell in key.allowed(self._replica, minutes) if cell.where in self._keys)
