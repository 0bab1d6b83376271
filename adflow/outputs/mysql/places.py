"""The places in MySQL: a row of `adflow_places` for each app, epoch, topic and shard."""

from collections.abc import Collection

from adflow.outputs.mysql.connection import Database, marks
from adflow.outputs.sink import Place, PlaceMovedError, Places, Topic
from adflow.settings import Settings

# The rows stay, as they also tell which apps write here.
REWIND_ALL = "UPDATE adflow_places SET next_offset = 0, stamp = LEFT(UUID(), 18)"


class MySQLPlaces:
    def __init__(self, database: Database, settings: Settings, topic: Topic = "results") -> None:
        self._database = database
        self._app_id = settings.app_id
        self._topic = topic

    async def read(self, epoch: str, shards: Collection[int], *, lock: bool = False) -> Places:
        rows = await self._database.run(
            "SELECT shard, next_offset, stamp FROM adflow_places WHERE app_id = %s AND epoch = %s "
            f"AND topic = %s AND shard IN ({marks(len(shards))}){' FOR UPDATE' if lock else ''}",
            (self._app_id, epoch, self._topic, *shards),
        )
        return dict.fromkeys(shards, Place()) | {shard: Place(*place) for shard, *place in rows}

    async def move(self, epoch: str, old: Places, new: Places) -> None:
        """In a transaction, which then holds the places until it ends."""
        insert = "INSERT INTO adflow_places (app_id, epoch, topic, shard, next_offset, stamp) VALUES {rows}"
        owner = (self._app_id, epoch, self._topic)
        # A missing row cannot be locked, so it is first made.
        missing = [(*owner, shard, *place) for shard, place in sorted(old.items()) if not place.stamp]
        await self._database.insert(f"{insert} ON DUPLICATE KEY UPDATE shard = shard", missing)
        if await self.read(epoch, old, lock=True) != old:
            raise PlaceMovedError
        moved = [(*owner, shard, *place) for shard, place in sorted(new.items())]
        await self._database.insert(insert.replace("INSERT", "REPLACE"), moved)

    async def apps(self) -> set[str]:
        """Every app that writes to this database."""
        return {app_id for (app_id,) in await self._database.run("SELECT DISTINCT app_id FROM adflow_places")}

    async def rewind(self) -> None:
        """Have this app's workers write everything again."""
        await self._database.run(f"{REWIND_ALL} WHERE app_id = %s", (self._app_id,))

    async def forget(self) -> None:
        await self._database.run("DELETE FROM adflow_places WHERE app_id = %s", (self._app_id,))
