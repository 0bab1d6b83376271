"""What operators do in a run. Each change is sent from a thread, so it meets whatever fault comes next."""

import http.client
import threading
import time
from contextlib import suppress

from tests.jobs.clicks.judging.generate import as_toml
from tests.jobs.clicks.judging.planted import RULES
from tests.recount.bills import as_csv

_BY_PUBLISHER = {"kind": "limit", "by": ["publisher", "x_slot"], "over": 150, "per": "1m"}
_BY_IP = {"kind": "limit", "by": ["ip"], "over": 40, "per": "1m", "void": "excess"}
_BY_SUBNET = {"kind": "repeat", "by": ["subnet", "ad"], "within": "50ms"}
# No rule here can mark a beacon, which has a user of its own and no further field.
_IN_TURN = [
    RULES,
    {"busy_ip": _BY_IP} | RULES | {"double_click": RULES["double_click"] | {"within": "500ms"}},
    {"busy_ip": _BY_IP | {"mode": "shadow"}, "busy_slot": _BY_PUBLISHER, "same_subnet": _BY_SUBNET}
    | {"spread": RULES["spread"] | {"over": 102}, "crawlers": RULES["crawlers"]},
    dict(reversed(RULES.items()))
    | {"same_subnet": _BY_SUBNET, "spread": RULES["spread"] | {"mode": "shadow"}},
]


_REPEATS = as_toml({"again": {"kind": "repeat", "by": ["ip"], "within": "30s", "where.x_slot.in": ["top"]}})
# Each credit as its route takes it, and as the recount does.
_CREDITS = [
    ({"publisher": ["pub1"]}, {"passes": lambda click: click.get("publisher") == "pub1"}),
    ({"rules": _REPEATS}, {"rules": _REPEATS}),
    ({"ad": ["2"], "province": ["河北"]}, {"passes": lambda click: click["ad"] == "2"}),
]


def ads_of(version):
    """The rows of a version of the ads. Each has other prices, and every third forgets ad 2."""
    return [
        (
            str(ad),
            f"ad {ad}",
            f"campaign {ad % 3}",
            f"advertiser {(ad + version // 3) % 2}",
            f"0.0{ad}{version}1",
            None,
        )
        for ad in range(8)
        if ad != 2 or version % 3 != 1
    ]


class Operator:
    """Sends one change at a time, again and again until some worker confirms it."""

    def __init__(self, workers, ads_file):
        self._workers, self._ads_file = workers, ads_file
        # The text of each version of the rules that a worker has confirmed, from version 1 on.
        self.texts = []
        # The version of the ads in force, and the rows that each earlier day closed with.
        self.ads_version, self.closed_with = 1, {}
        # Each adjustment that was confirmed, with a function that tells it to `Books`.
        self.adjustments = []
        self.clears = 0
        self._sender = None
        self._ended = False
        self._write_ads()

    @property
    def ads(self):
        return ads_of(self.ads_version)

    @property
    def made(self):
        """The answers to the adjustments that changed something."""
        return [answer for answer, _ in self.adjustments if answer["number"]]

    def is_confirmed(self):
        return not (self._sender and self._sender.is_alive())

    def end(self):
        self._ended = True

    def change_rules(self):
        version, text = len(self.texts) + 1, as_toml(_IN_TURN[len(self.texts) % len(_IN_TURN)])
        self._post("/api/rules", f"version-{version}", {"text": text}, lambda _: self.texts.append(text))

    def change_ads(self, final_days):
        """By the file and by the route in turn. No day may be about to close."""
        self.closed_with = dict.fromkeys(final_days, self.ads) | self.closed_with
        version = self.ads_version = self.ads_version + 1
        if version % 2:
            self._write_ads()
            self._keep_trying(lambda worker: worker.get("/api/ads")["version"] == version)
        else:
            self._post("/api/ads", f"ads-{version}", {"text": as_csv(self.ads)})

    def clear(self, day):
        self.clears += 1
        self._post("/api/days/clear", f"clear-{self.clears}", {"day": day})

    def credit(self, first, last):
        request, told = _CREDITS[len(self.adjustments) // 3 % len(_CREDITS)]
        self._adjust(
            "credit", {"from": first, "to": last} | request, lambda books: books.credit(first, last, **told)
        )

    def reprice(self, first, last):
        ads = self.ads
        self._adjust("reprice", {"from": first, "to": last}, lambda books: books.reprice(first, last, ads))

    def undo(self, random):
        made = self.made
        number = random.choice(sorted({each["number"] for each in made} - {each["undoes"] for each in made}))
        self._adjust(f"{number}/undo", {}, lambda books: books.undo(number))

    def ads_on(self, day):
        return self.closed_with.get(day, self.ads)

    def _adjust(self, action, request, tell):
        def note(answer):
            self.adjustments.append((answer["adjustment"], tell))

        self._post(f"/api/adjustments/{action}", f"adjustment-{len(self.adjustments)}", request, note)

    def _post(self, path, id_, request, note=lambda answer: None):
        """With its id, a request that a frozen worker sends late changes nothing."""

        def send(worker):
            note(worker.post(path, request | {"reason": "chaos", "id": id_}))
            return True

        self._keep_trying(send)

    def _keep_trying(self, attempt):
        def run():
            while not self._ended:
                for worker in list(self._workers):
                    with suppress(OSError, http.client.HTTPException, AssertionError):
                        if attempt(worker):
                            return
                time.sleep(0.2)

        assert self.is_confirmed()
        self._sender = threading.Thread(target=run, daemon=True)
        self._sender.start()

    def _write_ads(self):
        (draft := self._ads_file.with_suffix(".new")).write_text(as_csv(self.ads))
        draft.rename(self._ads_file)
