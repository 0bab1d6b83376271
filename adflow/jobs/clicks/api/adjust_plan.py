"""Works out what a credit, a reprice or an undo would change. Nothing here writes.

A day's net is the price, under the newest terms, of its valid clicks less the credited ones. A credit changes
which are credited, a reprice changes the terms, and an undo does either. So every amount is a net after less
a net before. Only a credit reads single clicks: the rest need just the sums, which are kept for good.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from hashlib import sha256
from typing import Any

from adflow.engine.days.dates import name_days
from adflow.engine.frames import concat, sum_by
from adflow.engine.queries.cluster import off_loop
from adflow.engine.queries.parameters import Answer
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.jobs.clicks.adjustments import (
    LINE,
    Adjustment,
    Corrections,
    FrameName,
    as_stored,
    cut_into_parts,
    empty_frame,
)
from adflow.jobs.clicks.ads import NO_TERMS, Ads
from adflow.jobs.clicks.api.ads import read_sums, read_terms
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.filters import ClickFilter
from adflow.jobs.clicks.api.scan import scan, without_clicks
from adflow.jobs.clicks.api.shared import local_query
from adflow.jobs.clicks.api.trial import marked_clicks
from adflow.jobs.clicks.bills import read_publishers
from adflow.jobs.clicks.click import UNKNOWN, in_micros, to_micros
from adflow.jobs.clicks.history import identity
from adflow.jobs.clicks.rules.model import Rule
from adflow.lazy import np, pl

# What a credit needs of a click.
_CREDITED = ("block", "row", "ad", "publisher", "cost")
_SUMMED_CLICKS = 200_000
# One call to a shard reads the publishers of this many ads.
_STEP_ADS = 500


class Plan:
    """An adjustment on top of some `Corrections`. Call one of `credit`, `reprice` and `undo`, then `finish`.

    Terms are frames of `ad`, `advertiser`, `campaign`, `name`, and `cpc` in millionths.
    """

    def __init__(self, corrections: Corrections) -> None:
        self.corrections = corrections
        self.cluster = corrections.cluster
        # The days that it changes, and its frames as they are stored.
        self.days: list[str] = []
        self.parts: list[tuple[str, str]] = []
        self.clicks = 0
        self.advertisers = empty_frame("advertisers")
        # The ads that it leaves with no price or no advertiser, though they had one.
        self.losing_ads: set[str] = set()
        self._digest = sha256()

    async def credit(self, names: Sequence[str], only: ClickFilter, rules: Sequence[Rule] | None) -> None:
        """Credit these days' valid clicks that pass the filter. With `rules`, one must also mark them."""
        only = only | ClickFilter(valid=True)
        for day in await self._days_with_clicks(names):
            if rules is None:
                clicks = scan(self.cluster, [day], only, _CREDITED, corrections=self.corrections)
            else:
                clicks = marked_clicks(self.cluster, day, rules, only, _CREDITED, self.corrections)
            await self._credit(day["day"], clicks)

    async def reprice(
        self, names: Sequence[str], ads: Ads, only_ads: Sequence[str], advertisers: Sequence[str]
    ) -> None:
        """`advertisers` may be those that the ads have, or those that they get."""
        for day in names:
            closing = await self._closing_terms(day, only_ads)
            old = _with_terms(closing, await self.corrections.terms(day))
            terms = await off_loop(_changed_terms, day, ads, closing, old, advertisers)
            if len(terms):
                await self._change_terms(day, old, _with_terms(old, terms), terms)

    async def undo(self, undone: Adjustment) -> None:
        """Switch a chain off or on again. `undone` is its last adjustment."""
        numbered = {each["number"]: each for each in self.corrections.adjustments}
        origin = numbered[undone["origin"]]
        if origin["kind"] == "reprice":
            await self._switch_reprice(origin, is_on=undone in self.corrections.in_force)
        elif undone["undoes"] is None or undone in self.corrections.in_force:
            await self._bill_again(undone)
        else:
            await self._credit_again(numbered[undone["undoes"]])

    def finish(self) -> str:
        """Gives a digest, which is equal for plans that change the same clicks by the same amounts."""
        self._store("advertisers", "", self.advertisers)
        return self._digest.hexdigest()[:32]

    async def _switch_reprice(self, reprice: Adjustment, *, is_on: bool) -> None:
        corrections, own = self.corrections, [] if is_on else [reprice]
        others = [each for each in corrections.in_force if each["origin"] != reprice["number"]]
        after = sorted([*others, *own], key=lambda each: each["origin"])
        for day in reprice["days"]:
            closing = await self._closing_terms(day)
            old = _with_terms(closing, await corrections.terms(day))
            new = _with_terms(closing, await corrections.frames(after, "terms", day))
            await self._change_terms(day, old, new, await corrections.frames(own, "terms", day))

    async def _bill_again(self, credit: Adjustment) -> None:
        for day in credit["days"]:
            sums = await self.corrections.frames([credit], "credited", day)
            changes = await off_loop(_priced, sums, await self._newest_terms(day), 1)
            await off_loop(self._add, day, changes, int(sums["clicks"].sum()), {})

    async def _credit_again(self, credit: Adjustment) -> None:
        """Another credit may have taken some of its clicks since, so its stored sums will not do."""
        for day in await self._days_with_clicks(credit["days"]):
            wanted = await off_loop(
                _identities, await self.corrections.frames([credit], "clicks", day["day"])
            )
            frames = scan(self.cluster, [day], ClickFilter(), _CREDITED, corrections=self.corrections)
            await self._credit(day["day"], (each.filter(_is_among(each, wanted)) async for each in frames))

    async def _days_with_clicks(self, names: Sequence[str]) -> list[Answer]:
        """Their rows of `days`. Raises UserError unless each still has its single clicks."""
        covered = await days(self.cluster, day=tuple(names))
        if gone := covered["expired"] + await without_clicks(self.cluster, covered["days"]):
            raise UserError(
                f"a credit needs the single clicks, and those of {name_days(sorted(gone))} are past "
                "ADFLOW_HISTORY_DAYS or were never kept; leave those days out"
            )
        return list(covered["days"])

    async def _credit(self, day: str, frames: AsyncIterator[pl.DataFrame]) -> None:
        """Credit those of the clicks that are not credited already."""
        credited = await off_loop(_identities, await self.corrections.credited(day))
        rows, sums = [empty_frame("clicks")], [empty_frame("credited")]

        def take(clicks: pl.DataFrame) -> None:
            clicks = clicks.filter(~_is_among(clicks, credited))
            rows.append(clicks.select("block", "row").cast(pl.Int64))
            sums.append(_sums_of(clicks))

        async for clicks in _gathered(frames):
            await off_loop(take, clicks)
        if count := sum(map(len, rows)):
            total = await off_loop(sum_by, pl.concat(sums), ("ad", "publisher"))
            changes = await off_loop(_priced, total, await self._newest_terms(day), -1)
            await off_loop(self._add, day, changes, count, {"clicks": pl.concat(rows), "credited": total})

    async def _change_terms(
        self, day: str, old: pl.DataFrame, new: pl.DataFrame, stored: pl.DataFrame
    ) -> None:
        """`old` and `new` are the terms of the same ads, and `stored` is the adjustment's frame `terms`."""
        both = old.join(new, on="ad", suffix="_new")
        differs = {name: pl.col(name).ne_missing(pl.col(f"{name}_new")) for name in (*LINE[1:], "cpc")}
        both = both.filter(pl.any_horizontal(differs.values()))
        loses_price = differs["cpc"] & pl.col("cpc_new").is_null()
        loses_advertiser = differs["advertiser"] & (pl.col("advertiser_new") == UNKNOWN)
        self.losing_ads.update(both.filter(loses_price | loses_advertiser)["ad"])
        flags = both.select(
            "ad", leaves=differs["advertiser"], moves=pl.any_horizontal(differs[name] for name in LINE[1:])
        )
        valid = [empty_frame("credited")]
        for ads in both["ad"].to_frame().iter_slices(_STEP_ADS):
            for rows in await self.cluster.gather(valid_sums_part, day, ads["ad"].sort().to_list()):
                valid.append(pl.DataFrame(rows, valid[0].columns, orient="row").cast(valid[0].schema))
        credited = await self.corrections.frames(self.corrections.in_force, "credited", day)
        changes, clicks = await off_loop(_repriced, pl.concat(valid), credited, flags, old, new)
        await off_loop(self._add, day, changes, clicks, {"terms": stored})

    async def _closing_terms(self, day: str, ads: Sequence[str] = ()) -> pl.DataFrame:
        return (await read_terms(self.cluster, [day], ads)).drop("day")

    async def _newest_terms(self, day: str) -> pl.DataFrame:
        return _with_terms(await self._closing_terms(day), await self.corrections.terms(day))

    def _add(self, day: str, changes: pl.DataFrame, clicks: int, held: dict[FrameName, pl.DataFrame]) -> None:
        """Take in a day: its `changes` as the frame `publishers`, and the clicks or terms that it holds."""
        publishers = sum_by(changes, (*LINE, "publisher"))
        ads = sum_by(publishers.drop("publisher"), LINE)
        self._store("publishers", day, publishers)
        self._store("ads", day, ads)
        for name, frame in held.items():
            self._store(name, day, frame)
        self.advertisers = sum_by(
            pl.concat([self.advertisers, ads.select(self.advertisers.columns)]), ["advertiser"]
        )
        self.days.append(day)
        self.clicks += clicks

    def _store(self, name: FrameName, day: str, frame: pl.DataFrame) -> None:
        if len(frame):
            stored = as_stored(name, frame)
            self._digest.update(f"{name} {day}\n{stored.write_csv()}".encode())
            self.parts += cut_into_parts(name, day, stored)


# Clicks.


async def _gathered(frames: AsyncIterator[pl.DataFrame]) -> AsyncIterator[pl.DataFrame]:
    """The same clicks in larger frames, since each call of Polars has a fixed cost."""
    waiting: list[pl.DataFrame] = []
    async for frame in frames:
        waiting.append(frame)
        if sum(map(len, waiting)) >= _SUMMED_CLICKS:
            yield concat(waiting)
            waiting = []
    if waiting:
        yield concat(waiting)


def _identities(clicks: pl.DataFrame) -> np.ndarray:
    """A number for each click, sorted. Unlike a join, a search in these does not read them all."""
    return np.sort(clicks.select(identity()).to_series().to_numpy())


def _is_among(clicks: pl.DataFrame, identities: np.ndarray) -> np.ndarray:
    numbers = clicks.select(identity()).to_series().to_numpy()
    return identities.searchsorted(numbers, "left") < identities.searchsorted(numbers, "right")


# Sums and terms.


@local_query
def valid_sums_part(view: View, day: str, ads: list[str]) -> list[tuple[Any, ...]]:
    """The valid clicks of those of the ads that lie here, as rows of the frame `credited`."""
    rows = []
    for key, (reasons, _) in read_sums(view, [day], ads, ""):
        try:
            publishers = read_publishers(view, key, reasons)
        except UserError:
            # Release 2 did not sum costs by publisher. The advertisers' amounts are exact all the same.
            publishers = {UNKNOWN: reasons}
        rows += [(split_key(key)[1], name, *sums[""]) for name, sums in publishers.items() if "" in sums]
    return rows


def _sums_of(clicks: pl.DataFrame) -> pl.DataFrame:
    """As the frame `credited`."""
    cost = in_micros(pl.col("cost")).cast(pl.Int128)
    return clicks.group_by("ad", pl.col("publisher").fill_null(UNKNOWN)).agg(
        clicks=pl.len().cast(pl.Int64), with_cost=pl.col("cost").count().cast(pl.Int64), cost=cost.sum()
    )


def _priced(sums: pl.DataFrame, terms: pl.DataFrame, sign: int) -> pl.DataFrame:
    """What each row of a frame `credited` comes to under the terms, in order, as the frame `publishers`."""
    at_cpc = (pl.col("clicks") - pl.col("with_cost")).cast(pl.Int128) * pl.col("cpc").fill_null(0)
    rows = sums.join(terms, on="ad", how="left", maintain_order="left")
    return rows.select(*LINE, "publisher", "clicks", micros=(pl.col("cost") + at_cpc) * sign)


def _repriced(
    valid: pl.DataFrame, credited: pl.DataFrame, flags: pl.DataFrame, old: pl.DataFrame, new: pl.DataFrame
) -> tuple[pl.DataFrame, int]:
    """The changes as the frame `publishers`, and how many clicks get another price or line.

    `flags` says of each changed ad whether it `moves` to another line, and if it `leaves` its advertiser.
    """
    less = credited.with_columns(pl.col("clicks", "with_cost", "cost") * -1)
    billed = sum_by(pl.concat([valid, less]), ("ad", "publisher")).join(flags, on="ad")
    # A click with a cost of its own keeps that price.
    billed = billed.with_columns(changed=pl.col("clicks") - pl.col("with_cost") * ~pl.col("moves"))
    billed = billed.filter(pl.col("changed") != 0)
    # An advertiser counts each click once, and so do both when it goes from one to another.
    taken = _priced(billed, old, -1).with_columns(clicks=billed["changed"] * billed["leaves"])
    given = _priced(billed, new, 1).with_columns(clicks=billed["changed"])
    return pl.concat([taken, given]), int(billed["changed"].sum())


def _with_terms(terms: pl.DataFrame, newer: pl.DataFrame) -> pl.DataFrame:
    """`newer` is as the frame `terms`. Of several rows for an ad, the last holds."""
    newer = newer.unique("ad", keep="last").with_columns(in_micros(pl.col("cpc")))
    return terms.update(newer, on="ad", include_nulls=True)


def _changed_terms(
    day: str, ads: Ads, closing: pl.DataFrame, old: pl.DataFrame, advertisers: Sequence[str]
) -> pl.DataFrame:
    """As the frame `terms`: each ad whose advertiser, campaign or price in the file differs from `old`."""
    closed_with = {row["ad"]: row for row in closing.iter_rows(named=True)}
    changed = []
    for now in old.iter_rows(named=True):
        advertiser, campaign, name, cpc = ads.terms_of(now["ad"], day) or NO_TERMS
        owner = advertiser or UNKNOWN, campaign
        if advertisers and now["advertiser"] not in advertisers and owner[0] not in advertisers:
            continue
        if (*owner, cpc and to_micros(cpc)) == (now["advertiser"], now["campaign"], now["cpc"]):
            continue
        # A line of the bill that the ad already has keeps its name, so that the change shows on that line.
        for line in (now, closed_with[now["ad"]]):
            if owner == (line["advertiser"], line["campaign"]):
                name = line["name"]
        changed.append((now["ad"], *owner, name, cpc))
    return pl.DataFrame(changed, empty_frame("terms").schema, orient="row")
