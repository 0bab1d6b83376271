"""What `adflow check` and `adflow verify` have found."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# Further differences are counted, but not listed.
_LISTED = 100


@dataclass(frozen=True)
class Finding:
    # A worker runs despite a warning, but a failure stops it, a job or an output.
    level: Literal["ok", "warning", "failure"]
    subject: str
    # What was found and, unless all is well, what to do.
    text: str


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
