"""`adflow report clicks`: the click job over files, with no server."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from sys import maxsize
from typing import Any

import click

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
from adflow.cli.rows import ledger_rows, top_rows, trend_rows
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.driver import Driver
from adflow.engine.queries.parameters import Answer
from adflow.engine.ranking import id_order
from adflow.engine.state.spool import Spool
from adflow.engine.state.table import split_key
from adflow.engine.topology import Topology
from adflow.formats.files import read_areas
from adflow.formats.schema import Chunk
from adflow.jobs.clicks.agents import build as click_job
from adflow.jobs.clicks.batch_mode import END, BatchMode
from adflow.jobs.clicks.click import TIME
from adflow.jobs.clicks.no_retract import screen_in_order
from adflow.jobs.clicks.queries.blacklist import banned_part
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.top import read_rankings
from adflow.jobs.clicks.queries.trend import describe_hour, read_series
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.tables import COUNTS
from adflow.settings import Settings, load_settings

# A round costs a pass over the rows that it touches, so larger ones are faster.
_ROUND_RECORDS = 100_000
# A table for people shows no more rows than this. --json has them all.
_SHOWN_ROWS = {"blacklist": 100, "counts": 20, "trend": 10}


async def report_clicks(
    chunks: Iterable[Chunk],
    settings: Settings,
    now_ms: int,
    *,
    retract: bool = True,
    areas: Mapping[str, str] | None = None,
) -> Answer:
    settings = settings.model_copy(update={"partitions": 1})
    spool = Spool()
    job = click_job(settings, areas)
    route, screen, *later = job.stages
    if retract:
        batch_mode = BatchMode(spool)
        route, screen = replace(route, rule=batch_mode.set_aside), replace(screen, rule=batch_mode.judge)
    else:
        route = replace(route, rule=screen_in_order)
    job = replace(job, stages=(route, replace(screen, channels=(END,)), *later))
    with spool, Driver(Topology(settings, [job]), now_ms) as driver:
        newest_ms = _feed(driver, chunks)
        driver.send(END, 0, [True])
        driver.settle()
        view = driver.view(0)
        totals = [
            {name: row[name] for name in ("day", "gross", "valid", "invalid")}
            for row in (await days(driver))["days"]
        ]
        names = [row["day"] for row in totals]
        banned = [row for _, row in banned_part(view, "", maxsize)]
        report: Answer = {
            "ledger": await ledger(driver),
            "days": totals,
            "blacklist": [
                {"user": row["user"], "day": row["day"], "ad": row["ad"]}
                for row in sorted(banned, key=lambda row: (row["day"], id_order(row["user"])))
            ],
            "counts": [_name_count(key, *row) for key, row in view.rows(COUNTS).scan()],
        }
        for key, by in (("top", "area"), ("top_by_province", "province")):
            rows = [row for _, row in read_rankings(view, names, by)]
            report[key] = sorted(rows, key=lambda row: (row["day"], id_order(row[by])))
        if not newest_ms:
            return report | {"trend": {"start": None, "end": None, "end_ms": None, "ads": {}}}
        hour = dict(read_series(view, newest_ms // MINUTE_MS))
        ads = {ad: hour[ad] for ad in sorted(hour, key=id_order)}
        return report | {"trend": describe_hour(newest_ms // MINUTE_MS, settings.zone) | {"ads": ads}}


def _feed(driver: Driver, chunks: Iterable[Chunk]) -> int:
    """Run the job over the chunks, and give the time of the newest click, or 0."""
    newest_ms = waiting = 0
    for chunk in chunks:
        driver.feed("route", chunk)
        newest_ms = max(newest_ms, max(map(itemgetter(TIME), chunk.rows), default=0))
        waiting += len(chunk.values)
        if waiting >= _ROUND_RECORDS:
            driver.step()
            waiting = 0
    driver.settle()
    return newest_ms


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
@click.option("--no-retract", is_flag=True, help="Keep an offender's earlier clicks, as the Spark jobs do.")
@top_option
@layout_options("click")
@file_options
@json_option
def clicks(
    files: tuple[str, ...],
    areas: str | None,
    no_retract: bool,
    as_json: bool,
    encoding: str,
    rejects: Path | None,
    **overrides: Any,
) -> None:
    """Bans, counts, top ads and the last hour of click files."""
    settings = load_settings(**overrides)
    with Reading(settings, encoding, rejects) as reading:
        chunks = reading.chunks(files, CLICK)
        area_of = {}
        if areas_file := areas or settings.areas:
            reading.protect(areas_file)
            # The setting names the workers' file, which they read as UTF-8.
            area_of = read_areas(areas_file, encoding=encoding if areas else "utf-8")
        answer = asyncio.run(
            report_clicks(chunks, settings, reading.now_ms, retract=not no_retract, areas=area_of)
        )
    if areas_file and answer["counts"] and not any(row["province"] in area_of for row in answer["counts"]):
        warn(f"{areas_file} names none of these clicks' provinces; check its columns and its encoding.")
    reading.print_answer(answer, print_json if as_json else _print_clicks)


def _print_clicks(answer: dict[str, Any]) -> None:
    trend = answer["trend"]
    tables = [
        ("ledger", "Ledger", ledger_rows(answer["ledger"])),
        ("days", "Days", answer["days"]),
        ("blacklist", "Blacklist", answer["blacklist"]),
        ("top", "Top ads", list(top_rows(answer["top"]))),
        ("counts", "Largest counts", sorted(answer["counts"], key=lambda row: -row["gross"])),
        ("trend", f"The hour to {trend['end']}", trend_rows(trend)),
    ]
    for index, (key, title, rows) in enumerate(tables):
        if index:
            show()
        shown = rows[: _SHOWN_ROWS.get(key)]
        print_table(shown, title=title)
        if len(shown) < len(rows):
            show(f"... and {len(rows) - len(shown):,} more, which --json lists.")


REPORT = clicks
