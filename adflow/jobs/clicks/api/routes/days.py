"""The routes of the ledger, the days, the top ads and the trend, and what most answers share."""

from datetime import date, datetime
from typing import Annotated
from uuid import uuid4

from aiokafka import TopicPartition, errors

from adflow.engine.days.dates import name_days
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, about
from adflow.errors import UnavailableError
from adflow.jobs.clicks import clearing
from adflow.jobs.clicks.api.ads import file_notes
from adflow.jobs.clicks.api.bill import unpriced_ads
from adflow.jobs.clicks.api.days import (
    clear_outcome,
    clear_part,
    days,
    ledger,
    rejects_by_day,
    require_clearable,
    top_ads,
)
from adflow.jobs.clicks.api.events import ledgers
from adflow.jobs.clicks.api.operators import CommandId, Reason
from adflow.jobs.clicks.api.shared import name_some, tally
from adflow.jobs.clicks.api.trend import trend
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import describe
from adflow.runtime.positions import LogIdentity, compare_logs
from adflow.runtime.tasks import explain
from adflow.settings import Settings
from adflow.web.changes import CHANGES, confirmed, origin, wait_for
from adflow.web.cluster import WorkerCluster
from adflow.web.limits import LOOKUPS
from adflow.web.route import Route, Shape

# The answer to a clear waits this long for the sums to follow, and then gives the figures so far.
_SETTLE_MS = 5000
_NAMED_ADS = 5

_ClearedDay = Annotated[Day, about("An open day.")]


async def preview_close(cluster: Cluster, *, through: Annotated[Day, about("The last day.")]) -> Answer:
    open_days = [row["day"] for row in (await days(cluster, to=through))["days"] if not row["final"]]
    unpriced = await unpriced_ads(cluster, open_days)
    rejects, closed = await rejects_by_day(cluster), await closed_through(cluster, "clicks")
    figures = {
        "unpriced": sum(unpriced.values()),
        "waiting": sum(row["waiting"] for day, row in rejects["days"].items() if closed < day <= through),
        "undated": rejects["undated"],
        "in_flight": (await ledger(cluster))["in_flight"],
    }
    lines = [f"Open days with clicks: {name_days(open_days) or 'none'}."]
    lines.append(f"Valid clicks with no price: {figures['unpriced']:,}.")
    if unpriced:
        ads = sorted(unpriced, key=lambda ad: (-unpriced[ad], ad))
        named = name_some([f"{ad} ({unpriced[ad]:,})" for ad in ads], _NAMED_ADS)
        lines[-1] += f" Their ads are {named}; price them first with `adflow ads apply`."
    lines.append(f"Clicks of these days that wait as rejects: {figures['waiting']:,}.")
    if figures["undated"]:
        lines[-1] += (
            f" Rejects whose time cannot be read, and which may be of any day: {figures['undated']:,}."
        )
    if figures["waiting"] or figures["undated"]:
        lines[-1] += " See `adflow rejects`; a final day takes no replay."
    if figures["in_flight"]:
        lines.append(f"Clicks in flight, which will still be counted: {figures['in_flight']:,}.")
    return figures | {"summary": [*lines, *file_notes(cluster)]}


async def preview_clear(cluster: Cluster, *, day: _ClearedDay) -> Answer:
    await require_clearable(cluster, day)
    [row] = (await days(cluster, day=(day,)))["days"] or [tally(0, 0)]
    return {
        "day": day,
        **tally(row["gross"], row["invalid"]),
        "summary": [
            f"Clicks counted on {day}: {row['gross']:,}, of which {row['valid']:,} are valid.",
            "They will be removed, and so will any of that day that Kafka holds unread. Bans that their "
            "offences caused will go, and operators' bans will stay.",
        ],
    }


async def clear_day(
    cluster: WorkerCluster, *, day: _ClearedDay, reason: Reason, id_: CommandId = None
) -> Answer:
    """Once this has answered, the day can be fed again, even while `settled` is false."""
    id_, settings = id_ or uuid4().hex, cluster.settings
    await require_clearable(cluster, day, id_)
    settled_by_ms = cluster.now_ms() + _SETTLE_MS

    async def outcome() -> Answer | None:
        found = await clear_outcome(cluster, day, id_)
        return found if found and (found["settled"] or cluster.now_ms() > settled_by_ms) else None

    advice = f'It may still take effect, so do not feed {day} until a repeat with "id": "{id_}" has answered.'
    async with confirmed(advice):
        if not await cluster.ask(0, clear_part, day, id_):
            topic_id, ends = await _ends_of_input(settings)
            request = clearing.Request(
                id=id_,
                origin=origin(cluster, reason),
                topic=settings.click_topic,
                topic_id=topic_id,
                ends=ends,
            )
            await cluster.worker.send(clearing.REQUESTS, 0, [request], day)
        cleared = await wait_for(outcome)
    lines = [
        f"Records of {day} removed: {cleared['removed']:,}.",
        f"Valid clicks taken back with them: {cleared['taken_back']:,}, for {cleared['taken_back_amount']}.",
        f"Clicks restored on other days: {cleared['restored']:,}, for {cleared['restored_amount']}.",
        "The day can be fed again. Any old records that are still unread will be removed too.",
    ]
    if not cleared["settled"]:
        lines.append("The work is still under way, so these figures may grow; `adflow audit` has the last.")
    return {"cleared": cleared, "summary": lines}


async def _ends_of_input(settings: Settings) -> tuple[str, list[int]]:
    """The click topic's id, and the true end of each partition, past any open transaction."""
    topic = settings.click_topic
    try:
        async with (
            connected(settings, new_admin(settings)) as admin,
            reading(settings, isolation_level="read_uncommitted") as reader,
        ):
            if isinstance(count := (await describe(admin, [topic]))[topic], str):
                raise UnavailableError(f"the topic {topic} is {count}, so nothing was cleared")
            partitions = [TopicPartition(topic, number) for number in range(count)]
            ends = await reader.offsets(partitions, "end")
            logs = await compare_logs(admin, dict.fromkeys(partitions, LogIdentity()))
    except errors.KafkaError as error:
        raise UnavailableError(f"{explain(error)}; nothing was cleared") from None
    if not logs:
        raise UnavailableError(f"the topic {topic} has no leader, so nothing was cleared; try again shortly")
    return next(iter(logs.values())).current.topic_id, [ends[partition] for partition in partitions]


class Tally(Shape):
    gross: int
    valid: int
    invalid: int


class RankedAd(Shape):
    ad: str
    clicks: int


class Ledger(Shape):
    """read = valid + invalid + rejected + skipped + duplicate + removed + in_flight"""

    read: int
    valid: int
    invalid: int
    rejected: int
    skipped: int
    duplicate: int
    removed: int
    """The records that `days clear` has removed."""
    in_flight: int


class EventLedger(Shape):
    """read = counted + rejected + skipped + in_flight"""

    read: int
    counted: int
    rejected: int
    skipped: int
    in_flight: int


class Ledgers(Shape):
    ledger: Ledger
    """That of the clicks."""
    impressions: EventLedger | None = None
    conversions: EventLedger | None = None


class DayTotals(Tally):
    day: date
    final: bool
    closes_ms: int | None
    expires_ms: int | None
    rules_version: int | None = None
    """On a final day that closed under rules, their version."""


class Days(Shape):
    days: list[DayTotals]
    """The days with clicks that the answer covers."""
    expired: list[date]
    """The days that it would cover, but whose results are gone."""


class Page(Days):
    next: str | None
    """The cursor of the next page, or null on the last."""


class DetailGone(Shape):
    detail_gone: list[date]
    """The days that are left out, since what the answer needs of them is not kept."""
    note: str | None


class Ranking(Shape):
    day: date
    area: str
    province: str | None = None
    ads: list[RankedAd]
    final: bool


class TopAds(Page):
    top: list[Ranking]


class Hour(Shape):
    start: datetime
    end: datetime
    end_ms: int
    ads: dict[str, list[int]]
    """By ad, the valid clicks in each of the 60 minutes."""


class Trend(Page):
    trend: Hour


class BeforeClosing(Shape):
    unpriced: int
    """The valid clicks of the open days that have no price."""
    waiting: int
    """The rejects of these days that a replay could still take in."""
    undated: int
    """The rejects whose time cannot be read, so that they may be of any day."""
    in_flight: int
    summary: list[str]


class BeforeClearing(Tally):
    day: date
    summary: list[str]


class Moved(Shape):
    """The clicks that became invalid and valid, with their price."""

    taken_back: int
    taken_back_amount: str
    restored: int
    restored_amount: str


class Clear(Moved):
    day: date
    id: str
    removed: int
    """The records so far, with duplicates. `taken_back` are those that had been counted as valid."""
    settled: bool


class Cleared(Shape):
    cleared: Clear
    summary: list[str]


ROUTES = [
    Route(
        "GET", "/api/ledger", "Where every record that was read now stands", ledgers, Ledgers, limit=LOOKUPS
    ),
    Route("GET", "/api/days", "The days that have clicks, with their totals", days, Days, limit=LOOKUPS),
    Route("GET", "/api/top-ads", "Each day's top ads, by area or by province", top_ads, TopAds),
    Route(
        "GET", "/api/trend", "Valid clicks per ad in each minute of an hour", trend, Trend, follows_clock=True
    ),
    Route(
        "GET",
        "/api/days/close",
        "What is unpriced and what waits, before days are closed",
        preview_close,
        BeforeClosing,
        under="preview",
    ),
    Route(
        "GET",
        "/api/days/clear",
        "What clearing a day would remove",
        preview_clear,
        BeforeClearing,
        under="preview",
        limit=LOOKUPS,
    ),
    Route(
        "POST",
        "/api/days/clear",
        "Remove an open day's clicks so far, as if they had never been sent",
        clear_day,
        Cleared,
        limit=CHANGES,
        writes=True,
    ),
]
