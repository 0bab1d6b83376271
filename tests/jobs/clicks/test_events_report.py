"""`report clicks` with impressions and conversions, from files of several formats."""

import json
import random

import polars as pl
import pytest
from click.testing import CliRunner

from adflow.errors import UserError
from adflow.formats.files import read_file
from adflow.jobs.clicks.click import CONVERSION
from adflow.jobs.clicks.report import REPORT
from adflow.settings import Settings
from tests.jobs.clicks.test_events import random_events, tell
from tests.jobs.clicks.world import DAY, NOON
from tests.recount.clicks import Recount
from tests.recount.events import EventRecount


def one_file(folder, records):
    (path := folder / "events.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = [path, "--where", "event=click"]
    for kind in ("impression", "conversion"):
        flags += [f"--{kind}s", path, f"--{kind}-where", f"event={kind}"]
    return flags


def three_files(folder, records):
    def frame(kind):
        return pl.DataFrame([record for record in records if record["event"] == kind]).drop("event")

    frame("click").write_csv(folder / "clicks.csv")
    frame("impression").rename({"publisher": "site"}).write_parquet(folder / "seen.parquet")
    frame("conversion").write_csv(folder / "made.txt", separator="\t", include_header=False)
    flags = ["--impressions", folder / "seen.parquet", "--impression-fields", "publisher=site"]
    return [folder / "clicks.csv", *flags, "--conversions", folder / "made.txt"]


@pytest.mark.parametrize("save", [one_file, three_files])
def test_a_report_equals_the_recount(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    rng, events = random.Random(3), EventRecount(Recount(threshold=8))
    # So many are read in frames.
    records = random_events(rng, 2000, NOON, NOON + 9 * DAY)
    rng.shuffle(records)
    for record in records:
        tell(events, record)
    flags = [*map(str, save(tmp_path, records)), "--fields", "id=id,publisher=publisher", "--threshold", "8"]

    report = json.loads(CliRunner().invoke(REPORT, [*flags, "--json"], catch_exceptions=False).stdout)

    for by in ("day", "ad", "publisher"):
        rows = report[f"{by}s"]
        assert {(row[by],): row["impressions"] for row in rows} == events.impressions_by(by)
        converted = {(row[by],): row["conversions"] for row in rows if row["conversions"]}
        assert converted == events.conversions_by(by)
        for row in rows:
            assert row["ctr"] == row["valid"] / row["impressions"]
            assert row["cvr"] == (row["conversions"] / row["valid"] if row["valid"] else None)
    assert {(row["impressions"], row["ctr"]) for row in report["counts"]} == {(None, None)}
    converted = {
        (row["day"], row["ad"]): row["conversions"] for row in report["counts"] if row["conversions"]
    }
    assert converted == events.conversions_by("day", "ad")
    assert report["conversions"]["no_click"] == sum(row["no_click"] for row in events.by_own_day())
    assert report["impressions"]["counted"] == events.impressions.total()


def test_a_header_that_shows_the_id_in_another_column_is_refused(tmp_path):
    (path := tmp_path / "orders.csv").write_text(f"time,order,gclid\n{NOON},1001,abc\n")
    with pytest.raises(UserError, match=r"has no column click; .*'gclid'"):
        list(read_file(path, CONVERSION, Settings(_env_file=None), now_ms=NOON))
