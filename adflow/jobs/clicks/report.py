"""`adflow report clicks`: the click job over files, with no server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from sys import maxsize
from typing import Any

import click
import orjson

from adflow.cli.file_options import (
    FILE,
    file_options,
    files_argument,
    json_option,
    layout_options,
    top_option,
)
from adflow.cli.reading import Reading
from adflow.cli.render import print_json, print_table, show, warn
from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS, frames_by_day
from adflow.engine.driver import Driver
from adflow.engine.frames import concat
from adflow.engine.job import Job
from adflow.engine.queries.parameters import Answer
from adflow.engine.ranking import id_order
from adflow.engine.state.table import split_key
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.formats.files import read_areas
from adflow.formats.schema import Chunk
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.ads import NO_ADS, Ads, read_ads
from adflow.jobs.clicks.agents import build as click_job
from adflow.jobs.clicks.api.bans import banned_part
from adflow.jobs.clicks.api.bill import EVERYONE, describe_lines, read_lines
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import read_rankings
from adflow.jobs.clicks.api.events import conversions as conversions_by_day
from adflow.jobs.clicks.api.events import ledgers
from adflow.jobs.clicks.api.rules import rules as rule_figures
from adflow.jobs.clicks.api.suspects import suspects_report
from adflow.jobs.clicks.api.trend import describe_hour
from adflow.jobs.clicks.click import CLICK, CONVERSION, IMPRESSION, mapped_fields
from adflow.jobs.clicks.commands.bills import bill_rows
from adflow.jobs.clicks.commands.counts import ledger_rows, top_rows, trend_rows
from adflow.jobs.clicks.commands.rules import print_suspects
from adflow.jobs.clicks.commands.shared import RULES_FILE
from adflow.jobs.clicks.rules.file import list_path, read_rules, require_mapped, warnings_about
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.rules.rulebook import apply_messages
from adflow.jobs.clicks.screen import days_open, finish_days
from adflow.jobs.clicks.store import Clicks, Listed, listed_clicks, stored_days
from adflow.jobs.clicks.tables import CLICK_FIELDS, COUNTS
from adflow.jobs.clicks.trend import read_series
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.lazy import np, pl
from adflow.registry import OWN_INPUTS
from adflow.settings import Settings, load_settings

# A round costs a pass over the rows that it touches, so larger ones are faster.
_ROUND_RECORDS = 300_000
_PAGE_SHARE = 5

# A table for people shows no more rows than this. --json has them all.
_SHOWN_ROWS = {"blacklist": 100, "bill": 100, "counts": 20, "ads": 20, "publishers": 20, "trend": 10}
_RATES = ("impressions", "ctr", "conversions", "cvr")


async def report_clicks(
    chunks: Iterable[Chunk],
    settings: Settings,
    now_ms: int,
    *,
    retract: bool = True,
    areas: Mapping[str, str] | None = None,
    ads: Ads | None = None,
    rules: RuleFile | None = None,
    on_verdicts: Callable[[Iterator[Listed]], None] | None = None,
    impressions: Iterable[Chunk] | None = None,
    conversions: Iterable[Chunk] | None = None,
    suspects: bool = False,
) -> Answer:
    """`on_verdicts` is given every click. It, `rules` and `suspects` need `retract`."""
    own = {
        "partitions": 1,
        "mysql_user_counts": False,
        # The files stand in for the topics, so an input is on just if it has files.
        "click_topic": "clicks",
        "impression_topic": None if impressions is None else "impressions",
        "conversion_topic": None if conversions is None else "conversions",
    }
    settings = settings.model_copy(update=own)
    job = click_job(settings, areas, ads or NO_ADS)
    with Driver(Topology(settings, [job if retract else numbering_lines(job)]), now_ms) as driver:
        if rules:
            for message in apply_messages(rules, "report", "a report", now_ms):
                driver.send(*message)
            driver.settle()
        _feed(driver, "route", chunks)
        _feed(driver, "impressions", impressions or ())
        _feed(driver, "conversions", conversions or ())
        if not retract:
            keep_earlier_clicks(driver)
        days = [Clicks(driver.shards[0], day) for day in stored_days(driver.view(0))]
        if on_verdicts:
            on_verdicts(
                click for day in days for part in day.read(None) for click in listed_clicks(day, part)
            )
        newest_ms = max((span.latest_ms for day in days for span in day.spans), default=0)
        report = await _read_results(driver, newest_ms)
        report |= await _read_bill(driver, [row["day"] for row in report["days"]], ads)
        if settings.impression_topic or settings.conversion_topic:
            report |= await _read_rates(driver, report)
        return report | (await suspects_report(driver) if suspects else {})


async def _read_results(driver: Driver, newest_ms: int) -> Answer:
    view, figures = driver.view(0), await rule_figures(driver)
    totals = [{name: row[name] for name in ("day", "gross", "valid", "invalid")} for row in figures["days"]]
    names = [row["day"] for row in totals]
    banned = [row for _, row in banned_part(view, "", maxsize)]
    report: Answer = {
        **await ledgers(driver),
        "days": totals,
        "rules": figures["rules"],
        "blacklist": [
            {name: row[name] for name in ("user", "day", "ad", "rule") if name != "rule" or row[name]}
            for row in sorted(banned, key=lambda row: (row["day"], id_order(row["user"])))
        ],
        "counts": [_name_count(key, *row) for key, row in view.rows(COUNTS).scan()],
    }
    for key, by in (("top", "area"), ("top_by_province", "province")):
        rows = [row for _, row in read_rankings(view, names, by, {})]
        report[key] = sorted(rows, key=lambda row: (row["day"], id_order(row[by])))
    if not newest_ms:
        return report | {"trend": {"start": None, "end": None, "end_ms": None, "ads": {}}}
    hour = dict(read_series(view, newest_ms // MINUTE_MS))
    ads = {ad: hour[ad] for ad in sorted(hour, key=id_order)}
    return report | {"trend": describe_hour(newest_ms // MINUTE_MS, driver.settings.zone) | {"ads": ads}}


async def _read_bill(driver: Driver, days: list[str], ads: Ads | None) -> Answer:
    """A report has a bill if it has an ads file, or if the clicks have costs."""
    if not ads and not any(
        split_key(key)[1] == "cost" for key, _ in driver.view(0).rows(CLICK_FIELDS).scan()
    ):
        return {}
    return {"bill": describe_lines(await read_lines(driver, days, EVERYONE, "ad"), "ad")["bill"]}


async def _read_rates(driver: Driver, report: Answer) -> Answer:
    """The report's days and counts with impressions and conversions, and the same by ad and by publisher."""

    async def summed(*by: str) -> list[Answer]:
        rows = (await counts(driver, by=by, limit=maxsize))["counts"]
        return [{name: row[name] for name in (*by, "gross", "valid", "invalid", *_RATES)} for row in rows]

    rates: Answer = {f"{name}s": await summed(name) for name in ("day", "ad", "publisher")}
    if not driver.settings.conversion_topic:
        # An impression has no place.
        return rates | {"counts": [row | dict.fromkeys(_RATES) for row in report["counts"]]}
    days = (await conversions_by_day(driver, from_=FIRST_DAY))["conversions"]
    matched = {name: sum(row[name] for row in days) for name in ("with_click", "no_click")}
    by_city = await summed("day", "province", "city", "ad")
    for row in by_city:
        del row["invalid"]
    return rates | {"counts": by_city, "conversions": report["conversions"] | matched}


def _feed(driver: Driver, stage: str, parsed: Iterable[Chunk]) -> None:
    """Run the job over a source's chunks, as a worker would over a backlog."""
    chunks = iter(parsed)

    def one_round(first: Chunk) -> Iterator[Chunk]:
        records = 0
        for chunk in chain([first], chunks):
            yield chunk
            if (records := records + len(chunk.values)) >= _ROUND_RECORDS:
                return

    shard = driver.shards[0]
    shard.is_backlogged, shard.page_share = True, _PAGE_SHARE
    for first in chunks:
        driver.feed_lazily(stage, 0, one_round(first))
        driver.step()
    shard.is_backlogged = False
    driver.settle()


def _name_count(key: str, gross: int, invalid: int) -> dict[str, Any]:
    day, ad, province, city = split_key(key)
    return {
        "day": day,
        "province": province,
        "city": city,
        "ad": ad,
        "gross": gross,
        "valid": gross - invalid,
    }


@click.command()
@files_argument
@click.option(
    "--threshold", "ban_threshold", type=int, help="The most clicks per user, ad and day. Default: 100."
)
@click.option("--areas", type=FILE, help="A two-column file of province and area.")
@click.option("--ads", type=FILE, help="A file of ads with their advertisers and prices, for a bill.")
@click.option("--geoip", type=click.Path(exists=True, dir_okay=False), help="A MaxMind DB file of cities.")
@click.option("--impressions", type=FILE, multiple=True, help="A file of impressions. May be repeated.")
@click.option("--conversions", type=FILE, multiple=True, help="A file of conversions. May be repeated.")
@click.option("--rules", type=RULES_FILE, help="Judge each click by this rules file.")
@click.option(
    "--verdicts",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write each click here with its verdict, as a line of JSON.",
)
@click.option("--suspects", is_flag=True, help="Also list what stands out among the valid clicks.")
@click.option("--no-retract", is_flag=True, help="Keep an offender's earlier clicks, as the Spark jobs do.")
@top_option
@layout_options("click")
@layout_options("impression", "impression-")
@layout_options("conversion", "conversion-")
@file_options
@json_option
def clicks(
    files: tuple[str, ...],
    areas: str | None,
    ads: str | None,
    impressions: tuple[str, ...],
    conversions: tuple[str, ...],
    rules: str | None,
    verdicts: Path | None,
    suspects: bool,
    no_retract: bool,
    as_json: bool,
    encoding: str,
    rejects: Path | None,
    **overrides: Any,
) -> None:
    """Bans, counts, top ads and the last hour of click files."""
    if no_retract and (rules or verdicts or suspects):
        raise UserError(
            "--no-retract depends on the order of the lines, so it takes neither --rules nor --verdicts, "
            "nor --suspects"
        )
    settings = load_settings(**overrides)
    with Reading(settings, encoding, rejects, {"--verdicts": verdicts} if verdicts else {}) as reading:
        chunks = reading.chunks(files, CLICK)
        further = {
            schema.name: reading.chunks(paths, schema, needed=False)
            for schema, paths in ((IMPRESSION, impressions), (CONVERSION, conversions))
            if paths
        }
        if settings.geoip:
            reading.protect(settings.geoip)
        area_of = {}
        if areas_file := areas or settings.areas:
            reading.protect(areas_file)
            # The setting names the workers' file, which they read as UTF-8.
            area_of = read_areas(areas_file, encoding=encoding if areas else "utf-8")
        prices = None
        if ads_file := ads or settings.ads:
            reading.protect(ads_file)
            prices = read_ads(
                ads_file, encoding=encoding if ads else "utf-8", time_format=settings.time_format
            )
        rule_file = _read_rules(reading, rules) if rules else None
        write = partial(_write_verdicts, verdicts) if verdicts else None
        if write:
            write([])  # A wrong path fails now, and not after the work.
        answer = asyncio.run(
            report_clicks(
                chunks,
                settings,
                reading.now_ms,
                retract=not no_retract,
                areas=area_of,
                ads=prices,
                rules=rule_file,
                on_verdicts=write,
                impressions=further.get("impressions"),
                conversions=further.get("conversions"),
                suspects=suspects,
            )
        )
    if areas_file and answer["counts"] and not any(row["province"] in area_of for row in answer["counts"]):
        warn(f"{areas_file} names none of these clicks' provinces; check its columns and its encoding.")
    reading.print_answer(answer, print_json if as_json else print_report)


def _read_rules(reading: Reading, path: str) -> RuleFile:
    reading.protect(path)
    file, lists = read_rules(path)
    reading.protect(*(list_path(path, name) for name in lists))
    require_mapped(file.rules, reading.settings)
    for warning in warnings_about(file, mapped_fields(reading.settings), "--fields"):
        warn(warning)
    return file


def _write_verdicts(path: Path, listed: Iterable[Listed]) -> None:
    try:
        with path.open("wb") as file:
            file.writelines(orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in listed)
    except OSError as error:
        raise UserError(f"cannot write the verdicts to {path}: {error.strerror}") from None


REPORT = clicks


def numbering_lines(job: Job) -> Job:
    """The job, with a column `line` that puts the clicks of all days in the order of the files."""
    route, *later = job.stages
    lines = 0

    def number_and_route(batch: Batch) -> None:
        nonlocal lines
        for chunk in batch.chunks:
            frame = chunk.frame.with_columns(line=pl.int_range(pl.len()) + lines)
            lines += len(frame)
            batch.frames = frames_by_day(frame, "time", batch.settings.zone)
        route.function(batch)

    return replace(job, stages=(replace(route, function=number_and_route), *later))


def keep_earlier_clicks(driver: Driver) -> None:
    """For `--no-retract`: restore each offender's clicks from before the offending line."""
    batch = Batch(driver.shards[0], driver.settings, driver.now_ms(), "clicks", "screen", False, [], ())
    # Each offender's first offending line on the days so far.
    first_lines = pl.DataFrame(schema={"user": pl.String, "first": pl.Int64})
    for day in days_open(batch):
        if not (parts := list(day.clicks.of_users(blacklist.bans(batch), ["user", "ad", "line"]))):
            continue
        clicks = concat(parts)
        offending = clicks.filter(pl.int_range(pl.len()).over("user", "ad") == driver.settings.ban_threshold)
        first_lines = concat([first_lines, offending.select("user", first="line")]).group_by("user").min()
        kept = clicks.join(first_lines, on="user").filter(pl.col("line") < pl.col("first"))["n"].sort()
        day.changes.set_standing(kept.to_numpy(), np.zeros(len(kept), np.int64), np.zeros(len(kept), bool))
    finish_days(batch)
    for record in batch.sent:
        driver.deliver(record)
    driver.settle()


def print_report(answer: dict[str, Any]) -> None:
    trend = answer["trend"]
    tables = [
        ("ledger", "Ledger", ledger_rows(answer["ledger"])),
        *[(name, name.capitalize(), [answer[name]]) for name in OWN_INPUTS if name in answer],
        ("days", "Days", answer["days"]),
        *([("rules", "Rules", answer["rules"])] if len(answer["rules"]) > 1 else []),
        ("blacklist", "Blacklist", _with_rule_column(answer["blacklist"])),
        ("top", "Top ads", list(top_rows(answer["top"]))),
        *[
            (key, f"Largest {key}", sorted(answer[key], key=lambda row: -row["gross"]))
            for key in ("counts", "ads", "publishers")
            if key in answer
        ],
        *([("bill", "Bill", list(bill_rows(answer["bill"])))] if "bill" in answer else []),
        ("trend", f"The hour to {trend['end']}", trend_rows(trend)),
    ]
    for index, (key, title, rows) in enumerate(tables):
        if index:
            show()
        shown = rows[: _SHOWN_ROWS.get(key)]
        # A table leaves out a figure that none of its rows can give.
        lacking = {name for name in _RATES if all(row.get(name) is None for row in shown)}
        print_table([{name: row[name] for name in row if name not in lacking} for row in shown], title=title)
        if len(shown) < len(rows):
            show(f"... and {len(rows) - len(shown):,} more, which --json lists.")
    if "suspects" in answer:
        show()
        print_suspects(answer)


def _with_rule_column(bans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [ban | {"rule": ban.get("rule")} for ban in bans] if any("rule" in ban for ban in bans) else bans
