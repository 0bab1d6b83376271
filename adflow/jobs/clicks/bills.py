"""What clicks come to: the sums behind a bill, and the amounts that follow from them.

A click's price is its own cost, or else its ad's price that day, or else unknown. Money is counted in whole
millionths, so every sum is exact.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks.ads import NO_TERMS, Ads, Terms
from adflow.jobs.clicks.click import MICROS, to_micros
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS, AD_PUBLISHERS, PUBLISHER_DAYS

# (ad, publisher, reason, clicks, those that have a cost, their cost in millionths)
Tally = tuple[str, str, str, int, int, int]
# By reason: [clicks, those that have a cost, their cost in millionths as text].
Reasons = dict[str, list[Any]]
# The parts of a row of `ad_days`. A row of `ad_months` has one such pair for each of the month's terms.
REASONS, TERMS = range(2)


class Repriced(NamedTuple):
    """The valid clicks whose price or advertiser has changed, and the change in their amount."""

    clicks: int
    micros: int


def add_to_ads(view: View, ads: Ads, day: str, tallies: Sequence[Tally]) -> Repriced:
    """Add to each ad's day and month, and put all of that day's clicks under the file's terms.

    With no file a row keeps its terms, which an earlier release may have given it.
    """
    added: defaultdict[str, Reasons] = defaultdict(dict)
    for ad, _, reason, clicks, priced, micros in tallies:
        total = added[ad].setdefault(reason, [0, 0, 0])
        total[0] += clicks
        total[1] += priced
        total[2] += micros
    days = view.rows(AD_DAYS).load([f"{day}\t{ad}" for ad in added])
    months = view.rows(AD_MONTHS).load([f"{day[:7]}\t{ad}" for ad in added])
    changes = []
    for ad, reasons in added.items():
        row = days.setdefault(f"{day}\t{ad}", [{}, None])
        month = months.setdefault(f"{day[:7]}\t{ad}", [])
        terms = ads.terms_of(ad, day) if ads else row[TERMS]
        if row[TERMS] != terms and row[REASONS]:
            _add_to_month(month, row[TERMS], row[REASONS], -1)
            _add_to_month(month, terms, row[REASONS], 1)
            changes.append(_repriced(row, Terms(*terms or NO_TERMS)))
        row[TERMS] = terms
        add_reasons(row[REASONS], reasons)
        _add_to_month(month, terms, reasons, 1)
    view.rows(AD_DAYS).update(days)
    view.rows(AD_MONTHS).update(months)
    return Repriced(sum(each.clicks for each in changes), sum(each.micros for each in changes))


def _repriced(row: list[Any], new: Terms) -> Repriced:
    old, (clicks, with_cost, _) = Terms(*row[TERMS] or NO_TERMS), row[REASONS].get("", (0, 0, "0"))
    micros = (clicks - with_cost) * (to_micros(new.cpc or "0") - to_micros(old.cpc or "0"))
    if old.advertiser != new.advertiser:
        return Repriced(clicks, micros)
    return Repriced(clicks - with_cost if old.cpc != new.cpc else 0, micros)


def add_to_publishers(view: View, day: str, tallies: Sequence[Tally]) -> None:
    """Add to each ad's publishers, and to each publisher's day."""
    keys = [f"{day}\t{ad}\t{publisher}" for ad, publisher, _, _, _, _ in tallies]
    rows = view.rows(AD_PUBLISHERS).load(set(keys))
    by_publisher: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, (_, publisher, reason, clicks, priced, micros) in zip(keys, tallies, strict=True):
        by_publisher[publisher][reason] += clicks
        reasons = rows.setdefault(key, {})
        old = reasons.pop(reason, 0)
        if isinstance(old, int):
            clicks += old
        else:
            clicks, priced, micros = clicks + old[0], priced + old[1], micros + int(old[2])
        if priced or micros:
            reasons[reason] = [clicks, priced, str(micros)]
        elif clicks:
            reasons[reason] = clicks
    view.rows(AD_PUBLISHERS).update(rows)
    days = view.rows(PUBLISHER_DAYS).load([join_key(day, publisher) for publisher in by_publisher])
    for publisher, added in by_publisher.items():
        added.update(days.get(key := join_key(day, publisher), {}))
        days[key] = {reason: clicks for reason, clicks in added.items() if clicks}
    view.rows(PUBLISHER_DAYS).update(days)


def with_costs(row: dict[str, Any]) -> Reasons:
    """A row of `ad_publishers`, in which a plain number stands for clicks with no cost that is known."""
    return {reason: [sums, 0, "0"] if isinstance(sums, int) else sums for reason, sums in row.items()}


def read_publishers(view: View, key: str, reasons: Reasons) -> dict[str, Reasons]:
    """The sums of a row of `ad_days` by publisher. Raises UserError if they cannot be known."""
    day, ad = split_key(key)
    publishers = {split_key(each)[2]: with_costs(row) for each, row in view.rows(AD_PUBLISHERS).scan(day, ad)}
    # The clicks with a cost whose publisher is not known.
    lacking = {reason: sums[1] for reason, sums in reasons.items() if sums[1]}
    for of_publisher in publishers.values() if lacking else ():
        for reason, (_, with_cost, _) in of_publisher.items():
            lacking[reason] = lacking.get(reason, 0) - with_cost
    # An open day's rows may change between two reads, but it lacks nothing.
    if any(lacking.values()) and view.rows(DAY_STATES).get(join_key("count", day)) != "open":
        for reason in filter(lacking.get, lacking):
            holders = [sums for sums in publishers.values() if reason in sums]
            if len(holders) != 1:
                raise UserError(
                    f"{day} closed under a release that did not sum the clicks' own costs by publisher; "
                    "leave that day out, or try `adflow counts --by publisher`, which reads kept clicks"
                )
            holders[0][reason] = reasons[reason]
    return publishers


def add_reasons(total: Reasons, reasons: Reasons, sign: int = 1) -> None:
    for reason, (clicks, priced, cost) in reasons.items():
        old_clicks, old_priced, old_cost = total.pop(reason, (0, 0, "0"))
        row = [old_clicks + sign * clicks, old_priced + sign * priced, str(int(old_cost) + sign * int(cost))]
        if row != [0, 0, "0"]:
            total[reason] = row


def _add_to_month(month: list[list[Any]], terms: Any, reasons: Reasons, sign: int) -> None:
    line = next((line for line in month if line[TERMS] == terms), None)
    if line is None:
        month.append(line := [{}, terms])
    add_reasons(line[REASONS], reasons, sign)
    if not line[REASONS]:
        month.remove(line)


@dataclasses.dataclass(slots=True)
class Amounts:
    valid: int = 0
    # The price of the valid clicks, and how many of them have none.
    amount: int = 0
    unpriced: int = 0
    # By reason: [invalid clicks, their price].
    waived: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # The ads' prices that were used, and the clicks that had a cost of their own instead.
    prices: set[str] = dataclasses.field(default_factory=set)
    own_cost: int = 0
    # The change in net that adjustments have made.
    adjusted: int = 0

    def add_clicks(self, reasons: Reasons, cpc: str | None) -> None:
        """Add the first part of a row of `ad_days`."""
        price = to_micros(cpc) if cpc else 0
        for reason, (clicks, priced, cost) in reasons.items():
            micros = int(cost) + (clicks - priced) * price
            self.own_cost += priced
            if cpc and clicks > priced:
                self.prices.add(cpc)
            if reason:
                self._waive(reason, clicks, micros)
            else:
                self.valid += clicks
                self.amount += micros
                self.unpriced += 0 if cpc else clicks - priced

    def add_packed(self, packed: Sequence[Any]) -> None:
        valid, amount, unpriced, waived, prices, own_cost, adjusted = packed
        self.valid += valid
        self.amount += int(amount)
        self.unpriced += unpriced
        self.prices.update(prices)
        self.own_cost += own_cost
        self.adjusted += int(adjusted)
        for reason, clicks, micros in waived:
            self._waive(reason, clicks, int(micros))

    def pack(self) -> list[Any]:
        """For another worker. Money is text, since JSON's numbers cannot hold every sum."""
        waived = [(reason, clicks, str(micros)) for reason, (clicks, micros) in self.waived.items()]
        return [
            self.valid,
            str(self.amount),
            self.unpriced,
            waived,
            list(self.prices),
            self.own_cost,
            str(self.adjusted),
        ]

    def describe(self) -> dict[str, Any]:
        invalid = sum(clicks for clicks, _ in self.waived.values())
        return {
            "gross": self.valid + invalid,
            "invalid": invalid,
            "valid": self.valid,
            "amount": as_money(self.amount),
            "waived": as_money(sum(micros for _, micros in self.waived.values())),
            "unpriced": self.unpriced,
            "adjusted": as_money(self.adjusted),
            "net": as_money(self.amount + self.adjusted),
        }

    def describe_prices(self) -> dict[str, Any]:
        return {"prices": list(map(as_money, sorted(map(to_micros, self.prices)))), "own_cost": self.own_cost}

    def describe_reasons(self) -> list[dict[str, Any]]:
        """The most money first."""
        reasons = sorted(self.waived.items(), key=lambda item: (-item[1][1], -item[1][0], item[0]))
        return [{"reason": name, "invalid": n, "waived": as_money(micros)} for name, (n, micros) in reasons]

    def _waive(self, reason: str, clicks: int, micros: int) -> None:
        total = self.waived.setdefault(reason, [0, 0])
        total[0] += clicks
        total[1] += micros


def amounts_of(row: list[Any]) -> Amounts:
    """Those of a row of `ad_days`."""
    amounts = Amounts()
    amounts.add_clicks(row[REASONS], Terms(*row[TERMS] or NO_TERMS).cpc)
    return amounts


def as_money(micros: int) -> str:
    """With two decimal places, or as many more as it takes."""
    whole, part = divmod(abs(micros), MICROS)
    return f"{'-' * (micros < 0)}{whole}.{f'{part:06}'.rstrip('0'):0<2}"
