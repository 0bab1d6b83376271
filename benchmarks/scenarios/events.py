"""Impressions, and clicks whose place is looked up from their address."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
from mmdb_writer import MMDBWriter
from netaddr import IPSet

from benchmarks.harness.backlog import WARM_UP_LINES
from benchmarks.harness.drain import drain
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Sample, Watch
from benchmarks.inputs import Cache, Clicks, Input
from benchmarks.scenarios.clicks import click_rate
from benchmarks.scenarios.workers import Workers
from benchmarks.spellings import Spelling
from benchmarks.workloads import NETWORKS, mixed, placed_by_address
from tests.support import until

_IMPRESSIONS = Spelling("impressions", "concat_ws(',', time, ad, publisher)", {})
_FIELDS = "time,province,city,user,ad,ip"
_WITH_PLACE = Spelling("with-place", f"concat_ws(',', {_FIELDS})", {"click_fields": _FIELDS})
_NO_PLACE = _WITH_PLACE._replace(name="no-place", text="concat_ws(',', time, '', '', user, ad, ip)")


def prepare_impressions(cache: Cache) -> Input:
    """The times, ads and publishers of the usual clicks. What is expected is each ad's number."""
    count = cache.scaled(10_000_000)
    table = cache.table(mixed, count)
    by_ad = (
        dict(duckdb.sql(f"SELECT ad, count(*) FROM '{table}' WHERE n < {end} GROUP BY ad").fetchall())
        for end in (WARM_UP_LINES, count)
    )
    return Input(cache.batches(table, _IMPRESSIONS), count, *by_ad)


class _ImpressionWorkers(Workers):
    def wait(self, expected: dict[str, int], watch: Watch) -> Sample:
        def is_counted() -> bool:
            time.sleep(0.05)
            ledger = self.first.get("/api/ledger")["impressions"]
            return ledger["read"] == sum(expected.values()) and not ledger["in_flight"]

        until(is_counted, 300, "the impressions to be counted")
        end = watch.sample()
        rows = self.first.get("/api/counts", by="ad", limit=10_000)["counts"]
        require_equal("impressions", {row["ad"]: row["impressions"] for row in rows}, expected)
        return end


def impression_rate(rig: Rig, impressions: Input) -> Iterator[Figures]:
    with rig.app() as app:
        app.values["impression_topic"] = f"in.{app.id}.impression"
        yield drain(rig, _ImpressionWorkers(rig, app, "impression", 2), impressions)


def prepare_placed(cache: Cache) -> Clicks:
    return cache.clicks(placed_by_address, 5_000_000, {}, _WITH_PLACE)


def prepare_lookups(cache: Cache) -> tuple[Clicks, Path]:
    """The same clicks without their places, and a database that gives each the place that it had."""

    def write(draft: Path) -> None:
        writer = MMDBWriter(database_type="GeoLite2-City", languages=["en"])
        places = [
            {"subdivisions": [{"names": {"en": f"省{place // 10}"}}], "city": {"names": {"en": f"市{place}"}}}
            for place in range(340)
        ]
        for number in range(NETWORKS):
            network = f"10.{number >> 12}.{number >> 4 & 255}.{number % 16 * 16}/28"
            writer.insert_network(IPSet([network]), places[number % 340])
        writer.to_db_file(str(draft))

    placed = prepare_placed(cache)
    batches = cache.batches(placed.table, _NO_PLACE)
    return replace(placed, batches=batches), cache.make(f"cities-{NETWORKS}.mmdb", write)


def lookup_rate(rig: Rig, prepared: tuple[Clicks, Path]) -> Iterator[Figures]:
    clicks, database = prepared
    yield from click_rate(rig, clicks, geoip=database)
