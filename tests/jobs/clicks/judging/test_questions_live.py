"""Questions about an open and a final day, as an analyst types them, against two workers."""

import io
import json
import random
import time
from collections import Counter
from decimal import Decimal
from urllib.request import ProxyHandler, build_opener

import polars as pl

from tests.chaos.traffic import midday_zone
from tests.cli.console import Console, read_csv
from tests.jobs.clicks.judging.generate import FURTHER, random_clicks
from tests.recount.clicks import Recount
from tests.support import until, until_equal


def test_counts_and_exports_equal_the_recount(make_app, tmp_path):
    zone, now_ms = midday_zone(), int(time.time() * 1000)
    (ads := tmp_path / "ads.csv").write_text("ad,name,advertiser,cpc\n1,Red Shoes,Acme,0.125\n")
    fields = ",".join(f"{name}={name}" for name in FURTHER)
    app = make_app(timezone=zone, jobs="clicks", click_fields=fields, ads=ads, redis_url=None, mysql_url=None)
    rows = random_clicks(random.Random(1), 600, now_ms - 90_000_000, now_ms)
    names = ("time", "province", "city", "user", "ad")
    lines = [json.dumps(dict(zip(names, own, strict=True)) | further) for *own, further in rows]
    recount = Recount(timezone=zone).add(lines)
    yesterday, today = recount.open_days()
    app.send_lines("click", lines)
    first, second = app.worker(), app.worker()
    until(lambda: [bool(w["shards"]) for w in first.get("/api/status")["status"]["workers"]] == [True, True])
    until_equal(lambda: second.get("/api/ledger")["ledger"], recount.ledger())
    console, days = Console(app.env(url=second.url)), ("--from", yesterday, "--to", today)
    console.run("days", "close", "--through", yesterday, "--yes")

    clicks, amounts = [], Counter()
    for click, _, reason in recount.marks():
        price = click.get("cost") or ("0.125" if click["ad"] == "1" else None)
        clicks.append((click["time_ms"], click["user"], reason, price and Decimal(price)))
        amounts[click["user"]] += Decimal(price if price and not reason else 0)
    by_user = console.csv("counts", *days, "--by", "user")
    assert {row["user"].strip("'\t"): Decimal(row["amount"]) for row in by_user} == amounts
    assert "1 Red Shoes" in console.text("counts", "--by", "ad", "--ad", "red shoes", "--top", 1)
    assert "did you mean 'Acme'?" in console.error("clicks", "--advertiser", "acme")

    file = tmp_path / "clicks.parquet"
    console.run("clicks", *days, "--parquet", file)
    assert Counter(pl.read_parquet(file).select("time_ms", "user", "reason", "price").rows()) == Counter(
        clicks
    )
    whole = file.read_bytes()
    assert "no day knows" in console.error("clicks", "--campaign", "none", "--parquet", file)
    assert (file.read_bytes(), list(tmp_path.glob(".clicks*"))) == (whole, [])
    console.run("clicks", "--user", "nobody", "--parquet", file)
    assert pl.read_parquet(file).schema == pl.read_parquet(whole).schema

    def download(path):
        return build_opener(ProxyHandler({})).open(first.url + path).read()

    counted = pl.read_parquet(io.BytesIO(download("/api/counts?by=user&parquet=counts")))
    assert dict(counted.select("user", "amount").rows()) == amounts
    bill = read_csv(download(f"/api/bill?from={yesterday}&to={yesterday}&csv=bill"))
    assert {row["final"] for row in bill} == {"true"}
    ranked = read_csv(download("/api/top-ads?csv=top.ads&where=ad:1"))
    assert {(row["ad"], row["name"]) for row in ranked} == {("1", "Red Shoes")}
