"""Named tokens, and the keys by which workers know each other over HTTP with no secret to set up.

Only a token's hash is stored, and a revoked one's row stays for the audit.

Each worker makes a random key and sends its hash when it joins the group. Every assignment lists the
members' hashes. So a key proves that Kafka let its holder join, and describing the group reveals no key.
"""

import secrets
from collections.abc import Collection
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from adflow.engine.access.audit import Action, Entry, Origin, in_order
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.job import agent
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, join_key, split_key

TOKENS = Table(
    "tokens",
    "a",
    ("name", "hash"),
    "A token's role, and who made it and who revoked it.",
    sharded_by=Spread.FIRST_SHARD,
)

WORKER_KEY_HEADER = "Adflow-Worker-Key"
# In a request that a worker makes for someone else: that caller's name and role, as a JSON list.
CALLER_HEADER = "Adflow-Caller"


# Each role may do all that the roles before it may.
Role = Literal["metrics", "read", "operate"]
ROLES: tuple[Role, ...] = get_args(Role)


class Caller(NamedTuple):
    # The name of the caller's token, or None in an app that has no token.
    name: str | None
    role: Role

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


SHARED_TOKEN = Caller("ADFLOW_API_TOKEN", "operate")
# Any program on this machine, when the worker asks for no token.
ANYONE = Caller(None, "operate")


class TokenChange(TypedDict):
    name: str
    hash: str
    # The role of a token that is to be made, or None to revoke it.
    role: Role | None
    origin: Origin


TOKEN_CHANGES: Channel[TokenChange] = Channel("keep_tokens", "changes")


def hash_token(token: str) -> str:
    """A token is 256 random bits, so it needs neither a salt nor a slow hash."""
    return sha256(token.encode(errors="surrogateescape")).hexdigest()


@agent(TOKEN_CHANGES, tables=(TOKENS,))
def keep_tokens(batch: Batch) -> None:
    """Make and revoke named tokens."""
    rows = batch.rows(TOKENS)
    for change in batch.received(TOKEN_CHANGES).get("", ()):
        key = join_key(change["name"], change["hash"])
        row = rows.get(key)
        if change["role"] is None:
            if row and not row["revoked"]:
                rows.put(key, row | {"revoked": change["origin"]})
        elif row is None and all(other["revoked"] for _, other in rows.scan(change["name"])):
            rows.put(key, {"role": change["role"], "made": change["origin"], "revoked": None})


def tokens_part(view: View) -> list[dict[str, Any]]:
    """The tokens in force, by name."""
    return [
        dict(zip(TOKENS.key, split_key(key), strict=True), role=row["role"], made=row["made"])
        for key, row in view.rows(TOKENS).scan()
        if not row["revoked"]
    ]


def token_changes(view: View, after: str) -> list[Entry]:
    actions: dict[str, Action] = {"made": "create_token", "revoked": "revoke_token"}
    entries = (
        Entry(
            **row[event], action=action, target=split_key(key)[0], id=action, detail=f"Role: {row['role']}."
        )
        for key, row in view.rows(TOKENS).scan()
        for event, action in actions.items()
        if row[event]
    )
    return in_order(entries, after)


class WorkerKeys:
    def __init__(self) -> None:
        self.own = secrets.token_urlsafe(32)
        self.own_hash = hash_token(self.own)
        # As of the last assignment.
        self.member_hashes: Collection[str] = ()

    def is_of_a_member(self, key: str) -> bool:
        return hash_token(key) in self.member_hashes
