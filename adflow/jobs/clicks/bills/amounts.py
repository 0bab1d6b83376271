"""What clicks come to. A click's price is its own cost, or else its ad's price that day, or else unknown.

Money is counted in whole millionths, so every sum is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adflow.jobs.clicks.click import MICROS, to_micros


@dataclass(slots=True)
class Amounts:
    valid: int = 0
    # The price of the valid clicks, and how many of them have none.
    amount: int = 0
    unpriced: int = 0
    # By reason: [invalid clicks, their price].
    waived: dict[str, list[int]] = field(default_factory=dict)

    def add_clicks(self, reasons: dict[str, Sequence[Any]], cpc: str | None) -> None:
        """Add the first part of a row of `ad_days`."""
        price = to_micros(cpc) if cpc else 0
        for reason, (clicks, priced, cost) in reasons.items():
            micros = int(cost) + (clicks - priced) * price
            if reason:
                self._waive(reason, clicks, micros)
            else:
                self.valid += clicks
                self.amount += micros
                self.unpriced += 0 if cpc else clicks - priced

    def add_packed(self, packed: Sequence[Any]) -> None:
        valid, amount, unpriced, waived = packed
        self.valid += valid
        self.amount += int(amount)
        self.unpriced += unpriced
        for reason, clicks, micros in waived:
            self._waive(reason, clicks, int(micros))

    def pack(self) -> list[Any]:
        """For another worker. Money is text, since JSON's numbers cannot hold every sum."""
        waived = [(reason, clicks, str(micros)) for reason, (clicks, micros) in self.waived.items()]
        return [self.valid, str(self.amount), self.unpriced, waived]

    def describe(self) -> dict[str, Any]:
        invalid = sum(clicks for clicks, _ in self.waived.values())
        return {
            "gross": self.valid + invalid,
            "invalid": invalid,
            "valid": self.valid,
            "amount": as_money(self.amount),
            "waived": as_money(sum(micros for _, micros in self.waived.values())),
            "unpriced": self.unpriced,
        }

    def describe_reasons(self) -> list[dict[str, Any]]:
        """The most money first."""
        reasons = sorted(self.waived.items(), key=lambda item: (-item[1][1], -item[1][0], item[0]))
        return [{"reason": name, "invalid": n, "waived": as_money(micros)} for name, (n, micros) in reasons]

    def _waive(self, reason: str, clicks: int, micros: int) -> None:
        total = self.waived.setdefault(reason, [0, 0])
        total[0] += clicks
        total[1] += micros


def as_money(micros: int) -> str:
    """With two decimal places, or as many more as it takes."""
    whole, part = divmod(abs(micros), MICROS)
    return f"{'-' * (micros < 0)}{whole}.{f'{part:06}'.rstrip('0'):0<2}"
