"""Finds single clicks among the stored ones of an open day, in the order of user, ad and arrival.

There is no index but the user, since one would cost every click a further write. So any other filter reads
the whole day, a bounded part in each call.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import orjson

from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.listing import ClickFilter, Listed, listed_clicks, passes
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import CLICK_FIELDS, KEPT_CLICKS, USER_ADS
from adflow.jobs.clicks.user_ads import CLICKS, first_number, page_key

_STEP_ROWS = 20_000
# Sorts after the position of every click.
END = "~"


async def open_clicks(
    cluster: Cluster, day: str, only: ClickFilter, after: str, limit: int, has_time: Callable[[], bool]
) -> tuple[list[Listed], str]:
    """Up to `limit` clicks beyond the position `after`, and the position to go on from, or END."""
    count = cluster.settings.partitions
    # Each shard has been read up to its position here.
    reached = dict.fromkeys({shard_of(user, count) for user in only["user"]} or range(count), after)
    found: list[tuple[str, Listed]] = []
    while True:
        shard = min(reached, key=reached.__getitem__)
        sure = [pair for pair in found if pair[0] <= reached[shard]]
        if reached[shard] == END or len(sure) > limit or (reached[shard] != after and not has_time()):
            sure.sort(key=lambda pair: pair[0])
            return [c for _, c in sure[:limit]], sure[limit - 1][0] if len(sure) > limit else reached[shard]
        part: dict[str, Any] | None = await cluster.ask(
            shard, open_clicks_part, day, only, reached[shard], limit
        )
        if part is None:
            raise UnavailableError(f"{day} is closing, and its clicks are being deleted; ask again soon")
        found += part["clicks"]
        reached[shard] = part["reached"]


def open_clicks_part(
    view: View, day: str, only: ClickFilter, after: str, limit: int
) -> dict[str, Any] | None:
    """A click's position is its day, user, ad and number, as a key. None if the day's rows are going."""
    versions, found, reached = Versions(view), [], END
    for count, (key, row) in enumerate(_rows_by_position(view, day, only, after), 1):
        if row is not None:
            pair = join_key(*split_key(key)[:3])
            for number, click in enumerate(listed_clicks(versions, key, row), first_number(key, row)):
                # A page may have been made of a pair's first row after that row was read.
                if (position := page_key(pair, number)) > after and passes(click, only):
                    found.append((position, click))
                after = max(after, position)
        elif key > after:
            after = key
        if len(found) > limit or count > _STEP_ROWS:
            reached = after
            break
    if view.rows(DAY_STATES).get(join_key("mark", day)):
        return None
    return {"clicks": found, "reached": reached}


def _rows_by_position(view: View, day: str, only: ClickFilter, after: str) -> Iterator[tuple[str, Any]]:
    """The rows that may hold clicks beyond `after`. A row is None if none of its clicks can pass.

    A pair's first row has its newest clicks, so it comes after its pages here.
    """
    table, may_pass = view.rows(USER_ADS), _sieve(only)
    held = next(iter(table.load([join_key(*split_key(after)[:3])]).items()), None) if after else None
    prefixes = [[day, user] for user in only["user"]] or [[day]]
    for key, row in chain.from_iterable(table.scan(*p, after=after, sieve=may_pass) for p in prefixes):
        if held and not key.startswith(held[0] + "\t"):
            yield held
            held = None
        if row is not None and row[CLICKS] is not None:
            held = key, row
        else:
            yield key, row
    if held:
        yield held


def _sieve(only: ClickFilter) -> Callable[[bytes, bytes], bool] | None:
    """A quick test of a stored row's bytes, which never fails a row that has a wanted click."""
    if only["ad"]:
        ads = {ad.encode() for ad in only["ad"]}
        return lambda key, _: key.split(b"\t")[2] in ads
    if values := only["ip"] or (() if UNKNOWN in only["publisher"] else only["publisher"]):
        texts = [orjson.dumps(value) for value in values]
        return lambda _, row: any(map(row.__contains__, texts))
    return None


def click_days_part(view: View, days: list[str]) -> dict[str, Any]:
    """What the days have written to the topic of kept clicks, and the further fields of their clicks."""
    wanted = set(days)
    written = [(*split_key(key), clicks) for key, clicks in view.rows(KEPT_CLICKS).scan()]
    fields = [split_key(key) for key, _ in view.rows(CLICK_FIELDS).scan()]
    return {
        "written": [row for row in written if row[0] in wanted],
        "fields": sorted({field for day, field in fields if day in wanted}),
    }
