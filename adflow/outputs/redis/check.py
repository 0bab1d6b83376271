"""Checks of Redis, and of who else writes adflow's keys there."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from redis.exceptions import WatchError

from adflow.admin.checks.finding import Finding
from adflow.outputs.redis.connection import connect_redis
from adflow.outputs.redis.keys import RESULT_KEYS
from adflow.outputs.redis.places import RedisPlaces
from adflow.settings import Settings

# The usual batch interval of a Spark job, and a little more.
_WATCH_S = 5.5
_GLANCE_S = 0.05
_APART = "stop it, or keep the two apart with ADFLOW_REDIS_PREFIX"


async def check_redis(settings: Settings) -> AsyncIterator[Finding]:
    if not settings.redis_url:
        yield Finding("ok", "Redis", "off; ADFLOW_REDIS_URL switches it on")
        return
    async with connect_redis(settings) as client:
        places = RedisPlaces(client, settings)
        # A write by a script, as the worker's are, of a field that is never there.
        await client.eval("return redis.call('HDEL', KEYS[1], '')", 1, places.key)
        yield Finding("ok", "Redis", "connected, and may write")

        today = datetime.now(settings.zone).date()
        kinds = {
            f"{settings.redis_prefix}{key.name}{day}": key.kind
            for key in RESULT_KEYS
            for day in ([today, today - timedelta(days=1)] if key.daily else [""])
        }
        found = {name: kind for name in kinds if (kind := await client.type(name)) != "none"}
        apps = await places.apps()
        if wrong := [name for name, kind in found.items() if kind != kinds[name]]:
            text = f"another program keeps other kinds of data in {', '.join(wrong)}; set ADFLOW_REDIS_PREFIX"
            yield Finding("failure", "Redis keys", text)
        elif others := sorted(apps - {settings.app_id}):
            text = f"the adflow app {', '.join(others)} writes the same keys; {_APART}"
            yield Finding("warning", "Redis keys", text)
        elif found and not apps:
            text = f"another program has written {', '.join(found)}, which adflow would overwrite; {_APART}"
            yield Finding("warning", "Redis keys", text)
        elif found and await _sees_other_writer(client, list(kinds), places.key):
            yield Finding("warning", "Redis keys", f"another program is writing them too; {_APART}")
        else:
            yield Finding("ok", "Redis keys", "no sign of another writer")


async def _sees_other_writer(client: Any, keys: Sequence[str], places_key: str) -> bool:
    """A worker changes the places with every write, so a write that leaves them alone is another's."""
    deadline = time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        before = await client.hgetall(places_key)
        async with client.pipeline() as watcher:
            await watcher.watch(*keys)
            await asyncio.sleep(_GLANCE_S)
            watcher.multi()
            try:
                await watcher.execute()
            except WatchError:
                if await client.hgetall(places_key) == before:
                    return True
    return False
