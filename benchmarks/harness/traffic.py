"""Sends clicks at a steady rate, and times the probes among them. A probe is the only click on its ad."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from confluent_kafka import Producer

from benchmarks.harness.kafka import PARTITIONS, TIMEOUT_S, client_options
from benchmarks.harness.rig import Figures, Rig
from tests.support import App

PER_S = 1000
_PROBE_EVERY = 25
_TICK_S = 0.005
_STRETCH_S = 3


class Traffic:
    """`clicks` gives lines less their time. `sent` holds the lines as they were sent."""

    def __init__(self, rig: Rig, app: App, clicks: Iterator[str]) -> None:
        self.sent: list[str] = []
        self._rig = rig
        self._app = app
        self._clicks = clicks
        self._producer = Producer(client_options(rig.servers.kafka) | {"linger.ms": 0})
        self._producer.list_topics(app.topic("click"), TIMEOUT_S)

    def send(self, seconds: float) -> list[float]:
        """Gives the seconds that each probe took to reach Redis."""
        first, count = len(self.sent), int(seconds * PER_S)
        under_way: dict[str, float] = {}
        delays_s: list[float] = []
        start_s = time.monotonic()
        while under_way or len(self.sent) < first + count:
            elapsed_s = time.monotonic() - start_s
            if elapsed_s > seconds + self._rig.patience_s:
                raise AssertionError(f"{len(under_way)} clicks never reached Redis")
            while len(self.sent) < first + min(count, int(elapsed_s * PER_S) + 1):
                self._send_one(under_way)
            self._producer.poll(0)
            time.sleep(_TICK_S)
            for ad in self._in_redis(list(under_way)):
                delays_s.append(time.monotonic() - under_way.pop(ad))
        self._producer.flush(TIMEOUT_S)
        return delays_s

    def during(self, name: str, change: Callable[[], object]) -> Figures:
        """How long the change takes, and its pause: the longest delay of a probe, then or just after."""

        def timed() -> float:
            time.sleep(1)
            began_s = time.monotonic()
            change()
            return time.monotonic() - began_s

        with ThreadPoolExecutor(1) as pool:
            changing, delays_s = pool.submit(timed), []
            while not changing.done():
                delays_s += self.send(_STRETCH_S)
        return {f"{name}_s": changing.result(), f"{name}_pause_s": max(delays_s + self.send(_STRETCH_S))}

    def _send_one(self, under_way: dict[str, float]) -> None:
        number = len(self.sent)
        if number % _PROBE_EVERY:
            click = next(self._clicks)
        else:
            click = f"省0,市0,prober{number},probe{number}"
            under_way[f"probe{number}"] = time.monotonic()
        self.sent.append(f"{int(time.time() * 1000)},{click}")
        self._producer.produce(self._app.topic("click"), self.sent[-1], partition=number % PARTITIONS)

    def _in_redis(self, ads: list[str]) -> list[str]:
        hours = self._app.redis.hmget(f"{self._app.redis_prefix}last:ads:hour:count", ads) if ads else []
        return [ad for ad, hour in zip(ads, hours, strict=True) if hour]


def percentiles(name: str, delays_s: Sequence[float], which: Sequence[int]) -> Figures:
    cuts = quantiles(delays_s, n=100, method="inclusive")
    return {f"{name}_p{percent}_ms": cuts[percent - 1] * 1000 for percent in which}
