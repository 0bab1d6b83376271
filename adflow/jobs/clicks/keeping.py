"""What becomes of a day's clicks when it closes: kept blocks, evidence, and perhaps the public topic.

All of it is written in the transaction that deletes the open blocks. `history.py` is the side that reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from adflow.engine.access.forget import forgotten_through
from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.frames import cut, pack, pack_to_fit
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import history
from adflow.jobs.clicks.blacklist import bans
from adflow.jobs.clicks.click import pick, where
from adflow.jobs.clicks.events import digest_of
from adflow.jobs.clicks.store import Clicks, as_listed, span_of, with_verdicts
from adflow.jobs.clicks.tables import CLICK_SPANS, EVIDENCE
from adflow.jobs.clicks.verdict import is_shared
from adflow.lazy import np, pl
from adflow.settings import Settings

# The clicks that one batch keeps are sorted together, so the more there are, the narrower each block's ads.
# These bound them, in pages of rows and in the bytes of all the shards' open blocks.
_RUN_PAGES, _ROUND_BYTES = 12, 24 << 20
# These leave room in a Kafka record for the 13 bytes that blanking may add to each row.
KEPT_ROWS, _BLOCK_BYTES = 24_000, 620_000
# One batch of `forget` reads so many blocks.
_SEARCHED_BLOCKS = 8


def kept_topic(settings: Settings) -> str:
    """The public topic, which ADFLOW_KEEP_CLICKS fills."""
    return f"{settings.app_id}-clicks"


def archive(batch: Batch, table: Table, rows: list[tuple[str, Any]]) -> None:
    """Is shown each page of a day's rows that is about to be deleted."""
    if table is history.KEPT_SPANS:
        batch.rows(history.KEPT_BLOCKS).update(dict.fromkeys(key for key, _ in rows))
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
    ids = [int(split_key(key)[1]) for key, _ in batch.rows(history.KEPT_SPANS).scan(day)]
    count = max(ids) // history.ID_STEP + 1 if ids else 0
    for part in cut(clicks.sort("ad", "time", maintain_order=True), KEPT_ROWS):
        for block, packed in pack_to_fit(part, _BLOCK_BYTES):
            key = history.block_key(day, count * history.ID_STEP + batch.shard.index)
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
            batch.rows(history.KEPT_SPANS).put(key, span)
            batch.rows(history.KEPT_BLOCKS).put(key, packed)
            count += 1


def _publish(batch: Batch, day: str, clicks: pl.DataFrame) -> None:
    lines = as_listed(clicks.with_columns(day=pl.lit(day))).write_ndjson().encode().splitlines()
    batch.emit(kept_topic(batch.settings), [(day.encode(), line) for line in lines])
    batch.rows(history.PUBLIC_TOPIC).put(history.LAST_WRITTEN, batch.now_ms)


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
    for block in history.blocks_here(batch, after=after):
        if searched == _SEARCHED_BLOCKS:
            return list(found.elements()), after
        after = block.key
        if not block.may_hold(users=users):
            continue
        searched += 1
        # A block that Kafka has lost holds nobody.
        if packed := batch.shard.fetch(history.KEPT_BLOCKS, block.key):
            names = block.unpack(packed, ["user"])["user"]
            if theirs := names.filter(names.is_in(list(users))).to_list():
                found.update(theirs)
                batch.rows(history.KEPT_BLOCKS).put(block.key, pack(blanked(block.unpack(packed), users)))
                # By this the dashboard learns that the day has changed.
                batch.rows(history.KEPT_SPANS).put(block.key, batch.rows(history.KEPT_SPANS).get(block.key))
    return list(found.elements()), ""
