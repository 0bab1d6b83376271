"""Writes to Redis: each step is one script, and so one round trip that no other client sees half done."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from time import time
from typing import Any

import orjson

from adflow.engine.days.dates import day_of_minute
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.jobs.clicks.tables import TREND, hour_key
from adflow.jobs.clicks.trend import sliding_hour
from adflow.outputs.redis.connection import connect_redis
from adflow.outputs.redis.keys import ENTRY_OF, LAST_HOUR, Entry, last_hour_entry
from adflow.outputs.redis.places import RedisPlaces, place_text
from adflow.outputs.sink import Changes, Outlet, PlaceMovedError, Places
from adflow.runtime.task_context import TaskContext

# The places move last, so a command that fails leaves the step to be done again.
_WRITE = """
local places, commands = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
for _, place in ipairs(places) do
  if (redis.call('HGET', KEYS[1], place[1]) or '') ~= place[2] then return 0 end
end
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then return redis.error_reply(reply.err .. ': ' .. command[2]) end
end
for _, place in ipairs(places) do redis.call('HSET', KEYS[1], place[1], place[3]) end
return 1
"""
_SCAN_ROWS = 2000
_STEP_ADS = 1000


class RedisSink:
    def __init__(self, context: TaskContext, client: Any) -> None:
        self._context = context
        self._settings = context.settings
        self._client = client
        self._places = RedisPlaces(client, context.settings)
        self._script = client.register_script(_WRITE)
        self._slid_to_minute = 0

    async def places(self) -> Places:
        return await self._places.read(self._context.epoch, self._context.shards)

    async def tend(self) -> list[Changes]:
        """Once a minute, every ad of ours that the last hour shows or should show."""
        minute = int(time()) // 60
        if minute == self._slid_to_minute or "clicks" not in self._settings.jobs:
            return []
        self._slid_to_minute = minute
        shown = self._client.hscan_iter(self._settings.redis_prefix + LAST_HOUR.name, count=_SCAN_ROWS)
        ads = {ad async for ad, _ in shown}
        hours = self._hours(minute)
        for shard in self._context.shards:
            for hour in hours:
                for count, (key, _) in enumerate(self._context.view(shard).rows(TREND).scan(*hour), 1):
                    ads.add(split_key(key)[2])
                    if count % _SCAN_ROWS == 0:
                        await asyncio.sleep(0)
        shards, partitions = self._context.stores, self._settings.partitions
        keys = [join_key(*max(hours), ad) for ad in ads if shard_of(ad, partitions) in shards]
        return [{TREND: dict.fromkeys(keys[at : at + _STEP_ADS])} for at in range(0, len(keys), _STEP_ADS)]

    async def write(self, changes: Changes, old: Places, new: Places) -> None:
        entries = list(self._last_hour(changes.get(TREND, ())))
        for table, entry_of in ENTRY_OF.items():
            entries += (entry_of(key, value) for key, value in changes.get(table, {}).items())
        commands = [entry.command(self._settings.redis_prefix) for entry in entries]
        places = [
            (self._places.field(self._context.epoch, shard), place_text(old[shard]), place_text(new[shard]))
            for shard in old
        ]
        keys = [self._places.key, *{command[1] for command in commands}]
        if not await self._script(keys, [orjson.dumps(places), orjson.dumps(commands)]):
            raise PlaceMovedError

    def _last_hour(self, trend_keys: Iterable[str]) -> Iterator[Entry]:
        """An ad's hour spans rows that may not have changed, so it is read from the tables."""
        minute = int(time()) // 60
        live = tuple(join_key(*hour, "") for hour in self._hours(minute))
        by_shard: dict[int, list[str]] = {}
        for ad in {split_key(key)[2] for key in trend_keys if key.startswith(live)}:
            by_shard.setdefault(shard_of(ad, self._settings.partitions), []).append(ad)
        for shard, ads in by_shard.items():
            counts = sliding_hour(self._context.view(shard), minute, ads)
            yield from (last_hour_entry(ad, counts.get(ad), minute, self._settings.zone) for ad in ads)

    def _hours(self, last_minute: int) -> set[tuple[str, str]]:
        """The day and hour of each `trend` row that the sliding hour touches."""
        minutes = range(last_minute - 59, last_minute + 1)
        return {(day_of_minute(minute, self._settings.zone), hour_key(minute // 60)) for minute in minutes}


@asynccontextmanager
async def _open(context: TaskContext) -> AsyncIterator[RedisSink]:
    async with connect_redis(context.settings) as client:
        yield RedisSink(context, client)


REDIS = Outlet(
    "redis",
    _open,
    "results",
    (*ENTRY_OF, TREND),
    tombstones=True,
    pause_s=0.02,
    backlog_pause_s=3,
    weights={TREND: 8},
)
