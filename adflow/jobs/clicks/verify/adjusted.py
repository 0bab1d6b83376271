"""Checks the kept clicks against the days' sums, and makes every adjustment again from those two.

It shares only the stored formats with `adjustments.py`. An adjustment's amount is found here as a day's whole
net after it, less that before it.
"""

from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from adflow.admin.findings import Check, Difference
from adflow.admin.replica import ChangelogReplica
from adflow.engine.frames import unpack
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.adjustments import ADJUSTMENT_LINES, ADJUSTMENT_PARTS, ADJUSTMENTS
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import AD_DAYS, DAY_TOTALS, KEPT_BLOCKS, KEPT_SPANS
from adflow.lazy import pl
from adflow.runtime.kafka.topics import topic_name

ADJUSTED_TABLES = (ADJUSTMENTS, ADJUSTMENT_PARTS, ADJUSTMENT_LINES, KEPT_SPANS, AD_DAYS, DAY_TOTALS)

# Figures by the parts of a key, of which the last says what is counted.
Sums = Counter[tuple[Any, ...]]
_COUNTED = ("clicks", "with_cost", "cost")


async def compare_adjustments(replica: ChangelogReplica, check: Check) -> None:
    adjustments = [row for _, row in replica.rows(ADJUSTMENTS)]
    await _compare_kept_clicks(replica, adjustments, check)
    advertisers: defaultdict[int, Sums] = defaultdict(Counter)
    for day in sorted({day for adjustment in adjustments for day in adjustment["days"]}):
        _compare_day(replica, day, [each for each in adjustments if day in each["days"]], advertisers, check)
    for adjustment in adjustments:
        number = adjustment["number"]
        listed = _added_up(_frame(replica, adjustment, "advertisers", ""), ["advertiser"], ["micros"])
        listed["all", "amount"] = _micros(adjustment["amount"])
        advertisers[number]["all", "amount"] = advertisers[number].total()
        _compare(check, ADJUSTMENTS.name, {"number": number}, ["advertiser"], advertisers[number], listed)


async def _compare_kept_clicks(replica: ChangelogReplica, adjustments: list[Any], check: Check) -> None:
    """The kept clicks must add up to their day's sums, and each credit's clicks to that credit's."""
    days = _days_with_clicks(replica)
    unread = {key for key, _ in replica.rows(KEPT_SPANS) if split_key(key)[0] in days}
    credits = {day: _credited_rows(replica, adjustments, day) for day in days}
    of_days: defaultdict[str, Sums] = defaultdict(Counter)
    of_credits: defaultdict[tuple[int, str], Sums] = defaultdict(Counter)
    async for record in replica.app.read_topic(topic_name(replica.app.settings, "archive")):
        key = record.key[1:].decode()
        # `forget` writes a block again, but changes none of these columns.
        if record.key[:1] == KEPT_BLOCKS.code.encode() and record.value and key in unread:
            unread.remove(key)
            (day, block), clicks = split_key(key), _read_block(record.value)
            of_days[day].update(_tally(clicks, ["ad", "reason"]))
            for number, rows in credits[day].items():
                chosen = clicks.join(rows.filter(block=int(block)), on="row").filter(reason="")
                of_credits[number, day].update(_tally(chosen, ["ad", "publisher"]))
    await replica.catch_up()
    for day in sorted(days & replica.kept_days("clicks")):
        _compare(
            check, KEPT_BLOCKS.name, {"day": day}, ["ad", "reason"], _closing(replica, day)[0], of_days[day]
        )
        for number in credits[day]:
            stored = _added_up(
                _frame(replica, adjustments[number - 1], "credited", day), ["ad", "publisher"], _COUNTED
            )
            where = {"number": number, "day": day}
            _compare(
                check, ADJUSTMENT_PARTS.name, where, ["ad", "publisher"], of_credits[number, day], stored
            )


def _days_with_clicks(replica: ChangelogReplica) -> set[str]:
    """The final days of which every click was kept."""
    kept: Counter[str] = Counter()
    for key, span in replica.rows(KEPT_SPANS):
        kept[split_key(key)[0]] += span["rows"]
    return {day for day, row in replica.rows(DAY_TOTALS) if row["final"] and row["gross"] == kept[day] > 0}


def _credited_rows(replica: ChangelogReplica, adjustments: list[Any], day: str) -> dict[int, pl.DataFrame]:
    frames = {
        each["number"]: _frame(replica, each, "clicks", day) for each in adjustments if day in each["days"]
    }
    return {number: frame for number, frame in frames.items() if len(frame)}


def _read_block(packed: bytes) -> pl.DataFrame:
    clicks = unpack(packed).with_row_index("row").cast({"row": pl.Int64})
    lacking = [pl.lit(None, pl.String).alias(name) for name in ("publisher", "cost") if name not in clicks]
    return clicks.with_columns(lacking).with_columns(pl.col("publisher").fill_null(UNKNOWN))


def _tally(clicks: pl.DataFrame, by: list[str]) -> Sums:
    cost = (pl.col("cost").cast(pl.Decimal(38, 6)) * 1_000_000).cast(pl.Int128)
    return _added_up(
        clicks.group_by(by).agg(clicks=pl.len(), with_cost=cost.count(), cost=cost.sum()), by, _COUNTED
    )


def _compare_day(
    replica: ChangelogReplica, day: str, adjustments: list[Any], advertisers: Mapping[int, Sums], check: Check
) -> None:
    """Go through the day's adjustments in order, and add what each changed to `advertisers`."""
    sums, closing_terms = _closing(replica, day)
    # By the credit or reprice that began a chain of undos: the adjustment whose frames now hold.
    holding: dict[int, Any] = {}
    before = _nets(sums, closing_terms, Counter())
    for adjustment in adjustments:
        where = {"number": adjustment["number"], "day": day}
        holding[adjustment["origin"]] = None if holding.get(adjustment["origin"]) else adjustment
        terms, credited, rows = dict(closing_terms), Sums(), []
        for each in filter(None, holding.values()):
            credited.update(_added_up(_frame(replica, each, "credited", day), ["ad"], _COUNTED))
            rows.append(_frame(replica, each, "clicks", day))
            for row in _frame(replica, each, "terms", day).iter_rows(named=True):
                terms[row["ad"]] = row["advertiser"], row["campaign"], row["name"], row["cpc"]
        if len(every := pl.concat(rows or [pl.DataFrame()], how="diagonal")) and every.is_duplicated().any():
            twice = {"credited twice": len(every) - every.n_unique()}
            check.add(Difference(ADJUSTMENT_PARTS.name, where, {"credited twice": 0}, twice))
        after = _nets(sums, terms, credited)
        change = Sums({key: after[key] - before[key] for key in after.keys() | before.keys()})
        before = after
        line = ["ad", "advertiser", "campaign", "name"]
        for name in ("ads", "publishers"):
            stored = _added_up(_frame(replica, adjustment, name, day), line, ["micros"])
            _compare(check, ADJUSTMENT_PARTS.name, where | {"frame": name}, line, change, stored)
        # The lines for MySQL may follow a moment later.
        parts = replica.rows(ADJUSTMENT_LINES, f"{adjustment['number']:08}", day)
        if written := [each for _, part in parts for each in part["lines"]]:
            stored = Counter({(*cells, "micros"): int(micros) for *cells, _, micros in written})
            _compare(check, ADJUSTMENT_LINES.name, where, line, change, stored)
        for (_, advertiser, *_), micros in change.items():
            advertisers[adjustment["number"]][advertiser, "micros"] += micros


def _closing(replica: ChangelogReplica, day: str) -> tuple[Sums, dict[str, Any]]:
    """The day's sums by ad and reason, and each ad's terms, as the day closed."""
    sums, terms = Sums(), {}
    for key, (reasons, of_ad) in replica.rows(AD_DAYS, day):
        terms[ad := split_key(key)[1]] = of_ad or (None, None, None, None)
        for reason, figures in reasons.items():
            sums.update(
                {(ad, reason, name): int(figure) for name, figure in zip(_COUNTED, figures, strict=True)}
            )
    return sums, terms


def _nets(sums: Sums, terms: Mapping[str, Any], credited: Sums) -> Sums:
    nets = Sums()
    for ad, (advertiser, campaign, name, cpc) in terms.items():
        clicks, with_cost, cost = (sums[ad, "", counted] - credited[ad, counted] for counted in _COUNTED)
        nets[ad, advertiser or UNKNOWN, campaign, name, "micros"] = cost + (clicks - with_cost) * _micros(
            cpc or "0"
        )
    return nets


def _micros(amount: str) -> int:
    numerator, denominator = Decimal(amount).as_integer_ratio()
    return numerator * 1_000_000 // denominator


def _frame(replica: ChangelogReplica, adjustment: Any, name: str, day: str) -> pl.DataFrame:
    parts = replica.rows(ADJUSTMENT_PARTS, f"{adjustment['number']:08}", adjustment["attempt"], name, day)
    text = "".join(part for _, part in parts)
    return unpack(b64decode(text)) if text else pl.DataFrame()


def _added_up(frame: pl.DataFrame, by: Iterable[str], counted: Iterable[str]) -> Sums:
    sums = Sums()
    for name in counted if len(frame) else ():
        for *key, figure in frame.select(*by, name).iter_rows():
            sums[*key, name] += int(figure)
    return sums


def _compare(
    check: Check, table: str, where: dict[str, Any], by: list[str], expected: Sums, found: Sums
) -> None:
    for key in sorted(expected.keys() | found.keys(), key=repr):
        check.compared = (check.compared or 0) + 1
        if expected[key] != found[key]:
            row = where | dict(zip(by, key, strict=False))
            check.add(Difference(table, row, {key[-1]: str(expected[key])}, {key[-1]: str(found[key])}))
