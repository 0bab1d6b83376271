"""The click job's metrics."""

from collections import Counter
from collections.abc import Callable, Iterator

from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import read_day_states
from adflow.engine.state.shard import View
from adflow.jobs.clicks.api.routes import HourlyCheck, hourly_check
from adflow.jobs.clicks.bills import amounts_of
from adflow.jobs.clicks.click import mapped_fields
from adflow.jobs.clicks.pricing import ads_version
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.tables import AD_DAYS, LEDGER, RULE_TOTALS, USERS
from adflow.runtime.worker import Worker
from adflow.web.metrics import ShardGauge, WorkerMetric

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
