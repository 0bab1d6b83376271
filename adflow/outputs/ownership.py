"""Whose results an output holds.

Sinks write absolute values. An app that has lost its state would replace a count of 900 with 1, and the
output may be the last copy. So a sink writes only to an output that is empty or that already holds offsets of
its own app instance. `adflow resync` hands any other output over, after asking.
One that holds this app's results from before a restore or a repartition is taken over unasked.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from adflow.outputs.sink import Log, OffsetKey, OffsetStore
from adflow.runtime.epochs import succeeds

# Stored for an output that was found ahead of Kafka's log. New traffic would soon take the log past the
# output's true offsets and hide the loss, but no log reaches this one.
AHEAD_FOR_GOOD = 1 << 62

AHEAD = "it holds newer results than Kafka does, as when Kafka was restored from a backup or lost records"


def refusal(cause: str) -> str:
    return (
        f"{cause}. adflow leaves it untouched; check ADFLOW_KAFKA, ADFLOW_APP_ID and the output's address, "
        "or back it up and run `adflow resync` to write this app's results there"
    )


@dataclass
class Ownership:
    """An output's sink offsets, as one app instance sees them. The id is None before its first start."""

    store: OffsetStore
    app_id: str
    instance_id: str | None
    offsets: dict[OffsetKey, int]

    @classmethod
    async def read(cls, store: OffsetStore, app_id: str, instance_id: str | None) -> "Ownership":
        return cls(store, app_id, instance_id, await store.all())

    @property
    def ours(self) -> dict[OffsetKey, int]:
        us = (self.app_id, self.instance_id)
        return {key: offset for key, offset in self.offsets.items() if (key.app_id, key.instance_id) == us}

    @property
    def other_instances(self) -> list[OffsetKey]:
        """The offsets of other states under this app's name."""
        return sorted(
            k for k in self.offsets if k.app_id == self.app_id and k.instance_id != self.instance_id
        )

    @property
    def is_inherited(self) -> bool:
        """Whether it has yet to be taken over from an earlier state, and holds no unrelated one."""
        earlier = [succeeds(self.instance_id or "", key.instance_id) for key in self.other_instances]
        return not self.ours and bool(earlier) and all(earlier)

    @property
    def other_apps(self) -> str:
        return ", ".join(sorted({key.app_id for key in self.offsets} - {self.app_id}))

    def foreign(self, *, sharing: bool = False) -> str | None:
        """Whose results these are, if this instance has never written here. `sharing` excuses other apps."""
        if self.ours:
            return None
        if self.other_instances:
            return (
                f"it holds the results of another state of the app {self.app_id}, "
                "as when Kafka's data was lost or this is another cluster"
            )
        return f"it holds the results of the app {self.other_apps}" if self.offsets and not sharing else None

    def is_ahead(self, ends: Mapping[tuple[Log, int], int]) -> bool:
        """`ends` are by log and shard, and must have been read after the offsets."""
        return any(
            offset > ends.get((key.log, key.shard), AHEAD_FOR_GOOD - 1) for key, offset in self.ours.items()
        )

    async def rewind(self, shards: Iterable[tuple[Log, int]] = ()) -> None:
        """Have the workers write everything again. Naming `shards` makes the output this instance's."""
        assert self.instance_id
        claimed = {OffsetKey(self.app_id, self.instance_id, log, shard) for log, shard in shards}
        ours = {key for key, offset in self.ours.items() if claimed or offset < AHEAD_FOR_GOOD}
        await self.store.put(ours | claimed, 0)
