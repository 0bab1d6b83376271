"""The clicks of final days: where their blocks lie, and how to read them. `keeping.py` writes them.

A kept block has the columns of `click.py`, without `n`, and each click's verdict:

    reason     why the click is invalid, or "" if it is valid
    marked_by  the rules that mark it, in shadow too, joined by commas; "" if none does
    standing   BANNED, CLEAR or ALLOWED: its user's standing on that day

It has no price. A forgotten user's clicks have null for `user`, `id`, `ip`, `agent` and each x_ field;
`id_digest`, which is null in all other rows, then has `events.digest_of` the id.
A click is known by its day, its block's id and its row in the block. None of these ever changes.

    for day, history in (await history_of(cluster, days)).items():
        for block in history.blocks:
            if block.may_hold(ads=["101"]):
                clicks = block.unpack(await fetch_block(cluster, block), ["time", "ad", "reason"])
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.frames import unpack
from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Spread, Table, join_key, shard_of, split_key
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.click import pick
from adflow.jobs.clicks.tables import CLICK_SPANS, DAY_TOTALS
from adflow.lazy import np, pl

KEPT_SPANS = Table(
    "kept_spans",
    "\x03",
    ("day", "block"),
    "Of each block of a final day: its rows, its columns, and the bounds of its ads, times and users.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
)
KEPT_BLOCKS = Table(
    "kept_blocks",
    "\x04",
    ("day", "block"),
    "A final day's clicks with their verdicts, as compressed columns. No worker's folder holds them.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    is_archived=True,
)
PUBLIC_TOPIC = Table(
    "public_topic",
    "\x1d",
    ("part",),
    "When the public topic of clicks was last written, and the days that an upgrade has yet to take from it.",
    sharded_by=Spread.LOCAL,
)
# The keys of that table. The second is only on shard 0.
LAST_WRITTEN, TO_TAKE_OVER = "written", "to take over"

# The agent that keeps a closing day's clicks.
STAGE = "mark"
# A block's id is a count times this, plus the shard that wrote it. So no two shards make the same id.
ID_STEP = 10_000


class Block(NamedTuple):
    """What is known of a kept block without reading it. The fields from `rows` on are stored by name."""

    day: str
    id: int
    # Where it lies now. Both may change. The offset is None where there is no Kafka.
    shard: int
    offset: int | None
    rows: int
    columns: Sequence[str]
    first_ad: str
    last_ad: str
    earliest_ms: int
    latest_ms: int
    # All its users have this `shard_of`, under this number of shards.
    user_shard: int
    user_shards: int

    @property
    def key(self) -> str:
        return block_key(self.day, self.id)

    def may_hold(self, *, users: Collection[str] = (), ads: Collection[str] = ()) -> bool:
        """False if it has no click by any of the users, or none on any of the ads. Empty means all."""
        if users and not any(shard_of(user, self.user_shards) == self.user_shard for user in users):
            return False
        return not ads or any(self.first_ad <= ad <= self.last_ad for ad in ads)

    def unpack(self, packed: bytes, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """These columns, or all that it has. One that it lacks is null, and `row` counts from 0."""
        if columns is None:
            return unpack(packed)
        clicks = unpack(packed, [name for name in dict.fromkeys(columns) if name in self.columns] or ["time"])
        if "row" in columns:
            clicks = clicks.hstack([pl.Series("row", np.arange(self.rows))])
        return pick(clicks, *columns)


class DayHistory(NamedTuple):
    """Where one day's clicks are.

    open      In the open blocks, if it has any. Call `require_open` on each shard after reading them.
    kept      In `blocks`, all of them. The day is final, or will be in a moment.
    not kept  Nowhere: an earlier release closed the day without keeping them all.
    expired   Nowhere: the day is past ADFLOW_HISTORY_DAYS.
    """

    state: Literal["open", "kept", "not kept", "expired"]
    # By id.
    blocks: Sequence[Block] = ()


def block_key(day: str, id_: int) -> str:
    return join_key(day, f"{id_:012}")


def identity() -> pl.Expr:
    """A click's `block` and `row` as one number."""
    return pl.col("block") * 2**32 + pl.col("row")


def blocks_here(view: View, *day: str, after: str = "") -> Iterator[Block]:
    """The blocks on one shard, of one day or of all."""
    for key, span in view.rows(KEPT_SPANS).scan(*day, after=after):
        name, id_ = split_key(key)
        yield Block(name, int(id_), view.shard.index, view.shard.offset_of(KEPT_BLOCKS, key), **span)


def _state_of(view: View, day: str) -> str:
    return str(view.rows(DAY_STATES).get(join_key(STAGE, day), "open"))


def require_open(view: View, day: str) -> None:
    """Call it after reading a day's open blocks. They are deleted as they are kept, so some may have gone."""
    if _state_of(view, day) != "open":
        raise _closing(day)


def _closing(day: str) -> UnavailableError:
    return UnavailableError(f"{day} is closing, and its clicks are being moved; ask again soon")


def kept_part(view: View, days: Sequence[str]) -> dict[str, Any]:
    """Rounds commit meanwhile, so each row is read before the rows whose completeness it vouches for."""
    take_over = view.rows(PUBLIC_TOPIC).get(TO_TAKE_OVER)
    part = {}
    for day in days:
        state, totals = _state_of(view, day), view.rows(DAY_TOTALS).get(day)
        if state == "closed" and any(view.rows(CLICK_SPANS).scan(day)):
            state = "closing"
        blocks = [list(block) for block in blocks_here(view, day)] if state == "closed" else []
        if _state_of(view, day) == "expired":
            state = "expired"
        is_awaited = bool(take_over and (take_over["shards"] or day in take_over["days"]))
        part[day] = {"state": state, "totals": totals, "blocks": blocks, "is_awaited": is_awaited}
    return part


async def history_of(cluster: Cluster, days: Collection[str]) -> dict[str, DayHistory]:
    """By day, in order. Raises UnavailableError while one's clicks are partly open and partly kept."""
    wanted = sorted(days)
    parts = await cluster.gather(kept_part, wanted)
    return {day: _merge(day, [part[day] for part in parts]) for day in wanted}


def _merge(day: str, parts: list[dict[str, Any]]) -> DayHistory:
    states = {part["state"] for part in parts}
    if "expired" in states:
        return DayHistory("expired")
    if states == {"open"}:
        return DayHistory("open")
    if states != {"closed"}:
        raise _closing(day)
    blocks = sorted(Block(*fields) for part in parts for fields in part["blocks"])
    totals = next((part["totals"] for part in parts if part["totals"]), {"gross": 0, "final": False})
    if sum(block.rows for block in blocks) == totals["gross"]:
        return DayHistory("kept", blocks)
    if not totals["final"]:
        raise _closing(day)
    if any(part["is_awaited"] for part in parts):
        raise UnavailableError(
            f"the upgrade has yet to take over the clicks of {day} from the public topic; ask again soon. "
            "The log of partition 0's worker says if it cannot"
        )
    return DayHistory("not kept")


async def fetch_block(cluster: Cluster, block: Block) -> bytes:
    """The bytes for `Block.unpack`. Several may be fetched at once. Raises UserError if Kafka has lost it."""
    while (packed := await cluster.fetch(KEPT_BLOCKS, block.shard, block.key, block.offset)) is None:
        # `forget` may have written the block again since it was listed.
        part = (await cluster.ask(block.shard, kept_part, [block.day]))[block.day]
        if part["state"] == "expired":
            raise UnavailableError(f"The clicks of {block.day} expired while they were read; try again")
        listed = (Block(*fields) for fields in part["blocks"])
        moved = next((each for each in listed if each.id == block.id and each.offset != block.offset), None)
        if moved is None:
            raise UserError(
                f"Kafka has lost {block.rows:,} clicks of {block.day}: their block {block.id} is not in the "
                f"topic {cluster.settings.app_id}-archive. That topic was deleted, trimmed or given a "
                "retention; only `adflow restore` of an earlier backup brings them back. The bill is whole"
            )
        block = moved
    return packed


# The spans come first, since each block is deleted with its span.
TABLES = (KEPT_SPANS, KEPT_BLOCKS, PUBLIC_TOPIC)
