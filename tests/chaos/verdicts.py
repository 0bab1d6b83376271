"""Sets a live app's single clicks, bills and nets beside their recounts, as `comparisons.py` does."""

import json
from collections import Counter

from tests.chaos.comparisons import every_row
from tests.recount.adjustments import nets_of, summary
from tests.recount.bills import bill, comparable
from tests.recount.tables import PRICING

_NUMBERS = ("gross", "invalid", "valid", "amount", "waived", "unpriced")


def in_single_clicks(app, worker, recount, left_out=frozenset()):
    """Each click with its verdict: from the workers, and the final days' from their public topic too."""
    for day in sorted(recount.singles.keys() - recount.expired - left_out):
        listed = every_row(worker, "/api/clicks", "clicks", day=day)
        yield f"clicks of {day}", as_listed(listed), expected_clicks(recount, [day])
    kept = map(json.loads, app.topics.read(f"{app.id}-clicks"))
    kept = (click for click in kept if click["day"] not in left_out)
    yield "kept clicks", as_listed(kept), expected_clicks(recount, recount.final.keys() - left_out)
    figures = worker.get("/api/rules")["rules"], recount.rule_figures()
    yield "rules", *(dict(enumerate(rows)) for rows in figures)


def in_bills(app, worker, recount, ads, closed_with=None):
    """`closed_with` has the rows of the ads file for each day that does not follow `ads`."""

    def ads_on(day):
        return (closed_with or {}).get(day, ads)

    verdicts = recount.verdicts()
    days = {"from": min(recount.singles), "to": max(recount.singles)}
    yield (
        "bill",
        comparable([line for line in worker.get("/api/bill", **days)["bill"] if line["gross"]]),
        bill(verdicts, ads_on),
    )

    def select(name, *columns):
        size = 3 if name != "ad_bill" else 5
        rows = app.sql(f"SELECT CAST(date AS CHAR), {', '.join(columns)} FROM {name}")
        return f"MySQL {name}", {row[:size]: row[size:] for row in rows}

    def lines(by, *numbers):
        made = bill(verdicts, ads_on, ("day", "ad", *by))
        return {key: tuple(line[number] for number in numbers) for key, line in made.items()}

    terms = ("advertiser", "campaign", "name")
    yield *select("ad_bill", "ad_id", *terms, *_NUMBERS), lines(terms, *_NUMBERS)
    reasons = {key: sums for key, sums in lines(["reason"], "invalid", "waived").items() if key[2]}
    yield *select("ad_reason", "ad_id", "reason", "invalid_count", "waived"), reasons
    publishers = lines(["publisher"], "valid", "invalid")
    publishers = {(day, ad, name or "unknown"): sums for (day, ad, name), sums in publishers.items()}
    yield *select("ad_publisher", "ad_id", "publisher", "click_count", "invalid_count"), publishers


def in_adjustments(app, worker, books, first, last):
    """The list, and the nets of these final days: from the route and from MySQL."""
    expected = {each[0]: each for each in books.adjustments}
    listed = map(summary, every_row(worker, "/api/adjustments", "adjustments"))
    yield "adjustments", {each[0]: each for each in listed}, expected
    lines = ("advertiser", "campaign", "ad", "day")
    for level, by in (("day", lines), ("publisher", ("publisher",))):
        answer = worker.get("/api/bill", **{"from": first, "to": last, "by": level})
        yield f"nets by {level}", nets_of(answer["bill"], *by), books.nets(*by)
    select = "SELECT advertiser, campaign, ad_id, CAST(date AS CHAR), amount FROM {} WHERE date <= %s"
    rows = [row for name in ("ad_bill", "ad_adjustment") for row in app.sql(select.format(name), [last])]
    yield (
        "MySQL nets",
        nets_of([dict(zip((*lines, "net"), row, strict=True)) for row in rows], *lines),
        books.nets(*lines),
    )
    amounts = dict(app.sql("SELECT number, SUM(amount) FROM ad_adjustment GROUP BY number"))
    yield (
        "MySQL ad_adjustment",
        {n: amounts.get(n, 0) for n in amounts | expected},
        {n: each[3] for n, each in expected.items()},
    )


def expected_clicks(recount, days):
    marks = recount.marks(days)
    return as_listed(
        click | {"valid": not reason, "reason": reason, "marked_by": names} for click, names, reason in marks
    )


def as_listed(clicks):
    return Counter(
        json.dumps(sorted(item for item in click.items() if item[1] is not None and item[0] not in PRICING))
        for click in clicks
    )
