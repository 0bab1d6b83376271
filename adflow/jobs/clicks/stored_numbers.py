"""The numbers of the tables that `verify` compares with its recount, as (name, day, key, number)."""

from collections.abc import Iterator

from adflow.admin.replica import ChangelogReplica
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks.recount_rules import MAX_COST
from adflow.jobs.clicks.tables import (
    AD_DAYS,
    AD_PUBLISHERS,
    COUNTS,
    DAY_TOTALS,
    OFFENCES,
    RULE_CLICKS,
    RULE_OFFENCES,
    TOP_ADS,
    TREND,
)
from adflow.jobs.clicks.verdict import is_shared

# By name: the table that holds the number, what it counts, and the parts of its key after the day.
NUMBERS: dict[str, tuple[Table, str, tuple[str, ...]]] = {
    "day gross": (DAY_TOTALS, "gross", ()),
    "day valid": (DAY_TOTALS, "valid", ()),
    "gross": (COUNTS, "gross", ("ad", "province", "city")),
    "valid": (COUNTS, "valid", ("ad", "province", "city")),
    "minute": (TREND, "valid", ("ad", "minute")),
    "rank": (TOP_ADS, "valid", ("province", "position")),
    "ranked ad": (TOP_ADS, "valid", ("province", "ad")),
    "offence": (OFFENCES, "offences", ("user", "ad")),
    "reason": (AD_DAYS, "clicks", ("ad", "reason")),
    "priced": (AD_DAYS, "priced", ("ad", "reason")),
    "cost": (AD_DAYS, "cost in millionths", ("ad", "reason")),
    "publisher": (AD_PUBLISHERS, "clicks", ("ad", "publisher", "reason")),
    "rule marked": (RULE_CLICKS, "marked", ("rule",)),
    "rule invalid": (RULE_CLICKS, "invalid", ("rule",)),
    "rule offence": (RULE_OFFENCES, "offences", ("user", "rule")),
}


def stored_numbers(replica: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for day, row in replica.rows(DAY_TOTALS):
        yield "day gross", day, "", row["gross"]
        yield "day valid", day, "", row["gross"] - row["invalid"]
    for key, (gross, invalid) in replica.rows(COUNTS):
        day, _, rest = key.partition("\t")
        yield "gross", day, rest, gross
        yield "valid", day, rest, gross - invalid
    for key, counts in replica.rows(TREND):
        day, hour, ad = split_key(key)
        yield from (("minute", day, f"{ad}\t{m}", n) for m, n in enumerate(counts, int(hour) * 60) if n)
    for key, ads in replica.rows(TOP_ADS):
        day, kind, province = split_key(key)
        for position, (ad, clicks) in enumerate(ads if kind == "province" else (), 1):
            yield "rank", day, join_key(province, str(position)), clicks
            yield "ranked ad", day, join_key(province, ad), clicks
    for user, day, ad in threshold_offences(replica):
        yield "offence", day, join_key(user, ad), 1
    yield from _stored_verdicts(replica)


def _stored_verdicts(replica: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for key, (reasons, _) in replica.rows(AD_DAYS):
        day, ad = split_key(key)
        for reason, sums in reasons.items():
            for name, number in zip(("reason", "priced", "cost"), sums, strict=True):
                yield name, day, join_key(ad, reason), min(int(number), MAX_COST)
    for key, reasons in replica.rows(AD_PUBLISHERS):
        day, _, rest = key.partition("\t")
        yield from (("publisher", day, join_key(rest, reason), clicks) for reason, clicks in reasons.items())
    for key, (marked, invalid) in replica.rows(RULE_CLICKS):
        day, rule, _ = split_key(key)
        yield "rule marked", day, rule, marked
        yield "rule invalid", day, rule, invalid
    for key, offence in replica.rows(RULE_OFFENCES):
        user, day, _ = split_key(key)
        yield "rule offence", day, join_key(user, offence["rule"]), 1


def threshold_offences(replica: ChangelogReplica) -> Iterator[list[str]]:
    """The user, day and ad of each. Those of a shared id are only history."""
    keys = (split_key(key) for key, _ in replica.rows(OFFENCES))
    return ([user, day, ad] for user, day, ad in keys if not is_shared(user))
