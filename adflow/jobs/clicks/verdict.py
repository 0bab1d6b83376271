"""Who is banned, and from which day. Days are ISO dates, so the earlier day is the lesser text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Action = Literal["ban", "unban", "allow"]

# No click is older, so a ban from this day covers every open day.
FIRST_DAY = "1999-12-31"
# Every phone that opts out of tracking sends the all-zero advertising id, so it is no one user.
SHARED_IDS = ("00000000-0000-0000-0000-000000000000", "0" * 32)


def is_offence(clicks: int, threshold: int) -> bool:
    """`clicks` are one user's on one ad in one day, valid or not."""
    return clicks > threshold


def watched_from(threshold: int) -> int:
    """The clicks from which a user is near the limit: over half of it, and never a first click."""
    return max(2, threshold // 2 + 1)


@dataclass
class BanState:
    """A row of the `users` table."""

    manual_day: str | None = None
    forgiven_through: str = ""
    allowed: bool = False
    commands: int = 0
    # The verdict, and when it last changed.
    banned_from: str | None = None
    changed_ms: int = 0

    def apply_command(self, action: Action, today: str, day: str | None) -> None:
        self.commands += 1
        self.allowed = action == "allow"
        if action == "ban":
            self.manual_day = day or today
        elif action == "unban":
            self.manual_day = None
            self.forgiven_through = max(self.forgiven_through, today)

    def ban_day(self, offence_days: Iterable[str]) -> str | None:
        """The first day whose clicks are invalid, or None. `offence_days` come oldest first."""
        if self.allowed:
            return None
        offence_day = next((day for day in offence_days if day > self.forgiven_through), None)
        return min(filter(None, (self.manual_day, offence_day)), default=None)


def is_valid(day: str, banned_from: str | None) -> bool:
    return banned_from is None or day < banned_from
