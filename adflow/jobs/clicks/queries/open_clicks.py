"""Finds single clicks among the stored ones of an open day: partition by partition, in the order of arrival.

There is no index, since one would cost every click a further write. A filter reads its own columns of the
whole day, a bounded part in each call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import bad_cursor
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.listing import ClickFilter, Listed, describe_verdict, listed_clicks, verdict_passes
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import CLICK_FIELDS, KEPT_CLICKS
from adflow.lazy import np, pl

_STEP_ROWS = 2_000_000
# The position after every click.
END = "~"


async def open_clicks(
    cluster: Cluster, day: str, only: ClickFilter, position: str, limit: int, has_time: Callable[[], bool]
) -> tuple[list[Listed], str]:
    """Up to `limit` clicks from a position on, and the position to go on from, or END.

    A position is a shard and a click's number.
    """
    count, found = cluster.settings.partitions, list[Listed]()
    try:
        first_shard, start = map(int, (position or "0 0").split())
    except ValueError:
        raise bad_cursor() from None
    for shard in sorted({shard_of(user, count) for user in only["user"]} or range(count)):
        number = None if shard < first_shard else start if shard == first_shard else 0
        while number is not None:
            part: dict[str, Any] = await cluster.ask(
                shard, open_clicks_part, day, only, number, limit - len(found)
            )
            found += part["clicks"]
            number = part["next"]
            if number is not None and (len(found) == limit or not has_time()):
                return found, f"{shard} {number}"
    return found, END


def open_clicks_part(view: View, day: str, only: ClickFilter, start: int, limit: int) -> dict[str, Any]:
    """`next` is the number of the next click that may pass, or None if none does."""
    stored, numbers = Clicks(view.shard, day), np.empty(0, np.int64)
    wanted: dict[str, Any] = {name: only[name] for name in ("user", "ad", "publisher", "ip") if only[name]}
    end = min(stored.rows, start + _STEP_ROWS)
    for clicks in stored.read(list(wanted) or ["time"], start, end):
        tests = (pl.col(name).fill_null(UNKNOWN).is_in(values) for name, values in wanted.items())
        passed = (clicks.filter(*tests) if wanted else clicks)["n"].to_numpy()
        markings, which = stored.markings_of(passed)
        passes = np.array([verdict_passes(describe_verdict(marking.verdict), only) for marking in markings])
        if len(numbers := np.concatenate([numbers, passed[passes[which]]])) > limit:
            numbers, end = numbers[:limit], int(numbers[limit])
            break
    listed = listed_clicks(stored, stored.take(numbers, None)) if len(numbers) else []
    if view.rows(DAY_STATES).get(join_key("mark", day)):
        raise UnavailableError(f"{day} is closing, and its clicks are being deleted; ask again soon")
    return {"clicks": listed, "next": end if end < stored.rows else None}


def click_days_part(view: View, days: list[str]) -> dict[str, Any]:
    """What the days have written to the topic of kept clicks, and the further fields of their clicks."""
    wanted = set(days)
    written = [(*split_key(key), clicks) for key, clicks in view.rows(KEPT_CLICKS).scan()]
    fields = [split_key(key) for key, _ in view.rows(CLICK_FIELDS).scan()]
    return {
        "written": [row for row in written if row[0] in wanted],
        "fields": sorted({field for day, field in fields if day in wanted}),
    }
