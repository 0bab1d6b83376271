"""Writes to Redis: each step is one script, and so one round trip that no other client sees half done.

The sink offsets are one hash, whose field "app instance shard" holds "offset stamp".
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from itertools import islice
from time import time
from typing import Any
from urllib.parse import parse_qs, urlsplit

import orjson
from redis import exceptions
from redis.asyncio import Redis

from adflow.errors import UnavailableError, UserError
from adflow.outputs.output import exports
from adflow.outputs.redis.keys import RedisKey, SlidingHash
from adflow.outputs.sink import (
    TIMEOUT_S,
    OffsetKey,
    OffsetsMovedError,
    Ownership,
    SinkOffset,
    SinkOffsets,
    SinkSpec,
    Updates,
    log,
    new_stamp,
)
from adflow.runtime.context import TaskContext
from adflow.settings import Settings

_CLOSE_TIMEOUT_S = 1

OFFSETS_KEY = "adflow:places"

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


@asynccontextmanager
async def connect_redis(settings: Settings) -> AsyncIterator[Any]:
    """A client that has answered, and gives text. A Redis error in the block becomes a UserError."""
    assert settings.redis_url
    url = settings.redis_url.get_secret_value()
    # A named CA is trusted as in `client_context`, though redis-py makes its own context.
    has_ca = "ssl_ca_certs" in parse_qs(urlsplit(url).query)
    tls: dict[str, Any] = {"ssl_exclude_verify_flags": [ssl.VERIFY_X509_STRICT]} if has_ca else {}
    try:
        client: Any = Redis.from_url(
            url,
            decode_responses=True,
            encoding_errors="backslashreplace",
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            **tls,
        )
        client.connection_pool.make_connection()  # opens nothing, but refuses an unknown option
    except (TypeError, ValueError, exceptions.RedisError):
        raise UserError(
            "ADFLOW_REDIS_URL has an option that Redis does not take; TLS is rediss://host:port/0, "
            "with ?ssl_ca_certs=FILE, ssl_certfile=FILE and ssl_keyfile=FILE as needed"
        ) from None
    try:
        await client.ping()
        yield client
    except exceptions.RedisError as error:
        raise _explain(url, error) from None
    finally:
        with suppress(exceptions.RedisError, OSError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await client.aclose()


def _explain(url: str, error: exceptions.RedisError) -> UserError:
    parts = urlsplit(url)
    server = f"Redis at {parts.netloc.rpartition('@')[2] or parts.path}"
    if isinstance(error, exceptions.AuthenticationError):
        return UserError(f"{server} refused the login; check the user and password in ADFLOW_REDIS_URL")
    if isinstance(error, exceptions.ConnectionError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UserError(
            f"the certificate of {server} is not trusted for that address ({_tls_cause(error)}); "
            "add ?ssl_ca_certs=FILE to ADFLOW_REDIS_URL, and use a host name that the certificate has"
        )
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return UnavailableError(
            f"cannot reach {server}; start it, or check ADFLOW_REDIS_URL (rediss:// and its files for TLS)"
        )
    if "WRONGTYPE" in str(error):
        fix = "run `adflow resync`, or set ADFLOW_REDIS_PREFIX if the key is another program's"
    elif isinstance(error, exceptions.ClusterCrossSlotError | exceptions.AskError):
        fix = "it is a Redis Cluster, which adflow does not support; use a single primary"
    else:
        fix = "adflow needs a primary with free memory, and the right to run scripts on its keys"
    return UserError(f"{server} refused a command ({error}); {fix}")


def _tls_cause(error: Exception) -> str:
    return str(getattr(error.__context__, "verify_message", "it could not be verified"))


def offset_text(stored: SinkOffset) -> str:
    return f"{stored.offset} {stored.stamp}" if stored.stamp else ""


def offset_field(key: OffsetKey) -> str:
    return f"{key.app_id} {key.instance_id} {key.shard}"


def _parse(text: str | None) -> SinkOffset:
    offset, stamp = (text or "0 ").split(" ")
    return SinkOffset(int(offset), stamp)


class RedisOffsets:
    def __init__(self, client: Any, settings: Settings) -> None:
        self._client = client
        self.key = settings.redis_prefix + OFFSETS_KEY

    async def read(self, keys: Collection[OffsetKey]) -> SinkOffsets:
        texts = await self._client.hmget(self.key, list(map(offset_field, keys)))
        return {key.shard: _parse(text) for key, text in zip(keys, texts, strict=True)}

    async def all(self) -> dict[OffsetKey, int]:
        stored = ((*field.split(" "), text) for field, text in (await self._client.hgetall(self.key)).items())
        return {
            OffsetKey(app_id, instance_id, "results", int(shard)): _parse(text).offset
            for app_id, instance_id, shard, text in stored
        }

    async def put(self, keys: Collection[OffsetKey], offset: int) -> None:
        if keys:
            text = offset_text(SinkOffset(offset, new_stamp()))
            await self._client.hset(self.key, mapping=dict.fromkeys(map(offset_field, keys), text))

    async def delete(self, keys: Collection[OffsetKey]) -> None:
        if keys:
            await self._client.hdel(self.key, *map(offset_field, keys))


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
