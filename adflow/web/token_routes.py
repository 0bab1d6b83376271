"""The routes that make, list and revoke named tokens, and tell a caller who they are."""

import re
import secrets
from typing import Annotated, Any

from pydantic import AfterValidator

from adflow.engine.access.tokens import TOKEN_CHANGES, TokenChange, hash_token, tokens_part
from adflow.engine.queries.parameters import Answer, NotFoundError, about
from adflow.errors import UserError
from adflow.web.changes import CHANGES, Reason, confirmed, origin, wait_for
from adflow.web.cluster import WorkerCluster
from adflow.web.known_tokens import TOKEN_PREFIX
from adflow.web.limits import LOOKUPS
from adflow.web.roles import SHARED_TOKEN, Role
from adflow.web.route import Route, Shape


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


async def who_is_calling(cluster: WorkerCluster) -> Answer:
    return cluster.caller._asdict()


async def list_tokens(cluster: WorkerCluster) -> Answer:
    tokens = await cluster.ask(0, tokens_part)
    return {"tokens": list(map(_describe, tokens)), "enforced": cluster.settings.api_token is not None}


async def create_token(
    cluster: WorkerCluster,
    *,
    name: _Name,
    role: Annotated[Role, about("What it may do.")],
    reason: Reason = None,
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
        async with confirmed("The token may still be made, with a secret that nobody has; if so, revoke it"):
            await cluster.worker.send(TOKEN_CHANGES, 0, [change])
            token = await wait_for(lambda: _in_force(cluster, name))
    if token["hash"] != change["hash"]:
        raise UserError(
            f"name: there is already a token {token['name']}; revoke it first, or choose another name"
        )
    return _describe(token) | {"secret": secret}


async def revoke_token(cluster: WorkerCluster, *, name: _Name, reason: Reason = None) -> Answer:
    if not (token := await _in_force(cluster, name)):
        raise NotFoundError(f"name: there is no token {name}; `adflow token list` names them")
    change = TokenChange(name=name, hash=token["hash"], role=None, origin=origin(cluster, reason))

    async def is_revoked() -> bool:
        return await _in_force(cluster, name) != token

    async with confirmed("The token may still be in force; revoke it again"):
        await cluster.worker.send(TOKEN_CHANGES, 0, [change])
        await wait_for(is_revoked)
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


ROUTES = [
    Route(
        "GET",
        "/api/caller",
        "The name and role of the token that was sent",
        who_is_calling,
        SignedIn,
        under="caller",
        limit=LOOKUPS,
        role="metrics",
    ),
    Route("GET", "/api/tokens", "The named tokens", list_tokens, Tokens, limit=LOOKUPS, role="operate"),
    Route(
        "POST",
        "/api/tokens",
        "Make a named token",
        create_token,
        NewToken,
        under="token",
        limit=CHANGES,
        writes=True,
    ),
    Route(
        "POST",
        "/api/tokens/{name}/revoke",
        "Revoke a named token",
        revoke_token,
        Token,
        under="revoked",
        limit=CHANGES,
        writes=True,
    ),
]
