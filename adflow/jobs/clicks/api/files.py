"""The rules and the ads are both versioned files, and this is what their routes share.

It applies a file, reads any version back, and sums the clicks and money that each version has moved.
`rules/rulebook.py` numbers and stores the versions. The routes are in `rule_file.py` and `ads.py`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from difflib import unified_diff
from itertools import islice
from typing import Annotated, NamedTuple
from uuid import uuid4

from pydantic import Field

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import Answer, NotFoundError
from adflow.engine.repartition import total
from adflow.engine.state.shard import View
from adflow.errors import ConflictError, UnavailableError, UserError
from adflow.jobs.clicks.api.shared import local_query
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.changes import moved
from adflow.jobs.clicks.click import to_micros
from adflow.jobs.clicks.pricing import moved_by_ads
from adflow.jobs.clicks.rules.model import from_stored
from adflow.jobs.clicks.rules.rulebook import (
    BOOKS,
    RULES,
    Book,
    Filing,
    read_book,
    version_key,
    versions_on_the_way,
)
from adflow.jobs.clicks.tables import FILE_SOURCES, RULE_FILES, RULE_REQUESTS
from adflow.jobs.clicks.wording import by_whom
from adflow.web.changes import LiveCluster, comes_true, submit
from adflow.web.route import ConcurrencyLimit, Shape

# An answer waits this long for its version. The largest files take a round for each of about 150 parts.
_STORE_S = 120
# It then waits this long for the open days to be judged or priced again.
_FOLLOW_S = 10
# The time that difflib takes grows with the square of the lines.
_COMPARED_LINES = 2000
_SHOWN_LINES, _QUOTED_LINES = 200, 12

_NO_VERSION: Answer = {"version": 0, "reason": None, "actor": None, "time_ms": None, "rules": []}

Version = Annotated[int | None, Field(ge=1, le=2**31, description="By default, the version in force.")]
FromVersion = Annotated[
    int | None,
    Field(
        ge=0,
        le=2**31,
        description="The version that the change was made from. It is refused if another has come.",
    ),
]

APPLICATIONS = ConcurrencyLimit("files", running=1, waiting=16, scans=False)


class InForce(Shape):
    version: int
    """It is 0 if no file was ever applied."""
    reason: str | None
    actor: str | None
    time_ms: int | None


class FileText(Shape):
    version: int
    text: str


class VersionEffect(Shape):
    clicks: int
    """The clicks of the open days whose verdict, price or advertiser the version changed."""
    amount: Decimal | None
    """The change in those days' amount. Null for a version of release 2."""


class Applied(VersionEffect):
    version: int
    changed: bool
    warnings: list[str]
    summary: list[str]


# Reading. A version is given as its row of `rule_versions` or `ad_versions`.


class Source(NamedTuple):
    """A file as it was written, and the text of each of its lists by name."""

    text: str
    lists: dict[str, str]


async def read_version(cluster: Cluster, book: Book, number: int | None = None) -> Answer:
    """By default the newest. Raises NotFoundError."""
    newest = await cluster.ask(0, newest_version_part, book.name)
    if number is None or number == newest["version"]:
        return newest
    if number > newest["version"]:
        raise NotFoundError(
            f"version: the {book.name} have no version {number}; the newest is {newest['version']}"
        )
    [version] = await cluster.ask(0, versions_part, [number], book.name)
    if version["version"] != number:
        raise UnavailableError(f"version {number} of the {book.name} is still being stored; ask again soon")
    return version


async def read_packed(cluster: Cluster, version: Answer) -> str:
    """The file as the agents have it. Version 0 has none, so do not pass that. Raises NotFoundError."""
    if not (packed := await cluster.ask(0, stored_file_part, version["id"], is_source=False)):
        raise NotFoundError(
            f"version: an earlier release has deleted the file of version {version['version']}"
        )
    return packed


async def read_source(cluster: Cluster, version: Answer) -> Source:
    """Raises NotFoundError."""
    if not version["version"]:
        return Source("", {})
    stored = await cluster.ask(0, stored_file_part, version["id"], is_source=True)
    # Release 2 kept no source, but packed rules hold their text too.
    source = await asyncio.to_thread(from_stored, stored or await read_packed(cluster, version))
    return Source(source["text"], source.get("lists", {}))


@local_query
def newest_version_part(view: View, name: str) -> Answer:
    return read_book(view, BOOKS[name])["newest"] or _NO_VERSION


@local_query
def versions_part(view: View, numbers: list[int], name: str = "rules") -> list[Answer]:
    return [view.rows(BOOKS[name].versions).get(version_key(number), _NO_VERSION) for number in numbers]


@local_query
def stored_file_part(view: View, id_: str, is_source: bool) -> str:
    return "".join(text for _, text in view.rows(FILE_SOURCES if is_source else RULE_FILES).scan(id_))


def origin_of(version: Answer) -> Answer:
    """The keys of `InForce`."""
    return {name: version[name] for name in ("version", "reason", "actor", "time_ms")}


# The history, and what each version has moved.


async def history(
    cluster: Cluster, book: Book, page: Page, describe: Callable[[Answer, Answer], Answer]
) -> Answer:
    """A page of versions, oldest first. `describe` is given the one before and each, and adds its keys."""
    found, next_ = page.cut([await cluster.ask(0, history_part, book.name, page.after, page.fetch)])
    numbers = [version["version"] for _, version in found]
    earlier = await cluster.ask(0, versions_part, [number - 1 for number in numbers], book.name)
    versions = []
    for (_, version), before, figures in zip(
        found, earlier, await _moved_by(cluster, book, numbers), strict=True
    ):
        versions.append(origin_of(version) | describe(before, version) | figures)
    return {"versions": versions, "next": next_}


@local_query
def history_part(view: View, name: str, after: str, limit: int) -> list[tuple[str, Answer]]:
    return list(islice(view.rows(BOOKS[name].versions).scan(after=after), limit))


async def _moved_by(cluster: Cluster, book: Book, numbers: list[int]) -> list[Answer]:
    found = []
    for shares in zip(*await cluster.gather(moved_part, book.name, numbers), strict=True):
        amounts = [share.pop("amount") for share in shares]
        amount = None if None in amounts else as_money(sum(map(to_micros, amounts)))
        found.append(total(shares) | {"amount": amount})
    return found


@local_query
def moved_part(view: View, name: str, numbers: list[int]) -> list[Answer]:
    """This shard's share of what each version has moved: its `amount` as text, `clicks`, and other counts."""
    read = moved_by_rules if name == RULES.name else moved_by_ads
    return [read(view, number) for number in numbers]


def moved_by_rules(view: View, number: int) -> Answer:
    share, version = moved(view, version_key(number)), view.rows(RULES.versions).get(version_key(number))
    clicks = {"taken_back": share["taken_back"], "restored": share["restored"]}
    # Release 2 counted no money, and its versions have no `content`.
    has_money = version is None or "content" in version
    amount = as_money(share["restored_amount"] - share["taken_back_amount"]) if has_money else None
    return {**clicks, "clicks": sum(clicks.values()), "amount": amount}


# Applying.


async def apply(
    cluster: LiveCluster,
    filing: Filing,
    id_: str | None,
    reason: str,
    from_version: int | None,
    is_followed: Callable[[Cluster], Awaitable[bool]],
) -> tuple[Answer, bool]:
    """Put a file in force, and wait a little for `is_followed` to say that the open days follow it.

    Gives the `version`, whether it has `changed`, and the clicks and money that it has moved so far; and
    beside those, whether the wait was long enough.
    """
    book, request = filing.book, await _store(cluster, filing, id_ or uuid4().hex, reason, from_version)

    async def is_done() -> bool:
        return not sum(await cluster.gather(on_the_way_part, book.name)) and await is_followed(cluster)

    has_finished = await comes_true(is_done, _FOLLOW_S)
    # Version 0 has moved nothing.
    [figures] = await _moved_by(cluster, book, [request["version"] if request["changed"] else 0])
    effect: Answer = {
        name: figures[name] for name in ("taken_back", "restored", "clicks", "amount") if name in figures
    }
    return {"version": request["version"], "changed": request["changed"], **effect}, has_finished


async def _store(
    cluster: LiveCluster, filing: Filing, id_: str, reason: str, from_version: int | None
) -> Answer:
    """Gives the row of `rule_requests`, once shard 0 has dealt with it."""

    async def numbered() -> Answer | None:
        row = await cluster.ask(0, file_request_part, id_)
        return row if row and row["version"] is not None else None

    sending = filing.messages(id_, reason, cluster.now_ms(), cluster.actor, from_version=from_version)
    messages = await asyncio.to_thread(list, sending)
    _, _, [request] = messages[0]
    _require_same(await cluster.ask(0, file_request_part, id_), request)
    row = await submit(
        cluster, messages, numbered, f"applying the {filing.book.name} again is harmless", _STORE_S
    )
    _require_same(row, request)
    if row.get("refused"):
        raise await _conflict(cluster, filing.book, row["from_version"])
    return row


def _require_same(known: Answer | None, request: Answer) -> None:
    """Raises UserError if the request's id was already sent with another file."""
    if known is None:
        return
    contents = {known.get("content"), request["content"]} - {None}
    if known["digest"] != request["digest"] or len(contents) > 1:
        raise UserError(f"id: other {request['book']} were sent with it; give these an id of their own")


@local_query
def file_request_part(view: View, id_: str) -> Answer | None:
    row: Answer | None = view.rows(RULE_REQUESTS).get(id_)
    return row


@local_query
def on_the_way_part(view: View, name: str) -> int:
    return versions_on_the_way(view, BOOKS[name])


async def _conflict(cluster: Cluster, book: Book, from_version: int) -> UserError:
    """The error for a change that was made from an old version. It shows what has changed since."""
    newest = await read_version(cluster, book)
    number = newest["version"]
    if from_version > number:
        return UserError(f"from_version: there is no version {from_version}; the newest is {number}")
    old, new = Source("", {}), await read_source(cluster, newest)
    with suppress(NotFoundError):
        old = await read_source(cluster, await read_version(cluster, book, from_version))
    lines = await asyncio.to_thread(_difference, old, new, f"version {from_version}", f"version {number}")
    quoted = [line[:120] for line in lines if line[0] in "+-" and line[:4] not in ("+++ ", "--- ")]
    if len(quoted) > _QUOTED_LINES:
        quoted[_QUOTED_LINES:] = [f"and more: see `adflow {book.name} show --version {number}`"]
    message = (
        f"from_version: nothing was applied, since version {number} has come after {from_version}"
        f"{by_whom(newest)} ({newest['reason']}). Make your change again from it. The difference: "
        + (" | ".join(quoted) or "none")
    )
    return ConflictError(message, number, lines)


def _difference(old: Source, new: Source, old_title: str, new_title: str) -> list[str]:
    lines = _changed_lines(old.text, new.text, old_title, new_title)
    for name in sorted(old.lists.keys() | new.lists.keys()):
        lines += _changed_lines(old.lists.get(name, ""), new.lists.get(name, ""), name, name)
    return lines[:_SHOWN_LINES]


def _changed_lines(old_text: str, new_text: str, old_title: str, new_title: str) -> list[str]:
    sides: Sequence[list[str]] = (old_text.splitlines(), new_text.splitlines())
    if max(map(len, sides)) > _COMPARED_LINES:
        common = set(sides[0]).intersection(sides[1])
        sides = [[line for line in side if line not in common][:_SHOWN_LINES] for side in sides]
    return list(unified_diff(sides[0], sides[1], old_title, new_title, n=1, lineterm=""))
