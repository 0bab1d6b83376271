"""The places in Redis: one hash, whose field "app epoch shard" holds "offset stamp"."""

from collections.abc import Collection
from typing import Any

from adflow.outputs.redis.keys import PLACES
from adflow.outputs.sink import Place, Places, new_stamp
from adflow.settings import Settings


def place_text(place: Place) -> str:
    return f"{place.offset} {place.stamp}" if place.stamp else ""


class RedisPlaces:
    def __init__(self, client: Any, settings: Settings) -> None:
        self._client = client
        self._app_id = settings.app_id
        self.key = settings.redis_prefix + PLACES.name

    def field(self, epoch: str, shard: int) -> str:
        return f"{self._app_id} {epoch} {shard}"

    async def read(self, epoch: str, shards: Collection[int]) -> Places:
        texts = await self._client.hmget(self.key, [self.field(epoch, shard) for shard in shards])
        stored = ((text or "0 ").split(" ") for text in texts)
        return {
            shard: Place(int(offset), stamp) for shard, (offset, stamp) in zip(shards, stored, strict=True)
        }

    async def apps(self) -> set[str]:
        """Every app that writes under this prefix."""
        return {field.split(" ")[0] for field in await self._client.hkeys(self.key)}

    async def rewind(self) -> None:
        """Have this app's workers write everything again. The fields stay, for `apps`."""
        if ours := await self._our_fields():
            await self._client.hset(self.key, mapping=dict.fromkeys(ours, place_text(Place(0, new_stamp()))))

    async def forget(self) -> None:
        if ours := await self._our_fields():
            await self._client.hdel(self.key, *ours)

    async def _our_fields(self) -> list[str]:
        return [field for field in await self._client.hkeys(self.key) if field.startswith(f"{self._app_id} ")]
