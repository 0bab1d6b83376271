"""Pages of a listing that is spread over the shards.

A listing is ordered by a text key. Each shard gives its first `Page.fetch` rows beyond `Page.after`, as
[key, ...], so a row that arrives between two pages neither repeats nor hides another.
"""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from adflow.errors import UserError

_CURSOR_MARK = "after:"


class Page:
    def __init__(self, limit: int, cursor: str | None) -> None:
        self.limit = limit
        # One row more tells whether another page follows.
        self.fetch = self.limit + 1
        self.after = _read_cursor(cursor) if cursor else ""

    def cut(self, parts: Iterable[Iterable[Sequence[Any]]]) -> tuple[list[Sequence[Any]], str | None]:
        """This page's rows, and the cursor of the next page if there is one."""
        rows = sorted(chain.from_iterable(parts), key=itemgetter(0))
        if len(rows) <= self.limit:
            return rows, None
        return rows[: self.limit], cursor_after(rows[self.limit - 1][0])


def cursor_after(key: str) -> str:
    return urlsafe_b64encode((_CURSOR_MARK + key).encode()).decode().rstrip("=")


def require_same_days(first: Mapping[str, Any], page: Mapping[str, Any]) -> None:
    """For whoever joins the pages of a listing. Only its first page tells the reader which days it lacks."""
    for key, verb in (("expired", "expired"), ("detail_gone", "closed")):
        if page.get(key) != first.get(key):
            raise UserError(f"a day {verb} while it was listed")


def bad_cursor() -> UserError:
    return UserError("cursor: not one of this listing; pass on the `next` of the page before, unchanged")


def _read_cursor(cursor: str) -> str:
    try:
        text = b64decode(cursor + "=" * (-len(cursor) % 4), "-_", validate=True).decode()
    except ValueError:
        raise bad_cursor() from None
    if not text.startswith(_CURSOR_MARK):
        raise bad_cursor()
    return text.removeprefix(_CURSOR_MARK)
