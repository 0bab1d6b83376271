"""`adflow report clicks`: the click job over files, with no server."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from sys import maxsize
from typing import Any

from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.driver import Driver
from adflow.engine.queries.parameters import Answer
from adflow.engine.ranking import id_order
from adflow.engine.state.spool import Spool
from adflow.engine.state.table import split_key
from adflow.engine.topology import Topology
from adflow.formats.schema import Chunk
from adflow.jobs.clicks.agents import build as click_job
from adflow.jobs.clicks.batch_mode import END, BatchMode
from adflow.jobs.clicks.no_retract import screen_in_order
from adflow.jobs.clicks.queries.blacklist import banned_part
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.places import narrowing
from adflow.jobs.clicks.queries.top import top_ads_part
from adflow.jobs.clicks.queries.trend import describe_hour
from adflow.jobs.clicks.schema import TIME
from adflow.jobs.clicks.tables import COUNTS
from adflow.jobs.clicks.trend import sliding_hour
from adflow.settings import Settings

# A round costs a pass over the rows that it touches, so larger ones are faster.
_ROUND_RECORDS = 100_000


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
        names, everywhere = [row["day"] for row in totals], narrowing(None, None, None)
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
            rows = [row for _, row in top_ads_part(view, names, by, everywhere, "", maxsize)]
            report[key] = sorted(rows, key=lambda row: (row["day"], id_order(row[by])))
        if not newest_ms:
            return report | {"trend": {"start": None, "end": None, "end_ms": None, "ads": {}}}
        hour = sliding_hour(view, newest_ms // MINUTE_MS)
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
