"""How `counts` gets its figures.

Each day is planned first: its stored sums answer if they can, and else its clicks are scanned. Either way
it gives frames, and so do its impressions. `Summing` adds those up by the question's columns.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from adflow.engine.days.dates import name_days
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.groups import KEY, Groups
from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.ads import Ads
from adflow.jobs.clicks.api import events
from adflow.jobs.clicks.api.ads import ads_in_force
from adflow.jobs.clicks.api.days import read_range
from adflow.jobs.clicks.api.filters import ClickFilter, filtered_columns, passing
from adflow.jobs.clicks.api.scan import Day, fields_of, not_kept, scan_day
from adflow.jobs.clicks.api.sums import Source, Stored, key_parts, read_stored, scan_sums, sources_for
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.events import AD_IMPRESSIONS
from adflow.jobs.clicks.history import DayHistory, history_of
from adflow.jobs.clicks.rules.conditions import not_one_of
from adflow.jobs.clicks.wording import CLICKS, COUNTED_BY, EVENTS, MONEY, SHARES
from adflow.lazy import pl

_OF_IMPRESSIONS = {"day", "hour", "advertiser", "campaign", "ad", "publisher"}
# Up to so many kept clicks are quicker to scan than their day's sums by two or more columns are to read.
_FEW_CLICKS = 2_000_000
# The normal deviate of a two-sided interval of 95%.
_Z = 1.959964


class Question(NamedTuple):
    columns: list[str]
    only: ClickFilter
    is_brief: bool
    # The days that are named, and the first and the last of a range.
    period: tuple[tuple[str, ...], str | None, str | None]

    @property
    def named(self) -> set[str]:
        """The columns that it sums by or filters on."""
        return {*self.columns, *filtered_columns(self.only)}

    @property
    def figures(self) -> list[str]:
        shares = SHARES if "publisher" in self.columns else ()
        return [*CLICKS, *shares, *(() if self.is_brief else MONEY + EVENTS)]


@dataclass
class Plan:
    """Where one day's clicks are counted from: a source of sums, or else the clicks themselves.

    A day that has only impressions has neither.
    """

    day: str
    is_final: bool
    source: Source | None = None
    history: DayHistory | None = None
    # The figures that it does not give.
    unknown: set[str] = field(default_factory=set)
    # The version of the ads that it closed with, where it gives impressions. None stands for the newest.
    ads_version: int | None = None


async def plan_days(cluster: Cluster, question: Question) -> tuple[list[Plan], Answer]:
    """The plans in order, and the keys by which the answer tells of its days and of what they cannot give."""
    covered, whole = await read_range(cluster, *question.period)
    await _require_own_fields(cluster, question.columns, covered["days"])
    rows, unasked = {row["day"]: row for row in covered["days"]}, _unasked(cluster, question)
    plans, expired, gone, notes = list[Plan](), list[str](), list[str](), list[str]()
    by_day = await read_stored(cluster, list(rows), covered["expired"], "publisher" in question.named)
    for day, stored in by_day.items():
        if plan := await _plan_day(cluster, question, day, stored, rows.get(day)):
            plans.append(plan)
        else:
            (gone if day in rows else expired).append(day)
    if gone and not plans:
        raise UserError(f"by: this question needs the single clicks, but {not_kept(gone)}")
    if gone:
        notes.append(f"Left out, since this question needs the single clicks: {not_kept(gone)}.")
    for figure in ("amount", "conversions"):
        if figure not in unasked and (lacking := [plan.day for plan in plans if figure in plan.unknown]):
            notes.append(f"No {figure} can be given for {name_days(lacking)}, whose clicks are not kept.")
    about = covered | whole | {"expired": expired, "detail_gone": gone}
    if plans and not rows:
        # Only the sums of expired days answer, and those are final.
        named_days, _, last_day = question.period
        about["final"] = bool(named_days or last_day) and all(run["final"] for run in whole["empty_days"])
    if "hour" in question.columns:
        about["valid_only"] = [plan.day for plan in plans if "gross" in plan.unknown]
    if "impressions" not in unasked:
        plans += await _days_of_only_impressions(cluster, question, {*rows, *covered["expired"]})
        plans.sort(key=lambda plan: plan.day)
        notes += await _plan_impressions(cluster, question, plans)
    for plan in plans:
        plan.unknown |= unasked
    return plans, about | {"notes": notes}


async def _require_own_fields(cluster: Cluster, columns: list[str], days: list[Answer]) -> None:
    if days and (own := [name for name in columns if name.startswith("x_")]):
        fields = [name for name in await fields_of(cluster, days) if name.startswith("x_")]
        if unknown := [name for name in own if name not in fields]:
            raise UserError(f"by: {not_one_of(unknown[0], 'a field of these days', [*COUNTED_BY, *fields])}")


def _unasked(cluster: Cluster, question: Question) -> set[str]:
    """The figures that no day gives for this question."""
    unasked = {*MONEY, "conversions", "impressions"} if question.is_brief else set()
    if not cluster.settings.conversion_topic:
        unasked.add("conversions")
    if not question.named <= _OF_IMPRESSIONS:
        unasked.add("impressions")
    return unasked


async def _plan_day(
    cluster: Cluster, question: Question, day: str, stored: Stored, row: Answer | None
) -> Plan | None:
    """None if the day cannot answer at all. `row` is from `days.days`, and an expired day has none."""
    sources = list(filter(stored.has, sources_for(question.columns, question.only)))
    priced = [source for source in sources if question.is_brief or stored.gives_money(source)]
    source, is_final = next(iter(priced or sources), None), not row or row["final"]
    sums_suffice = bool(priced) and "conversions" in _unasked(cluster, question)
    has_many_sums = source and len(source.columns) > 1 and not question.only.get("ad")
    if row and (not sums_suffice or (has_many_sums and is_final and row["gross"] <= _FEW_CLICKS)):
        # While a day's clicks are being moved, its sums can still be read.
        with suppress(*[UnavailableError] if sums_suffice else []):
            history = (await history_of(cluster, [day]))[day]
            if history.state != "not kept":
                return Plan(day, is_final, history=history)
    if source is None:
        return None
    unknown = {"conversions", *(() if priced else MONEY)}
    if stored.lacks_hours and "hour" in question.columns:
        unknown |= {"gross", "invalid", "waived"}
    return Plan(day, is_final, source, unknown=unknown)


async def _days_of_only_impressions(
    cluster: Cluster, question: Question, with_clicks: set[str]
) -> list[Plan]:
    closed = await closed_through(cluster, "clicks")
    days = await events.days_with(cluster, AD_IMPRESSIONS, *question.period)
    return [Plan(day, day <= closed) for day in days if day not in with_clicks]


async def _plan_impressions(cluster: Cluster, question: Question, plans: list[Plan]) -> list[str]:
    """Mark the days that cannot give impressions. Gives the notes that say why."""
    days, notes = [plan.day for plan in plans], []
    measured = await events.measured_days(cluster, days)
    if "publisher" in question.named and await events.lack_publishers(cluster, days):
        notes.append("No impressions can be given, since none of them has a publisher.")
        measured = {}
    elif measured and (lacking := [day for day in days if day not in measured]):
        notes.append(f"No impressions can be given for {name_days(lacking)}, since none are known.")
    for plan in plans:
        plan.ads_version = measured.get(plan.day)
        if plan.day not in measured:
            plan.unknown.add("impressions")
    return notes


class Summing:
    """The rows that answer a question, a frame at a time, each with its key, its columns and its figures.

    By day, each day is summed only once it is reached. With `in_order` the rows come by their keys, and
    with `after` only those beyond that key.
    """

    def __init__(
        self,
        cluster: Cluster,
        question: Question,
        planned: tuple[list[Plan], Answer],
        *,
        in_order: bool,
        after: str | None = None,
    ) -> None:
        self.cluster, self.question = cluster, question
        self.plans, self.about = planned
        self._in_order, self._after = in_order, after
        # The days that are yet to be summed together.
        self._spans = [self.plans] if self.plans else []
        if "day" in question.columns:
            self._spans = [[plan] for plan in self.plans if plan.day >= (after or "")[: len(plan.day)]]
        # Of the span that is being taken: its sums, the figures that some day lacks, and whether it is final.
        self._groups, self._unknown, self._is_final = Groups(), set[str](), False
        self._converted: events.Converted | None = None
        # The ads that were needed last, by their version.
        self._ads: dict[int | None, Ads] = {}

    async def take(self) -> pl.DataFrame | None:
        """Some more rows, or None at the end."""
        while (rows := await off_loop(self._take_groups)) is None and self._spans:
            await self._sum(self._spans.pop(0))
        return rows

    async def _sum(self, span: Sequence[Plan]) -> None:
        self._groups, self._unknown = Groups(), {name for plan in span for name in plan.unknown}
        self._is_final = span[0].is_final if "day" in self.question.columns else self.about["final"]
        for plan in span:
            day = Day(self.cluster, plan.day)
            async for rows in self._clicks(plan, day):
                await off_loop(self._add, rows)
            if "impressions" not in self._unknown:
                await off_loop(self._add, await self._impressions(plan, day))

    async def _clicks(self, plan: Plan, day: Day) -> AsyncIterator[pl.DataFrame]:
        """The day's clicks, or its sums of clicks."""
        has_conversions = "conversions" not in self._unknown
        columns = [*self.question.columns, "reason", *(() if "amount" in self._unknown else ["billed"])]
        columns = list(dict.fromkeys([*columns, *(events.Converted.COLUMNS if has_conversions else ())]))
        only = self.question.only
        if plan.source:
            async for sums in scan_sums(self.cluster, day, plan.source, only, columns):
                yield sums
        elif plan.history:
            if has_conversions and self._converted is None:
                self._converted = await events.read_converted(self.cluster, self.about["days"])
            converted = self._converted if has_conversions else None
            async for clicks in scan_day(self.cluster, day, plan.history, only, columns):
                yield await off_loop(converted.lay_over, clicks) if converted else clicks

    async def _impressions(self, plan: Plan, day: Day) -> pl.DataFrame:
        named, only = self.question.named, self.question.only
        sums = await events.read_impressions(
            self.cluster, plan.day, key_parts(sorted(named)), only.get("ad", ()), only.get("publisher", ())
        )
        if len(sums) and named & {"advertiser", "campaign"}:
            sums = passing(sums.join(await self._terms(plan, day, sums["ad"]), on="ad"), only)
        return sums.with_columns(clicks=pl.lit(0, pl.Int64))

    async def _terms(self, plan: Plan, day: Day, ads: pl.Series) -> pl.DataFrame:
        """A day stores no terms for an ad that had no click, so its version of the ads gives those."""
        terms = (await day.terms()).select("ad", "advertiser", "campaign")
        if unclicked := set(ads.unique()).difference(terms["ad"]):
            version = plan.ads_version
            if version not in self._ads:
                # Days come in order, so only the last version is needed again.
                self._ads = {version: (await ads_in_force(self.cluster, version))[1]}
            rows = [
                (ad, *(self._ads[version].terms_of(ad, plan.day) or [None, None])[:2]) for ad in unclicked
            ]
            terms = pl.concat([terms, pl.DataFrame(rows, terms.schema, orient="row")])
        return terms.with_columns(pl.col("advertiser").fill_null(UNKNOWN))

    def _add(self, rows: pl.DataFrame) -> None:
        """A group's key is its columns joined by tabs, with "" for a null."""
        if rows.is_empty():
            return
        parts = [
            pl.col(name).cast(pl.String).fill_null(UNKNOWN if name == "publisher" else "")
            for name in self.question.columns
        ]
        rows = rows.select(pl.concat_str(parts, separator="\t").alias(KEY), *_addends(rows, self._unknown))
        self._groups.add(rows if self._after is None else rows.filter(pl.col(KEY) > self._after))

    def _take_groups(self) -> pl.DataFrame | None:
        if (rows := self._groups.take(in_order=self._in_order)) is None:
            return None
        names = self.question.columns
        parts = rows[KEY].str.split_exact("\t", len(names) - 1).struct.unnest()
        columns = [part.set(part == "", None).alias(name) for part, name in zip(parts, names, strict=True)]
        absent = {name: pl.lit(None, pl.Int128 if name in MONEY else pl.Int64) for name in self._unknown}
        return with_ratios(rows.with_columns(*columns, **absent, final=self._is_final))


def _addends(rows: pl.DataFrame, unknown: set[str]) -> Iterator[pl.Expr]:
    """What rows add to their groups' figures. They are clicks, sums of clicks, or sums of impressions."""

    def number(name: str, default: int | None) -> pl.Expr:
        return pl.col(name) if name in rows else pl.lit(default, pl.Int64)

    is_valid = pl.col("reason") == "" if "reason" in rows else pl.lit(True)
    clicks, billed = number("clicks", 1), number("billed", 0).fill_null(0).cast(pl.Int128)
    addends = {
        "valid": clicks * is_valid,
        "invalid": clicks * ~is_valid,
        "amount": billed * is_valid,
        "waived": billed * ~is_valid,
        "impressions": number("impressions", 0),
        "conversions": (number("converted_ms", None).is_not_null() & is_valid).cast(pl.Int64),
    }
    return (addend.alias(name) for name, addend in addends.items() if name not in unknown)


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
