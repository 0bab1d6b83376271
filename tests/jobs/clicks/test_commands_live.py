"""The blacklist's commands as an analyst types them, against one worker."""

import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.chaos.traffic import midday_zone
from tests.cli.console import Console
from tests.recount.clicks import Recount
from tests.support import until, until_equal
from tests.web import conftest as web_fixtures
from tests.web.browser import visit

INPUTS = Path(__file__).parents[2] / "inputs" / "files"
DAY_MS = 86_400_000
NOW_MS = int(time.time() * 1000)
ZONE = midday_zone()
TODAY, YESTERDAY = (Recount(timezone=ZONE).day_of(NOW_MS - age * DAY_MS) for age in range(2))

browser, page = web_fixtures.browser, web_fixtures.page


def start(make_app, lines, **settings):
    app = make_app(timezone=ZONE, jobs="clicks", **settings)
    app.send_lines("click", lines)
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], len(lines))
    return app, Console(app.env(url=worker.url))


@pytest.fixture(scope="module")
def live(make_module_app):
    users = ("twice", "listed", "inserted", "clicked")
    return start(make_module_app, [f"{NOW_MS - age * DAY_MS},p,c,{u},1" for u in users for age in (0, 0, 1)])


@pytest.fixture
def console(live):
    return live[1]


def bans(console):
    return {row["user"]: row["day"] for row in console.json("blacklist", "list")["blacklist"]}


def test_a_command_says_what_it_moved(console):
    ban = ("blacklist", "ban", "twice", "--reason", "r")
    assert "Clicks taken back: 3. Clicks restored: 0." in console.text(*ban, "--day", YESTERDAY)
    text = console.text(*ban, "--day", TODAY)
    assert f"replaces the ban from {YESTERDAY}" in text and "Clicks restored: 1." in text
    assert f"operator ban banned from {TODAY} 0 1 r" in console.text("blacklist", "why", "twice")
    assert "never seen" in console.text("blacklist", "allow", "twcie", "--reason", "r")


def test_an_import_moves_bans_earlier_only_when_asked(console):
    command = ("blacklist", "import", "-", "--reason", "r")
    text = console.text(*command, stdin="listed\nmistyped\n")
    assert "Clicks taken back: 2." in text and "never seen on the open days: 1, such as mistyped" in text
    assert "--move-earlier" in console.text(*command, "--day", YESTERDAY, stdin="listed\n")
    assert bans(console)["listed"] == TODAY
    text = console.text(*command, "--day", YESTERDAY, "--move-earlier", stdin="listed\n")
    assert "moved to an earlier day: 1." in text and "Clicks taken back: 1." in text


def test_a_list_is_read_right_or_refused(console):
    before = bans(console)
    for name in ("ban-column-a.csv", "ban-list-a.txt"):
        assert "--column" in console.error("blacklist", "import", INPUTS / name, "--reason", "r")
    assert bans(console) == before
    console.run("blacklist", "import", INPUTS / "ban-column-a.csv", "--reason", "r", "--column", "ip")
    console.run("blacklist", "import", INPUTS / "ban-export-a.csv", "--reason", "r")
    assert bans(console) == before | {"198.51.100.7": TODAY, "198.51.100.8": TODAY, "-Xk3f": "2021-06-01"}


def test_a_row_from_mysql_is_named_and_people_read_all_open_days(live, console):
    until(lambda: live[0].sql("INSERT INTO black_list VALUES ('inserted')") == [])
    until_equal(lambda: bans(console).get("inserted"), "1999-12-31")
    why, listing = console.text("blacklist", "why", "inserted"), console.text("blacklist", "list")
    assert "on all open days by a row inserted into MySQL's black_list." in why
    assert "inserted all open days" in listing
    assert "1999-12-31" not in why + listing


def test_an_export_imports_again_unchanged(console, tmp_path):
    days = ["1999-12-31", "2021-06-01", YESTERDAY]
    for at, user in enumerate(["=1+1", "'=x", "007", "1e5", 'a,"b"', "用户", "12345678901234567890"]):
        console.run("blacklist", "ban", user, "--reason", "r", "--day", days[at % 3])
    before, file = bans(console), tmp_path / "export.csv"
    file.write_bytes(console.run("blacklist", "list", "--csv").stdout_bytes)
    console.run("blacklist", "import", file, "--reason", "r", "--action", "unban")
    assert bans(console) == {}
    console.run("blacklist", "import", file, "--reason", "r")
    assert bans(console) == before


def test_the_dashboard_says_what_a_command_moved(live, page):
    for user, words in (("clicked", "Clicks taken back: 2."), ("clikced", "never seen")):
        visit(page, live[0].workers[0], user=user)
        drawer = page.get_by_role("dialog")
        expect(drawer).to_contain_text(user)
        drawer.get_by_label("Reason").fill("r")
        drawer.get_by_role("button", name="Ban", exact=True).click()
        expect(drawer.get_by_role("status").filter(has_text="is banned")).to_contain_text(words)


@pytest.mark.slow
def test_a_final_day_is_not_called_empty(make_app, page):
    app, console = start(make_app, [f"{NOW_MS - DAY_MS},p,c,u,1"] * 60, keep_days=1e-6)
    until(lambda: "Final" in console.text("counts"))
    for choices in (f"page=blacklist&day={YESTERDAY}", "page=what-if&threshold=5", "page=keywords&user=u"):
        page.goto("about:blank")
        page.goto(f"{app.workers[0].url}/#{choices}")
        expect(page.get_by_text("detail of final days is gone")).to_be_visible()
    for command in (f"blacklist near --day {YESTERDAY}", "blacklist why u", "what-if --threshold 5"):
        text = console.text(*command.split())
        assert "detail of final days is gone" in text and "No one" not in text
        assert "detail of final days is gone" in console.run(*command.split(), "--csv").stderr


@pytest.mark.slow
def test_two_workers_keep_counting_through_9000_bans_over_900_open_days(make_app):
    lines = [f"{NOW_MS - age * DAY_MS},p,c,u{age * 20 + at},1" for age in range(900) for at in range(20)]
    app, _ = start(make_app, lines, redis_url=None, mysql_url=None)
    first, _ = app.workers[0], app.worker()

    def shards():
        return [worker.get("shards") for worker in first.get("/api/status")["status"]["workers"]]

    until_equal(lambda: [len(owned or ()) for owned in shards()], [2, 2])
    until(first.is_ready)
    owned_before, logs = shards(), [worker.log for worker in app.workers]
    request = {"users": [f"u{2 * n}" for n in range(9000)], "reason": "r", "day": "2001-01-01", "id": "one"}
    started = time.monotonic()
    first.post("/api/blacklist", request)
    answered = time.monotonic()
    app.send_lines("click", [f"{NOW_MS},p,c,newcomer,2"])
    until(lambda: first.get("/api/counts", day=TODAY, ad="2")["counts"])
    counted = time.monotonic()
    until_equal(lambda: first.get("/api/ledger")["ledger"]["valid"], 9001)
    until_equal(
        lambda: sum(row["taken_back"] for row in first.post("/api/blacklist", request)["commands"]), 9000
    )
    print(f"answered after {answered - started:.1f} s; a new click took {counted - answered:.1f} s")
    for worker, before in zip(app.workers, logs, strict=True):
        assert not re.search("WARNING|ERROR", worker.log.removeprefix(before))
    assert shards() == owned_before
