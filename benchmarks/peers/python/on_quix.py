"""The click job on Quix Streams, exactly once, a click at a time.

A second `group_by` is not allowed, so the shuffles are topics. A branch would copy every value, so each step
gives a list of (topic's name, key, value) and one `to_topic` sends them all.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import job
import orjson
from quixstreams import Application, State
from quixstreams.models import Serializer

Sent = list[tuple[str, str, Any]]


class ThirdItem(Serializer):
    def __call__(self, value: tuple[str, str, Any], ctx: object) -> bytes:
        return orjson.dumps(value[2])


def increment(state: State, key: object) -> int:
    clicks = state.get(key, 0) + 1
    state.set(key, clicks)
    return clicks


def route(line: bytes) -> Sent:
    user, click = job.parse(line)
    return [("users", user, (user, *click))]


def screen(click: list[Any], state: State) -> Sent:
    user, day, minute, province, city, ad = click
    place = f"{day},{province}"
    if state.get("banned"):
        return [("provinces", place, (place, city, ad, False))]
    if increment(state, f"{day},{ad}") > job.THRESHOLD:
        state.set("banned", True)
        return [("provinces", place, (place, city, ad, False)), ("bans", user, day)]
    return [("provinces", place, (place, city, ad, True)), ("ads", ad, (ad, minute))]


def count(click: list[Any], state: State) -> Sent:
    place, city, ad, is_valid = click
    gross, valid = state.get(f"{city},{ad}", (0, 0))
    tally = gross + 1, valid + is_valid
    state.set(f"{city},{ad}", tally)
    sent: Sent = [("counts", f"{place},{city},{ad}", tally)]
    if is_valid:
        before = state.get("podium", ())
        if (after := job.climb(before, ad, increment(state, ad))) is not before:
            state.set("podium", after)
            sent.append(("top", place, after))
    return sent


def trend(click: list[Any], state: State) -> Sent:
    ad, minute = click
    return [("minutes", f"{ad},{minute}", increment(state, minute))]


app = Application(
    job.KAFKA,
    auto_offset_reset="earliest",
    commit_interval=job.COMMIT_S,
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    consumer_group=job.ID,
    loglevel="WARNING",
    processing_guarantee="exactly-once",
    producer_extra_config={"linger.ms": 100},
    state_dir=job.FOLDER,
)
topics = {
    name: app.topic(f"{job.ID}-{name}", key_serializer="str", value_serializer=ThirdItem())
    for name in ("users", "provinces", "ads", "bans", "counts", "minutes", "top")
}
steps: list[tuple[Any, Callable[..., Sent]]] = [
    (app.topic(job.INPUT, value_deserializer="bytes"), route),
    (topics["users"], screen),
    (topics["provinces"], count),
    (topics["ads"], trend),
]
for source, step in steps:
    results = app.dataframe(source).apply(step, expand=True, stateful=step is not route)
    results.to_topic(lambda item, *_: topics[item[0]], key=itemgetter(1))
app.run()
