"""The ban rule: who is banned, and which clicks are invalid.

1. Clicks are counted per day, user and ad. A count over the threshold is an offence.
2. A user is banned from the day of their first offence, or from the day that an operator names.
3. Every click of a banned user on that day or later, on any ad, is invalid, even if it was already counted.

Days are ISO dates, so the earlier day is the lesser text.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Action = Literal["ban", "unban", "allow"]

# No click is older, so a ban from this day covers all open days.
FIRST_DAY = "1999-12-31"
# Every phone that opts out of tracking sends the all-zero advertising id, so it is no one user.
SHARED_IDS = ("00000000-0000-0000-0000-000000000000", "0" * 32)


def is_offence(user: str, clicks: int, threshold: int) -> bool:
    """`clicks` are all of the user's clicks on one ad in one day, valid or not."""
    return clicks > threshold and user not in SHARED_IDS


def is_valid(day: str, banned_from: str | None) -> bool:
    """Whether a user's clicks on `day` are valid. `banned_from` is None for a user who is not banned."""
    return banned_from is None or day < banned_from


@dataclass
class BanState:
    """What operators have decided about a user, and the resulting ban day. A row of the `users` table."""

    manual_day: str | None = None
    forgiven_through: str = ""
    allowed: bool = False
    # How many commands have been applied.
    commands: int = 0
    # The last result of `ban_day`, and when it changed.
    banned_from: str | None = None
    changed_ms: int = 0

    def ban_day(self, offence_days: Iterable[str]) -> str | None:
        """The first day whose clicks are invalid, or None. `offence_days` come oldest first."""
        if self.allowed:
            return None
        offence_day = next((day for day in offence_days if day > self.forgiven_through), None)
        return min(filter(None, (self.manual_day, offence_day)), default=None)

    def apply_command(self, action: Action, today: str, day: str | None) -> None:
        """Take in an operator's command. A ban starts on `day`, or today."""
        self.commands += 1
        self.allowed = action == "allow"
        if action == "ban":
            self.manual_day = day or today
        elif action == "unban":
            self.manual_day = None
            self.forgiven_through = max(self.forgiven_through, today)


def watched_from(threshold: int) -> int:
    """The clicks from which a user is near the limit: over half of it, and never a first click."""
    return max(2, threshold // 2 + 1)
