"""Sets the rules' stored rows beside what a `Recount` says. It imports nothing of adflow."""

from collections import Counter
from decimal import Decimal

_QUARTER_MS = 900_000
# What a listed click has from the ads file and the adjustments.
PRICING = ("price", "credited", "billed", "name", "campaign", "advertiser")
_OTHERS = ("marked_by", *PRICING)


def as_verdicts(listed):
    """The rows of `adflow clicks`, as `Recount.verdicts` gives them."""
    for click in listed:
        fields = {name: value for name, value in click.items() if value is not None and name not in _OTHERS}
        yield fields | {"reason": click["reason"]}


def in_rule_tables(rows, listed, recount):
    """Yields (name, actual, expected), all dicts.

    `rows` gives a table's (key parts, value), and `listed` has the clicks of the open days.
    """
    verdicts = as_verdicts(listed), recount.verdicts(recount.open_days())
    yield "verdicts", *(Counter(tuple(sorted(click.items())) for click in each) for each in verdicts)
    stored, expected = _stored_sums(rows), _expected_sums(recount)
    for name in ("ad_days", "ad_publishers", "rule_clicks"):
        yield (
            f"table {name}",
            *({key[1:]: n for key, n in sums.items() if key[0] == name and n} for sums in (stored, expected)),
        )
    offences = Counter((user, day, row["rule"]) for (user, day, _), row in rows("rule_offences"))
    yield "table rule_offences", offences, dict.fromkeys(recount.rule_offences(), 1)
    versions = {day: row.get("rules", 0) for (day,), row in rows("day_totals") if row["final"]}
    kept = recount.final.keys() - recount.expired
    yield "versions of final days", versions, {day: recount.final[day]["version"] for day in kept}


def _stored_sums(rows):
    sums = Counter()
    for key, (reasons, _) in rows("ad_days"):
        for reason, (clicks, priced, micros) in reasons.items():
            _add(sums, ("ad_days", *key, reason), clicks=clicks, priced=priced, micros=int(micros))
    for key, reasons in rows("ad_publishers"):
        for reason, stored in reasons.items():
            _add(
                sums, ("ad_publishers", *key, reason), clicks=stored if isinstance(stored, int) else stored[0]
            )
    for (day, rule, quarter), (marked, invalid) in rows("rule_clicks"):
        _add(sums, ("rule_clicks", day, rule, int(quarter)), marked=marked, invalid=invalid)
    return sums


def _expected_sums(recount):
    sums = Counter()
    # The sums of a bill outlast their day.
    for click, names, reason in recount.marks(recount.singles.keys()):
        day, ad, micros = click["day"], click["ad"], int(Decimal(click.get("cost", 0)) * 1_000_000)
        _add(sums, ("ad_days", day, ad, reason or ""), clicks=1, priced="cost" in click, micros=micros)
        _add(sums, ("ad_publishers", day, ad, click.get("publisher", "unknown"), reason or ""), clicks=1)
        for name in names if day not in recount.expired else ():
            _add(
                sums,
                ("rule_clicks", day, name, click["time_ms"] // _QUARTER_MS),
                marked=1,
                invalid=name == reason,
            )
    return sums


def _add(sums, key, **amounts):
    for name, amount in amounts.items():
        sums[*key, name] += amount
