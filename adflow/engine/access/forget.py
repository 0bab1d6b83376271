"""Forgetting a user: the agent on the user's shard runs each job's erasers in turn, a page in each round.

A job declares `ERASERS` and `remains` in its `privacy` module. An eraser must change no total, so what an
open day still needs stays until that day closes, and `remains` says so. `BLANKERS` are erasers that every
shard runs, for rows that hold many users and may lie anywhere.

Rejects lie on any shard, and have no user that is known. So every shard blanks the recent ones that may be
the user's, and keeps the id so that no replay takes the user in again. Shard 0 notes that the rejects topic
is due, and `runtime/erase_rejects.py` rewrites that.
"""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple, TypedDict
from urllib.parse import unquote_plus

import orjson

from adflow.engine.access.audit import AUDIT_INDEX, Entry, Origin, add_to_index, is_in_index, read_index
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.closer import RETRY_MS
from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import DAY_STATES
from adflow.engine.job import agent
from adflow.engine.rejects import RECENT_REJECTS
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, shard_of, split_key
from adflow.formats.schema import Row, Schema
from adflow.registry import declared

FORGOTTEN = Table(
    "forgotten",
    "l",
    ("user",),
    "The last request to forget a user, how far it has come, and how many rows it has deleted.",
    sharded_by="user",
)
TO_BLANK = Table(
    "to_blank",
    "\x1e",
    ("user",),
    "The forgotten users whom this partition has yet to blank in what it keeps, and how far it has come.",
    sharded_by=Spread.LOCAL,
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

FORGOTTEN_IDS = Table(
    "forgotten_ids",
    "(",
    ("user",),
    "When a user was last forgotten. No replay takes in a record of theirs.",
    sharded_by=Spread.COPIED,
)
REJECTS_TO_ERASE = Table(
    "rejects_to_erase",
    ")",
    ("user",),
    "The forgotten users whose records may still be in the rejects topic.",
    sharded_by=Spread.FIRST_SHARD,
)

# An item of either is a user and the time of the request. The first goes to every shard.
FORGET_REJECTS: Channel[tuple[str, int]] = Channel("forget", "rejects")
TOPIC_ERASED: Channel[tuple[str, int]] = Channel("forget", "topic_erased")

FORGOTTEN_DETAIL = "(forgotten)"

_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/])+')


class Request(TypedDict):
    id: str
    user: str
    origin: Origin


REQUESTS: Channel[Request] = Channel("forget", "requests")
_REPEATS: Channel[Request] = Channel("forget", "repeats")
# To every shard, a user. Back to the user's shard: the user, the requests answered, and the things blanked.
_BLANK: Channel[str] = Channel("forget", "blank")
_BLANKED: Channel[tuple[str, int, int]] = Channel("forget", "blanked")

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
    _BLANK,
    _BLANKED,
    FORGET_REJECTS,
    TOPIC_ERASED,
    tables=(FORGOTTEN, TO_BLANK, AUDIT_INDEX, FORGOTTEN_IDS, REJECTS_TO_ERASE, TO_FORGET_AGAIN),
)
def forget(batch: Batch) -> None:
    """Delete what each job holds of a user who is to be forgotten."""
    forget_rejects(batch)
    _repeat_behind_input(batch)
    waiting = batch.remember("waiting", lambda: _resume(batch))
    for request in batch.received(REQUESTS).get("", ()):
        origin = request["origin"]
        if not has_arrived(batch, request):
            _begin(batch, waiting, request, origin["time_ms"])
            add_to_index(batch.shard, _SOURCE, origin["time_ms"], request["user"], request["id"], origin)
    for request in batch.received(_REPEATS).get("", ()):
        _begin(batch, waiting, request, batch.now_ms)
    for user, requests, count in batch.received(_BLANKED).get("", ()):
        row = waiting.get(user) or batch.rows(FORGOTTEN).get(user)
        row |= {"shards": row["shards"] - requests, "blanked": row["blanked"] + count}
        batch.rows(FORGOTTEN).put(user, row)
    _erase_a_page(batch, FORGOTTEN, waiting, _declared("ERASERS"))
    _blank_a_page(batch)


def _begin(batch: Batch, waiting: dict[str, Any], request: Request, time_ms: int) -> None:
    """A repeat starts again, and keeps the counts of a pass that it interrupts."""
    user, erasers = request["user"], _declared("ERASERS")
    last = waiting.get(user) or batch.rows(FORGOTTEN).get(user, {})
    interrupted = {} if _is_done(last) else last
    # A producer whose clock is fast may have opened tomorrow already.
    days = [split_key(key)[1] for key, state in batch.rows(DAY_STATES).scan() if state == "open"]
    days += [day_of(request["origin"]["time_ms"], batch.settings.zone), last.get("through", "")]
    waiting[user] = {
        "through": max(days),
        "left": list(erasers),
        "after": "",
        "deleted": interrupted.get("deleted") or dict.fromkeys(erasers, 0),
        "blanked": interrupted.get("blanked", 0),
        "shards": interrupted.get("shards", 0),
    }
    _tell_every_shard(batch, user, waiting[user], time_ms)


def _tell_every_shard(batch: Batch, user: str, row: dict[str, Any], time_ms: int) -> None:
    """`shards` is how many answers the row waits for."""
    row |= {"shards": row.get("shards", 0) + batch.settings.partitions, "blanked": row.get("blanked", 0)}
    batch.rows(FORGOTTEN).put(user, row)
    batch.broadcast(FORGET_REJECTS, [(user, time_ms)])
    batch.broadcast(_BLANK, [user])


def _is_done(row: dict[str, Any]) -> bool:
    return not (row.get("left") or row.get("shards"))


def _blank_a_page(batch: Batch) -> None:
    table, blankers = batch.rows(TO_BLANK), _declared("BLANKERS")
    waiting = batch.remember("to blank", lambda: dict(table.scan()))
    for user in batch.received(_BLANK).get("", ()):
        row = waiting.setdefault(user, {"requests": 0, "deleted": dict.fromkeys(blankers, 0)})
        row |= {"requests": row["requests"] + 1, "left": list(blankers), "after": ""}
        table.put(user, row)
    for user, row in _erase_a_page(batch, TO_BLANK, waiting, blankers).items():
        table.delete(user)
        answer = (user, row["requests"], sum(row["deleted"].values()))
        batch.send(_BLANKED, shard_of(user, batch.settings.partitions), [answer])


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
    """The rows of the users who wait. Release 2 forgot no rejects or kept clicks, so that is begun here."""
    rows = dict(batch.rows(FORGOTTEN).scan())
    for user, row in rows.items():
        if "shards" not in row:
            _tell_every_shard(batch, user, row, batch.now_ms)
    return {user: row for user, row in rows.items() if row["left"]}


def has_arrived(view: View, request: Request) -> bool:
    return is_in_index(view, _SOURCE, request["origin"]["time_ms"], request["user"], request["id"])


def request_in(key: bytes, value: bytes | None) -> Request | None:
    """The request that a record of the changelog tells of, if any."""
    if not (value and key.startswith(f"{AUDIT_INDEX.code}{_SOURCE}\t".encode())):
        return None
    _, _, user, id_ = split_key(key.decode())
    return Request(id=id_, user=user, origin=orjson.loads(value))


def _erase_a_page(
    batch: Batch, table: Table, waiting: dict[str, Any], erasers: Mapping[str, Eraser]
) -> dict[str, Any]:
    """Gives the rows of the users who are now done.

    The users who have got as far as the first go on together, so a table is read once for them all.
    """
    if not waiting:
        return {}
    first = next(iter(waiting.values()))
    (name, *later), after = first["left"], first["after"]
    level = (user for user, row in waiting.items() if (row["left"], row["after"]) == (first["left"], after))
    users = dict.fromkeys(islice(level, _USERS_AT_ONCE))
    erased, after = erasers[name](batch, users, after)
    counts, done = Counter(erased), {}
    for user in users:
        row = waiting[user]
        row["deleted"][name] += counts[user]
        row |= {"after": after, "left": [name, *later] if after else later}
        batch.rows(table).put(user, row)
        if not row["left"]:
            done[user] = waiting.pop(user)
    batch.wake_at(batch.now_ms)
    return done


@cache
def _declared(name: str) -> dict[str, Eraser]:
    """By what they delete. These names are stored."""
    return dict(chain.from_iterable(each.items() for each in declared("privacy", name).values()))


def erase_rows(batch: Batch, table: Table, users: Collection[str], after: str) -> tuple[dict[str, Any], str]:
    """Delete the users' rows among the table's next page. Gives them, and where an eraser is to go on."""
    page = list(islice(batch.rows(table).scan(after=after), batch.page_rows))
    found = {key: row for key, row in page if user_of(table, key) in users}
    batch.rows(table).update(dict.fromkeys(found))
    return found, page[-1][0] if len(page) == batch.page_rows else ""


def user_of(table: Table, key: str) -> str:
    return split_key(key)[table.key.index("user")]


def forgotten_through(view: View) -> dict[str, str]:
    """For the shard's users who were forgotten, the last day of which nothing more may be kept."""
    return {user: row["through"] for user, row in view.rows(FORGOTTEN).scan()}


def forget_progress_part(view: View, request: Request) -> dict[str, Any] | None:
    """None until the request has arrived."""
    if not has_arrived(view, request):
        return None
    row = view.rows(FORGOTTEN).get(request["user"])
    return {"done": _is_done(row), "deleted": row["deleted"], "blanked": row["blanked"]}


def remains_part(view: View, user: str) -> list[dict[str, Any]]:
    return [
        {"job": job, **remnant._asdict()}
        for job, remains in declared("privacy", "remains").items()
        for remnant in remains(view, user)
    ]


def forgettings(view: View, after: str) -> Iterator[Entry]:
    for user, id_, origin in read_index(view, _SOURCE, after):
        is_done = _is_done(view.rows(FORGOTTEN).get(user))
        yield Entry(**origin, action="forget", target=user, id=id_, settled=is_done)


def forget_rejects(batch: Batch) -> None:
    ids, to_erase = batch.rows(FORGOTTEN_IDS), batch.rows(REJECTS_TO_ERASE)
    for user, time_ms in batch.received(TOPIC_ERASED).get("", ()):
        if to_erase.get(user) == time_ms:
            to_erase.delete(user)
    users = set()
    for user, time_ms in batch.received(FORGET_REJECTS).get("", ()):
        users.add(user)
        ids.put(user, max(time_ms, ids.get(user, 0)))
        if batch.shard.index == 0:
            to_erase.put(user, ids.get(user))
    if not users:
        return
    for key, reject in batch.rows(RECENT_REJECTS).scan():
        # These are only examples, so one that cannot be searched goes too.
        if reject.get("truncated") or is_binary(reject) or mentioned(reject, users):
            batch.rows(RECENT_REJECTS).put(key, blanked(reject))


def blanked(reject: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in reject.items() if name not in ("base64", "truncated")}
    return kept | {"value": None, "detail": FORGOTTEN_DETAIL}


def value_of(reject: Mapping[str, Any]) -> bytes:
    value: str = reject["value"] or ""
    return b64decode(value) if reject.get("base64") else value.encode()


def is_binary(reject: Mapping[str, Any]) -> bool:
    """Whether a search as text may miss an id. Avro and Protobuf start with a byte of 0 or 1."""
    return bool(reject.get("base64")) or value_of(reject).startswith((b"\0", b"\1"))


def mentioned(reject: Mapping[str, Any], users: Collection[str]) -> list[str]:
    """The users whose id is a whole word of the value, as it is or escaped for JSON or a URL."""
    text = value_of(reject).decode(errors="replace")
    text = "\n".join([text, unquote_plus(text), _JSON_ESCAPES.sub(_unescape, text)])
    return [
        user
        for user in users
        if user in text and re.search(f"(?<![A-Za-z0-9]){re.escape(user)}(?![A-Za-z0-9])", text)
    ]


def _unescape(escapes: re.Match[str]) -> str:
    try:
        return str(orjson.loads(f'"{escapes[0]}"'))
    except orjson.JSONDecodeError:  # Half of a surrogate pair.
        return ""


def user_column(schema: Schema) -> int | None:
    names = [field.name for field in schema.fields]
    return next((names.index(name) for name in ("user", "user_id") if name in names), None)


def has_forgotten_user(view: View, schema: Schema, rows: Sequence[Row]) -> bool:
    column = user_column(schema)
    return column is not None and bool(view.rows(FORGOTTEN_IDS).load([row[column] for row in rows]))


def rejects_forgotten_part(view: View, user: str, time_ms: int) -> bool:
    """Whether this shard has done all that the request of that time asks for."""
    return view.rows(FORGOTTEN_IDS).get(user, 0) >= time_ms and not view.rows(REJECTS_TO_ERASE).get(user)
