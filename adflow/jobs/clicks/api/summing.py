"""How `counts` gets its figures.

Each day gives frames, from its stored sums if they suffice and else from a scan, and one step sums them all.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.groups import KEY, Groups
from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.ads import Ads
from adflow.jobs.clicks.api.ads import ads_in_force
from adflow.jobs.clicks.api.events import Converted, read_converted, read_impressions
from adflow.jobs.clicks.api.filters import ClickFilter, passing
from adflow.jobs.clicks.api.scan import Day, fields_of, not_kept, scan_day, stored_columns
from adflow.jobs.clicks.api.sums import Source, Stored, read_stored, scan_sums
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.history import DayHistory, history_of
from adflow.jobs.clicks.rules.conditions import not_one_of
from adflow.jobs.clicks.wording import CLICKS, COUNTED_BY, EVENTS, MONEY, SHARES
from adflow.lazy import pl

_OF_IMPRESSIONS = {"day", "hour", "advertiser", "campaign", "ad", "publisher"}


# Up to so many kept clicks are read sooner than their day's sums by ad and something else.
_FEW_CLICKS = 2_000_000
# The normal deviate of a two-sided interval of 95%.
_Z = 1.959964


@dataclass
class Plan:
    """Where one day's figures come from: its sums, or else its clicks. A day of impressions has neither."""

    day: str
    is_final: bool
    source: Source | None = None
    history: DayHistory | None = None
    # The figures that it cannot give.
    unknown: set[str] = field(default_factory=set)


@dataclass
class Question:
    cluster: Cluster
    columns: list[str]
    only: ClickFilter
    is_brief: bool
    # The rows of `days`, and whether all the days asked for are final.
    days: list[Answer]
    is_final: bool
    plans: list[Plan] = field(default_factory=list)
    converted: Converted | None = None
    # Whether it asks about publishers, and the impressions of its days have none.
    lacks_publishers: bool = False
    # The ads that it last needed, by their version. None stands for the newest.
    ads: dict[int | None, Ads] = field(default_factory=dict)
    # What some days cannot give, and why.
    notes: list[str] = field(default_factory=list)

    @property
    def figures(self) -> list[str]:
        shares = SHARES if "publisher" in self.columns else ()
        return [*CLICKS, *shares, *(() if self.is_brief else MONEY + EVENTS)]

    @property
    def has_conversions(self) -> bool:
        return bool(self.cluster.settings.conversion_topic) and not self.is_brief

    @property
    def has_impressions(self) -> bool:
        named = {*self.columns, *(name for name, values in self.only.items() if values)}
        return named <= _OF_IMPRESSIONS and not (self.is_brief or self.lacks_publishers)

    @property
    def states(self) -> list[tuple[str, str]]:
        """While these stay the same, so do the identities of the clicks that it scans."""
        return [(plan.day, plan.history.state) for plan in self.plans if plan.history]

    def spans(self, after: str = "") -> Iterator[list[Plan]]:
        """The days that are summed together. By day, a page reads only the days that it reaches."""
        if "day" in self.columns:
            yield from ([plan] for plan in self.plans if plan.day >= after[: len(plan.day)])
        elif self.plans:
            yield self.plans


async def plan_days(question: Question, expired: list[str], earlier: list[Plan]) -> Answer:
    """Plan each day, and give the keys of the answer that say what some days cannot give.

    A final day keeps its plan from the page before.
    """
    question.plans = [plan for plan in earlier if plan.is_final and (plan.source or plan.history)]
    cluster, planned = question.cluster, {plan.day for plan in question.plans}
    rows = {row["day"]: row for row in question.days if row["day"] not in planned}
    expired = [day for day in expired if day not in planned]
    if own := [name for name in question.columns if name.startswith("x_")]:
        fields = [name for name in await fields_of(cluster, question.days) if name.startswith("x_")]
        if rows and (unknown := [name for name in own if name not in fields]):
            raise UserError(f"by: {not_one_of(unknown[0], 'a field of these days', [*COUNTED_BY, *fields])}")
    left_out = []
    for day, stored in (await read_stored(cluster, list(rows), expired)).items():
        if plan := await _plan_day(question, day, stored, rows.get(day)):
            question.plans.append(plan)
        else:
            left_out.append(day)
    gone = [day for day in left_out if day not in expired]
    if gone and not question.plans:
        raise UserError(f"by: this question needs the single clicks, but {not_kept(gone)}")
    if gone:
        question.notes.append(f"Left out, since this question needs the single clicks: {not_kept(gone)}.")
    for figure in ("amount", "conversions") if question.has_conversions else ("amount",):
        lacking = name_days([plan.day for plan in question.plans if figure in plan.unknown])
        if lacking and not question.is_brief:
            question.notes.append(f"No {figure} can be given for {lacking}, whose clicks are not kept.")
    limits = {"expired": [day for day in left_out if day in expired], "detail_gone": gone}
    if "hour" in question.columns:
        limits["valid_only"] = [plan.day for plan in question.plans if "gross" in plan.unknown]
    return limits


async def _plan_day(question: Question, day: str, stored: Stored, row: Answer | None) -> Plan | None:
    """None if the day cannot answer at all. An expired day has no row."""
    sources = list(stored.sources(question.columns, question.only))
    priced = [source for source in sources if question.is_brief or stored.gives_money(source)]
    source, is_final = next(chain(priced, sources), None), not row or row["final"]
    suffices = bool(priced) and not question.has_conversions
    is_slower = row and source and len(source.columns) > 1 and not question.only.get("ad")
    if row and (not suffices or (is_slower and is_final and row["gross"] <= _FEW_CLICKS)):
        # While a day's clicks are being moved, its sums can still be read.
        with suppress(*[UnavailableError] if suffices else []):
            history = (await history_of(question.cluster, [day]))[day]
            if history.state != "not kept":
                return Plan(day, is_final, history=history)
    if source is None:
        return None
    unknown = {"conversions", *(() if priced else MONEY)}
    if stored.lacks_hours and "hour" in question.columns:
        unknown |= {"gross", "invalid", "waived"}
    return Plan(day, is_final, source, unknown=unknown)


@dataclass
class Sums:
    """The groups of a span of days, as they are being read."""

    groups: Groups
    first_day: str
    is_final: bool
    unknown: set[str]
    # Those that were taken for a page, and did not fit.
    unused: pl.DataFrame | None = None


async def sum_days(question: Question, span: list[Plan], after: str = "") -> Sums:
    """The groups whose keys lie beyond `after`."""
    groups, unknown = Groups(), {name for plan in span for name in plan.unknown}
    unknown |= set() if question.has_conversions else {"conversions"}
    unknown |= set(MONEY) if question.is_brief else set()
    impressions = await _impressions(question, span) if question.has_impressions else None
    unknown |= {"impressions"} if impressions is None else set()
    parts = [
        pl.col(name).cast(pl.String).fill_null(UNKNOWN if name == "publisher" else "")
        for name in question.columns
    ]
    key = pl.concat_str(parts, separator="\t").alias(KEY)

    def add(rows: pl.DataFrame) -> None:
        rows = rows.select(key, *_addends(rows, unknown))
        groups.add(rows.filter(pl.col(KEY) > after) if after else rows)

    for rows in impressions or ():
        await off_loop(add, rows)
    for plan in span:
        async for rows in _frames(question, plan, unknown):
            await off_loop(add, rows)
    return Sums(
        groups, span[0].day, span[0].is_final if "day" in question.columns else question.is_final, unknown
    )


def _addends(rows: pl.DataFrame, unknown: set[str]) -> Iterator[pl.Expr]:
    """What rows add to their groups. They are clicks, sums of clicks, or sums of impressions."""

    def column(name: str, default: Any) -> pl.Expr:
        return pl.col(name) if name in rows else pl.lit(default, None if default == "" else pl.Int64)

    clicks, is_valid = column("clicks", 1), column("reason", "") == ""
    billed = column("billed", 0).fill_null(0).cast(pl.Int128)
    yield (clicks * is_valid).alias("valid")
    addends = {
        "invalid": clicks * ~is_valid,
        "amount": billed * is_valid,
        "waived": billed * ~is_valid,
        "impressions": column("impressions", 0),
        "conversions": (column("converted_ms", None).is_not_null() & is_valid).cast(pl.Int64),
    }
    yield from (addend.alias(name) for name, addend in addends.items() if name not in unknown)


async def _frames(question: Question, plan: Plan, unknown: set[str]) -> AsyncIterator[pl.DataFrame]:
    cluster, only = question.cluster, question.only
    has_conversions = "conversions" not in unknown
    columns = [*question.columns, "reason", *(() if "amount" in unknown else ["billed"])]
    columns = list(dict.fromkeys([*columns, *(Converted.COLUMNS if has_conversions else ())]))
    day = Day(cluster, plan.day)
    if plan.source:
        async for sums in scan_sums(cluster, day, plan.source, only, columns):
            yield sums
    elif plan.history:
        if has_conversions and question.converted is None:
            question.converted = await read_converted(cluster, question.days)
        async for clicks in scan_day(cluster, day, plan.history, only, columns):
            converted = question.converted if has_conversions else None
            yield await off_loop(converted.lay_over, clicks) if converted else clicks


async def _impressions(question: Question, span: list[Plan]) -> list[pl.DataFrame] | None:
    """None unless they are known for every day."""
    cluster, only = question.cluster, question.only
    named = [*question.columns, *(name for name in ("advertiser", "campaign") if only.get(name))]
    by = ["hour" if name == "time" else name for name in stored_columns(named)]
    found = await read_impressions(
        cluster, [plan.day for plan in span], by, only.get("ad", ()), only.get("publisher", ())
    )
    if found is None:
        return None
    if lacking := [plan.day for plan in span if plan.day not in found.days]:
        question.notes.append(f"No impressions can be given, since none are known for {name_days(lacking)}.")
        return None
    frames = []
    for (name,), sums in found.sums.partition_by("day", as_dict=True).items():
        if {"advertiser", "campaign"} & set(named):
            sums = await _with_terms(question, name, found.ads_versions[name], sums)
            sums = passing(
                sums, ClickFilter(advertiser=only.get("advertiser", ()), campaign=only.get("campaign", ()))
            )
        frames.append(sums.with_columns(clicks=pl.lit(0, pl.Int64)))
    return frames


async def _with_terms(question: Question, day: str, version: int | None, sums: pl.DataFrame) -> pl.DataFrame:
    """A day stores no terms for an ad that had no click, so its version of the ads gives those."""
    terms = (await Day(question.cluster, day).terms()).select("ad", "advertiser", "campaign")
    if unclicked := set(sums["ad"].unique()).difference(terms["ad"]):
        if version not in question.ads:
            # Days come in order, so only the last version is needed again.
            question.ads = {version: (await ads_in_force(question.cluster, version))[1]}
        ads = question.ads[version]
        rows = [(ad, *(ads.terms_of(ad, day) or [None, None])[:2]) for ad in unclicked]
        terms = pl.concat([terms, pl.DataFrame(rows, terms.schema, orient="row")])
    return sums.join(terms.with_columns(pl.col("advertiser").fill_null(UNKNOWN)), on="ad")


def take_groups(question: Question, sums: Sums, in_order: bool) -> pl.DataFrame | None:
    """Some more groups, each with its key, its columns and all its figures."""
    if sums.unused is not None:
        unused, sums.unused = sums.unused, None
        return unused
    if (rows := sums.groups.take(in_order=in_order)) is None:
        return None
    parts = rows[KEY].str.split_exact("\t", len(question.columns) - 1).struct.unnest()
    columns = [
        part.set(part == "", None).alias(name) for part, name in zip(parts, question.columns, strict=True)
    ]
    absent = {name: pl.lit(None, pl.Int128 if name in MONEY else pl.Int64) for name in sums.unknown}
    return with_ratios(rows.with_columns(*columns, **absent, final=sums.is_final))


def with_ratios(rows: pl.DataFrame) -> pl.DataFrame:
    def ratio(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
        return pl.when(whole > 0).then(part / whole)

    valid, gross = pl.col("valid"), pl.col("valid") + pl.col("invalid")
    share = ratio(pl.col("invalid"), gross)
    # The lower end of Wilson's score interval.
    spread = _Z * (gross * share * (1 - share) + _Z**2 / 4).sqrt()
    return rows.with_columns(
        gross=gross,
        invalid_share=share.round(6),
        invalid_bound=((gross * share + _Z**2 / 2 - spread) / (gross + _Z**2)).round(6).abs(),
        ctr=ratio(valid, pl.col("impressions")),
        cvr=ratio(pl.col("conversions"), valid),
    )
