"""The click job's metrics."""

from adflow.engine.state.shard import View
from adflow.jobs.clicks.tables import LEDGER, USERS
from adflow.web.metrics import ShardGauge


def _invalid_clicks(view: View) -> int:
    _gross, invalid = view.rows(LEDGER).get("screen", (0, 0))
    return int(invalid)


def _banned_users(view: View) -> int:
    return sum(bool(row["banned_from"]) for _, row in view.rows(USERS).scan())


METRICS = [
    ShardGauge("adflow_invalid_clicks", "Clicks refused or taken back.", _invalid_clicks),
    ShardGauge("adflow_banned_users", "Users on the blacklist.", _banned_users),
]
