"""Sets a live app's single clicks and bills beside a `Recount`, as `comparisons.py` does its counts."""

import json
from collections import Counter

from tests.chaos.comparisons import every_row
from tests.recount.bills import bill, comparable

_NUMBERS = ("gross", "invalid", "valid", "amount", "waived", "unpriced")


def in_single_clicks(app, worker, recount):
    """Each click with its verdict: the open days' from the workers, and the final days' from their topic."""
    for day in recount.open_days():
        listed = every_row(worker, "/api/clicks", "clicks", day=day)
        yield f"clicks of {day}", as_listed(listed), expected_clicks(recount, [day])
    kept = map(json.loads, app.topics.read(f"{app.id}-clicks"))
    yield "kept clicks", as_listed(kept), expected_clicks(recount, recount.final)
    figures = worker.get("/api/rules")["rules"], recount.rule_figures()
    yield "rules", *(dict(enumerate(rows)) for rows in figures)


def in_bills(app, worker, recount, ads):
    verdicts = recount.verdicts()
    days = {"from": min(recount.singles), "to": max(recount.singles)}
    yield (
        "bill",
        comparable(worker.get("/api/bill", **days)["bill"]),
        bill(verdicts, lambda _: ads),
    )

    def select(name, *columns):
        size = 3 if name != "ad_bill" else 5
        rows = app.sql(f"SELECT CAST(date AS CHAR), {', '.join(columns)} FROM {name}")
        return f"MySQL {name}", {row[:size]: row[size:] for row in rows}

    def lines(by, *numbers):
        made = bill(verdicts, lambda _: ads, ("day", "ad", *by))
        return {key: tuple(line[number] for number in numbers) for key, line in made.items()}

    terms = ("advertiser", "campaign", "name")
    yield *select("ad_bill", "ad_id", *terms, *_NUMBERS), lines(terms, *_NUMBERS)
    reasons = {key: sums for key, sums in lines(["reason"], "invalid", "waived").items() if key[2]}
    yield *select("ad_reason", "ad_id", "reason", "invalid_count", "waived"), reasons
    publishers = lines(["publisher"], "valid", "invalid")
    publishers = {(day, ad, name or "unknown"): sums for (day, ad, name), sums in publishers.items()}
    yield *select("ad_publisher", "ad_id", "publisher", "click_count", "invalid_count"), publishers


def expected_clicks(recount, days):
    marks = recount.marks(days)
    return as_listed(
        click | {"valid": not reason, "reason": reason, "marked_by": names} for click, names, reason in marks
    )


def as_listed(clicks):
    return Counter(
        json.dumps(sorted(item for item in click.items() if item[1] is not None)) for click in clicks
    )
