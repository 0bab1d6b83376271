"""Single clicks with their verdicts, as users see them, and how a closing day hands them on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

from adflow.engine.access.forget import forgotten_through
from adflow.engine.batch import Batch
from adflow.engine.bulk_json import dump_all
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks.blacklist import known_among
from adflow.jobs.clicks.click import STANDARD, UNKNOWN, further_fields
from adflow.jobs.clicks.store import Clicks, span_of
from adflow.jobs.clicks.tables import CLICK_SPANS, EVIDENCE, KEPT_CLICKS
from adflow.jobs.clicks.verdict import Verdict
from adflow.lazy import pl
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


def listed_clicks(stored: Clicks, clicks: pl.DataFrame) -> list[Listed]:
    """`clicks` are some of the stored ones, in order, with all their columns."""
    markings, which = stored.markings_of(clicks["n"].to_numpy())
    verdicts = [describe_verdict(marking.verdict) for marking in markings]
    time_ms, day = pl.col("time").alias("time_ms"), pl.lit(stored.day).alias("day")
    rows = clicks.select(time_ms, day, *STANDARD[1:], *further_fields(clicks.columns)).to_dicts()
    return [row | verdicts[at] for row, at in zip(rows, which.tolist(), strict=True)]


def describe_verdict(verdict: Verdict) -> Listed:
    return {"valid": verdict.is_valid, "reason": verdict.reason or None, "marked_by": verdict.marked}


def passes(click: Listed, only: ClickFilter) -> bool:
    return (
        (not only["user"] or click["user"] in only["user"])
        and (not only["ad"] or click["ad"] in only["ad"])
        and (not only["publisher"] or (click.get("publisher") or UNKNOWN) in only["publisher"])
        and (not only["ip"] or click.get("ip") in only["ip"])
        and verdict_passes(click, only)
    )


def verdict_passes(verdict: Listed, only: ClickFilter) -> bool:
    return (
        not (only["invalid"] and verdict["valid"])
        and (not only["reason"] or verdict["reason"] in only["reason"])
        and (not only["rule"] or any(rule in only["rule"] for rule in verdict["marked_by"]))
    )


def kept_topic(settings: Settings) -> str:
    return f"{settings.app_id}-clicks"


def archive(batch: Batch, table: Table, rows: list[tuple[str, Any]]) -> None:
    """Hand on some blocks of a closed day, in the transaction that deletes them."""
    if table is not CLICK_SPANS:
        return
    day = split_key(rows[0][0])[0]
    stored, start, end = Clicks(batch.shard, day), span_of(*rows[0]).first, span_of(*rows[-1]).end
    _keep_evidence(batch, stored, stored.read_whole(["time", "user", "ad"], start, end))
    if batch.settings.keep_clicks:
        lines = dump_all(
            [click for part in stored.read(None, start, end) for click in listed_clicks(stored, part)]
        )
        batch.emit(kept_topic(batch.settings), [(day.encode(), line) for line in lines])
        key = join_key(day, str(batch.now_ms // MINUTE_MS))
        batch.rows(KEPT_CLICKS).put(key, batch.rows(KEPT_CLICKS).get(key, 0) + len(lines))


def _keep_evidence(batch: Batch, stored: Clicks, clicks: pl.DataFrame) -> None:
    """A final day keeps evidence for the users who have a ban state, unless they have been forgotten."""
    clicks = known_among(replace(batch, stage="screen"), clicks)
    forgotten = forgotten_through(batch, clicks["user"].unique().to_list())
    clicks = clicks.filter(
        ~pl.col("user").is_in([user for user, day in forgotten.items() if stored.day <= day])
    )
    keys = [join_key(stored.day, *pair) for pair in clicks.select("user", "ad").unique().iter_rows()]
    evidence = batch.rows(EVIDENCE).load(keys)
    add_evidence(evidence, stored, clicks)
    batch.rows(EVIDENCE).update(evidence)


def add_evidence(evidence: dict[str, Any], stored: Clicks, clicks: pl.DataFrame) -> None:
    """Add some of the stored clicks to rows of `evidence`."""
    for (user, ad, minute), marking, count in stored.tally(clicks, "user", "ad", pl.col("time") // MINUTE_MS):
        empty = {"gross": 0, "invalid": 0, "minutes": {}, "reasons": {}}
        row = evidence.setdefault(join_key(stored.day, user, ad), empty)
        row["standing"] = marking.standing
        row["minutes"][str(minute)] = row["minutes"].get(str(minute), 0) + count
        row["gross"] += count
        if reason := marking.verdict.reason:
            row["invalid"] += count
            row["reasons"][reason] = row["reasons"].get(reason, 0) + count
