"""What one check of `adflow verify` found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Further differences are counted, but not listed.
_LISTED = 100


class Difference(NamedTuple):
    # A MySQL table, a Redis key or one of adflow's own tables.
    where: str
    row: dict[str, Any]
    # None for no row.
    expected: dict[str, Any] | None
    found: dict[str, Any] | None


@dataclass
class Check:
    name: str
    # None if there was nothing to check; a note says why.
    compared: int | None = None
    different: int = 0
    differences: list[Difference] = field(default_factory=list)
    # Why the check fails, apart from any differences.
    problem: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.different or self.problem)

    def add(self, difference: Difference) -> None:
        self.different += 1
        if len(self.differences) < _LISTED:
            self.differences.append(difference)
