"""What forgetting a user does to rejects, which lie on any shard and have no user that is known.

Every shard blanks the recent rejects that may be the user's, and keeps the id so that no replay takes the
user in again. Shard 0 notes that the rejects topic is due, and `runtime/erase_rejects.py` rewrites that.
"""

import re
from base64 import b64decode
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_plus

import orjson

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.rejects import RECENT_REJECTS
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table
from adflow.formats.schema import Row, Schema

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
