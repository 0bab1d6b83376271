"""A month's end by the commands, on real servers: with kills, a repartition and a restore elsewhere."""

import csv
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.chaos.comparisons import differences
from tests.chaos.traffic import CLICK_FIELDS, click_record
from tests.chaos.traps import rig_workers, set_trap
from tests.chaos.verdicts import in_adjustments, in_bills
from tests.jobs.clicks.world import DAY, NOON
from tests.recount.adjustments import Books, nets_of, summary
from tests.recount.bills import as_csv, bill, comparable
from tests.recount.clicks import Recount
from tests.support import until, until_equal
from tests.support.servers import own_kafka

FIRST, LAST = "2020-08-01", "2020-08-31"
MONTH = ("--month", "2020-08")
# The second file corrects one price in time. The third corrects another too late, and adds a forgotten ad.
FILES = [
    [("1", "Shoes", "Summer", "Acme", "1.80", None), ("2", "Hats", None, "Bolt", "5", None)],
    [("1", "Shoes", "Summer", "Acme", "1.80", None), ("2", "Hats", None, "Bolt", "0.500001", None)],
]
FILES.append(
    [("1", "Shoes", "Summer", "Acme", "0.18", None), FILES[1][1], ("3", "Caps", None, "Cora", "0.07", None)]
)
RULES = '[rules.again]\nkind = "repeat"\nby = ["user"]\nwithin = "2h"\n'


class Month:
    def __init__(self, app):
        self.app, self.recount, self._random = app, Recount(ban_threshold := 12), Random(1)
        self.books = Books(self.recount, lambda day: FILES[1])
        app.values |= {"jobs": "clicks", "click_fields": CLICK_FIELDS, "ban_threshold": ban_threshold}
        for number, rows in enumerate(FILES):
            (app.folder / f"ads-{number}.csv").write_text(as_csv(rows))
        (app.folder / "rules.toml").write_text(RULES)

    def feed(self, days, size):
        lines = []
        for number in range(size):
            pick, time_ms = self._random.choice, NOON - self._random.choice(days) * DAY + number * 7000
            further = {
                "id": f"{number}",
                "publisher": pick(["farm", "news", ""]),
                "cost": pick(["0.123456", "", ""]),
            }
            lines.append(
                click_record(time_ms, "p,c", pick(["bot", *range(9), number]), pick("123"), **further)
            )
        self.app.send_lines("click", lines + lines[:3], partitions=3)
        self.recount.add(lines + lines[:3])
        self.catch_up()

    def catch_up(self):
        until_equal(lambda: self.app.workers[-1].get("/api/ledger")["ledger"], self.recount.ledger())

    def run_with_a_kill(self, point, *command):
        """The worker dies under the command, which is then given again."""
        worker, command = self.app.workers[-1], (*command, "--reason", "a test")
        set_trap(worker, f"{point} kill")
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(self.app.run, *command, check=False)
            assert worker.wait() == -signal.SIGKILL
            first.result()
        worker.start()
        again = self.app.run(*command, check=False)
        assert not again.returncode or "was taken back by" in again.stderr, again.stderr

    def check(self):
        app, worker = self.app, self.app.workers[-1]

        def comparisons():
            yield from in_bills(app, worker, self.recount, FILES[1])
            yield from in_adjustments(app, worker, self.books, FIRST, LAST)

        until_equal(lambda: differences(comparisons()), [])
        lines = list(
            csv.DictReader(app.run("bill", *MONTH, "--csv").stdout.removeprefix("\ufeff").splitlines())
        )
        assert nets_of(lines, "advertiser", "ad") == self.books.nets("advertiser", "ad")
        billed = comparable([line for line in lines if line["gross"] != "0"])
        assert billed == bill(self.recount.verdicts(), lambda day: FILES[1])
        listed = json.loads(app.run("adjust", "list", "--json").stdout)["adjustments"]
        assert list(map(summary, listed)) == self.books.adjustments
        app.run("verify")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_nets_survive_a_kill_in_each_step_a_repartition_and_a_new_kafka(make_app, tmp_path):
    month = Month(app := make_app(redis_url=None, partitions=2))
    worker = app.worker(env=rig_workers(app) | {"CHAOS_PAGE_ROWS": "16"})
    app.run("ads", "apply", "ads-0.csv", "--reason", "a test")
    month.feed([0], 400)
    month.run_with_a_kill("clear", "days", "clear", "2020-08-15", "--yes")
    month.recount.clear("2020-08-15")
    month.feed([0, 1, 9], 500)
    month.run_with_a_kill("rulebook-after-commit", "ads", "apply", "ads-1.csv")
    app.run("verify")
    until(lambda: not app.run("days", "close", "--through", LAST, "--yes", check=False).returncode)
    for day in month.recount.open_days():
        month.recount.close(day)
    app.run("ads", "apply", "ads-2.csv", "--reason", "a test")

    month.run_with_a_kill(
        "adjust-before-commit", "adjust", "credit", *MONTH, "--rules", "rules.toml", "--yes"
    )
    month.books.credit(FIRST, LAST, rules=RULES)
    month.run_with_a_kill("adjust-after-commit", "adjust", "reprice", *MONTH, "--yes")
    month.books.reprice(FIRST, LAST, FILES[2])
    month.run_with_a_kill("adjust-after-commit", "adjust", "undo", 1, "--yes")
    month.books.undo(1)
    month.check()

    worker.stop()
    app.run("repartition", 3)
    app.values["partitions"] = 3
    worker = app.worker(env=rig_workers(app))
    app.run("adjust", "credit", *MONTH, "--publisher", "farm", "--reason", "a test", stdin="y\n")
    month.books.credit(FIRST, LAST, lambda click: click.get("publisher") == "farm")
    month.check()

    app.run("backup", tmp_path / "month.adflow")
    worker.stop()
    with own_kafka(tmp_path / "kafka") as kafka:
        kept = {
            name: value for name, value in app.values.items() if name not in ("mysql_url", "redis_prefix")
        }
        month.app = make_app(**kept | {"kafka": kafka.address, "partitions": 1, "tidy": False})
        month.app.run("restore", tmp_path / "month.adflow", "--yes")
        worker = month.app.worker()
        # It reads the first credit's clicks again, so they must still be the same clicks.
        month.app.run("adjust", "undo", 3, "--reason", "a test", "--yes")
        month.books.undo(3)
        month.check()
        worker.kill()
        month.app.sql(f"DROP DATABASE {month.app.id}")
