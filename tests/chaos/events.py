"""Impressions and conversions for the clicks of a run. The two share one topic."""

import json

_HOUR_MS = 3_600_000


def switch_on(app):
    topic = f"in.{app.id}.events"
    for kind in ("impression", "conversion"):
        app.values |= {f"{kind}_topic": topic, f"{kind}_where": f"event={kind}"}
    app.topics.create(topic, 4)


def events_of(random, line, now_ms):
    """Some records that belong to a line of the click topic. A conversion may lie before its click."""
    if not line.startswith("{"):
        return []
    click, made = json.loads(line), []
    if random.random() < 0.5:
        seen = {name: click.get(name) for name in ("time", "ad", "publisher")}
        made.append({"event": "impression", **seen})
    if click.get("id") and random.random() < 0.1:
        wait_ms = random.choice([-1, 0, 5000, _HOUR_MS, 30 * _HOUR_MS])
        made.append(
            {"event": "conversion", "time": min(click["time"] + wait_ms, now_ms), "click": click["id"]}
        )
    return list(map(json.dumps, made))


def tell_events(events, lines):
    """Each impression was in Kafka before its day closed, so `events` must know of no final day."""
    for record in map(json.loads, lines):
        if record["event"] == "impression":
            events.impression(record["time"], record["ad"], record["publisher"])
        else:
            events.conversion(record["time"], record["click"])
