"""The Redis output as `OUTPUTS` lists it, with its checks of the server and of who writes there."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

from redis.exceptions import ResponseError, WatchError

from adflow.admin.findings import Finding
from adflow.admin.replica import ChangelogReplica, Days
from adflow.outputs.output import Cell, Output, exports
from adflow.outputs.redis.keys import RedisKey
from adflow.outputs.redis.sink import RedisOffsets, connect_redis, redis_sinks
from adflow.settings import Settings

# The usual batch interval of a Spark job, and a little more.
_WATCH_S = 5.5
_GLANCE_S = 0.05
_APART = "stop it, or keep the two apart with ADFLOW_REDIS_PREFIX"

# How late a busy worker may be in moving a sliding hash on to the next minute.
_SLIDE_S = 30
_SCAN_ENTRIES = 2000


async def check_redis(client: Any, settings: Settings) -> AsyncIterator[Finding]:
    offsets = RedisOffsets(client, settings)
    today = datetime.now(settings.zone).date()
    kinds = {
        f"{settings.redis_prefix}{key.name}{day}": key.kind
        for key in exports(RedisKey, settings)
        for day in ([today, today - timedelta(days=1)] if key.daily else [""])
    }
    # Like a worker's write, this is a script that names many keys. It deletes a field that is never there.
    await client.eval("return redis.call('HDEL', KEYS[1], '')", 1 + len(kinds), offsets.key, *kinds)
    yield Finding("ok", "Redis", "connected, and may write")

    with suppress(ResponseError):  # A user may lack the right to INFO.
        memory = await client.info("memory")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
            text = f"maxmemory-policy {policy} can evict adflow's keys; use noeviction or a volatile-* policy"
            yield Finding("warning", "Redis memory", text)

    found = {name: kind for name in kinds if (kind := await client.type(name)) != "none"}
    apps = {key.app_id for key in await offsets.all()}
    if wrong := [name for name, kind in found.items() if kind != kinds[name]]:
        text = f"another program keeps other kinds of data in {', '.join(wrong)}; set ADFLOW_REDIS_PREFIX"
        yield Finding("failure", "Redis keys", text)
    elif others := sorted(apps - {settings.app_id}):
        text = f"the adflow app {', '.join(others)} writes the same keys; {_APART}"
        yield Finding("warning", "Redis keys", text)
    elif found and not apps:
        text = f"another program has written {', '.join(found)}, which adflow would overwrite; {_APART}"
        yield Finding("warning", "Redis keys", text)
    elif found and await _sees_other_writer(client, list(kinds), offsets.key):
        yield Finding("warning", "Redis keys", f"another program is writing them too; {_APART}")
    else:
        yield Finding("ok", "Redis keys", "no sign of another writer")


async def _sees_other_writer(client: Any, keys: Sequence[str], offsets_key: str) -> bool:
    """A worker changes the offsets with every write, so a write that leaves them alone is another's."""
    deadline = time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        before = await client.hgetall(offsets_key)
        async with client.pipeline() as watcher:
            await watcher.watch(*keys)
            await asyncio.sleep(_GLANCE_S)
            watcher.multi()
            try:
                await watcher.execute()
            except WatchError:
                if await client.hgetall(offsets_key) == before:
                    return True
    return False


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
