"""Single clicks with their verdicts, as users see them, and how a closing day hands them on."""

from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from adflow.engine.batch import Batch
from adflow.engine.bulk_json import dump_all
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import KEPT_CLICKS
from adflow.jobs.clicks.user_ads import clicks_of, verdicts_of
from adflow.settings import Settings

Listed = dict[str, Any]
# The further fields come between these.
FIRST_COLUMNS = ("time_ms", "day", "user", "ad", "province", "city")
LAST_COLUMNS = ("valid", "reason", "marked_by")


class ClickFilter(TypedDict):
    """A click must pass every part. Each list is sorted, and an empty one passes every click."""

    user: Sequence[str]
    ad: Sequence[str]
    publisher: Sequence[str]
    ip: Sequence[str]
    reason: Sequence[str]
    # A rule that marks the click, in shadow too.
    rule: Sequence[str]
    invalid: bool


def listed_clicks(versions: Versions, key: str, row: list[Any]) -> Iterator[Listed]:
    """The clicks of a row of `user_ads`."""
    day = split_key(key)[0]
    for click, verdict in zip(clicks_of(key, row), verdicts_of(versions, row), strict=True):
        time_ms, province, city, user, ad, extras = click
        yield {
            "time_ms": time_ms,
            "day": day,
            "user": user,
            "ad": ad,
            "province": province,
            "city": city,
            **(extras or {}),
            "valid": verdict.is_valid,
            "reason": verdict.reason or None,
            "marked_by": verdict.marked,
        }


def passes(click: Listed, only: ClickFilter) -> bool:
    return (
        not (only["invalid"] and click["valid"])
        and (not only["user"] or click["user"] in only["user"])
        and (not only["ad"] or click["ad"] in only["ad"])
        and (not only["publisher"] or (click.get("publisher") or UNKNOWN) in only["publisher"])
        and (not only["ip"] or click.get("ip") in only["ip"])
        and (not only["reason"] or click["reason"] in only["reason"])
        and (not only["rule"] or any(rule in only["rule"] for rule in click["marked_by"]))
    )


def kept_topic(settings: Settings) -> str:
    return f"{settings.app_id}-clicks"


def keep_clicks(batch: Batch, rows: Sequence[tuple[str, Any]]) -> None:
    """Write a page of a closed day's clicks to the public topic, in the transaction that deletes them."""
    versions, day = Versions(batch), split_key(rows[0][0])[0]
    lines = dump_all([click for key, row in rows for click in listed_clicks(versions, key, row)])
    batch.emit(kept_topic(batch.settings), [(day.encode(), line) for line in lines])
    key = join_key(day, str(batch.now_ms // MINUTE_MS))
    batch.rows(KEPT_CLICKS).put(key, batch.rows(KEPT_CLICKS).get(key, 0) + len(lines))
