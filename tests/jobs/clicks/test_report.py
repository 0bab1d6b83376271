"""A report judges only once it has every click, and must still equal the recount."""

import random

import pytest

from adflow.formats.records import Layout
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.clicks.report import report_clicks
from adflow.settings import Settings
from tests.jobs.clicks.test_properties import AREA_MAPS, ZONES
from tests.jobs.clicks.world import DAY, random_clicks
from tests.recount.clicks import Recount


@pytest.mark.parametrize("seed", range(16))
async def test_a_report_equals_the_recount_in_any_order_and_round_size(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("adflow.jobs.clicks.report._ROUND_RECORDS", rng.choice([1, 90, 100_000]))
    monkeypatch.setattr("adflow.engine.driver._MEMORY_ROWS", rng.choice([20, 50_000]))
    # With few cells, honest users share one with an offender.
    zone, first_ms = ZONES[seed % len(ZONES)]
    now_ms, areas, threshold = first_ms + 30 * DAY, rng.choice(AREA_MAPS), rng.choice([3, 5, 8])
    settings = Settings(_env_file=None, timezone=zone, ban_threshold=threshold)
    rows = random_clicks(rng, 1500, first_ms, first_ms + 6 * DAY, users=60)
    # One user stays at the threshold, and another passes it by one click.
    rows += [(first_ms, "p", "c", f"edge{more}", "1") for more in (0, 1) for _ in range(threshold + more)]
    rng.shuffle(rows)
    lines = [",".join(map(str, row)) for row in rows]
    recount = Recount(threshold, zone, areas).add(lines)
    pieces = [[line.encode() for line in lines[start : start + 40]] for start in range(0, len(lines), 40)]
    layout = Layout(CLICK, settings)
    chunks = [layout.parse("file", None, range(len(piece)), piece, now_ms) for piece in pieces]

    report = await report_clicks(chunks, settings, now_ms, areas=areas)

    assert report["ledger"] == recount.ledger()
    assert report["ledger"]["valid"] and report["ledger"]["invalid"]
    assert {row["user"]: row["day"] for row in report["blacklist"]} == recount.blacklist()
    assert all(recount.user_counts()[r["day"], r["user"], r["ad"]] > threshold for r in report["blacklist"])
    counts = {
        (r["day"], r["province"], r["city"], r["ad"]): (r["gross"], r["valid"]) for r in report["counts"]
    }
    assert counts == recount.counts()
    for key, by in (("top", "area"), ("top_by_province", "province")):
        top = {(r["day"], r[by]): [(e["ad"], e["clicks"]) for e in r["ads"]] for r in report[key]}
        assert top == recount.top(by)
    assert report["trend"]["ads"] == recount.trend(max(rows)[0])
