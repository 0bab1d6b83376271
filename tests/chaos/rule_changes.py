"""The rules of a run. Each change is sent from a thread, so that it meets whatever fault comes next."""

import http.client
import threading
import time
from contextlib import suppress

from tests.jobs.clicks.judging.generate import as_toml
from tests.jobs.clicks.judging.planted import RULES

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


class RuleChanges:
    def __init__(self, workers):
        self._workers = workers
        # The text of each version that a worker has confirmed, from version 1 on.
        self.texts = []
        self._sender = None
        self._ended = False

    def is_confirmed(self):
        return not (self._sender and self._sender.is_alive())

    def send_next(self):
        assert self.is_confirmed()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()

    def end(self):
        self._ended = True

    def _send(self):
        version, text = len(self.texts) + 1, as_toml(_IN_TURN[len(self.texts) % len(_IN_TURN)])
        # With its id, a request that a frozen worker sends late changes nothing.
        request = {"text": text, "reason": "chaos", "id": f"version-{version}"}
        while not self._ended:
            for worker in list(self._workers):
                with suppress(OSError, http.client.HTTPException, AssertionError):
                    worker.post("/api/rules", request)
                    self.texts.append(text)
                    return
            time.sleep(0.5)
