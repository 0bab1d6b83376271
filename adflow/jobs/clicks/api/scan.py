"""The one reader of clicks, for open and final days alike: it filters them, and derives their columns.

A scan can give any stored field, which is null where a click lacks it, and these columns:

| Column | Type | Is |
|---|---|---|
| `day` | text | |
| `block`, `row` | integers | With the day, the click's identity. It changes once, when the day closes. |
| `reason` | text | Why the click is invalid, or "" |
| `marked_by` | text | The names of the rules that mark it, joined by commas |
| `advertiser`, `campaign`, `name` | text | Its ad's. With no advertiser it is `unknown`, as on a bill. |
| `price` | integer | In millionths: its cost, or else its ad's price, or else null |
| `billed` | integer | The same before any reprice |
| `credited` | boolean | |
| `area`, `subnet` | text | |
| `hour` | integer | The first minute of its local hour, since the epoch |

There is no index, since one would cost every click a further write. Polars works off the event loop, on a few
blocks at a time, so a scan stops soon after its caller has gone.
"""

from __future__ import annotations

import asyncio
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from adflow.engine.days.dates import MINUTE_MS, name_days
from adflow.engine.frames import concat, pack, repeated, unpack
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of, split_key
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.adjustments import Corrections
from adflow.jobs.clicks.api.ads import read_terms
from adflow.jobs.clicks.api.filters import ClickFilter, filtered_columns, passing
from adflow.jobs.clicks.api.shared import local_query
from adflow.jobs.clicks.click import UNKNOWN, further_fields, in_micros, subnets_of
from adflow.jobs.clicks.history import Block, DayHistory, fetch_block, history_of, identity, require_open
from adflow.jobs.clicks.store import VERDICT_COLUMNS, Clicks, with_verdicts
from adflow.jobs.clicks.tables import CLICK_FIELDS
from adflow.jobs.clicks.top import Areas, areas_of
from adflow.jobs.clicks.trend import hours_of
from adflow.lazy import np, pl

T = TypeVar("T")

# The stored columns from which each derived one is made.
_SOURCES = {
    "day": (),
    "block": (),
    "row": (),
    "credited": (),
    "advertiser": ("ad",),
    "campaign": ("ad",),
    "name": ("ad",),
    "price": ("ad", "cost"),
    "billed": ("ad", "cost"),
    "area": ("province",),
    "subnet": ("ip",),
    "hour": ("time",),
}
# The column of a day's terms that each of these needs.
_BY_TERMS = {name: name for name in ("advertiser", "campaign", "name")} | {
    "price": "cpc",
    "billed": "billed_cpc",
}

# One call to a shard reads up to so many clicks, and stops once it has found so many.
_STEP_ROWS = 2_000_000
_FRAME_ROWS = 200_000
# A frame of kept clicks has about so many rows times columns at most. Each takes some 30 bytes.
_FRAME_CELLS = 1_000_000
# So many kept blocks are fetched at once, at most.
_STEP_BLOCKS = 32
# For up to so many rows, only their own ads' terms are read.
_FEW_ROWS = 100


async def scan(
    cluster: Cluster,
    days: Sequence[Answer],
    only: ClickFilter,
    columns: Sequence[str],
    *,
    as_billed: bool = False,
    corrections: Corrections | None = None,
) -> AsyncIterator[pl.DataFrame]:
    """The clicks that pass, with just these columns, in the order of their identities.

    `days` are rows of `days.days`. No frame is empty, or has two days. Pass `only` through `checked`
    first. The `corrections` are by default the newest, and `as_billed` leaves them out. Raises UserError at
    a day that `without_clicks` names.
    """
    histories = await history_of(cluster, [row["day"] for row in days])
    for row in days:
        # Closing gives a day's clicks new identities. A caller who scans twice must get the same ones.
        if not row["final"] and histories[row["day"]].state != "open":
            raise UnavailableError(f"{row['day']} is becoming final; ask again soon")
    if not (corrections or as_billed):
        corrections = await Corrections.read(cluster, histories)
    for name, history in histories.items():
        async for clicks in scan_day(cluster, Day(cluster, name, corrections), history, only, columns):
            yield clicks


async def scan_day(
    cluster: Cluster,
    day: Day,
    history: DayHistory,
    only: ClickFilter,
    columns: Sequence[str],
    start: tuple[int, int] = (0, 0),
    wanted_rows: int = _FRAME_ROWS,
) -> AsyncGenerator[pl.DataFrame, None]:
    """As `scan`, for one day, from the block and row `start` on.

    A caller who will stop after few rows gives their number as `wanted_rows`, so that less is read ahead.
    """
    if history.state == "expired":
        raise UnavailableError(f"The clicks of {day.name} expired while they were read; try again")
    if history.state == "not kept":
        raise UserError(f"day: {not_kept([day.name])}")
    if (narrowed := await day.narrow(only)) is None:
        return
    stored = stored_columns(columns)
    if history.state == "open":
        found = _open_clicks(cluster, day.name, narrowed, stored, start, wanted_rows)
    else:
        found = _kept_clicks(cluster, history.blocks, narrowed, stored, start, wanted_rows)
    async for clicks in found:
        yield await day.derive(clicks, columns)


def stored_columns(columns: Iterable[str]) -> list[str]:
    """The stored columns that must be read to give these."""
    return list(dict.fromkeys(source for name in columns for source in _SOURCES.get(name, (name,))))


class Day:
    """What a day's clicks or sums are joined with. Each part is read only once a question needs it."""

    def __init__(self, cluster: Cluster, name: str, corrections: Corrections | None = None) -> None:
        """With no corrections, the day is as it was billed."""
        self.name, self._cluster, self._corrections = name, cluster, corrections
        # The ads that its filter names, if any. No other ad's terms are needed.
        self._ads: Sequence[str] = ()
        self._terms: pl.DataFrame | None = None
        self._areas: Areas | None = None
        self._credited: pl.Series | None = None

    async def terms(self, ads: Sequence[str] = ()) -> pl.DataFrame:
        """Each `ad` with its `advertiser`, `campaign`, `name`, and in millionths its `cpc` and `billed_cpc`.

        With `ads`, the others may be left out.
        """
        if self._terms is not None:
            return self._terms
        terms = await read_terms(self._cluster, [self.name], ads or self._ads)
        terms = terms.with_columns(billed_cpc="cpc")
        if self._corrections and len(newest := await self._corrections.terms(self.name)):
            advertiser, cpc = pl.col("advertiser").fill_null(UNKNOWN), in_micros(pl.col("cpc"))
            terms = terms.update(newest.with_columns(advertiser, cpc), "ad", include_nulls=True)
        self._terms = None if ads else terms
        return terms

    async def _read_areas(self) -> Areas:
        self._areas = self._areas or Areas(await self._cluster.ask(0, areas_part))
        return self._areas

    async def narrow(self, only: ClickFilter) -> ClickFilter | None:
        """The same filter by stored columns alone, or None if nothing can pass. Call it before `derive`."""
        self._ads = only.get("ad", ())
        narrowed = only | ClickFilter(advertiser=(), campaign=(), area=())
        if only.get("advertiser") or only.get("campaign"):
            parts = {name: only.get(name) for name in ("ad", "advertiser", "campaign")}
            narrowed["ad"] = tuple(sorted(passing(await self.terms(), parts)["ad"]))  # type: ignore[arg-type]
            if not narrowed["ad"]:
                return None
        if only.get("area"):
            areas = await self._read_areas()
            narrowed["province"] = tuple(areas.provinces_in(only["area"], only.get("province", ())))
            if not narrowed["province"]:
                return None
        return narrowed

    async def derive(self, rows: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
        """Just these columns, derived where they are not stored.

        The rows are clicks, or else sums with their `clicks`, how many of those are `priced` by a cost of
        their own, and that `cost` in all.
        """
        # Clicks that all have a cost of their own need no price.
        has_prices = "cost" in rows and "priced" not in rows and not rows["cost"].has_nulls()
        wanted = {_BY_TERMS[name] for name in columns if name in _BY_TERMS}
        wanted -= {"cpc", "billed_cpc"} if has_prices else set()
        ads = rows["ad"].unique().to_list() if wanted and len(rows) <= _FEW_ROWS else ()
        terms = (await self.terms(ads)).select("ad", *wanted) if wanted else None
        if "area" in columns:
            await self._read_areas()
        if "credited" in columns and self._corrections and self._credited is None:
            self._credited = (await self._corrections.credited(self.name)).select(identity()).to_series()

        def work() -> pl.DataFrame:
            joined = rows if terms is None else rows.join(terms, on="ad", how="left", maintain_order="left")
            derived = [self._column(joined, name).alias(name) for name in columns if name in _SOURCES]
            return joined.with_columns(derived).select(columns)

        return await off_loop(work)

    def _column(self, rows: pl.DataFrame, name: str) -> pl.Expr | pl.Series:
        match name:
            case "day":
                return pl.lit(self.name)
            case "advertiser":
                return pl.col(name).fill_null(UNKNOWN)
            case "billed" if "priced" in rows:
                unpriced = (pl.col("clicks") - pl.col("priced")).cast(pl.Int128)
                return pl.col("cost").cast(pl.Int128) + unpriced * pl.col("billed_cpc").fill_null(0)
            case "price" | "billed":
                return pl.coalesce(in_micros(pl.col("cost")), *{_BY_TERMS[name]}.intersection(rows.columns))
            case "credited" if self._credited is not None and len(self._credited):
                return identity().is_in(self._credited.implode())
            case "credited":
                return pl.lit(False)
            case "area" if self._areas:
                return pl.col("province").replace(self._areas.entries)
            case "subnet":
                return subnets_of(rows["ip"])
            case "hour" if name not in rows:
                hours = pl.Series([int(hour) for hour in hours_of(self.name, self._cluster.settings.zone)])
                return hours.gather(hours.search_sorted(rows["time"] // MINUTE_MS, "right") - 1)
        return pl.col(name)


@local_query
def areas_part(view: View) -> dict[str, str]:
    return areas_of(view).entries


async def without_clicks(cluster: Cluster, days: Sequence[Answer]) -> list[str]:
    """Those of the days whose single clicks are not kept."""
    histories = await history_of(cluster, [row["day"] for row in days])
    return [day for day, history in histories.items() if history.state == "not kept"]


def not_kept(days: Sequence[str]) -> str:
    return f"an earlier release closed {name_days(days)} and kept only the sums, not the single clicks"


async def fields_of(cluster: Cluster, days: Sequence[Answer]) -> list[str]:
    """The further fields that the days' clicks have."""
    parts = await cluster.gather(click_fields_part, [row["day"] for row in days])
    return further_fields({field for part in parts for field in part})


@local_query
def click_fields_part(view: View, days: list[str]) -> list[str]:
    return sorted({split_key(key)[1] for day in days for key, _ in view.rows(CLICK_FIELDS).scan(day)})


async def _kept_clicks(
    cluster: Cluster,
    blocks: Sequence[Block],
    only: ClickFilter,
    columns: list[str],
    start: tuple[int, int],
    wanted_rows: int,
) -> AsyncIterator[pl.DataFrame]:
    """For a whole scan, the next step's blocks are fetched while those of one step are read."""
    users, ads = only.get("user", ()), only.get("ad", ())
    blocks = [block for block in blocks if block.id >= start[0] and block.may_hold(users=users, ads=ads)]
    steps = _in_steps(blocks, wanted_rows, min(_FRAME_ROWS, _FRAME_CELLS // (len(columns) + 1)))

    async def fetch(step: list[Block]) -> Iterable[tuple[Block, bytes]]:
        return zip(step, await asyncio.gather(*(fetch_block(cluster, block) for block in step)), strict=True)

    ahead = None
    try:
        for step, next_ in zip_longest(steps, steps[1:]):
            fetched, ahead = await (ahead or fetch(step)), None
            if next_ and wanted_rows >= _FRAME_ROWS:
                ahead = asyncio.create_task(fetch(next_))
            if found := await off_loop(_read_blocks, fetched, only, columns, start):
                yield concat(found)
    finally:
        if ahead:
            ahead.cancel()


def _in_steps(blocks: Sequence[Block], first_rows: int, most_rows: int) -> list[list[Block]]:
    """Each step has twice as many clicks as the last, up to `most_rows`. So a short page fetches little."""
    steps, room = list[list[Block]](), 0
    for block in blocks:
        if room <= 0 or len(steps[-1]) == _STEP_BLOCKS:
            room = min(first_rows * 2 ** len(steps), most_rows)
            steps.append([])
        steps[-1].append(block)
        room -= block.rows
    return steps


def _read_blocks(
    blocks: Iterable[tuple[Block, bytes]], only: ClickFilter, columns: list[str], start: tuple[int, int]
) -> list[pl.DataFrame]:
    """Under a filter, the other columns of a block are read only if some of its clicks pass."""
    found = []
    for block, packed in blocks:
        clicks = block.unpack(packed, [*(filtered_columns(only) or columns), "row"])
        clicks = passing(clicks.slice(start[1] if block.id == start[0] else 0), only)
        if clicks.is_empty():
            continue
        if unread := [name for name in columns if name not in clicks]:
            others = block.unpack(packed, unread)
            clicks = clicks.hstack(others if len(others) == len(clicks) else others[clicks["row"]])
        found.append(clicks.hstack([repeated("block", block.id, len(clicks))]))
    return found


async def _open_clicks(
    cluster: Cluster,
    day: str,
    only: ClickFilter,
    columns: list[str],
    start: tuple[int, int],
    wanted_rows: int,
) -> AsyncIterator[pl.DataFrame]:
    """On an open day a click's block is its shard, and its row is its number there."""
    count = cluster.settings.partitions
    for shard in sorted({shard_of(user, count) for user in only.get("user", ())} or range(count)):
        number = None if shard < start[0] else start[1] if shard == start[0] else 0
        while number is not None:
            part = await cluster.ask(shard, scan_part, day, only, columns, number, wanted_rows)
            if part["clicks"]:
                yield await off_loop(_unpack_part, part, shard, columns)
            number = part["next"]


@local_query
def scan_part(
    view: View, day: str, only: ClickFilter, columns: list[str], start: int, wanted_rows: int
) -> Answer:
    """Some of an open day's `clicks` from a number on, packed. `next` is the number to go on from, or None.

    Where nearly all clicks pass, unpacking and packing them again would be wasted. Their fields then come in
    `blocks`, as they are stored, and `clicks` has only the numbers and verdicts of those that pass.
    """
    stored, found, end = Clicks(view.shard, day), list[pl.DataFrame](), start
    most_pass = not filtered_columns(only | ClickFilter(valid=False))
    sent, blocks = [name for name in columns if name in VERDICT_COLUMNS or not most_pass], []
    wanted = dict.fromkeys([*filtered_columns(only), *sent])
    while end < min(stored.rows, start + _STEP_ROWS) and sum(map(len, found)) < wanted_rows:
        if most_pass:
            span, packed = stored.packed_at(end)
            fields = [name for name in columns if name in span.columns] or ["time"]
            blocks.append((end - span.first, fields, b64encode(packed).decode()))
            block = pl.DataFrame({"n": np.arange(end, span.end)})
        else:
            block = next(
                stored.read([name for name in wanted if name not in VERDICT_COLUMNS] or ["time"], end)
            )
        end += len(block)
        clicks = with_verdicts(stored, block) if wanted.keys() & VERDICT_COLUMNS else block
        found.append(passing(clicks, only).select(*sent, row="n"))
    require_open(view, day)
    packed = b64encode(pack(concat(found))) if any(map(len, found)) else b""
    next_ = end if end < stored.rows else None
    return {"clicks": packed.decode(), "blocks": blocks, "start": start, "next": next_}


def _unpack_part(part: Answer, shard: int, columns: list[str]) -> pl.DataFrame:
    clicks = unpack(b64decode(part["clicks"]))
    if part["blocks"]:
        rest = concat([unpack(b64decode(packed), fields)[skip:] for skip, fields, packed in part["blocks"]])
        clicks = clicks.hstack(rest if len(rest) == len(clicks) else rest[clicks["row"] - part["start"]])
    lacking = {name: pl.lit(None, pl.String) for name in columns if name not in clicks}
    return clicks.with_columns(**lacking, block=pl.lit(shard, pl.Int64))
