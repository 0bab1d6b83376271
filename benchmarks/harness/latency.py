"""Sends clicks at a steady rate, and times the probes among them. A probe is the only click on its ad."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from statistics import quantiles

from confluent_kafka import Producer

from benchmarks.harness.engine import Engine
from benchmarks.harness.kafka import PARTITIONS, TIMEOUT_S, Admin, Tail, client_options
from benchmarks.harness.rig import Figures, Rig

_TICK_S = 0.005
_PROBE_AD = re.compile(rb"probe\d+")
# Low enough for the slowest peer, and as long as the longest commit interval.
_COMMIT_RATE = 100
_COMMIT_SECONDS = 5


def probe_click(number: int) -> str:
    """Less its time."""
    return f"省0,市0,visitor{number},probe{number}"


def send_steadily(
    rig: Rig,
    topic: str,
    clicks: Sequence[str],
    per_s: int,
    arrived: Callable[[Collection[str]], Iterable[str]],
) -> tuple[list[str], list[float]]:
    """Put the present time before each click. Gives the lines as sent, and the probes' delays in seconds.

    `arrived` is given the ads of the probes that are under way, and names those that have a result.
    """
    producer = Producer(client_options(rig.servers.kafka) | {"linger.ms": 0})
    producer.list_topics(topic, TIMEOUT_S)
    lines: list[str] = []
    under_way: dict[str, float] = {}
    delays_s: list[float] = []
    start_s = time.monotonic()
    while under_way or len(lines) < len(clicks):
        elapsed_s = time.monotonic() - start_s
        if elapsed_s > len(clicks) / per_s + rig.patience_s:
            raise AssertionError(f"{len(under_way)} clicks never had a result")
        for click in clicks[len(lines) : int(elapsed_s * per_s) + 1]:
            lines.append(f"{int(time.time() * 1000)},{click}")
            if (ad := click.rpartition(",")[2]).startswith("probe"):
                under_way[ad] = time.monotonic()
            producer.produce(topic, lines[-1], partition=len(lines) % PARTITIONS)
        producer.poll(0)
        time.sleep(_TICK_S)
        for ad in set(arrived(under_way)) & under_way.keys():
            delays_s.append(time.monotonic() - under_way.pop(ad))
    producer.flush(TIMEOUT_S)
    return lines, delays_s


def commit_latency(rig: Rig, engine: Engine) -> Figures:
    """From sending a click until a consumer of committed records has its count."""
    ends = Admin(rig.servers.kafka).committed_ends([engine.counts_topic])
    with closing(Tail(rig.servers.kafka, ends)) as tail:
        list(tail.to_end())

        def arrived(_: object) -> list[str]:
            return [ad.decode() for record in tail.poll() for ad in _PROBE_AD.findall(record.key())]

        clicks = [probe_click(number) for number in range(_COMMIT_RATE * _COMMIT_SECONDS)]
        _, delays_s = send_steadily(rig, engine.input_topic, clicks, _COMMIT_RATE, arrived)
    return percentiles("latency", delays_s, (50, 99))


def percentiles(name: str, delays_s: Sequence[float], which: Sequence[int]) -> Figures:
    cuts = quantiles(delays_s, n=100, method="inclusive")
    return {f"{name}_p{percent}_ms": cuts[percent - 1] * 1000 for percent in which}
