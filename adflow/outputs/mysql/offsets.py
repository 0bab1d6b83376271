"""The sink offsets in MySQL: a row of `adflow_places` for each app instance, log and shard.

A row whose topic is `archived` is no offset. It names a job and a day that a reset has kept. The next app may
get a stray record of that day, and must not replace the day's results with its count of that one record.
"""

from collections.abc import Collection

from adflow.admin.replica import Days
from adflow.outputs.mysql.connection import Database, placeholders
from adflow.outputs.mysql.schema import OFFSETS_TABLE, existing_tables
from adflow.outputs.sink import OffsetKey, OffsetsMovedError, SinkOffset, SinkOffsets, new_stamp

_INTO = "INTO adflow_places (app_id, epoch, topic, shard, next_offset, stamp) VALUES {rows}"
_OF_LOG = "app_id = %s AND epoch = %s AND topic = %s"


class MySQLOffsets:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, keys: list[OffsetKey], *, lock: bool = False) -> SinkOffsets:
        """`keys` are those of one log of one app instance."""
        shards = [key.shard for key in keys]
        rows = await self._database.run(
            f"SELECT shard, next_offset, stamp FROM adflow_places WHERE {_OF_LOG} "
            f"AND shard IN ({placeholders(len(keys))}){' FOR UPDATE' if lock else ''}",
            (keys[0].app_id, keys[0].instance_id, keys[0].log, *shards),
        )
        return dict.fromkeys(shards, SinkOffset()) | {shard: SinkOffset(*stored) for shard, *stored in rows}

    async def compare_and_set(self, keys: list[OffsetKey], old: SinkOffsets, new: SinkOffsets) -> None:
        """Call it in a transaction, which then holds the locks of the offsets until it ends."""
        # A missing row cannot be locked, so it is first made.
        missing = [(*key, *old[key.shard]) for key in keys if not old[key.shard].stamp]
        await self._database.insert(f"INSERT {_INTO} ON DUPLICATE KEY UPDATE shard = shard", missing)
        if await self.read(keys, lock=True) != old:
            raise OffsetsMovedError
        await self._database.insert(f"REPLACE {_INTO}", [(*key, *new[key.shard]) for key in keys])

    async def all(self) -> dict[OffsetKey, int]:
        if OFFSETS_TABLE not in await existing_tables(self._database):
            return {}
        rows = await self._database.run(
            "SELECT app_id, epoch, topic, shard, next_offset FROM adflow_places WHERE topic <> 'archived'"
        )
        return {OffsetKey(*key): offset for *key, offset in rows}

    async def archived(self) -> Days:
        days: Days = {}
        if OFFSETS_TABLE in await existing_tables(self._database):
            for job, day in await self._database.run(
                "SELECT app_id, epoch FROM adflow_places WHERE topic = 'archived'"
            ):
                days.setdefault(job, set()).add(day)
        return days

    async def archive(self, job: str, days: Collection[str]) -> None:
        await self._database.insert(f"REPLACE {_INTO}", [(job, day, "archived", 0, 0, "") for day in days])

    async def put(self, keys: Collection[OffsetKey], offset: int) -> None:
        if OFFSETS_TABLE in await existing_tables(self._database):
            rows = [(*key, offset, new_stamp()) for key in sorted(keys)]
            await self._database.insert(f"REPLACE {_INTO}", rows)

    async def delete(self, keys: Collection[OffsetKey]) -> None:
        for key in keys:
            await self._database.run(f"DELETE FROM adflow_places WHERE {_OF_LOG} AND shard = %s", key)
