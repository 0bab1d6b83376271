"""The click job's agents. `verdict.py` says which clicks are invalid.

             by user   by a rule's key   by user    by ad      by day
topic ─ route ─▶ screen ───▶ judge ───▶ mark ─┬─▶ count ─▶ rank
                  ▲ ▲ └───────────────────────┴─▶ trend
  ban, unban, allow └ rulebook ◀─ a rules file
"""

from collections.abc import Mapping
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import Table, shard_of
from adflow.formats.files import read_areas
from adflow.jobs.clicks import blacklist, channels, tables
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.bills.ads import NO_ADS, Ads, read_ads
from adflow.jobs.clicks.bills.pricing import follow_ads, is_priced
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.click import USER
from adflow.jobs.clicks.count import add_clicks
from adflow.jobs.clicks.deferred import due_sums, is_held
from adflow.jobs.clicks.leaders import follow_areas, is_ranked, update_leaders
from adflow.jobs.clicks.listing import keep_clicks, kept_topic
from adflow.jobs.clicks.migrations import from_format_1
from adflow.jobs.clicks.queries import LOCAL_QUERIES
from adflow.jobs.clicks.rank import add_to_day, mark_final, merge_leaders, name_version
from adflow.jobs.clicks.retraction import follow_threshold, is_retracted, retract
from adflow.jobs.clicks.rules.judging import judge_sightings, received_marks
from adflow.jobs.clicks.rules.marks import apply_marks
from adflow.jobs.clicks.rules.rejudging import follow_rules, is_judged
from adflow.jobs.clicks.rules.rulebook import keep_book
from adflow.jobs.clicks.rules.versions import in_force, take_versions, version_in_force
from adflow.jobs.clicks.rules.windows import is_released, released_marks
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.screen import take_clicks
from adflow.jobs.clicks.tallies import add_marked, add_tallies
from adflow.jobs.clicks.trend import add_to_minutes
from adflow.jobs.clicks.user_ads import keep_evidence
from adflow.settings import Settings


@agent(tables=(tables.DAY_MAPPINGS,))
def route(batch: Batch) -> None:
    """Check each click and send it to its user's partition."""
    for day, clicks in batch.records.items():
        batch.scatter(channels.CLICKS, clicks, by=USER, day=day)
        tables.count_read_by(batch.shard, day, tables.mapping_key(batch.settings), len(clicks))


def _has_judged(batch: Batch, day: str) -> bool:
    return is_retracted(batch) and is_judged(batch) and is_released(batch, day)


def _name_version(batch: Batch, day: str) -> None:
    if batch.shard.index == 0 and (version := version_in_force(batch)):
        batch.send(channels.FINAL_VERSION, shard_of(day, batch.settings.partitions), [version], day)


@agent(
    channels.CLICKS,
    channels.COMMANDS,
    channels.VERSION_PARTS,
    channels.VERSIONS,
    tables=tables.OF_SCREEN,
    settled=_has_judged,
    on_close=_name_version,
)
def screen(batch: Batch) -> None:
    """Count clicks per user and ad, apply the rules, ban offenders and take their clicks back."""
    changes = Changes(batch)
    if take_versions(batch) or batch.woken:
        in_force(batch)
        follow_threshold(batch)
        follow_rules(changes)
    for day, clicks in batch.slices(channels.CLICKS):
        take_clicks(changes, day, clicks)
    apply_marks(changes, released_marks(batch))
    for commands in batch.received(channels.COMMANDS).values():
        blacklist.apply_commands(batch, commands)
    retract(changes)
    changes.send()


@agent(channels.RULE_REQUESTS, channels.FILE_PARTS, tables=tables.OF_RULEBOOK)
def rulebook(batch: Batch) -> None:
    """Number each version of the rules, and send it to every partition."""
    keep_book(batch)


@agent(channels.SIGHTINGS, tables=tables.OF_JUDGE, settled=is_released)
def judge(batch: Batch) -> None:
    """Apply the rules that count by something other than the user, such as the IP."""
    judge_sightings(batch)


def _archive(batch: Batch, table: Table, rows: list[tuple[str, Any]]) -> None:
    keep_evidence(batch, rows)
    if batch.settings.keep_clicks:
        keep_clicks(batch, rows)


@agent(channels.MARKS, tables=tables.OF_MARK, archive=_archive)
def mark(batch: Batch) -> None:
    """Take back the clicks that `judge` has marked."""
    changes = Changes(batch)
    apply_marks(changes, received_marks(batch))
    changes.send()


def _has_counted(batch: Batch, day: str) -> bool:
    return is_ranked(batch, day) and is_priced(batch) and not is_held(batch, day)


@agent(
    channels.GROSS_BY_CITY,
    channels.INVALID_BY_CITY,
    channels.TALLIES,
    channels.MARKED_BY_VALUE,
    channels.GROSS_OF_FORMAT_1,
    channels.INVALID_OF_FORMAT_1,
    tables=tables.OF_COUNT,
    settled=_has_counted,
)
def count(areas: Areas, ads: Ads, batch: Batch) -> None:
    """Count clicks per day and ad: by province and city, by publisher and by reason."""
    from_format_1(batch)
    if batch.woken:
        follow_areas(batch, areas)
        follow_ads(batch, ads)
    for day, (gross, invalid) in sorted(due_sums(batch).items()):
        totals, valid_clicks = add_clicks(batch, areas, day, gross, invalid)
        update_leaders(batch, areas, day, valid_clicks)
        batch.send(channels.TOTALS, shard_of(day, batch.settings.partitions), [totals], day)
    for day, tallies in batch.received(channels.TALLIES).items():
        add_tallies(batch.shard, ads, day, tallies)
    for day, marked in batch.received(channels.MARKED_BY_VALUE).items():
        add_marked(batch, day, marked)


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
    source = Source(settings.click_topic, CLICK)
    digests = {"areas": area_map.digest, "ads": ads.digest}
    kept = {"cleanup.policy": "delete", "retention.ms": int(max(settings.history_days, 1) * DAY_MS)}
    return Job(
        "clicks",
        (route.reading(source), screen, rulebook, judge, mark, count.given(area_map, ads), trend, rank),
        LOCAL_QUERIES,
        outputs=(kept_topic(settings),) if settings.keep_clicks else (),
        topic_configs={kept_topic(settings): kept},
        file_digests={name: digest for name, digest in digests.items() if getattr(settings, name)},
    )
