"""What closing days would leave unpriced, and clearing a day."""

import asyncio
from collections import Counter
from datetime import date
from typing import Annotated
from uuid import uuid4

from aiokafka import TopicPartition, errors

from adflow.engine.days.dates import name_days
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, about
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks import clearing
from adflow.jobs.clicks.api.ads import file_notes
from adflow.jobs.clicks.api.bill import unpriced_ads
from adflow.jobs.clicks.api.days import can_clear_part, clear_part, days, ledger, rejects_by_day
from adflow.jobs.clicks.api.events import count_events
from adflow.jobs.clicks.api.shared import ROUTES, Moved, Tally, name_some, tally
from adflow.jobs.clicks.bills import as_money
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import describe
from adflow.runtime.positions import LogIdentity, compare_logs
from adflow.runtime.tasks import explain
from adflow.settings import Settings
from adflow.web.changes import CommandId, LiveCluster, Reason, origin, submit
from adflow.web.route import LOOKUPS, Shape

# The answer to a clear waits this long for the sums to follow, and then gives the figures so far.
_SETTLE_MS = 5000
_KAFKA_TIMEOUT_S = 30
_NAMED_ADS = 5

_ClearedDay = Annotated[Day, about("An open day. For conversions, any day on which they were made.")]
_ClearedInput = Annotated[clearing.Input, about("Which records to remove. The others stay.")]


class BeforeClosing(Shape):
    unpriced: int
    """The valid clicks of the open days that have no price."""
    waiting: int
    """The rejects of these days that a replay could still take in."""
    undated: int
    """The rejects whose time cannot be read, so that they may be of any day."""
    in_flight: int
    summary: list[str]


@ROUTES.get(
    "/api/days/close",
    "What is unpriced and what waits, before days are closed",
    BeforeClosing,
    under="preview",
)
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


def _topic_of(settings: Settings, input_: clearing.Input) -> str:
    """Raises UserError if the input is off."""
    name = f"{input_.removesuffix('s')}_topic"
    if not (topic := getattr(settings, name)):
        raise UserError(f"input: {input_} are off; set ADFLOW_{name.upper()} on the workers")
    return str(topic)


async def _require_clearable(cluster: Cluster, day: str, input_: clearing.Input, id_: str = "") -> None:
    """A request that has been taken already may be repeated, even once its day is final."""
    _topic_of(cluster.settings, input_)
    can_clear = await cluster.ask(0, can_clear_part, day, input_)
    if not can_clear and await cluster.ask(0, clear_part, day, input_, id_) is None:
        advice = "; see `adflow adjust credit`" * (input_ == "clicks")
        raise UserError(f"day: {day} is final or closing, so its {input_} cannot be cleared{advice}")


def _what_stays(settings: Settings, input_: clearing.Input) -> list[str]:
    if input_ != "clicks":
        return ["No click or bill changes."]
    lines = []
    if settings.impression_topic:
        lines.append(
            "The day's impressions stay, and any that you feed again count twice; "
            "to replace them, clear the day with `--input impressions` too."
        )
    if settings.conversion_topic:
        lines.append("Conversions stay, and count for the new clicks; `--input conversions` removes them.")
    return lines


async def clear_outcome(
    cluster: Cluster, day: str, id_: str, input_: clearing.Input = "clicks"
) -> Answer | None:
    """What a clear has done so far. Once this is not None, no record that is sent will be removed."""
    await _require_clearable(cluster, day, input_, id_)
    sums, settled = Counter[str](), True
    for part in await cluster.gather(clear_part, day, input_, id_):
        if part is None:
            return None
        sums.update({name: int(value) for name, value in part["figures"].items()})
        settled &= part["settled"]
    figures = {name: as_money(value) if name.endswith("amount") else value for name, value in sums.items()}
    return {"day": day, "id": id_, **figures, "settled": settled}


class BeforeClearing(Tally):
    """No impression or conversion is invalid."""

    day: date
    summary: list[str]


@ROUTES.get(
    "/api/days/clear", "What clearing a day would remove", BeforeClearing, under="preview", limit=LOOKUPS
)
async def preview_clear(cluster: Cluster, *, day: _ClearedDay, input_: _ClearedInput = "clicks") -> Answer:
    await _require_clearable(cluster, day, input_)
    effect = "They will be removed, and so will any of that day that Kafka holds unread."
    if input_ == "clicks":
        [row] = (await days(cluster, day=(day,)))["days"] or [tally(0, 0)]
        summary = [
            f"Clicks counted on {day}: {row['gross']:,}, of which {row['valid']:,} are valid.",
            f"{effect} Bans that their offences caused will go, and operators' bans will stay.",
        ]
    else:
        row = tally(await count_events(cluster, day, input_), 0)
        summary = [f"{input_.capitalize()} counted on {day}: {row['gross']:,}.", effect]
    summary += _what_stays(cluster.settings, input_)
    return {"day": day, **tally(row["gross"], row["invalid"]), "summary": summary}


class Clear(Moved):
    day: date
    id: str
    removed: int
    """The records so far, with duplicates. `taken_back` are those that had been counted as valid."""
    settled: bool


class Cleared(Shape):
    cleared: Clear
    summary: list[str]


@ROUTES.post("/api/days/clear", "Remove a day's records so far, as if they had never been sent", Cleared)
async def clear_day(
    cluster: LiveCluster,
    *,
    day: _ClearedDay,
    reason: Reason,
    input_: _ClearedInput = "clicks",
    id_: CommandId = None,
) -> Answer:
    """Once this has answered, the day can be fed again, even while `settled` is false."""
    id_, settings = id_ or uuid4().hex, cluster.settings
    await _require_clearable(cluster, day, input_, id_)
    settled_by_ms = cluster.now_ms() + _SETTLE_MS

    async def outcome() -> Answer | None:
        found = await clear_outcome(cluster, day, id_, input_)
        return found if found and (found["settled"] or cluster.now_ms() > settled_by_ms) else None

    messages = []
    if not await cluster.ask(0, clear_part, day, input_, id_):
        topic = _topic_of(settings, input_)
        topic_id, ends = await _ends_of_input(settings, topic)
        request = clearing.Request(
            id=id_, input=input_, origin=origin(cluster, reason), topic=topic, topic_id=topic_id, ends=ends
        )
        messages.append((clearing.REQUESTS, 0, [request], day))
    advice = f'do not feed {day} until a repeat with "id": "{id_}" has answered'
    cleared = await submit(cluster, messages, outcome, advice)
    of_clicks = [
        f"Valid clicks taken back with them: {cleared['taken_back']:,}, for {cleared['taken_back_amount']}.",
        f"Clicks restored on other days: {cleared['restored']:,}, for {cleared['restored_amount']}.",
    ]
    lines = [
        f"Records of {day} removed: {cleared['removed']:,}.",
        *(of_clicks if input_ == "clicks" else ()),
        f"The day's {input_} can be fed again. Any old ones that are still unread will be removed too.",
        *_what_stays(settings, input_),
    ]
    if not cleared["settled"]:
        lines.append("The work is still under way, so these figures may grow; `adflow audit` has the last.")
    return {"cleared": cleared, "summary": lines}


async def _ends_of_input(settings: Settings, topic: str) -> tuple[str, list[int]]:
    """The topic's id, and the true end of each partition, past any open transaction."""
    try:
        async with (
            asyncio.timeout(_KAFKA_TIMEOUT_S),
            connected(settings, new_admin(settings)) as admin,
            reading(settings, isolation_level="read_uncommitted") as reader,
        ):
            if isinstance(count := (await describe(admin, [topic]))[topic], str):
                raise UnavailableError(f"the topic {topic} is {count}, so nothing was cleared")
            partitions = [TopicPartition(topic, number) for number in range(count)]
            ends = await reader.offsets(partitions, "end")
            logs = await compare_logs(admin, dict.fromkeys(partitions, LogIdentity()))
    except TimeoutError:
        raise UnavailableError("Kafka did not answer in time, so nothing was cleared") from None
    except errors.KafkaError as error:
        raise UnavailableError(f"{explain(error)}; nothing was cleared") from None
    if not logs:
        raise UnavailableError(f"the topic {topic} has no leader, so nothing was cleared; try again shortly")
    return next(iter(logs.values())).current.topic_id, [ends[partition] for partition in partitions]
