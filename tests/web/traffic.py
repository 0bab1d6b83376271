"""Two old days of clicks, with a bot, a user near the limit, and ids that are not plain."""

from datetime import datetime
from random import Random
from urllib.parse import quote
from zoneinfo import ZoneInfo

import orjson

from tests.recount.clicks import Recount
from tests.support import until_equal

ZONE, THRESHOLD = "Asia/Shanghai", 20
DAYS = ["2020-08-14", "2020-08-15"]
AREAS = {"河北": "华北", "北京": "华北", "江苏": "华东"}
PLACES = [("河北", "石家庄"), ("河北", "唐山"), ("北京", "北京"), ("江苏", "南京")]
MARKUP = "<img src=x onerror=document.title='hacked'>"
ODD_IDS = ["<script>alert(1)</script>", MARKUP, "a/b", "'; --", "..", "100%2F", "a b+c&d=e#f?", "{x}", "𠮷"]
BAD_LINES = ["a line that is no click", MARKUP]


def at(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(ZONE)).timestamp() * 1000)


LAST_MS = at("2020-08-15 09:30")


def settings(folder):
    areas = folder / "areas.csv"
    areas.write_text("".join(f"{province},{area}\n" for province, area in AREAS.items()), encoding="utf-8")
    return {"timezone": ZONE, "ban_threshold": THRESHOLD, "areas": areas}


def user_path(user):
    return f"/api/blacklist/{quote(' ..' if user == '..' else user, safe='')}"


class Traffic:
    """Sends clicks to an app, and keeps a recount of them."""

    def __init__(self, app):
        self.app = app
        self.recount = Recount(THRESHOLD, ZONE, AREAS)
        self.rejected = 0

    def send(self, clicks):
        for click in clicks:
            self.recount.click(*click)
        names = ("time", "province", "city", "user", "ad")
        self.app.send("click", [orjson.dumps(dict(zip(names, click, strict=True))) for click in clicks], 3)

    def send_two_days(self):
        random = Random(1)
        clicks = [
            (
                end_ms - random.randrange(7_000_000),
                *random.choice(PLACES),
                f"u{number}",
                str(random.randint(1, 6)),
            )
            for end_ms in (at("2020-08-14 22:00"), LAST_MS)
            for number in range(300)
        ]
        clicks += [(LAST_MS - 5000 * number, "河北", "唐山", "bot", "9") for number in range(70)]
        clicks += [(LAST_MS, "北京", "北京", "bot", "1")] * 2
        clicks += [(LAST_MS, "江苏", "南京", "eager", "2")] * (THRESHOLD - 2)
        clicks += [(LAST_MS, MARKUP, MARKUP, "u1", MARKUP)]
        clicks += [(LAST_MS, "北京", "北京", user, "3") for user in ODD_IDS]
        self.send(clicks)
        self.app.send("click", BAD_LINES)
        self.rejected += len(BAD_LINES)

    def ledger(self):
        return self.recount.ledger(self.rejected)

    def settle(self, worker):
        until_equal(lambda: worker.get("/api/ledger")["ledger"], self.ledger())

    def command(self, worker, user, action, **body):
        answer = worker.post(f"{user_path(user)}/{action}", {"reason": "a test", **body})["command"]
        self.recount.command(user, action, answer["time_ms"], body.get("day"))
        return answer


def top_of(answer):
    return {
        (row["day"], row.get("province", row["area"])): [(ad["ad"], ad["clicks"]) for ad in row["ads"]]
        for row in answer["top"]
    }


def counts_of(rows):
    return {
        (row["day"], row["province"], row["city"], row["ad"]): (row["gross"], row["valid"]) for row in rows
    }
