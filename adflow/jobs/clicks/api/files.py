"""What the rules and the ads share as versioned files: storing one, and reading any version."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from difflib import unified_diff
from itertools import islice
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

from pydantic import Field

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import Answer, NotFoundError
from adflow.engine.state.shard import View
from adflow.errors import ConflictError, UserError
from adflow.jobs.clicks.api.shared import local_query
from adflow.jobs.clicks.rules.model import from_stored
from adflow.jobs.clicks.rules.rulebook import BOOKS, Book, Filing, read_book, version_key
from adflow.jobs.clicks.tables import FILE_SOURCES, RULE_FILES, RULE_REQUESTS
from adflow.jobs.clicks.wording import by_whom
from adflow.web.changes import LiveCluster, submit
from adflow.web.route import ConcurrencyLimit, Shape

# The largest files take a round for each of about 150 parts.
_WAIT_S = 120
# The time that difflib takes grows with the square of the lines.
_COMPARED_LINES = 2000
_SHOWN_LINES, _QUOTED_LINES = 200, 12

NO_VERSION: dict[str, Any] = {"version": 0, "reason": None, "actor": None, "time_ms": None, "rules": []}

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


class StoredFile(NamedTuple):
    version: int
    # Both are "" in version 0, and the source also in a version of release 2.
    packed: str
    source: str


async def read_stored(cluster: Cluster, book: Book, version: int | None = None) -> StoredFile:
    """By default the newest version. Raises NotFoundError."""
    newest, number, packed, source = await cluster.ask(0, stored_file_part, book.name, version)
    stored = StoredFile(number, packed, source)
    if stored.version > newest:
        raise NotFoundError(f"version: the {book.name} have no version {version}; the newest is {newest}")
    if stored.version and not stored.packed:
        raise NotFoundError(f"version: an earlier release has deleted the file of version {version}")
    return stored


@local_query
def stored_file_part(view: View, name: str, version: int | None) -> tuple[int, int, str, str]:
    """On shard 0: the newest version's number, and then a `StoredFile`."""
    newest = read_book(view, BOOKS[name])["newest"] or NO_VERSION
    number = newest["version"] if version is None else version
    row = (
        newest
        if number == newest["version"]
        else view.rows(BOOKS[name].versions).get(version_key(number), {})
    )
    if "id" not in row:
        return newest["version"], number, "", ""
    packed, source = (
        "".join(t for _, t in view.rows(each).scan(row["id"])) for each in (RULE_FILES, FILE_SOURCES)
    )
    return newest["version"], number, packed, source


@local_query
def versions_part(view: View, numbers: list[int], name: str = "rules") -> list[dict[str, Any]]:
    return [view.rows(BOOKS[name].versions).get(version_key(number), NO_VERSION) for number in numbers]


async def read_history(cluster: Cluster, book: Book, page: Page) -> tuple[list[dict[str, Any]], str | None]:
    """A page of the versions, oldest first, and the cursor of the next page if there is one."""
    rows, next_ = page.cut([await cluster.ask(0, history_part, book.name, page.after, page.fetch)])
    return [row for _, row in rows], next_


@local_query
def history_part(view: View, name: str, after: str, limit: int) -> list[tuple[str, dict[str, Any]]]:
    return list(islice(view.rows(BOOKS[name].versions).scan(after=after), limit))


def origin_of(version: dict[str, Any]) -> Answer:
    return {name: version[name] for name in ("version", "reason", "actor", "time_ms")}


# Storing.


async def store(
    cluster: LiveCluster, filing: Filing, id_: str | None, reason: str, from_version: int | None
) -> Answer:
    """The `version` in force once the file has been dealt with, and whether it has `changed`."""
    id_, name = id_ or uuid4().hex, filing.book.name
    messages = filing.messages(id_, reason, cluster.now_ms(), cluster.actor, from_version=from_version)
    first, *parts = await asyncio.to_thread(list, messages)
    _require_same(await cluster.ask(0, file_request_part, id_), first[2][0])
    advice = f"applying the {name} again is harmless"
    row = await submit(cluster, [first, *parts], lambda: _numbered_request(cluster, id_), advice, _WAIT_S)
    _require_same(row, first[2][0])
    if row.get("refused"):
        raise await _conflict(cluster, filing.book, row["from_version"])
    return {"version": row["version"], "changed": row["changed"]}


def _require_same(known: dict[str, Any] | None, request: dict[str, Any]) -> None:
    if known and (
        known["digest"] != request["digest"] or len({known.get("content"), request["content"]} - {None}) > 1
    ):
        raise UserError(f"id: other {request['book']} were sent with it; give these an id of their own")


async def _numbered_request(cluster: Cluster, id_: str) -> dict[str, Any] | None:
    row = await cluster.ask(0, file_request_part, id_)
    return row if row and row["version"] is not None else None


@local_query
def file_request_part(view: View, id_: str) -> dict[str, Any] | None:
    row: dict[str, Any] | None = view.rows(RULE_REQUESTS).get(id_)
    return row


async def _conflict(cluster: Cluster, book: Book, from_version: int) -> UserError:
    newest = await read_stored(cluster, book)
    if from_version > newest.version:
        return UserError(f"from_version: there is no version {from_version}; the newest is {newest.version}")
    old = StoredFile(0, "", "")
    with suppress(NotFoundError):
        old = await read_stored(cluster, book, from_version)
    lines = await asyncio.to_thread(_difference, old, newest)
    [row] = await cluster.ask(0, versions_part, [newest.version], book.name)
    changes = [line[:120] for line in lines if line[0] in "+-" and line[:4] not in ("+++ ", "--- ")]
    more = [f"and more: see `adflow {book.name} show --version {newest.version}`"][
        : len(changes) > _QUOTED_LINES
    ]
    message = (
        f"from_version: nothing was applied, since version {newest.version} has come after {from_version}"
        f"{by_whom(row)} ({row['reason']}). Make your change again from it. The difference: "
        + (" | ".join(changes[:_QUOTED_LINES] + more) or "none")
    )
    return ConflictError(message, newest.version, lines)


def texts_of(stored: StoredFile) -> tuple[str, dict[str, str]]:
    """The text of a file, and that of its lists by name."""
    # The packed rules have their text too, and release 2 kept no other.
    source: dict[str, Any] = from_stored(stored.source or stored.packed) if stored.version else {"text": ""}
    return source["text"], source.get("lists", {})


def _difference(old: StoredFile, new: StoredFile) -> list[str]:
    (old_text, old_lists), (new_text, new_lists) = texts_of(old), texts_of(new)
    lines = _changed_lines(old_text, new_text, f"version {old.version}", f"version {new.version}")
    for name in sorted(old_lists.keys() | new_lists.keys()):
        lines += _changed_lines(old_lists.get(name, ""), new_lists.get(name, ""), name, name)
    return lines[:_SHOWN_LINES]


def _changed_lines(old_text: str, new_text: str, *names: str) -> list[str]:
    sides: Sequence[list[str]] = (old_text.splitlines(), new_text.splitlines())
    if max(map(len, sides)) > _COMPARED_LINES:
        common = set(sides[0]).intersection(sides[1])
        sides = [[line for line in side if line not in common][:_SHOWN_LINES] for side in sides]
    return list(unified_diff(sides[0], sides[1], names[0], names[1], n=1, lineterm=""))
