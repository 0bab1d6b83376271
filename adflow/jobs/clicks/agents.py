"""The click job's agents. `verdict.py` says who is banned.

             by user       by ad       by day
topic ─ route ─▶ screen ─┬▶ count ─▶ rank
                    ▲    └▶ trend
         ban, unban, allow
"""

from collections.abc import Mapping

from adflow.engine.batch import Batch
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import shard_of
from adflow.formats.files import read_areas
from adflow.jobs.clicks import blacklist, channels, tables
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.changes import send_clicks
from adflow.jobs.clicks.count import add_clicks
from adflow.jobs.clicks.leaders import follow_areas, is_ranked, update_leaders
from adflow.jobs.clicks.queries import LOCAL_QUERIES
from adflow.jobs.clicks.queries.commands import command_progress_part
from adflow.jobs.clicks.queries.what_if import gains_part
from adflow.jobs.clicks.rank import add_to_day, mark_final, merge_leaders
from adflow.jobs.clicks.retraction import follow_threshold, is_settled, retract
from adflow.jobs.clicks.schema import CLICK, USER
from adflow.jobs.clicks.screen import count_per_user_and_ad
from adflow.jobs.clicks.trend import add_to_minutes
from adflow.jobs.clicks.user_ads import keep_evidence
from adflow.settings import Settings


@agent()
def route(batch: Batch) -> None:
    """Check each click and send it to its user's partition."""
    for day, clicks in batch.records.items():
        batch.scatter(channels.CLICKS, clicks, by=USER, day=day)


@agent(channels.CLICKS, channels.COMMANDS, tables=tables.OF_SCREEN, settled=is_settled, archive=keep_evidence)
def screen(batch: Batch) -> None:
    """Count clicks per user and ad, ban offenders and take their clicks back."""
    if batch.woken:
        follow_threshold(batch)
    for day, clicks in batch.received(channels.CLICKS).items():
        invalid = count_per_user_and_ad(batch, day, clicks)
        send_clicks(batch, day, clicks, invalid)
    for commands in batch.received(channels.COMMANDS).values():
        blacklist.apply_commands(batch, commands)
    retract(batch)


@agent(channels.GROSS_BY_CITY, channels.INVALID_BY_CITY, tables=tables.OF_COUNT, settled=is_ranked)
def count(areas: Areas, batch: Batch) -> None:
    """Count clicks per day, ad, province and city."""
    if batch.woken:
        follow_areas(batch, areas)
    gross, invalid = batch.received(channels.GROSS_BY_CITY), batch.received(channels.INVALID_BY_CITY)
    for day in sorted(gross | invalid):
        totals, valid_clicks = add_clicks(batch, areas, day, gross.get(day, []), invalid.get(day, []))
        update_leaders(batch, areas, day, valid_clicks)
        batch.send(channels.TOTALS, shard_of(day, batch.settings.partitions), [totals], day)


@agent(channels.GROSS_BY_MINUTE, channels.INVALID_BY_MINUTE, tables=tables.OF_TREND)
def trend(batch: Batch) -> None:
    """Count valid clicks per ad and minute."""
    gross = add_to_minutes(batch, batch.received(channels.GROSS_BY_MINUTE), sign=1)
    invalid = add_to_minutes(batch, batch.received(channels.INVALID_BY_MINUTE), sign=-1)
    tables.add_to_ledger(batch, gross, invalid)


@agent(channels.LEADERS, channels.TOTALS, tables=tables.OF_RANK, on_close=mark_final)
def rank(batch: Batch) -> None:
    """Keep the top ads of each province and area, and each day's totals."""
    for leaders in batch.received(channels.LEADERS).values():
        merge_leaders(batch, leaders)
    for day, totals in batch.received(channels.TOTALS).items():
        add_to_day(batch, day, totals)


def build(settings: Settings, areas: Mapping[str, str] | None = None) -> Job:
    """`areas` replaces the map that the settings name."""
    if areas is None:
        areas = read_areas(settings.areas) if settings.areas else {}
    source = Source(settings.click_topic, CLICK)
    return Job(
        "clicks",
        (route.reading(source), screen, count.given(Areas(areas)), trend, rank),
        (*LOCAL_QUERIES, command_progress_part, gains_part),
    )
