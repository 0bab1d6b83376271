"""The clicks of final days: how they are kept as their day closes, and how they are read.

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

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from adflow.engine.access.forget import forgotten_through
from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.frames import cut, pack, pack_to_fit, unpack
from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.blacklist import bans
from adflow.jobs.clicks.click import pick, where
from adflow.jobs.clicks.events import digest_of
from adflow.jobs.clicks.store import Clicks, as_listed, span_of, with_verdicts
from adflow.jobs.clicks.tables import CLICK_SPANS, DAY_TOTALS, EVIDENCE, KEPT_BLOCKS, KEPT_SPANS, PUBLIC_TOPIC
from adflow.jobs.clicks.verdict import is_shared
from adflow.lazy import np, pl
from adflow.settings import Settings

# The keys of `public_topic`. The second is only on shard 0.
LAST_WRITTEN, TO_TAKE_OVER = "written", "to take over"

# A block's id is a count times this, plus the shard that wrote it. So no two shards make the same id.
ID_STEP = 10_000
# The clicks that one batch keeps are sorted together, so the more there are, the narrower each block's ads.
# These bound them, in pages of rows and in the bytes of all the shards' open blocks.
_RUN_PAGES, _ROUND_BYTES = 12, 24 << 20
# These leave room in a Kafka record for the 13 bytes that blanking may add to each row.
KEPT_ROWS, _BLOCK_BYTES = 24_000, 620_000
# One batch of `forget` reads so many blocks.
_SEARCHED_BLOCKS = 8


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


# Reading.


def blocks_here(view: View, *day: str, after: str = "") -> Iterator[Block]:
    """The blocks on one shard, of one day or of all."""
    for key, span in view.rows(KEPT_SPANS).scan(*day, after=after):
        name, id_ = split_key(key)
        yield Block(name, int(id_), view.shard.index, view.shard.offset_of(KEPT_BLOCKS, key), **span)


def _state_of(view: View, day: str) -> str:
    """The day's state for `mark`, which is the agent that keeps a closing day's clicks."""
    return str(view.rows(DAY_STATES).get(join_key("mark", day), "open"))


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


# Keeping. All of it is written in the transaction that deletes a closed day's open blocks.


def kept_topic(settings: Settings) -> str:
    """The public topic, which ADFLOW_KEEP_CLICKS fills."""
    return f"{settings.app_id}-clicks"


def archive(batch: Batch, table: Table, rows: list[tuple[str, Any]]) -> None:
    """Is shown each page of a day's rows that is about to be deleted."""
    if table is KEPT_SPANS:
        batch.rows(KEPT_BLOCKS).update(dict.fromkeys(key for key, _ in rows))
    elif table is CLICK_SPANS:
        stored = Clicks(batch.shard, split_key(rows[0][0])[0])
        run = _extend_run(batch, stored, rows)
        clicks = stored.read_whole(None, span_of(*run[0]).first, span_of(*run[-1]).end)
        _keep(batch, stored, with_verdicts(stored, clicks))
        batch.rows(CLICK_SPANS).update(dict.fromkeys(key for key, _ in run))


def _extend_run(batch: Batch, stored: Clicks, page: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The page of spans, and as many of the next as one batch may sort."""
    # A line of the public topic is ten times as large as a kept click, so one page of them is enough.
    if batch.settings.keep_clicks:
        return page
    run, last = list(page), span_of(*page[0]).first + _RUN_PAGES * batch.page_rows
    room = _ROUND_BYTES // max(4, batch.settings.partitions)
    for key, row in batch.rows(CLICK_SPANS).scan(stored.day, after=page[-1][0]):
        span = span_of(key, row)
        room -= len(stored.packed_at(span.first)[1])
        if span.end > last or room < 0:
            break
        run.append((key, row))
    return run


def _keep(batch: Batch, stored: Clicks, clicks: pl.DataFrame) -> None:
    forgotten = [user for user, through in forgotten_through(batch).items() if stored.day <= through]
    clicks = blanked(clicks, forgotten)
    _keep_evidence(batch, stored, pick(clicks, "time", "user", "ad", "n"))
    if batch.settings.keep_clicks:
        _publish(batch, stored.day, clicks)
    clicks.drop_in_place("n")
    put_blocks(batch, stored.day, clicks, batch.shard.index, batch.settings.partitions)


def put_blocks(batch: Batch, day: str, clicks: pl.DataFrame, user_shard: int, user_shards: int) -> None:
    """Add clicks with their verdicts to the day's kept blocks on this shard."""
    ids = [int(split_key(key)[1]) for key, _ in batch.rows(KEPT_SPANS).scan(day)]
    count = max(ids) // ID_STEP + 1 if ids else 0
    for part in cut(clicks.sort("ad", "time", maintain_order=True), KEPT_ROWS):
        for block, packed in pack_to_fit(part, _BLOCK_BYTES):
            key = block_key(day, count * ID_STEP + batch.shard.index)
            span = {
                "rows": len(block),
                "columns": block.columns,
                "first_ad": block["ad"][0],
                "last_ad": block["ad"][-1],
                "earliest_ms": block["time"].min(),
                "latest_ms": block["time"].max(),
                "user_shard": user_shard,
                "user_shards": user_shards,
            }
            batch.rows(KEPT_SPANS).put(key, span)
            batch.rows(KEPT_BLOCKS).put(key, packed)
            count += 1


def _publish(batch: Batch, day: str, clicks: pl.DataFrame) -> None:
    lines = as_listed(clicks.with_columns(day=pl.lit(day))).write_ndjson().encode().splitlines()
    batch.emit(kept_topic(batch.settings), [(day.encode(), line) for line in lines])
    batch.rows(PUBLIC_TOPIC).put(LAST_WRITTEN, batch.now_ms)


def _keep_evidence(batch: Batch, stored: Clicks, clicks: pl.DataFrame) -> None:
    """A final day keeps evidence for the users who have a ban state."""
    clicks = where(clicks, bans(batch).may_hold(clicks["user"]))
    clicks = where(clicks, np.array([user in bans(batch) for user in clicks["user"].to_list()], bool))
    if clicks.is_empty():
        return
    keys = [join_key(stored.day, *pair) for pair in clicks.select("user", "ad").unique().iter_rows()]
    evidence = batch.rows(EVIDENCE).load(keys)
    add_evidence(evidence, stored, clicks)
    batch.rows(EVIDENCE).update(evidence)


def add_evidence(evidence: dict[str, Any], stored: Clicks, clicks: pl.DataFrame) -> None:
    """Add some of the stored clicks to rows of `evidence`."""
    for (user, ad, minute), marking, count in stored.tally(clicks, "user", "ad", pl.col("time") // MINUTE_MS):
        empty = {"gross": 0, "invalid": 0, "minutes": {}, "reasons": {}}
        row = evidence.setdefault(join_key(stored.day, user, ad), empty)
        row["standing"] = marking.standing
        row["minutes"][str(minute)] = row["minutes"].get(str(minute), 0) + count
        row["gross"] += count
        if reason := marking.verdict.reason:
            row["invalid"] += count
            row["reasons"][reason] = row["reasons"].get(reason, 0) + count


def blanked(clicks: pl.DataFrame, users: Collection[str]) -> pl.DataFrame:
    """The same rows, without what tells who made those of these users. Ids gain the column `id_digest`."""
    if "id" in clicks and "id_digest" not in clicks:
        clicks = clicks.with_columns(id_digest=pl.lit(None, pl.String))
    if not users or not (is_theirs := clicks["user"].is_in(list(users)).fill_null(False)).any():
        return clicks
    if "id" in clicks:
        # A conversion still finds its click by this.
        ids = clicks["id"].filter(is_theirs)
        digests = pl.Series(
            [digest_of(id_) if id_ and not is_shared(id_) else None for id_ in ids], dtype=pl.String
        )
        clicks = clicks.with_columns(clicks["id_digest"].clone().scatter(is_theirs.arg_true(), digests))
    personal = [name for name in clicks.columns if name in ("user", "id", "ip", "agent") or name[:2] == "x_"]
    return clicks.with_columns(clicks[name].set(is_theirs, None) for name in personal)


def blank_kept_clicks(batch: Batch, users: Collection[str], after: str) -> tuple[list[str], str]:
    """Write the next blocks that have these users again, under the same keys. Kafka drops the old ones."""
    found, searched = Counter[str](), 0
    for block in blocks_here(batch, after=after):
        if searched == _SEARCHED_BLOCKS:
            return list(found.elements()), after
        after = block.key
        if not block.may_hold(users=users):
            continue
        searched += 1
        # A block that Kafka has lost holds nobody.
        if packed := batch.shard.fetch(KEPT_BLOCKS, block.key):
            names = block.unpack(packed, ["user"])["user"]
            if theirs := names.filter(names.is_in(list(users))).to_list():
                found.update(theirs)
                batch.rows(KEPT_BLOCKS).put(block.key, pack(blanked(block.unpack(packed), users)))
                # By this the dashboard learns that the day has changed.
                batch.rows(KEPT_SPANS).put(block.key, batch.rows(KEPT_SPANS).get(block.key))
    return list(found.elements()), ""
