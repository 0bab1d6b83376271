"""The click job's agents. `verdict.py` says which clicks are invalid.

             by user   by a rule's key   by user    by ad      by day
topic ─ route ─▶ screen ───▶ judge ───▶ mark ─┬─▶ count ─▶ rank
                  ▲ ▲ └───────────────────────┴─▶ trend
  ban, unban, allow └ rulebook ◀─ a rules file
"""

from collections.abc import Mapping

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS
from adflow.engine.frames import by_shard
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import shard_of
from adflow.formats.files import read_areas
from adflow.jobs.clicks import blacklist, channels, passes, sightings, tables
from adflow.jobs.clicks.api import LOCAL_QUERIES
from adflow.jobs.clicks.bills import NO_ADS, Ads, follow_ads, is_priced, read_ads
from adflow.jobs.clicks.count import count_changes, is_held
from adflow.jobs.clicks.listing import archive, kept_topic
from adflow.jobs.clicks.migrations import with_earlier_messages
from adflow.jobs.clicks.rules.rulebook import keep_book
from adflow.jobs.clicks.rules.versions import take_versions, version_in_force
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.screen import finish_days, forget_day, judge_days, take_clicks, take_marks
from adflow.jobs.clicks.store import USER_ADS
from adflow.jobs.clicks.top import (
    Areas,
    add_to_day,
    follow_areas,
    is_ranked,
    mark_final,
    merge_leaders,
    name_version,
)
from adflow.jobs.clicks.trend import add_to_minutes
from adflow.settings import Settings


@agent(tables=(tables.DAY_MAPPINGS,))
def route(batch: Batch) -> None:
    """Check each click and send it to its user's partition."""
    for day, clicks in batch.frames.items():
        for shard, part in by_shard(clicks, clicks["user"], batch.settings.partitions):
            batch.send_frame(channels.CLICKS, shard, None, part, day)
        tables.count_read_by(batch.shard, day, tables.mapping_key(batch.settings), len(clicks))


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
    if take_versions(batch) or batch.woken:
        passes.start_judging(batch)
    for day, _, clicks in batch.received_frames(channels.CLICKS):
        take_clicks(batch, day, clicks)
    judge_days(batch)
    passes.finish_judging(batch)
    for commands in batch.received(channels.COMMANDS).values():
        blacklist.apply_commands(batch, commands)
    passes.retract(batch)
    finish_days(batch)


@agent(channels.RULE_REQUESTS, channels.FILE_PARTS, tables=tables.OF_RULEBOOK)
def rulebook(batch: Batch) -> None:
    """Number each version of the rules, and send it to every partition."""
    keep_book(batch)


@agent(
    channels.SIGHTINGS,
    tables=tables.OF_JUDGE,
    settled=sightings.has_judged,
    on_close=sightings.forget_sightings,
)
def judge(batch: Batch) -> None:
    """Apply the rules that count by something other than the user, such as the IP."""
    sightings.judge_sightings(batch)


@agent(channels.MARKS, tables=(*tables.OF_MARK, USER_ADS), on_close=forget_day, archive=archive)
def mark(batch: Batch) -> None:
    """Take back the clicks that `judge` has marked."""
    take_marks(batch)
    finish_days(batch)


def _has_counted(batch: Batch, day: str) -> bool:
    return is_ranked(batch, day) and is_priced(batch) and not is_held(batch, day)


@agent(channels.CHANGES, tables=tables.OF_COUNT, settled=_has_counted)
def count(areas: Areas, ads: Ads, batch: Batch) -> None:
    """Count clicks per day and ad: by province and city, by publisher and by reason."""
    if batch.woken:
        follow_areas(batch, areas)
        follow_ads(batch, ads)
    count_changes(batch, areas, ads)


@agent(channels.GROSS_BY_MINUTE, channels.INVALID_BY_MINUTE, tables=tables.OF_TREND)
def trend(batch: Batch) -> None:
    """Count valid clicks per ad and minute."""
    gross = add_to_minutes(batch, batch.received(channels.GROSS_BY_MINUTE), sign=1)
    invalid = add_to_minutes(batch, batch.received(channels.INVALID_BY_MINUTE), sign=-1)
    tables.add_to_ledger(batch, gross, invalid)


@agent(channels.LEADERS, channels.TOTALS, channels.FINAL_VERSION, tables=tables.OF_RANK, on_close=mark_final)
def rank(batch: Batch) -> None:
    """Keep the top ads of each province and area, and each day's totals."""
    for leaders in batch.received(channels.LEADERS).values():
        merge_leaders(batch, leaders)
    for day, totals in batch.received(channels.TOTALS).items():
        add_to_day(batch, day, totals)
    for day, [version] in batch.received(channels.FINAL_VERSION).items():
        name_version(batch, day, version)


def build(settings: Settings, areas: Mapping[str, str] | None = None, ads: Ads | None = None) -> Job:
    """`areas` and `ads` replace the files that the settings name."""
    if areas is None:
        areas = read_areas(settings.areas) if settings.areas else {}
    if ads is None:
        ads = read_ads(settings.ads, time_format=settings.time_format) if settings.ads else NO_ADS
    area_map = Areas(areas)
    source = Source(settings.click_topic, CLICK, in_frames=True)
    digests = {"areas": area_map.digest, "ads": ads.digest}
    kept = {"cleanup.policy": "delete", "retention.ms": int(max(settings.history_days, 1) * DAY_MS)}
    stages = (route.reading(source), screen, rulebook, judge, mark, count.given(area_map, ads), trend, rank)
    return Job(
        "clicks",
        with_earlier_messages(stages, area_map, ads),
        LOCAL_QUERIES,
        outputs=(kept_topic(settings),) if settings.keep_clicks else (),
        topic_configs={kept_topic(settings): kept},
        file_digests={name: digest for name, digest in digests.items() if getattr(settings, name)},
    )
