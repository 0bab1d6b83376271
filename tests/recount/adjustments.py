"""Adjustments, click by click: each is the difference of two whole recounts. It imports nothing of adflow."""

from collections import defaultdict
from decimal import Decimal

from tests.recount.bills import terms_of
from tests.recount.rules import marked_by, read_rules


class Books:
    """Tell it each adjustment of a `Recount`'s final days. `ads_on` gives the rows that a day closed with.

    Each gives the adjustment as `summary` does, or None if there was nothing to change.
    """

    def __init__(self, recount, ads_on):
        self._recount, self._ads_on = recount, ads_on
        self.adjustments = []
        # By the number of a credit or a reprice: the clicks or terms that it holds, and that it last held.
        self._held, self._last_held = {}, {}
        self._origins = {}
        self._verdicts = {}

    def credit(self, first, last, passes=lambda click: True, rules=None):
        """`passes` is shown each valid click with its newest advertiser and campaign, and `marked_by`."""
        chosen = {place for place, click in self._billed(first, last) if passes(click)}
        if rules is not None:
            chosen &= {place for day in self._days(first, last) for place in self._marked(day, rules)}
        return self._make("credit", chosen) if chosen else None

    def reprice(self, first, last, ads, ad=(), advertiser=()):
        changed = {}
        for day in self._days(first, last):
            for name in {click["ad"] for click in self._clicks(day)}:
                old, new = self._terms(day, name), _plain(terms_of(ads, name, day))
                is_named = not advertiser or {old["advertiser"], new["advertiser"]} & set(advertiser)
                if old != new and is_named and (not ad or name in ad):
                    changed[day, name] = new
        return self._make("reprice", changed) if changed else None

    def undo(self, number):
        origin = self._origins[number]
        if origin in self._held:
            return self._make("undo", None, origin)
        held = self._last_held[origin]
        return self._make("undo", held - self._credited() if isinstance(held, set) else held, origin)

    def can_undo(self, number):
        return not any(
            later > number and origin == self._origins[number] for later, origin in self._origins.items()
        )

    def nets(self, *by):
        """By these fields of a click, those that are not 0. An empty publisher is "unknown"."""
        sums = defaultdict(Decimal)
        for _, click in self._billed():
            sums[tuple(click.get(name, "unknown") for name in by)] += click["price"] or 0
        return {key: net for key, net in sums.items() if net}

    def _make(self, kind, held, origin=None):
        number, before = len(self.adjustments) + 1, dict(self._billed())
        origin = self._origins[number] = origin or number
        if held is None:
            del self._held[origin]
        else:
            self._held[origin] = self._last_held[origin] = held
        after, clicks, by_advertiser = dict(self._billed()), 0, defaultdict(lambda: (0, Decimal(0)))
        for place in before.keys() | after.keys():
            if (old := before.get(place)) != (new := after.get(place)):
                clicks += 1
                for name in {click["advertiser"] for click in (old, new) if click}:
                    count, amount = by_advertiser[name]
                    by_advertiser[name] = count + 1, amount + _net(new, name) - _net(old, name)
        amount = sum((amount for _, amount in by_advertiser.values()), Decimal(0))
        self.adjustments.append((number, kind, clicks, amount, dict(by_advertiser)))
        return self.adjustments[-1]

    def _billed(self, first="", last="9"):
        """Each valid click that is not credited, by its day and position, with its newest terms and price."""
        credited = self._credited()
        for day in self._days(first, last):
            terms = {ad: self._terms(day, ad) for ad in {click["ad"] for click in self._clicks(day)}}
            for position, click in enumerate(self._clicks(day)):
                if click["valid"] and (day, position) not in credited:
                    advertiser, campaign, cpc = terms[click["ad"]].values()
                    price = Decimal(click["cost"]) if "cost" in click else cpc
                    yield (
                        (day, position),
                        click | {"advertiser": advertiser, "campaign": campaign, "price": price},
                    )

    def _credited(self):
        return set().union(*(held for held in self._held.values() if isinstance(held, set)))

    def _terms(self, day, ad):
        for _, held in sorted(self._held.items(), reverse=True):
            if isinstance(held, dict) and (day, ad) in held:
                return held[day, ad]
        return _plain(terms_of(self._ads_on(day), ad, day))

    def _marked(self, day, text):
        clicks, allowed = self._clicks(day), self._recount.final[day]["allowed"]
        for rule in read_rules(text, {}).values():
            for position in marked_by(rule, clicks, self._recount.zone):
                if rule.get("mode", "enforce") == "enforce" and clicks[position]["user"] not in allowed:
                    yield day, position

    def _days(self, first, last):
        return sorted(day for day in self._recount.final if first <= day <= last)

    def _clicks(self, day):
        if day not in self._verdicts:
            marks = self._recount.marks([day])
            self._verdicts[day] = [
                c | {"valid": not reason, "marked_by": names} for c, names, reason in marks
            ]
        return self._verdicts[day]


def summary(adjustment):
    """Of an adjustment in an answer: its number, kind, clicks and amount, and the last two by advertiser."""
    advertisers = {
        row["advertiser"]: (row["clicks"], Decimal(row["amount"])) for row in adjustment["advertisers"]
    }
    return (
        adjustment["number"],
        adjustment["kind"],
        adjustment["clicks"],
        Decimal(adjustment["amount"]),
        advertisers,
    )


def nets_of(lines, *by, column="net"):
    """A bill's lines from JSON, CSV or SQL, as `Books.nets` gives them."""
    sums = defaultdict(Decimal)
    for line in lines:
        sums[tuple(line[name] or None for name in by)] += Decimal(line[column])
    return {key: net for key, net in sums.items() if net}


def _plain(terms):
    cpc = terms.get("cpc")
    return {"advertiser": terms["advertiser"], "campaign": terms.get("campaign"), "cpc": cpc and Decimal(cpc)}


def _net(click, advertiser):
    return (click["price"] or 0) if click and click["advertiser"] == advertiser else 0
