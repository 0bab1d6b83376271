"""Forgetting a user: the agent on the user's shard runs each job's erasers in turn, a page in each round.

A job declares `ERASERS` and `remains` in its `privacy` module. An eraser must change no total, so what an
open day still needs stays until that day closes, and `remains` says so.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple, TypedDict

import orjson

from adflow.engine.access.audit import AUDIT_INDEX, Entry, Origin, add_to_index, is_in_index, read_index
from adflow.engine.access.forgotten_rejects import (
    FORGET_REJECTS,
    FORGOTTEN_IDS,
    REJECTS_TO_ERASE,
    TOPIC_ERASED,
    forget_rejects,
)
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.closer import RETRY_MS
from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.job import agent
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, shard_of, split_key
from adflow.registry import declared

FORGOTTEN = Table(
    "forgotten",
    "l",
    ("user",),
    "The last request to forget a user, how far it has come, and how many rows it has deleted.",
    sharded_by="user",
)
TO_FORGET_AGAIN = Table(
    "to_forget_again",
    "_",
    ("stage", "user"),
    "After a restore, the requests to repeat once a source has read its input again.",
    sharded_by=Spread.COPIED,
)

_SOURCE = "forget"
# Few enough that their ids fit in one message.
_USERS_AT_ONCE = 500


class Request(TypedDict):
    id: str
    user: str
    origin: Origin


REQUESTS: Channel[Request] = Channel("forget", "requests")
_REPEATS: Channel[Request] = Channel("forget", "repeats")

# Is given some of the shard's users, and the key after which to go on. Gives the user of each thing that it
# has deleted, and the key for its next call, or "" when it is done.
Eraser = Callable[[Batch, Collection[str], str], tuple[list[str], str]]


class Remnant(NamedTuple):
    """Something that is still stored of a user."""

    what: str
    # It goes when the last of these days closes. With none, `until` says when.
    open_days: Collection[str] = ()
    until: str = ""


@agent(
    REQUESTS,
    _REPEATS,
    FORGET_REJECTS,
    TOPIC_ERASED,
    tables=(FORGOTTEN, AUDIT_INDEX, FORGOTTEN_IDS, REJECTS_TO_ERASE, TO_FORGET_AGAIN),
)
def forget(batch: Batch) -> None:
    """Delete what each job holds of a user who is to be forgotten."""
    forget_rejects(batch)
    _repeat_behind_input(batch)
    waiting = batch.remember("waiting", lambda: _resume(batch))
    for request in batch.received(REQUESTS).get("", ()):
        user, id_, origin = request["user"], request["id"], request["origin"]
        if not has_arrived(batch, request):
            _begin(batch, waiting, request)
            add_to_index(batch.shard, _SOURCE, origin["time_ms"], user, id_, origin)
            batch.broadcast(FORGET_REJECTS, [(user, origin["time_ms"])])
    repeats = batch.received(_REPEATS).get("", ())
    for request in repeats:
        _begin(batch, waiting, request)
    batch.broadcast(FORGET_REJECTS, [(request["user"], batch.now_ms) for request in repeats])
    if waiting:
        _erase_a_page(batch, waiting)
        batch.wake_at(batch.now_ms)


def _begin(batch: Batch, waiting: dict[str, Any], request: Request) -> None:
    """A repeat starts again, and keeps the count of a pass that it interrupts."""
    user, table = request["user"], batch.rows(FORGOTTEN)
    deleted = waiting.get(user, {}).get("deleted") or dict.fromkeys(_erasers(), 0)
    through = day_of(request["origin"]["time_ms"], batch.settings.zone)
    through = max(through, table.get(user, {}).get("through", ""))
    waiting[user] = {"through": through, "left": list(_erasers()), "after": "", "deleted": deleted}
    table.put(user, waiting[user])


def _repeat_behind_input(batch: Batch) -> None:
    """The input that a restored app reads again holds records that a request had deleted."""
    table = batch.rows(TO_FORGET_AGAIN)
    stages = batch.remember("reading", lambda: {split_key(key)[0] for key, _ in table.scan()})
    for stage in [stage for stage in stages if batch.shard.caught_up_ms[stage]]:
        stages.remove(stage)
        for key, request in list(table.scan(stage)):
            table.delete(key)
            batch.send(_REPEATS, shard_of(request["user"], batch.settings.partitions), [request])
    if stages:
        batch.wake_at(batch.now_ms + RETRY_MS)


def _resume(batch: Batch) -> dict[str, Any]:
    """The rows of the users who wait. Release 2 forgot no rejects, so that is begun for its users."""
    rows = dict(batch.rows(FORGOTTEN).scan())
    known = batch.rows(FORGOTTEN_IDS).load(rows)
    batch.broadcast(FORGET_REJECTS, [(user, batch.now_ms) for user in rows if user not in known])
    return {user: row for user, row in rows.items() if row["left"]}


def has_arrived(view: View, request: Request) -> bool:
    return is_in_index(view, _SOURCE, request["origin"]["time_ms"], request["user"], request["id"])


def request_in(key: bytes, value: bytes | None) -> Request | None:
    """The request that a record of the changelog tells of, if any."""
    if not (value and key.startswith(f"{AUDIT_INDEX.code}{_SOURCE}\t".encode())):
        return None
    _, _, user, id_ = split_key(key.decode())
    return Request(id=id_, user=user, origin=orjson.loads(value))


def _erase_a_page(batch: Batch, waiting: dict[str, Any]) -> None:
    """The users who have got as far as the first go on together, so a table is read once for them all."""
    first = next(iter(waiting.values()))
    (name, *later), after = first["left"], first["after"]
    level = (user for user, row in waiting.items() if (row["left"], row["after"]) == (first["left"], after))
    users = dict.fromkeys(islice(level, _USERS_AT_ONCE))
    erased, after = _erasers()[name](batch, users, after)
    counts = Counter(erased)
    for user in users:
        row = waiting[user]
        row["deleted"][name] += counts[user]
        row |= {"after": after, "left": [name, *later] if after else later}
        batch.rows(FORGOTTEN).put(user, row)
        if not row["left"]:
            del waiting[user]


@cache
def _erasers() -> dict[str, Eraser]:
    """By what they delete. These names are stored."""
    return dict(chain.from_iterable(each.items() for each in declared("privacy", "ERASERS").values()))


def erase_rows(batch: Batch, table: Table, users: Collection[str], after: str) -> tuple[dict[str, Any], str]:
    """Delete the users' rows among the table's next page. Gives them, and where an eraser is to go on."""
    page = list(islice(batch.rows(table).scan(after=after), batch.page_rows))
    found = {key: row for key, row in page if user_of(table, key) in users}
    batch.rows(table).update(dict.fromkeys(found))
    return found, page[-1][0] if len(page) == batch.page_rows else ""


def user_of(table: Table, key: str) -> str:
    return split_key(key)[table.key.index("user")]


def days_with_rows(view: View, stage: str, table: Table, user: str) -> list[str]:
    """The days on which the user has a row, in a stage's table whose key starts with the day and the user."""
    return [day for day in read_day_states(view, stage) if any(view.rows(table).scan(day, user))]


def forgotten_through(view: View, users: Collection[str]) -> dict[str, str]:
    """For those of the users who were forgotten, the last day of which nothing more may be kept."""
    return {user: row["through"] for user, row in view.rows(FORGOTTEN).load(users).items()}


def forget_progress_part(view: View, request: Request) -> dict[str, Any] | None:
    """None until the request has arrived."""
    if not has_arrived(view, request):
        return None
    row = view.rows(FORGOTTEN).get(request["user"])
    return {"done": not row["left"], "deleted": row["deleted"]}


def remains_part(view: View, user: str) -> list[dict[str, Any]]:
    return [
        {"job": job, **remnant._asdict()}
        for job, remains in declared("privacy", "remains").items()
        for remnant in remains(view, user)
    ]


def forgettings(view: View, after: str) -> Iterator[Entry]:
    for user, id_, origin in read_index(view, _SOURCE, after):
        is_done = not view.rows(FORGOTTEN).get(user)["left"]
        yield Entry(**origin, action="forget", target=user, id=id_, settled=is_done)
