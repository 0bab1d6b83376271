"""What a user did on an ad in a day: summed from the detail while that lasts, and stored when it goes."""

from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.tables import EVIDENCE, USER_ADS


def add_evidence(evidence: dict[str, Any] | None, row: list[Any]) -> dict[str, Any]:
    """Add a row of `user_ads` to a row of `evidence`."""
    evidence = evidence or {"gross": 0, "invalid": 0, "minutes": {}}
    _, valid, entries = row
    for minute, _, _, clicks in entries:
        evidence["gross"] += clicks
        evidence["invalid"] += 0 if valid else clicks
        evidence["minutes"][str(minute)] = evidence["minutes"].get(str(minute), 0) + clicks
    return evidence


def keep_evidence(batch: Batch, table: Table, page: list[tuple[str, Any]]) -> None:
    if table is not USER_ADS:
        return
    known_users = blacklist.bans(batch)
    evidence = batch.rows(EVIDENCE)
    for detail_key, row in page:
        day, user, ad, *_ = split_key(detail_key)
        if user in known_users:
            key = join_key(day, user, ad)
            evidence.put(key, add_evidence(evidence.get(key), row))
