"""The click job's metrics."""

from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.shard import View
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.tables import LEDGER, RULE_TOTALS, USERS
from adflow.web.metrics import ShardGauge

# Counting the bans reads every user who has a ban state. Past this many, it is done at most once a minute.
_MANY_USERS = 10_000
# By shard: until when a count may be given again, and that count.
_counted_bans: dict[int, tuple[int, int]] = {}


def _invalid_clicks(view: View) -> int:
    _gross, invalid = view.rows(LEDGER).get("screen", (0, 0))
    return int(invalid)


def _invalid_by_reason(view: View) -> dict[str, int]:
    by_rule = {rule: gained - lost for rule, (gained, lost) in view.rows(RULE_TOTALS).scan()}
    return by_rule | {BLACKLIST: _invalid_clicks(view) - sum(by_rule.values())}


def _banned_users(view: View) -> int:
    until_ms, count = _counted_bans.get(view.shard.index, (0, 0))
    if view.now_ms >= until_ms:
        banned = [bool(row["banned_from"]) for _, row in view.rows(USERS).scan()]
        count = sum(banned)
        if len(banned) > _MANY_USERS:
            _counted_bans[view.shard.index] = (view.now_ms + MINUTE_MS, count)
    return count


METRICS = [
    ShardGauge("adflow_invalid_clicks", "Clicks refused or taken back.", _invalid_clicks),
    ShardGauge(
        "adflow_invalid_clicks_by_reason", "Invalid clicks by their reason.", _invalid_by_reason, "reason"
    ),
    ShardGauge("adflow_banned_users", "Users on the blacklist.", _banned_users),
]
