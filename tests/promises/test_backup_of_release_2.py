"""`backups/release-2.adflow` was written by release 2, with rules, resends, prices and a closed day.

`python -m tests.promises.test_backup_of_release_2 FILE` wrote it, at commit 00f1734. Never replace it.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.chaos.comparisons import differences, every_row, in_mysql
from tests.chaos.verdicts import as_listed, expected_clicks, in_bills
from tests.promises.judged_clicks import ADS, FIELDS, RULES, earlier_clicks, later_clicks
from tests.recount.bills import as_csv
from tests.recount.clicks import Recount
from tests.support import App, Servers, until, until_equal

FILE = Path(__file__).with_name("backups") / "release-2.adflow"
OPEN_MS = 1_597_492_800_000  # 2020-08-15, at noon UTC
FINAL_MS = OPEN_MS - 86_400_000
CLICKS = earlier_clicks(FINAL_MS, "final") + earlier_clicks(OPEN_MS, "open")
# The backup's open day stays open however old the file is.
SETTINGS = {"keep_days": 36_000, "history_days": 36_000, "click_fields": FIELDS, "keep_clicks": True}


def write_ads(folder, ads):
    path = Path(folder, "ads.csv")
    path.write_text(as_csv(ads), "utf-8")
    return path


def wait_for_ledger(worker, recount):
    until(lambda: worker.get("/api/ledger")["ledger"].items() >= recount.ledger().items())


def write_backup(path):
    with (
        TemporaryDirectory() as folder,
        Servers(folder) as servers,
        App(folder, servers.kafka, ads=write_ads(folder, ADS), **SETTINGS) as app,
    ):
        app.send("click", CLICKS, partitions=3)
        worker = app.worker()
        app.run("rules", "apply", "-", "--reason", "the first rules", stdin=RULES)
        wait_for_ledger(worker, Recount().add(CLICKS).apply(RULES))
        app.run("days", "close", "--through", "2020-08-14", "--job", "clicks", "--reason", "billed", "--yes")
        assert worker.stop() == 0
        app.run("backup", path)


def test_a_backup_of_release_2_restores(make_app, tmp_path):
    app = make_app(partitions=3, ads=write_ads(tmp_path, ADS), **SETTINGS)
    app.run("restore", FILE, "--yes")
    later = later_clicks(OPEN_MS, "open")
    app.send("click", later)
    worker = app.worker()

    recount = Recount().add(CLICKS).apply(RULES)
    recount.close("2020-08-14")
    wait_for_ledger(worker, recount.add(later))
    until_equal(lambda: differences([*in_mysql(app, recount), *in_bills(app, worker, recount, ADS)]), [])
    listed = every_row(worker, "/api/clicks", "clicks", day="2020-08-15")
    assert as_listed(listed) == expected_clicks(recount, ["2020-08-15"])
    until_equal(lambda: worker.get("/api/rules")["rules"], recount.rule_figures())
    days = worker.get("/api/days")["days"]
    assert [(day["final"], day.get("rules_version")) for day in days] == [(True, 1), (False, None)]


if __name__ == "__main__":
    write_backup(Path(sys.argv[1]).resolve())
