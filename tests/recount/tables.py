"""Sets the rules' stored rows beside what a `Recount` says. It imports nothing of adflow."""

from collections import Counter
from decimal import Decimal

from tests.recount.rules import stands_for_many

_BANNED, _CLEAR, _ALLOWED = range(3)
_RESENT = 0
_QUARTER_MS = 900_000


def stored_verdicts(rows):
    """Each click of `user_ads`, as `Recount.verdicts` gives it. `rows` gives a table's (key parts, value)."""
    versions = {row["version"]: row["rules"] for _, row in rows("rule_versions")} | {0: []}
    for (day, user, ad, *_), (_, standing, entries, version) in rows("user_ads"):
        enforced = [rule for rule in versions[version] if rule["mode"] == "enforce" and standing != _ALLOWED]
        for time_ms, province, city, further, marks in entries:
            reasons = [rule["name"] for rule in enforced if rule["number"] in (marks or ())]
            reasons += ["resent"] * (_RESENT in (marks or ()))
            reason = next(iter(reasons), "blacklist" if standing == _BANNED else None)
            click = {
                "time_ms": time_ms,
                "day": day,
                "user": user,
                "ad": ad,
                "province": province,
                "city": city,
            }
            click |= {name: value for name, value in (further or {}).items() if value}
            yield click | {"valid": not reason, "reason": reason}


def in_rule_tables(rows, recount):
    """Yields (name, actual, expected), all dicts."""
    verdicts = stored_verdicts(rows), recount.verdicts(recount.open_days())
    yield "verdicts", *(Counter(tuple(sorted(click.items())) for click in each) for each in verdicts)
    stored, expected = _stored_sums(rows), _expected_sums(recount)
    for name in ("ad_days", "ad_publishers", "rule_clicks", "rule_tops"):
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
        for reason, clicks in reasons.items():
            _add(sums, ("ad_publishers", *key, reason), clicks=clicks)
    for (day, rule, quarter), (marked, invalid) in rows("rule_clicks"):
        _add(sums, ("rule_clicks", day, rule, int(quarter)), marked=marked, invalid=invalid)
    for key, marked in rows("rule_tops"):
        _add(sums, ("rule_tops", *key), marked=marked)
    return sums


def _expected_sums(recount):
    sums = Counter()
    for click, names, reason in recount.marks():
        day, ad, micros = click["day"], click["ad"], int(Decimal(click.get("cost", 0)) * 1_000_000)
        _add(sums, ("ad_days", day, ad, reason or ""), clicks=1, priced="cost" in click, micros=micros)
        _add(sums, ("ad_publishers", day, ad, click.get("publisher", "unknown"), reason or ""), clicks=1)
        for name in names:
            _add(
                sums,
                ("rule_clicks", day, name, click["time_ms"] // _QUARTER_MS),
                marked=1,
                invalid=name == reason,
            )
            for field in click.keys() & {"user", "ip", "publisher"} if day not in recount.final else ():
                if field != "user" or not stands_for_many(click[field]):
                    _add(sums, ("rule_tops", day, name, field, click[field]), marked=1)
    return sums


def _add(sums, key, **amounts):
    for name, amount in amounts.items():
        sums[*key, name] += amount
