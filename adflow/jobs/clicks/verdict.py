"""Which clicks are invalid, and why.

1. A click is invalid if an enforced rule marks it. `rules/kinds.py` says what a rule marks.
2. A later click of the same day with the same id, user and ad is invalid as `resent`. (A record with the same
   time too is a duplicate, and no click at all.)
3. More clicks than the threshold, by one user on one ad in one day, are an offence. So is breaking a `limit`
   that bans. An id that stands for many people commits none.
4. A user is banned from the day of their first offence, or from the day that an operator names.
5. Every click of a banned user on that day or later, on any ad, is invalid, even if it was already counted.
6. Every click of a user whom an operator has allowed is valid, unless it is resent.

Days are ISO dates, so the earlier day is the lesser text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT, Mode

Action = Literal["ban", "unban", "allow"]

# No click is older, so a ban from this day covers all open days.
FIRST_DAY = "1999-12-31"
# A user's standing on a day. These numbers are stored.
BANNED, CLEAR, ALLOWED = range(3)

# The name in a macro. It needs a letter past F, so that a GUID in braces and an IPv6 address in brackets
# stay ids.
_NAME = "[0-9A-Fa-f_.: -]*[G-Zg-z][0-9A-Za-z_.: -]*"
# An id that stands for many people: the all-zero advertising id of phones that opt out of tracking, what logs
# write for no value, and a macro that was not filled in. Python, RE2 and Rust read this pattern alike.
SHARED_ID = (
    r"^(?:0{32}|0{8}-0{4}-0{4}-0{4}-0{12}|-|unknown"
    rf"|\$?\{{{_NAME}\}}|\{{\{{{_NAME}\}}\}}|\[{_NAME}\]|__{_NAME}__)$"
)
_SHARED_ID = re.compile(SHARED_ID)


class Verdict(NamedTuple):
    # Why the click is invalid, or "" if it is valid.
    reason: str
    # Every rule that marks it, in shadow too, and then the blacklist if its user is banned.
    marked: tuple[str, ...]

    @property
    def is_valid(self) -> bool:
        return not self.reason


def verdict_of(rules: Sequence[tuple[str, Mode]], is_resent: bool, standing: int) -> Verdict:
    """`rules` has the name and mode of each rule that marks the click, in the file's order."""
    marking = [] if standing == ALLOWED else list(rules)
    if is_resent:
        marking.append((RESENT, "enforce"))
    if standing == BANNED:
        marking.append((BLACKLIST, "enforce"))
    reason = next((name for name, mode in marking if mode == "enforce"), "")
    return Verdict(reason, tuple(dict.fromkeys(name for name, _ in marking)))


def standing_on(day: str, banned_from: str | None, is_allowed: bool) -> int:
    return ALLOWED if is_allowed else CLEAR if is_valid(day, banned_from) else BANNED


def is_shared(id_: str) -> bool:
    return _SHARED_ID.match(id_) is not None


def is_offence(user: str, clicks: int, threshold: int) -> bool:
    """`clicks` are all of the user's clicks on one ad in one day, valid or not."""
    return clicks > threshold and not is_shared(user)


def is_valid(day: str, banned_from: str | None) -> bool:
    """Whether a ban spares a user's clicks on `day`. `banned_from` is None for a user who is not banned."""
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
    # What made the last change, so that the audit counts the clicks for it: a version of the rules, the name
    # of a clear, or else 0.
    cause: int | str = 0

    def ban_day(self, offence_days: Iterable[str]) -> str | None:
        """The first day whose clicks are invalid, or None. `offence_days` come oldest first."""
        if self.allowed:
            return None
        offence_day = next((day for day in offence_days if day > self.forgiven_through), None)
        return min(filter(None, (self.manual_day, offence_day)), default=None)

    def apply_command(self, action: Action, today: str, day: str | None) -> None:
        """Take in an operator's command. Only a `day` moves a manual ban later."""
        self.commands += 1
        self.allowed = action == "allow"
        if action == "ban":
            self.manual_day = day or min(self.manual_day or today, today)
        elif action == "unban":
            self.manual_day = None
            self.forgiven_through = max(self.forgiven_through, today)


def watched_from(threshold: int) -> int:
    """The clicks from which a user is near the limit: over half of it, and never a first click."""
    return max(2, threshold // 2 + 1)
