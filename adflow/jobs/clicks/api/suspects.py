"""Reads the clicks for the findings of `suspects.py`, and puts each into words.

The clicks are read twice. The first scan gathers the evidence, which holds only hashes. The second gives the
suspects their names, clicks and money.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple
from zlib import crc32

from adflow.cli.render import printable
from adflow.engine.days.dates import start_of
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer
from adflow.errors import UserError
from adflow.jobs.clicks import suspects as findings
from adflow.jobs.clicks.api.days import days as days_with_clicks
from adflow.jobs.clicks.api.events import Converted, measured_days, read_converted, read_impressions
from adflow.jobs.clicks.api.scan import not_kept, scan, without_clicks
from adflow.jobs.clicks.api.shared import ROUTES, Days, FirstDay, LastDay, Month, day_range
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.suspects import HASHED, Evidence, hashed
from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.jobs.clicks.wording import figure_in_words
from adflow.lazy import pl
from adflow.web.route import ConcurrencyLimit, Shape

DEFAULT_DAYS = 30
_MOST_SUSPECTS = 1000
# A worker's memory grows with the valid clicks of the largest day, and less with those of all days.
_MOST_DAY_CLICKS, _MOST_CLICKS = 10_000_000, 100_000_000
SEARCHES = ConcurrencyLimit("searches for suspects", running=1, waiting=8, scans=True)


class Finding(NamedTuple):
    name: str
    find: Callable[[Evidence], pl.DataFrame]
    # The columns that pick a suspect's clicks. The first is the suspect itself.
    keys: tuple[str, ...]
    # What it needs beside those.
    needs: tuple[str, ...]
    measure: str
    unit: str
    sentence: str


FINDINGS = (
    Finding(
        "never_converts",
        findings.never_converts,
        ("publisher",),
        ("converted_ms",),
        "Conversion rate",
        "share",
        "{seen} of the clicks of publisher {publisher} converted, against {usual} for the same ads elsewhere",
    ),
    Finding(
        "converts_at_once",
        findings.converts_at_once,
        ("publisher",),
        ("converted_ms",),
        "Conversions within 10 seconds",
        "share",
        "{seen} of the conversions of publisher {publisher} came within 10 seconds, "
        "where up to {usual} is usual",
    ),
    Finding(
        "too_many_clicks",
        findings.too_many_clicks,
        ("publisher",),
        ("impressions",),
        "CTR",
        "share",
        "Publisher {publisher} has a CTR of {seen}, against {usual} for the same ads elsewhere",
    ),
    *(
        Finding(
            "one_source",
            find,
            ("publisher", field),
            (),
            f"Clicks from one {field}",
            "share",
            f"{{seen}} of the clicks of publisher {{publisher}} came from the {field} {{{field}}}, "
            f"where a publisher's largest {field} usually has {{usual}}",
        )
        for field, find in (("subnet", findings.one_subnet), ("agent", findings.one_agent))
    ),
    Finding(
        "crowd",
        findings.crowd,
        ("ip",),
        (),
        "Users in the busiest hour",
        "count",
        "The address {ip} had {seen} users in one hour, against {usual} {compared_with}",
    ),
    Finding(
        "metronome",
        findings.metronome,
        ("user",),
        (),
        "Gaps like the one before",
        "share",
        "User {user} clicked about every {gap_s:,.0f} seconds: {seen} of the gaps nearly equal "
        "the one before, where {usual} is usual",
    ),
    Finding(
        "keeps_returning",
        findings.keeps_returning,
        ("user", "advertiser"),
        ("advertiser", "week"),
        "Days with a click",
        "count",
        "User {user} clicked the ads of {advertiser} on {seen} days, against {usual} for loyal users",
    ),
)
_LACKING = {
    "conversions": "conversions are not read (ADFLOW_CONVERSION_TOPIC, or --conversions in a report)",
    "converted_ms": "no click is converted",
    "impressions": "no impression has a publisher (ADFLOW_IMPRESSION_TOPIC, or --impressions in a report)",
    "publisher": "no click has a publisher",
    "subnet": "no click has an ip",
    "ip": "no click has an ip",
    "agent": "no click has an agent",
    "user": "no click has a user",
    "advertiser": "no click has an advertiser (ADFLOW_ADS, or --ads in a report)",
    "week": "it needs clicks on 7 days",
}


class Summary(Shape):
    finding: str
    field: Literal["publisher", "ip", "user"]
    value: str | None
    """Among the latest suspects, only a publisher is named."""
    clicks: int
    amount: str


class Point(Shape):
    day: date
    seen: float | None
    usual: float | None


class Credit(Shape):
    filter: dict[str, Any]
    reason: str
    command: str


class Suspect(Summary):
    seen: float
    usual: float
    text: str
    measure: str
    """What `seen` and `usual` are."""
    unit: Literal["share", "count"]
    conversions: int | None
    cvr: float | None
    credited: int
    """How many of its clicks are credited already."""
    filter: dict[str, Any]
    """The parameters of /api/clicks that give its clicks, with `valid`."""
    rule: str | None
    """To add to the rules file. Null if it has stopped, and its days are final."""
    credit: Credit | None
    """Null if none of its days is final, or all its clicks are credited."""
    chart: list[Point]


class NotChecked(Shape):
    finding: str
    why: str


class Suspects(Days):
    suspects: list[Suspect]
    more: int
    """The suspects after the first 1,000."""
    not_checked: list[NotChecked]
    note: str | None


@ROUTES.get("/api/suspects", "What stands out among the valid clicks", Suspects, limit=SEARCHES)
async def suspects(
    cluster: Cluster, *, month: Month = None, from_: FirstDay = None, to: LastDay = None
) -> Answer:
    """By default over the last 30 days that have clicks. The suspect with the most money comes first."""
    first, last = day_range(month, from_, to)
    covered = await days_with_clicks(cluster, from_=first, to=last)
    if not first:
        covered = {"days": covered["days"][-DEFAULT_DAYS:], "expired": []}
    sizes = [row["valid"] for row in covered["days"]]
    if max(sizes, default=0) > _MOST_DAY_CLICKS or sum(sizes) > _MOST_CLICKS:
        raise UserError(
            f"suspects are sought among at most {_MOST_CLICKS:,} valid clicks, and {_MOST_DAY_CLICKS:,} "
            "on one day; name fewer days, or smaller ones"
        )
    return await find_suspects(cluster, covered["days"]) | covered


async def find_suspects(cluster: Cluster, days: Sequence[Answer]) -> Answer:
    """`days` are rows of `days.days`."""
    gone = await without_clicks(cluster, days)
    days = [row for row in days if row["valid"] and row["day"] not in gone]
    converted = await read_converted(cluster, days)
    evidence = await _gather_evidence(cluster, days, converted)
    found, not_checked = {}, dict[str, str]()
    for finding in FINDINGS:
        if lacking := [name for name in (*finding.needs, *finding.keys) if name not in evidence.inputs]:
            why = _LACKING["conversions" if lacking[0] == "converted_ms" and not converted else lacking[0]]
            not_checked.setdefault(finding.name, why if days else "there are no valid clicks")
        elif len(rows := await off_loop(finding.find, evidence)):
            found[finding] = rows
    del evidence
    ranked = await _add_clicks(cluster, days, converted, found)
    return {
        "suspects": [_describe(finding, row, days, converted) for finding, row in ranked[:_MOST_SUSPECTS]],
        "more": max(0, len(ranked) - _MOST_SUSPECTS),
        "not_checked": [{"finding": name, "why": why} for name, why in not_checked.items()],
        "note": f"Left out, since {not_kept(gone)}." if gone else None,
    }


def _prepare(clicks: pl.DataFrame, converted: Converted | None) -> pl.DataFrame:
    """The clicks as `Evidence.add_day` takes them.

    `has_id` says whether a click could have converted. A forgotten user's has only the digest of its id.
    """
    if not converted:
        return hashed(clicks).with_columns(converted_ms=pl.lit(None, pl.Int64), has_id=False)
    has_id = pl.col("id_digest").is_not_null() | ~pl.col("id").str.contains(SHARED_ID).fill_null(True)
    clicks = hashed(converted.lay_over(clicks)).with_columns(has_id=has_id)
    return clicks.drop("id", "id_digest", "day", "block", "row")


async def _gather_evidence(cluster: Cluster, days: Sequence[Answer], converted: Converted | None) -> Evidence:
    evidence, measured = Evidence(), await measured_days(cluster, [row["day"] for row in days])
    columns = [*HASHED, *((*Converted.COLUMNS, "id", "id_digest") if converted else ["time"])]
    for row in days:
        parts = []
        async for clicks in scan(cluster, [row], {"valid": True}, columns):
            parts.append(await off_loop(_prepare, clicks, converted))
        if not parts:  # A ban has just taken back the day's last valid click.
            evidence.days += 1
            continue
        sums = None
        if row["day"] in measured:
            impressions = await read_impressions(cluster, row["day"], ["ad", "publisher"])
            sums = await off_loop(hashed, impressions.drop("day"))
        await off_loop(evidence.add_day, pl.concat(parts), sums, start_of(row["day"], cluster.settings.zone))
    if evidence.days >= findings.LEAST_DAYS:
        evidence.inputs.add("week")
    return evidence


async def _add_clicks(
    cluster: Cluster, days: Sequence[Answer], converted: Converted | None, found: dict[Finding, pl.DataFrame]
) -> list[tuple[Finding, Answer]]:
    """Each suspect with its `names` and the sums of its clicks, most money first."""
    keys = list(dict.fromkeys(key for finding in found for key in finding.keys))
    parts: dict[Finding, list[pl.DataFrame]] = {finding: [] for finding in found}
    sums = ("clicks", "micros", "credited", "conversions")

    def add(clicks: pl.DataFrame, day: int) -> None:
        clicks = hashed(clicks.with_columns(names=pl.struct(keys), ads="ad").drop("ad"))
        for finding, rows in found.items():
            rows = rows.filter(pl.col("first") <= day, pl.col("last") >= day).select(finding.keys)
            part = clicks.join(rows, on=finding.keys, how="semi")
            part = (converted or Converted({})).lay_over(part)
            part = part.group_by(finding.keys).agg(
                pl.first("names"),
                pl.col("ads").unique(),
                pl.sum("credited"),
                clicks=pl.len(),
                micros=pl.col("price").cast(pl.Int128).sum(),
                conversions=pl.count("converted_ms"),
            )
            # Through Python, as text that stays in a frame keeps that of all the other clicks in memory.
            parts[finding].append(pl.DataFrame(part.to_dict(as_series=False), part.schema))

    columns = [*keys, "ad", "price", "credited", *Converted.COLUMNS]
    for day, row in enumerate(days):
        if any(((rows["first"] <= day) & (rows["last"] >= day)).any() for rows in found.values()):
            async for clicks in scan(cluster, [row], {"valid": True}, columns):
                await off_loop(add, clicks, day)

    def rank() -> list[tuple[Finding, Answer]]:
        ranked = []
        for finding in (finding for finding in found if parts[finding]):
            totals = (
                pl.concat(parts[finding])
                .group_by(finding.keys)
                .agg(pl.first("names"), pl.col("ads").explode().unique().sort(), pl.sum(*sums))
            )
            rows = found[finding].drop(sums, strict=False).join(totals, on=finding.keys)
            ranked += [(finding, row) for row in rows.to_dicts()]
        ranked.sort(key=_order)
        # A publisher whose clicks have both one subnet and one agent is listed once.
        firsts: dict[tuple[str, str], tuple[Finding, Answer]] = {}
        for finding, row in ranked:
            firsts.setdefault((finding.name, row[finding.keys[0]]), (finding, row))
        return list(firsts.values())

    return await off_loop(rank)


def _order(suspect: tuple[Finding, Answer]) -> tuple[Any, ...]:
    finding, row = suspect
    return (
        -row["micros"],
        -row["clicks"],
        FINDINGS.index(finding),
        [row["names"][key] for key in finding.keys],
    )


def _describe(finding: Finding, row: Answer, days: Sequence[Answer], converted: Converted | None) -> Answer:
    names, own_days = {key: row["names"][key] for key in finding.keys}, days[row["first"] : row["last"] + 1]
    field, first, last = finding.keys[0], own_days[0]["day"], own_days[-1]["day"]
    only = {"ip" if key == "subnet" else key: [name] for key, name in names.items()}
    cvr = row["conversions"] / row["clicks"] if converted else None
    figures = {name: figure_in_words(row[name], finding.unit) for name in ("seen", "usual")}
    text = finding.sentence.format_map(row | names | figures)
    text += f", on {first}." if first == last else f", from {first} to {last}."
    if cvr is not None and finding.name != "never_converts":
        text += f" Its own conversion rate is {figure_in_words(cvr, 'share')}."
    # The rule gets a last day if the suspect has had ordinary days since, so that those stay valid.
    # An address changes hands, so for one of those any later day counts.
    has_ended = (len(days) - 1 if field == "ip" else row["chart"][-1]["day"]) > row["last"]
    final = [each["day"] for each in own_days if each["final"]]
    return {
        "finding": finding.name,
        "field": field,
        "value": names[field],
        "clicks": row["clicks"],
        "amount": as_money(row["micros"]),
        "seen": round(row["seen"], 6),
        "usual": round(row["usual"], 6),
        "text": text,
        "measure": finding.measure,
        "unit": finding.unit,
        "conversions": row["conversions"] if converted else None,
        "cvr": None if cvr is None else round(cvr, 6),
        "credited": row["credited"],
        "filter": {"from": first, "to": last, **only},
        "rule": _rule(finding, names, row["ads"], first, last if has_ended else None)
        if not has_ended or len(final) < len(own_days)
        else None,
        "credit": _credit(finding, only, own_days) if final and row["credited"] < row["clicks"] else None,
        "chart": [point | {"day": days[point["day"]]["day"]} for point in row["chart"]],
    }


def _rule(finding: Finding, names: dict[str, str], ads: list[str], first: str, last: str | None) -> str:
    """No rule can test the advertiser, so it lists the ads that were clicked."""
    tests = {key: [name] for key, name in names.items() if key != "advertiser"}
    if "advertiser" in names:
        tests["ad"] = ads
    lines = [f"[rules.{finding.name}_{crc32(json.dumps([names, first]).encode()):08x}]", 'kind = "match"']
    for key, values in tests.items():
        listed = json.dumps(values, ensure_ascii=False)
        listed = "".join(char if printable(char) == char else f"\\u{ord(char):04x}" for char in listed)
        lines.append(f"where.{key}.in = {listed}")
    return "\n".join([*lines, f"from = {first}", *([f"to = {last}"] if last else []), ""])


def _credit(finding: Finding, only: dict[str, list[str]], days: Sequence[Answer]) -> Answer:
    """For the first run of final days among the suspect's, since a credit takes no open day."""
    start = next(at for at, row in enumerate(days) if row["final"])
    end = next((at for at, row in enumerate(days) if at > start and not row["final"]), len(days))
    span, reason = {"from": days[start]["day"], "to": days[end - 1]["day"]}, f"Suspect: {finding.name}"
    flags = span | {name: values[0] for name, values in only.items()} | {"reason": reason}
    words = " ".join(f"--{name} {_for_shell(value)}" for name, value in flags.items())
    return {"filter": span | only, "reason": reason, "command": f"adflow adjust credit {words}"}


def _for_shell(text: str) -> str:
    """Text that a terminal would not show as it is gets spelled in bytes, which bash and zsh read."""
    if printable(text) == text:
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"


async def suspects_report(cluster: Cluster) -> Answer:
    """For `report clicks --suspects`, which takes days of any size."""
    answer = await find_suspects(cluster, (await days_with_clicks(cluster))["days"][-DEFAULT_DAYS:])
    return {
        "suspects": answer["suspects"],
        "more_suspects": answer["more"],
        "not_checked": answer["not_checked"],
    }
