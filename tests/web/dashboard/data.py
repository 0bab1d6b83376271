"""What the dashboard's tests add to the month of tests/web/month.py."""

import json
from random import Random

from tests.web.month import BOT, DAYS
from tests.web.traffic import MARKUP, ODD_IDS, PLACES, THRESHOLD, at

TOKEN = "a-token-for-the-test"
DAY = DAYS[2]
FINAL_DAYS, CLOSED_THROUGH = ["2020-07-01", "2020-07-02", "2020-07-03"], "2020-07-10"
# The banned bot clicks once at each of 35 publishers, and 411 times at one that has 120 other clicks.
PUBLISHER_DAY = "2020-09-01"
# It has places, odd ids, a user near the limit, impressions and conversions.
PLAIN_DAY = "2020-09-02"
LAST_MS = at(f"{PLAIN_DAY} 09:30")
LONG_ID = "0123456789abcdef" * 6
IMPRESSIONS, CONVERSIONS, STRAY_CONVERSIONS = 500, 6, 2


def click(time_ms, user, ad, place=PLACES[0], **further):
    return {"time": time_ms, "province": place[0], "city": place[1], "user": user, "ad": str(ad), **further}


def more_clicks():
    random = Random(2)
    for day in FINAL_DAYS:
        for number in range(60):
            time_ms = at(day) + random.randrange(86_000_000)
            yield click(
                time_ms, f"july{number}", random.choice([1, 4, 8]), publisher=random.choice(["news", "games"])
            )
        yield from (
            click(at(f"{day} 03:00") + 60_000 * n, "clockwork", 1, publisher="news") for n in range(18)
        )
    noon_ms = at(f"{PUBLISHER_DAY} 12:00")
    yield from (click(noon_ms + n, BOT, 1, publisher=f"tiny{n}") for n in range(35))
    yield from (click(noon_ms + 100 + n, BOT, 1, publisher="big") for n in range(411))
    yield from (click(noon_ms + n, f"honest{n}", 1, publisher="big") for n in range(120))
    for number in range(200):
        time_ms, ad = LAST_MS - random.randrange(7_000_000), random.choice([1, 3, 4])
        yield click(
            time_ms, f"p{number}", ad, random.choice(PLACES), id=f"plain{number}", x_app=f"app{number % 3}"
        )
    yield click(LAST_MS - 6_000_000, "early", 100)
    yield click(LAST_MS - 1_800_000, "earlier", 101)
    yield from (click(LAST_MS - 11_000 * n, "keen", 2) for n in range(THRESHOLD - 2))
    yield from (click(LAST_MS, user, 7) for user in ODD_IDS)
    yield click(LAST_MS, LONG_ID, LONG_ID, (MARKUP, MARKUP), publisher=LONG_ID)


def other_inputs():
    searches = [("火锅", "1"), ("火锅", "2"), ("火锅", "2"), (MARKUP, "1")]
    actions = [("s1", 0, "5"), ("s1", 2, "5"), ("s1", 3, "7"), ("s2", 0, "5"), (MARKUP, 0, "8")]
    clicks = [f"plain{n}" for n in range(CONVERSIONS)] + [f"nothing{n}" for n in range(STRAY_CONVERSIONS)]
    return {
        "search": [f"{PLAIN_DAY}\t{keyword}\t{user}\t北京" for keyword, user in searches],
        "action": [
            action(session, LAST_MS + 1000 * after_s, category) for session, after_s, category in actions
        ],
        "measurement": ["{no event"],
        "impression": [json.dumps({"time": LAST_MS, "ad": "1"})] * IMPRESSIONS,
        "conversion": [json.dumps({"time": LAST_MS + 60_000, "click": name}) for name in clicks],
    }


def action(session, time_ms, category=None):
    fields = {"session_id": session, "action_time": time_ms, "click_category_id": category}
    return json.dumps(fields | {"user_id": 1, "page_id": 1})
