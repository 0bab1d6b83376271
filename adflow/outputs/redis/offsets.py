"""The sink offsets in Redis: one hash, whose field "app instance shard" holds "offset stamp"."""

from collections.abc import Collection
from typing import Any

from adflow.outputs.sink import OffsetKey, SinkOffset, SinkOffsets, new_stamp
from adflow.settings import Settings

OFFSETS_KEY = "adflow:places"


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
