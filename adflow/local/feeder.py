"""Sends the demo's traffic in real time."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aiokafka.errors import KafkaError

from adflow.errors import UserError
from adflow.local.ads import ads_file
from adflow.local.click_traffic import CLICK_FIELDS
from adflow.local.traffic import Record, Traffic, areas_file
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_producer
from adflow.settings import Settings
from adflow.supervisor import writing_to

# A first run sends this much of the past too, so that the trend has a shape from the start.
_PAST_S = 3600
_MOST_S_AT_ONCE = 300
# The only settings of the user's that apply: the others could refuse the demo's records.
_KEPT = {"app_id", "api_token", "ban_threshold", "cache_mb", "log_format", "partitions", "timezone", "top_n"}


def demo_settings(settings: Settings, folder: Path) -> Settings:
    """Also lays out the files that they name."""
    areas, ads, resources = folder / "areas.csv", folder / "ads.csv", folder / "resources"
    with writing_to(folder):
        resources.mkdir(exist_ok=True)
        areas.write_text(areas_file(), encoding="utf-8")
        ads.write_text(ads_file(), encoding="utf-8")
    undone = {name: Settings.model_fields[name].default for name in settings.model_fields_set - _KEPT}
    own = {
        "areas": areas,
        "ads": ads,
        "resource_dir": resources,
        "join_wait": 30,
        "click_fields": CLICK_FIELDS,
        "impression_topic": "ad-impressions",
        "conversion_topic": "ad-conversions",
    }
    return settings.model_copy(update=undone | own)


@contextmanager
def feeding(settings: Settings, seed: int) -> Iterator[Callable[[], None]]:
    """Feed from a thread. Gives a function that raises what the thread has failed with."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, _feed(settings, seed, stop))
        try:
            yield lambda: running.result() if running.done() else None
        finally:
            stop.set()


async def _feed(settings: Settings, seed: int, stop: threading.Event) -> None:
    folder = settings.resource_dir
    assert folder
    start_s = int(time.time())
    traffic = Traffic(seed, start_s, settings.ban_threshold, settings.zone)
    next_s = start_s if any(folder.iterdir()) else start_s - _PAST_S
    async with connected(settings, new_producer(settings, linger_ms=20)) as producer:
        await _send(producer, settings, traffic.profiles())
        if next_s < start_s:
            await _send(producer, settings, traffic.earlier_days())
        while not stop.is_set():
            # After the machine has slept, the missed hours stay empty.
            next_s = max(next_s, int(time.time()) - 2 * _PAST_S)
            due = range(next_s, int(time.time()) + 1)[:_MOST_S_AT_ONCE]
            for day in set(map(traffic.day_of, due)):
                if not (file := folder / f"cells-{day}.csv").exists():
                    file.write_text(traffic.resource_file(day))
            await _send(producer, settings, (record for time_s in due for record in traffic.second(time_s)))
            next_s += len(due)
            await asyncio.sleep(0 if due else 0.1)


async def _send(producer: Any, settings: Settings, records: Iterable[Record]) -> None:
    try:
        async with asyncio.timeout(2 * REQUEST_TIMEOUT_S):
            sent = [await producer.send(getattr(settings, topic), value) for topic, value in records]
            await asyncio.gather(*sent)
    except (KafkaError, TimeoutError) as error:
        raise UserError(f"Kafka did not take the demo's traffic ({error!r}); start the demo again") from None
