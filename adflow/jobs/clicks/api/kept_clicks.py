"""Reads a final day's clicks back from the topic that ADFLOW_KEEP_CLICKS fills."""

from collections.abc import Callable
from contextlib import aclosing

import orjson
from aiokafka import TopicPartition, errors

from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.queries.paging import bad_cursor
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api.clicks import END
from adflow.jobs.clicks.listing import ClickFilter, Listed, kept_topic, passes
from adflow.runtime.follow import read_range
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import describe
from adflow.settings import Settings

# A record's time may be the broker's, whose clock can differ from the workers'.
_CLOCK_SLACK_MS = 10 * MINUTE_MS


async def kept_clicks(
    settings: Settings,
    day: str,
    written: dict[str, int],
    only: ClickFilter,
    after: str,
    limit: int,
    has_time: Callable[[], bool],
) -> tuple[list[Listed], str]:
    """As `open_clicks`, in the topic's order. `written` has the clicks that were written in each minute.

    A position is a partition, an offset, and how many of the day's clicks lie before it.
    """
    try:
        first, offset, seen = map(int, (after or "0 0 0").split())
    except ValueError:
        raise bad_cursor() from None
    found: list[Listed] = []
    try:
        async with reading(settings) as reader:
            for partition, span in (await _spans(settings, reader, written)).items():
                if partition.partition < first:
                    continue
                start = max(span.start, offset if partition.partition == first else 0)
                runs = read_range(reader, {partition: start}, {partition: span.stop}, 5000, REQUEST_TIMEOUT_S)
                async with aclosing(runs):
                    async for _, records in runs:
                        for record in (record for record in records if record.key == day.encode()):
                            if len(found) == limit:
                                return found, f"{partition.partition} {record.offset} {seen}"
                            seen += 1
                            if passes(click := orjson.loads(record.value), only):
                                found.append(click)
                        if records and not has_time():
                            return found, f"{partition.partition} {records[-1].offset + 1} {seen}"
    except errors.KafkaError as error:
        raise UnavailableError(f"cannot read the topic {kept_topic(settings)} ({error})") from None
    if seen != sum(written.values()):
        raise UserError(
            f"day: the topic {kept_topic(settings)} holds {seen:,} clicks of {day}, not the "
            f"{sum(written.values()):,} that were written to it; Kafka may have deleted some"
        )
    return found, END


async def _spans(settings: Settings, reader: Reader, written: dict[str, int]) -> dict[TopicPartition, range]:
    """The offsets that were written in those minutes."""
    topic, times = kept_topic(settings), [int(minute) * MINUTE_MS for minute in written]
    async with connected(settings, new_admin(settings)) as admin:
        count = (await describe(admin, [topic]))[topic]
    if count == "forbidden":
        raise UnavailableError(f"Kafka does not let this user read the topic {topic}; grant it the ACL")
    partitions = [TopicPartition(topic, index) for index in range(count if isinstance(count, int) else 0)]
    starts = await reader.offsets(partitions, min(times) - _CLOCK_SLACK_MS)
    ends = await reader.offsets(partitions, max(times) + _CLOCK_SLACK_MS)
    return {partition: range(starts[partition], ends[partition]) for partition in partitions}
