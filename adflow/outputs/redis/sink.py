"""Writes to Redis: each step is one script, and so one round trip that no other client sees half done."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from itertools import islice
from time import time
from typing import Any

import orjson

from adflow.outputs.output import exports
from adflow.outputs.ownership import Ownership
from adflow.outputs.redis.connection import connect_redis
from adflow.outputs.redis.keys import RedisKey, SlidingHash
from adflow.outputs.redis.offsets import RedisOffsets, offset_field, offset_text
from adflow.outputs.sink import OffsetKey, OffsetsMovedError, SinkOffsets, SinkSpec, Updates
from adflow.outputs.status import log
from adflow.runtime.task_context import TaskContext
from adflow.settings import Settings

# The offsets move last, so a command that fails leaves the step to be done again.
_WRITE = """
local offsets, commands = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
for _, offset in ipairs(offsets) do
  if (redis.call('HGET', KEYS[1], offset[1]) or '') ~= offset[2] then return 0 end
end
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then return redis.error_reply(reply.err .. ': ' .. command[2]) end
end
for _, offset in ipairs(offsets) do redis.call('HSET', KEYS[1], offset[1], offset[3]) end
return 1
"""
_SCAN_ROWS = 2000
# A step of a slide is small, since it holds the event loop and a commit may have to wait for it.
_STEP_KEYS = 250


class RedisSink:
    def __init__(self, context: TaskContext, client: Any) -> None:
        self.offset_store = RedisOffsets(client, context.settings)
        self._context = context
        self._settings = settings = context.settings
        self._client = client
        self._keys = exports(RedisKey, settings)
        self._offset_keys = {
            s: OffsetKey(settings.app_id, context.epoch, "results", s) for s in context.shards
        }
        self._script = client.register_script(_WRITE)
        self._slid_to_minute = 0
        # By full name, the keys that should exist, each with its day. None until the first tick.
        self._expected: dict[str, tuple[RedisKey, str]] | None = None

    async def offsets(self) -> SinkOffsets:
        return await self.offset_store.read(self._offset_keys.values())

    async def tick(self) -> list[Updates]:
        if self._expected is None:
            self._expected = await self._keys_of_tables()
        await self._notice_lost(self._expected.keys())
        minute = int(time()) // 60
        if minute == self._slid_to_minute:
            return []
        self._slid_to_minute = minute
        steps: list[Updates] = []
        for key, job in self._keys.items():
            if isinstance(key, SlidingHash) and job in self._settings.jobs:
                stored = self._client.hscan_iter(self._name(key), count=_SCAN_ROWS)
                due = iter(await key.due({field async for field, _ in stored}, self._context, minute))
                while part := dict.fromkeys(islice(due, _STEP_KEYS)):
                    steps.append({key.source: part})
        return steps

    async def write(self, updates: Updates, old: SinkOffsets, new: SinkOffsets) -> None:
        minute = int(time()) // 60
        commands, filled, shrunk = [], {}, set()
        for key in (key for key in self._keys if key.source in updates):
            for day, field, value in key.changed(updates[key.source], self._context, minute):
                commands.append(_command(key, name := self._name(key, day), field, value))
                if value is None:
                    shrunk.add(name)
                elif not isinstance(key, SlidingHash):
                    filled[name] = (key, day)
        expected = {} if self._expected is None else self._expected
        # Look first, since this write would make a lost key again, with only the changed entries.
        await self._notice_lost(filled.keys() & expected.keys())
        offsets = [
            (offset_field(self._offset_keys[s]), offset_text(old[s]), offset_text(new[s])) for s in old
        ]
        names = [self.offset_store.key, *{name for _, name, *_ in commands}]
        if not await self._script(names, [orjson.dumps(offsets), orjson.dumps(commands)]):
            raise OffsetsMovedError
        expected |= filled
        for name in await self._missing(shrunk & expected.keys()):
            del expected[name]

    def _name(self, key: RedisKey, day: str = "") -> str:
        return self._settings.redis_prefix + key.name + day

    async def _keys_of_tables(self) -> dict[str, tuple[RedisKey, str]]:
        """The keys that the written shards' rows belong in. A sliding hash is written whole every minute."""
        names: dict[str, tuple[RedisKey, str]] = {}
        written = [shard for shard, stored in (await self.offsets()).items() if stored.offset]
        for key in (key for key in self._keys if not isinstance(key, SlidingHash)):
            for shard in written:
                after = ""
                while page := list(islice(self._rows(shard, key).scan(after=after), _SCAN_ROWS)):
                    days = {day for day, _, value in key.entries(page) if value is not None}
                    names |= {self._name(key, day): (key, day) for day in days}
                    after, _ = page[-1]
                    await asyncio.sleep(0)
        return names

    async def _notice_lost(self, names: Collection[str]) -> None:
        """Write everything again if one of these keys was evicted or deleted, while the offsets were not."""
        for name in await self._missing(names):
            assert self._expected
            key, day = self._expected.pop(name)
            scans = (self._rows(shard, key).scan(*[day] * key.daily) for shard in self._context.shards)
            # Another worker may rightly have removed the key's last entry.
            if any(entry.value is not None for rows in scans for entry in key.entries(rows)):
                log.info("Redis lacks the key %s, so it is filled again", name)
                owners = await Ownership.read(self.offset_store, self._settings.app_id, self._context.epoch)
                await owners.rewind()
                raise OffsetsMovedError

    async def _missing(self, names: Collection[str]) -> list[str]:
        if not names or await self._client.exists(*names) == len(names):
            return []
        return [name for name in names if not await self._client.exists(name)]

    def _rows(self, shard: int, key: RedisKey) -> Any:
        return self._context.view(shard).rows(key.source)


def _command(key: RedisKey, name: str, field: str, value: str | None) -> tuple[str, ...]:
    if key.kind == "set":
        return ("SREM" if value is None else "SADD", name, field)
    if key.kind == "hash":
        return ("HDEL", name, field) if value is None else ("HSET", name, field, value)
    return ("DEL", name) if value is None else ("SET", name, value)


@asynccontextmanager
async def _open(context: TaskContext) -> AsyncIterator[RedisSink]:
    async with connect_redis(context.settings) as client:
        yield RedisSink(context, client)


def redis_sinks(settings: Settings) -> list[SinkSpec]:
    tables = {key.source: key.weight for key in exports(RedisKey, settings)}
    if unlogged := [table.name for table in tables if not table.result]:
        raise ValueError(f"a Redis key needs a table with result=True, unlike {', '.join(unlogged)}")
    return [SinkSpec("redis", _open, "results", tables, tombstones=tables, pause_s=0.02, backlog_pause_s=3)]
