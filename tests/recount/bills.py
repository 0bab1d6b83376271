"""A bill, worked out click by click."""

from collections import defaultdict
from decimal import Decimal

COLUMNS = ("ad", "name", "campaign", "advertiser", "cpc", "from")


def as_csv(ads):
    """`ads` are the rows of an ads file, as tuples of its columns."""
    return "".join(",".join(cell or "" for cell in row) + "\n" for row in [COLUMNS, *ads])


def terms_of(ads, ad, day):
    rows = [row for row in ads if row[0] == ad and (row[5] or "") <= day]
    terms = dict(zip(COLUMNS, max(rows, key=lambda row: row[5] or ""), strict=True)) if rows else {}
    return terms | {"advertiser": terms.get("advertiser") or "unknown"}


def bill(verdicts, ads_on, by=("advertiser", "campaign", "ad", "name")):
    """`ads_on` gives the rows of the file that a day is priced by. The result is as `comparable` gives it."""
    lines = defaultdict(
        lambda: dict.fromkeys(("gross", "invalid", "valid", "amount", "waived", "unpriced"), 0)
    )
    for click in verdicts:
        terms = terms_of(ads_on(click["day"]), click["ad"], click["day"])
        price = click.get("cost") or terms.get("cpc")
        line = lines[tuple((terms | click).get(name) for name in by)]
        line["gross"] += 1
        line["valid" if click["valid"] else "invalid"] += 1
        line["amount" if click["valid"] else "waived"] += Decimal(price or 0)
        line["unpriced"] += click["valid"] and price is None
    return dict(lines)


def comparable(lines, by=("advertiser", "campaign", "ad", "name")):
    """A bill's lines from JSON, CSV or SQL."""
    numbers = ("gross", "invalid", "valid", "amount", "waived", "unpriced")
    found = {
        tuple(line[name] or None for name in by): {n: Decimal(line[n]) for n in numbers} for line in lines
    }
    assert len(found) == len(lines)
    return found
