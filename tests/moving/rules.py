"""Clicks with an IP, and two rules files that mark some of them."""

import json

FIELDS = "id=id,ip=ip"
_COMMON = """
[rules.busy_ip]
kind = "limit"
by = ["ip"]
over = {over}
per = "day"

[rules.again]
kind = "repeat"
by = ["user", "ad"]
within = "5m"
"""
FILES = [_COMMON.format(over=40), _COMMON.format(over=25)]


def with_ips(random, clicks):
    """As lines of JSON. Some have an id, and some of those are sent twice."""
    for time_ms, province, city, user, ad in clicks:
        click = {"time": time_ms, "province": province, "city": city, "user": user, "ad": ad}
        click["ip"] = (
            "10.0.0.1" if random.random() < 0.3 else f"10.1.{random.randrange(9)}.{random.randrange(99)}"
        )
        if random.random() < 0.2:
            click["id"] = f"c{random.getrandbits(40)}"
        yield from [json.dumps(click)] * (2 if "id" in click and random.random() < 0.3 else 1)
