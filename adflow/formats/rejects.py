"""Why a record cannot be used, and how to tell a person."""

from typing import Literal

# These become metric labels, so the set stays small and fixed.
Reason = Literal[
    "empty",
    "too_large",
    "bad_encoding",
    "bad_json",
    "bad_columns",
    "missing_field",
    "bad_id",
    "bad_number",
    "bad_time",
    "too_old",
    "too_far_ahead",
    "ambiguous",
]


class RejectError(ValueError):
    """An unusable record or value. The message says what was wrong."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def quote(text: str, limit: int = 40) -> str:
    """Someone's text, cut short and safe to put in a log, a terminal or JSON."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")
