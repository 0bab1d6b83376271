"""The click job's agents. `verdict.py` says which clicks are invalid.

             by user   by a rule's key   by user    by ad      by day
topic ─ route ─▶ screen ───▶ judge ───▶ mark ─┬─▶ count ─▶ rank
                  ▲ ▲ └───────────────────────┴─▶ trend
  ban, unban, allow └ rulebook ◀─ rules, and ads for `count`
"""

from collections.abc import Mapping

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS
from adflow.engine.frames import by_shard
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import shard_of
from adflow.formats.files import read_areas
from adflow.jobs.clicks import (
    adjustments,
    blacklist,
    channels,
    clearing,
    passes,
    pricing,
    rekeyed,
    tables,
    top,
)
from adflow.jobs.clicks.ads import Ads
from adflow.jobs.clicks.api import LOCAL_QUERIES
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.clicks.count import count_changes
from adflow.jobs.clicks.events import event_stages, note_ads_version
from adflow.jobs.clicks.history import archive, kept_part, kept_topic
from adflow.jobs.clicks.migrations import with_earlier_messages
from adflow.jobs.clicks.places import PLACED_BY, Places, read_places
from adflow.jobs.clicks.rules.rulebook import keep_books
from adflow.jobs.clicks.rules.versions import take_versions, version_in_force
from adflow.jobs.clicks.screen import finish_days, forget_day, judge_days, take_marks
from adflow.jobs.clicks.store import USER_ADS, held_in
from adflow.jobs.clicks.trend import add_to_minutes
from adflow.settings import Settings


@agent(
    channels.ADS_LOOKED,
    clearing.REQUESTS,
    clearing.MARKERS,
    settled=pricing.has_looked,
    tables=tables.OF_ROUTE,
)
def route(places: Places | None, batch: Batch) -> None:
    """Check each click, give it a place if it has none, and send it to its user's partition."""
    pricing.take_looks(batch)
    clearing.follow_clears(batch)
    read_by = tables.mapping_key(batch.settings) + (PLACED_BY + places.key if places else "")
    for day, clicks in batch.frames.items():
        placed = places.fill(clicks) if places else clicks
        for shard, part in by_shard(placed, placed["user"], batch.settings.partitions):
            batch.send_frame(channels.CLICKS, shard, clearing.times_cleared(batch, day), part, day)
        tables.count_read_by(batch.shard, day, read_by, len(clicks))


def _name_version(batch: Batch, day: str) -> None:
    forget_day(batch, day)
    if batch.shard.index == 0 and (version := version_in_force(batch)):
        batch.send(channels.FINAL_VERSION, shard_of(day, batch.settings.partitions), [version], day)


@agent(
    channels.CLICKS,
    channels.COMMANDS,
    channels.VERSION_PARTS,
    channels.VERSIONS,
    tables=tables.OF_SCREEN,
    settled=passes.has_screened,
    on_close=_name_version,
)
def screen(batch: Batch) -> None:
    """Store each user's clicks, apply the rules, ban offenders and take their clicks back."""
    passes.empty_cleared_days(batch)
    if take_versions(batch) or batch.woken:
        passes.start_judging(batch)
    passes.take_new_clicks(batch)
    judge_days(batch)
    passes.finish_judging(batch)
    for commands in batch.received(channels.COMMANDS).values():
        blacklist.apply_commands(batch, commands)
    passes.retract(batch)
    finish_days(batch)


@agent(channels.RULE_REQUESTS, channels.FILE_PARTS, tables=tables.OF_RULEBOOK)
def rulebook(ads: Ads | None, batch: Batch) -> None:
    """Number each version of the rules and of the ads, and send it to every partition."""
    if ads:
        pricing.apply_given_ads(batch, ads)
    keep_books(batch)


@agent(channels.REKEYED, tables=tables.OF_JUDGE, settled=rekeyed.has_judged, on_close=rekeyed.forget_day)
def judge(batch: Batch) -> None:
    """Apply the rules that count by something other than the user, such as the IP."""
    rekeyed.judge_clicks(batch)


@agent(channels.MARKS, tables=(*tables.OF_MARK, USER_ADS), on_close=forget_day, archive=archive)
def mark(batch: Batch) -> None:
    """Take back the clicks that `judge` has marked."""
    take_marks(batch)
    finish_days(batch)


def _has_counted(batch: Batch, day: str) -> bool:
    is_held = held_in(batch, tables.HELD_CHANGES).under(day)
    return top.is_ranked(batch, day) and pricing.may_close(batch, day) and not is_held


@agent(
    channels.CHANGES,
    channels.ADS_PARTS,
    channels.ADS_VERSIONS,
    channels.ADS_WATCHED,
    tables=tables.OF_COUNT,
    settled=_has_counted,
    on_close=note_ads_version,
)
def count(areas: top.Areas, batch: Batch) -> None:
    """Count clicks per day and ad: by province and city, by publisher and by reason."""
    if batch.woken:
        top.follow_areas(batch, areas)
    pricing.follow_ads(batch)
    count_changes(batch, areas)


@agent(channels.GROSS_BY_MINUTE, channels.INVALID_BY_MINUTE, tables=tables.OF_TREND)
def trend(batch: Batch) -> None:
    """Count valid clicks per ad and minute."""
    gross = add_to_minutes(batch, batch.received(channels.GROSS_BY_MINUTE), sign=1)
    invalid = add_to_minutes(batch, batch.received(channels.INVALID_BY_MINUTE), sign=-1)
    tables.add_to_ledger(batch, gross, invalid)


@agent(
    channels.LEADERS, channels.TOTALS, channels.FINAL_VERSION, tables=tables.OF_RANK, on_close=top.mark_final
)
def rank(batch: Batch) -> None:
    """Keep the top ads of each province and area, and each day's totals."""
    for leaders in batch.received(channels.LEADERS).values():
        top.merge_leaders(batch, leaders)
    for day, totals in batch.received(channels.TOTALS).items():
        top.add_to_day(batch, day, totals)
    for day, [version] in batch.received(channels.FINAL_VERSION).items():
        top.name_version(batch, day, version)


def build(settings: Settings, areas: Mapping[str, str] | None = None, ads: Ads | None = None) -> Job:
    """`areas` replaces the file of the settings. `ads` is for the driver, since only a worker watches one."""
    if areas is None:
        areas = read_areas(settings.areas) if settings.areas else {}
    area_map = top.Areas(areas)
    source = Source(settings.click_topic, CLICK)
    kept = {"cleanup.policy": "delete", "retention.ms": int(max(settings.history_days, 1) * DAY_MS)}
    stages = (
        route.reading(source).given(read_places(settings)),
        *event_stages(settings),
        screen,
        rulebook.given(ads),
        judge,
        mark,
        count.given(area_map),
        trend,
        rank,
        adjustments.adjust,
    )
    return Job(
        "clicks",
        with_earlier_messages(stages, area_map),
        (*LOCAL_QUERIES, *adjustments.LOCAL_QUERIES, kept_part),
        outputs=(kept_topic(settings),) if settings.keep_clicks else (),
        topic_configs={kept_topic(settings): kept},
        file_digests={"areas": area_map.digest} if settings.areas else {},
    )
