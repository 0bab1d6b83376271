"""From format 1, which kept sums by minute, to format 2, which keeps each click and its reason.

Agents' messages of format 1 may still be in Kafka after this, and `from_format_1` takes those in.
"""

from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Message
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.migrations import Step
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.bills.ads import NO_ADS
from adflow.jobs.clicks.blacklist import index_command
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.tables import (
    COMMANDS,
    DAYS_OF_FORMAT_1,
    JUDGED_BY,
    PROVINCE_ADS,
    RULE_CLICKS,
    RULE_TOPS,
    USER_ADS,
    USERS,
    count_read_by,
    quarter_key,
)
from adflow.jobs.clicks.tallies import add_tallies, tallies_of_format_1
from adflow.jobs.clicks.user_ads import MINUTE_ONLY, PAGE_CLICKS, page_key
from adflow.jobs.clicks.verdict import ALLOWED, BANNED, CLEAR, BanState, is_shared


def _list_each_click(shard: Shard, key: str, row: list[Any]) -> None:
    """A row was [clicks, counted as valid, [[minute, province, city, clicks]]], with pages of 128 clicks."""
    if len(row) > 3:
        return  # This step wrote it.
    clicks, is_valid, sums = row
    day, user, ad, *page = split_key(key)
    shard.rows(JUDGED_BY).put(join_key(DAYS_OF_FORMAT_1, day), True)
    entries = [
        (m * MINUTE_MS, province, city, MINUTE_ONLY, None) for m, province, city, n in sums for _ in range(n)
    ]
    count_read_by(shard, day, "format 1", len(entries))
    is_allowed = BanState(**shard.rows(USERS).get(user, {})).allowed
    standing = BANNED if not is_valid else ALLOWED if is_allowed else CLEAR
    if not is_valid:
        _count_blacklisted(shard, day, user, [entry[0] for entry in entries])
    number = (int(page[0]) if page else clicks) - len(entries)
    while len(entries) >= PAGE_CLICKS:
        number += PAGE_CLICKS
        shard.rows(USER_ADS).put(
            page_key(join_key(day, user, ad), number), [None, standing, entries[:PAGE_CLICKS], 0]
        )
        del entries[:PAGE_CLICKS]
    if not page:
        shard.rows(USER_ADS).put(key, [clicks, standing, entries, 0])


def _count_blacklisted(shard: Shard, day: str, user: str, times: list[int]) -> None:
    for time_ms in times:
        key = join_key(day, BLACKLIST, quarter_key(time_ms))
        shard.rows(RULE_CLICKS).put(key, [count + 1 for count in shard.rows(RULE_CLICKS).get(key, (0, 0))])
    if times and not is_shared(user):
        key = join_key(day, BLACKLIST, "user", user)
        shard.rows(RULE_TOPS).put(key, shard.rows(RULE_TOPS).get(key, 0) + len(times))


def _tally_ad(shard: Shard, key: str, row: list[int]) -> None:
    day, _, ad = split_key(key)
    add_tallies(shard, NO_ADS, day, tallies_of_format_1(ad, *row))


STEPS = [
    Step(2, USER_ADS, _list_each_click, weight=4),
    Step(2, PROVINCE_ADS, _tally_ad),
    Step(2, COMMANDS, index_command),
]


def from_format_1(batch: Batch) -> None:
    """Add to the `count` agent's batch what format 2 would have sent in place of its older messages."""
    for old, new, is_gross in (
        (channels.GROSS_OF_FORMAT_1, channels.GROSS_BY_CITY, True),
        (channels.INVALID_OF_FORMAT_1, channels.INVALID_BY_CITY, False),
    ):
        for day, items in batch.received(old).items():
            tallies = [
                tally
                for place, clicks in items
                for tally in tallies_of_format_1(
                    split_key(place)[0], *((clicks, 0) if is_gross else (0, clicks))
                )
            ]
            batch.messages += [Message(new.kind, day, items), Message(channels.TALLIES.kind, day, tallies)]
