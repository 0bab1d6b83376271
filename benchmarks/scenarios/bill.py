"""A month's bill over many ads, each with a click on every day."""

import time
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from benchmarks.harness.backlog import WARM_UP_LINES
from benchmarks.harness.drain import drain
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Input
from benchmarks.scenarios.workers import JobWorker
from benchmarks.workloads import BILL_DAYS, BILL_MONTH, month
from tests.support import Worker

_ADS = 100_000


def prepare_bill(cache: Cache) -> tuple[Input, Counter[str]]:
    """Also gives each ad's clicks. No user clicks twice, so all are valid."""
    ads = cache.scaled(_ADS)
    count = ads * BILL_DAYS
    clicks = Counter({str(1 + ad): BILL_DAYS for ad in range(ads)})
    return Input(cache.batches(cache.table(month, count)), count, WARM_UP_LINES, count), clicks


def bill_time(rig: Rig, prepared: tuple[Input, Counter[str]]) -> Iterator[Figures]:
    given, clicks = prepared
    prices = {ad: Decimal(1 + int(ad) % 997) / 1000 for ad in clicks}
    rows = (f"{ad},Ad {ad},Advertiser {int(ad) % 500},{price}\n" for ad, price in prices.items())
    ads = rig.folder / "ads.csv"
    ads.write_text("".join(["ad,name,advertiser,cpc\n", *rows]), encoding="utf-8")

    def compare(worker: Worker, valid: int) -> None:
        require_equal("valid clicks", worker.get("/api/ledger")["ledger"]["valid"], valid)

    with rig.app(ads=ads) as app:
        engine = JobWorker(rig, app, "click", compare)
        foreign_cores = drain(rig, engine, given)["foreign_cores"]
        asked_s = time.monotonic()
        lines = engine.first.get("/api/bill", month=BILL_MONTH)["bill"]
        bill_s = time.monotonic() - asked_s
    require_equal("lines of the bill", len(lines), len(clicks))
    amounts = {line["ad"]: Decimal(line["amount"]) for line in lines}
    require_equal("amounts", amounts, {ad: clicks[ad] * price for ad, price in prices.items()})
    yield {
        "records": given.records,
        "bill_lines": len(lines),
        "bill_s": bill_s,
        "foreign_cores": foreign_cores,
    }
