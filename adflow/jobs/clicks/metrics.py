"""The click job's metrics, a line in the log for each ban, and what the demo sets up for the job."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import orjson

from adflow.cli.client import Client
from adflow.cli.render import show
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import read_day_states
from adflow.engine.state.shard import Changes, View
from adflow.jobs.clicks.api.routes import HourlyCheck, hourly_check
from adflow.jobs.clicks.bills import amounts_of
from adflow.jobs.clicks.click import mapped_fields
from adflow.jobs.clicks.pricing import ads_version
from adflow.jobs.clicks.rules.file import starting_rules
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.tables import AD_DAYS, LEDGER, RULE_TOTALS, USERS
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.runtime.context import TaskContext
from adflow.runtime.worker import Worker
from adflow.web.metrics import ShardGauge, WorkerMetric

log = logging.getLogger(__name__)

# Writing a line for each of a long list's bans would hold up the worker.
_LOGGED_BANS = 1000
# A sum that reads more rows than this is worked out at most once a minute.
_MANY_ROWS = 10_000


def _sum_of(read_rows: Callable[[View], Iterator[int]]) -> Callable[[View], int]:
    # By shard: until when a sum may be given again, and that sum.
    known: dict[int, tuple[int, int]] = {}

    def read(view: View) -> int:
        until_ms, total = known.get(view.shard.index, (0, 0))
        if view.now_ms >= until_ms:
            total = sum(numbers := list(read_rows(view)))
            if len(numbers) > _MANY_ROWS:
                known[view.shard.index] = (view.now_ms + MINUTE_MS, total)
        return total

    return read


def _invalid_clicks(view: View) -> int:
    _gross, invalid = view.rows(LEDGER).get("screen", (0, 0))
    return int(invalid)


def _invalid_by_reason(view: View) -> dict[str, int]:
    by_rule = {rule: gained - lost for rule, (gained, lost) in view.rows(RULE_TOTALS).scan()}
    return by_rule | {BLACKLIST: _invalid_clicks(view) - sum(by_rule.values())}


def _banned_users(view: View) -> Iterator[int]:
    return (bool(row["banned_from"]) for _, row in view.rows(USERS).scan())


def _unpriced_clicks(view: View) -> Iterator[int]:
    """An app that has neither ads nor costs does not bill, so it lacks no price."""
    if not (view.settings.ads or ads_version(view) or "cost" in mapped_fields(view.settings)):
        return
    for day in (day for day, state in read_day_states(view, "count").items() if state == "open"):
        for _, row in view.rows(AD_DAYS).scan(day):
            yield amounts_of(row).unpriced


def _ads_file_wrong(worker: Worker) -> dict[str, bool]:
    return {"": bool(note["problem"])} if (note := worker.notes.get("ads")) else {}


def _check_of(worker: Worker) -> HourlyCheck | None:
    """Only the worker with shard 0 looks for suspects. It has nothing to say until a check has ended."""
    if "clicks" not in worker.settings.jobs or 0 not in worker.status()["shards"]:
        return None
    check = hourly_check(worker)
    check.start_if_due()
    return check if check.latest["checked_ms"] else None


def _suspects(worker: Worker) -> dict[str, int]:
    if not (check := _check_of(worker)):
        return {}
    return dict.fromkeys(check.new, 0) | Counter(row["finding"] for row in check.latest["suspects"])


def _new_suspects(worker: Worker) -> dict[str, int]:
    return check.new if (check := _check_of(worker)) else {}


METRICS = [
    ShardGauge("adflow_invalid_clicks", "Clicks refused or taken back.", _invalid_clicks),
    ShardGauge(
        "adflow_invalid_clicks_by_reason", "Invalid clicks by their reason.", _invalid_by_reason, "reason"
    ),
    ShardGauge("adflow_banned_users", "Users on the blacklist.", _sum_of(_banned_users)),
    ShardGauge(
        "adflow_unpriced_clicks", "Valid clicks of open days with no price.", _sum_of(_unpriced_clicks)
    ),
    WorkerMetric("adflow_ads_file_wrong", "1 while ADFLOW_ADS cannot be applied.", _ads_file_wrong),
    WorkerMetric("adflow_suspects", "Suspects that are not credited.", _suspects, "finding"),
    WorkerMetric(
        "adflow_new_suspects_total", "Suspects that no earlier check named.", _new_suspects, "finding"
    ),
]


async def log_bans(context: TaskContext) -> None:
    """A service that logs each ban once it is committed. It may name the user, as `forget` keeps a ban."""

    def on_commit(shard: int, tables: list[Changes]) -> None:
        round_ms, bans = context.checkpoints[shard].time_ms, []
        for changes in (each for each in tables if each.table is USERS):
            for key, value in zip(changes.keys, changes.values, strict=True):
                if value and (row := orjson.loads(value))["banned_from"] and row["changed_ms"] == round_ms:
                    bans.append((key[1:].decode(), row))
        for user, row in bans[:_LOGGED_BANS]:
            cause = "by an operator" if row["banned_from"] == row["manual_day"] else "for an offence"
            since = "all open days" if row["banned_from"] == FIRST_DAY else row["banned_from"]
            log.info("Banned %s, from %s: user %s", cause, since, user)
        if len(bans) > _LOGGED_BANS:
            log.info("%d more users are banned in the same batch", len(bans) - _LOGGED_BANS)

    context.commit_listeners.append(on_commit)
    try:
        await asyncio.Event().wait()
    finally:
        context.commit_listeners.remove(on_commit)


def prepare(client: Client) -> None:
    """Apply the starting rules, unless an earlier run has, or its user has applied their own."""
    if not client.get("/api/rules")["version"]:
        client.post("/api/rules", {"text": starting_rules(), "reason": "the demo's starting rules"})
        show("Applied the starting rules. To read them: adflow rules init")
