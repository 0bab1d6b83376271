"""The routes of the named tokens, of the audit, and of forgetting a user."""

import re
import secrets
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator

from adflow.engine.access.audit import Action
from adflow.engine.access.audit_query import audit
from adflow.engine.access.forget import (
    REQUESTS,
    Request,
    forget_progress_part,
    rejects_forgotten_part,
    remains_part,
)
from adflow.engine.access.tokens import (
    SHARED_TOKEN,
    TOKEN_CHANGES,
    Role,
    TokenChange,
    hash_token,
    tokens_part,
)
from adflow.engine.queries.builtin import day_deadlines
from adflow.engine.queries.parameters import Answer, Id, NotFoundError, about
from adflow.engine.state.table import shard_of
from adflow.errors import UserError
from adflow.settings import Settings
from adflow.web.changes import OptionalReason, origin, submit
from adflow.web.cluster import WorkerCluster
from adflow.web.guard import TOKEN_PREFIX
from adflow.web.route import LOOKUPS, Route, Routes, Shape

ROUTES = Routes()

# An answer waits this long for the deleting to end, and then gives the figures so far.
_SETTLE_S = 20


def _read_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise ValueError(
            "use up to 64 letters, digits, '_', '.', '@' and '-', starting with a letter or a digit"
        )
    if name.upper() == SHARED_TOKEN.name:
        raise ValueError("that token is a setting of the workers, and is changed there")
    return name


_Name = Annotated[str, AfterValidator(_read_name), about("Whose token it is. The audit shows this name.")]


class Token(Shape):
    name: str
    role: Role
    made_ms: int
    made_by: str | None
    reason: str | None


class Tokens(Shape):
    tokens: list[Token]
    enforced: bool
    """False if this worker has no ADFLOW_API_TOKEN, and therefore asks for no token."""


class NewToken(Token):
    secret: str
    """What to send as the bearer token. It cannot be shown again."""


class SignedIn(Shape):
    name: str | None
    """Null if the worker asks for no token."""
    role: Role


@ROUTES.get(
    "/api/caller",
    "The name and role of the token that was sent",
    SignedIn,
    under="caller",
    limit=LOOKUPS,
    role="metrics",
)
async def who_is_calling(cluster: WorkerCluster) -> Answer:
    return cluster.caller._asdict()


@ROUTES.get("/api/tokens", "The named tokens", Tokens, limit=LOOKUPS, role="operate")
async def list_tokens(cluster: WorkerCluster) -> Answer:
    tokens = await cluster.ask(0, tokens_part)
    return {"tokens": list(map(_describe, tokens)), "enforced": cluster.settings.api_token is not None}


@ROUTES.post("/api/tokens", "Make a named token", NewToken, under="token")
async def create_token(
    cluster: WorkerCluster,
    *,
    name: _Name,
    role: Annotated[Role, about("What it may do.")],
    reason: OptionalReason = None,
) -> Answer:
    # Whether an app is closed never depends on its state, which a worker cannot always read.
    if not cluster.settings.api_token:
        raise UserError(
            "This worker asks for no token, so a named one would protect nothing: "
            "set ADFLOW_API_TOKEN on every worker, and make the first named token with that one"
        )
    secret = TOKEN_PREFIX + secrets.token_urlsafe(32)
    change = TokenChange(name=name, hash=hash_token(secret), role=role, origin=origin(cluster, reason))
    # In the audit, `Ana` and `ana` would read as one person.
    tokens = await cluster.ask(0, tokens_part)
    token = next((each for each in tokens if each["name"].casefold() == name.casefold()), None)
    if token is None:
        advice = "the token may still be made, with a secret that nobody has; if so, revoke it"
        token = await submit(
            cluster, [(TOKEN_CHANGES, 0, [change])], lambda: _in_force(cluster, name), advice
        )
    if token["hash"] != change["hash"]:
        raise UserError(
            f"name: there is already a token {token['name']}; revoke it first, or choose another name"
        )
    return _describe(token) | {"secret": secret}


@ROUTES.post("/api/tokens/{name}/revoke", "Revoke a named token", Token, under="revoked")
async def revoke_token(cluster: WorkerCluster, *, name: _Name, reason: OptionalReason = None) -> Answer:
    if not (token := await _in_force(cluster, name)):
        raise NotFoundError(f"name: there is no token {name}; `adflow token list` names them")
    change = TokenChange(name=name, hash=token["hash"], role=None, origin=origin(cluster, reason))

    async def is_revoked() -> bool:
        return await _in_force(cluster, name) != token

    advice = "the token may still be in force, so revoke it again"
    await submit(cluster, [(TOKEN_CHANGES, 0, [change])], is_revoked, advice)
    return _describe(token)


async def _in_force(cluster: WorkerCluster, name: str) -> dict[str, Any] | None:
    return next((token for token in await cluster.ask(0, tokens_part) if token["name"] == name), None)


def _describe(token: dict[str, Any]) -> Answer:
    made = token["made"]
    return {
        "name": token["name"],
        "role": token["role"],
        "made_ms": made["time_ms"],
        "made_by": made["actor"],
        "reason": made["reason"],
    }


class AuditEntry(Shape):
    time_ms: int
    actor: str | None
    """The name of the token. Null if none was needed, or the release stored none."""
    reason: str | None
    action: Action
    target: str
    """The user, the day, the version, the adjustment's number or the token's name."""
    detail: str
    taken_back: int | None
    """The clicks that it made invalid. Null if it moves no clicks, or the release did not count them."""
    restored: int | None
    clicks: int | None
    """The clicks whose verdict, price or net it changed."""
    amount: Decimal | None
    """The change in money that it made."""
    settled: bool
    """False while its work goes on."""


class Audit(Shape):
    audit: list[AuditEntry]
    next: str | None


ROUTES.append(Route("GET", "/api/audit", "Who changed what, newest first", audit, Audit))


class Remaining(Shape):
    what: str
    until: str


class Forgotten(Shape):
    user: str
    done: bool
    """False while the deleting goes on by itself."""
    deleted: dict[str, int]
    blanked: int
    """The clicks of final days that lost the user's fields."""
    remains: list[Remaining]


@ROUTES.post(
    "/api/users/{user}/forget",
    "Delete a user's profile, sessions, evidence and rejects",
    Forgotten,
    under="forgotten",
)
async def forget_user(
    cluster: WorkerCluster, *, user: Annotated[Id, about("The user's id.")], reason: OptionalReason = None
) -> Answer:
    shard, deadline = shard_of(user, cluster.settings.partitions), monotonic() + _SETTLE_S
    request = Request(id=uuid4().hex, user=user, origin=origin(cluster, reason))

    async def outcome() -> Answer | None:
        progress = await cluster.ask(shard, forget_progress_part, request)
        if not progress:
            return None
        has_rejects = not all(
            await cluster.gather(rejects_forgotten_part, user, request["origin"]["time_ms"])
        )
        progress["done"] &= not has_rejects
        if not progress["done"] and monotonic() < deadline:
            return None
        remains = [
            await _describe_remnant(cluster, each) for each in await cluster.ask(shard, remains_part, user)
        ]
        remains += [{"what": what, "until": until} for what, until in _copies(cluster.settings)]
        if has_rejects:
            until = "until a worker has rewritten that topic; its log says if it cannot"
            remains.append({"what": "The user's records in the rejects topic", "until": until})
        return {"user": user, **progress, "remains": remains}

    advice = "the user may still be forgotten, and a repeat is harmless"
    return await submit(cluster, [(REQUESTS, shard, [request])], outcome, advice)


async def _describe_remnant(cluster: WorkerCluster, remnant: dict[str, Any]) -> dict[str, str]:
    if not remnant["open_days"]:
        return {"what": remnant["what"], "until": remnant["until"]}
    days = await day_deadlines(cluster, remnant["job"])
    closes_ms, last = max((days.get(day, (0, 0))[0], day) for day in remnant["open_days"])
    when = f", at {datetime.fromtimestamp(closes_ms // 1000, cluster.settings.zone):%Y-%m-%d %H:%M}"
    return {"what": remnant["what"], "until": f"until {last} closes{when if closes_ms else ''}"}


def _copies(settings: Settings) -> Iterator[tuple[str, str]]:
    """Where a user may be found that no job's tables tell of."""
    yield "The user's id in the audit", "for good"
    yield (
        f"The deleted rows in Kafka's {settings.app_id}-changelog and -results",
        "until compaction: about a day",
    )
    yield "The deleted rows in the workers' folders", "until RocksDB compacts its files"
    yield (
        "In the rejects topic, any record in which the user cannot be told; no replay takes the user in",
        f"for about {settings.history_days:g} days",
    )
    yield (
        "The user's records in the input topics",
        "for as long as those topics keep them",
    )
    yield "Backups that were taken earlier", "until you delete them"
