"""Checks of Redis, and of who else writes adflow's keys there."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from redis.exceptions import ResponseError, WatchError

from adflow.admin.checks.finding import Finding
from adflow.outputs.output import exports
from adflow.outputs.redis.keys import RedisKey
from adflow.outputs.redis.offsets import RedisOffsets
from adflow.settings import Settings

# The usual batch interval of a Spark job, and a little more.
_WATCH_S = 5.5
_GLANCE_S = 0.05
_APART = "stop it, or keep the two apart with ADFLOW_REDIS_PREFIX"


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
