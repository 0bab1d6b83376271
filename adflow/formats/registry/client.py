"""Fetches a schema and all that it refers to, through Confluent's API."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit
from uuid import UUID

from adflow.connections import Answer, JsonServer, OAuthClient, client_context
from adflow.errors import UnavailableError, UserError
from adflow.formats import rejects
from adflow.formats.registry.encryption import encrypting_rules
from adflow.settings import Settings

_SETTING = "ADFLOW_SCHEMA_REGISTRY"
_MAX_REFERENCES = 200
# The registry's own codes for a missing subject, version and schema. A bare 404 means a wrong URL.
_NO_SUBJECT = 40401
_NOT_FOUND = (_NO_SUBJECT, 40402, 40403)


class Registered(NamedTuple):
    # AVRO, PROTOBUF or JSON.
    kind: str
    text: str
    # The text of each schema that it refers to, by name. Each comes after those that it refers to itself.
    references: dict[str, str]
    # The registry's whole answer, which has the schema's rules and metadata.
    answer: dict[str, Any]


class ForbiddenError(UnavailableError):
    """HTTP 403. Under ACLs, Redpanda gives it for an id that does not exist too."""


class RegistryClient:
    """`subject` is the topic's usual one, or empty. Raises UserError on a bad setting."""

    def __init__(self, settings: Settings, subject: str) -> None:
        assert settings.schema_registry is not None
        url = settings.schema_registry.get_secret_value()
        parts, secret = urlsplit(url), settings.schema_registry_password
        user = settings.schema_registry_username or unquote(parts.username or "")
        password = secret.get_secret_value() if secret else unquote(parts.password or "")
        try:
            tls = client_context(settings.schema_registry_ca_file)
            if settings.schema_registry_cert_file:
                tls.load_cert_chain(settings.schema_registry_cert_file, settings.schema_registry_key_file)
        except OSError as error:
            raise UserError(
                f"cannot load the TLS files for the schema registry ({error}); "
                f"check {_SETTING}_CA_FILE, {_SETTING}_CERT_FILE and {_SETTING}_KEY_FILE"
            ) from None
        login = (user, password) if user or password else None
        self._server = JsonServer("schema registry", url, _SETTING, login, tls)
        self._tokens = OAuthClient(settings) if settings.schema_registry_oauth else None
        self._headers = dict(entry.partition("=")[::2] for entry in settings.schema_registry_headers)
        self._subject = subject
        # The path and query of a schema that this login has read.
        self._readable: tuple[str, dict[str, str]] | None = None

    async def fetch(self, schema_id: int | UUID) -> Registered | None:
        """None if there is no such id. Raises UnavailableError, or ValueError for a broken reference."""
        path = f"/schemas/{'guids' if isinstance(schema_id, UUID) else 'ids'}/{schema_id}"
        found, query = None, {"subject": self._subject}
        if self._subject and isinstance(schema_id, int):
            # Each context numbers its own schemas, and the subject leads to the right one.
            with suppress(ForbiddenError):
                found = await self._get(path, query)
        if found is None and (found := await self._get(path, query := {})) is None:
            return None
        self._readable = path, query
        kind = str(found.get("schemaType") or "AVRO")
        # A registry that knows this form spares the compiler. Any other answers with the text again.
        form = {"format": "serialized"} if kind == "PROTOBUF" else {}
        if found.get("references"):
            form["referenceFormat"] = "qualified"  # Each subject then names its context.
        if form:
            found |= await self._get(path, query | form) or {}
        references: dict[str, str] = {}
        if kind != "JSON" or encrypting_rules(found):
            try:
                await self._follow(found, form | {"deleted": "true"}, references, set())
            except ForbiddenError as error:
                raise UnavailableError(str(error)) from None  # The id is real, so a right is missing.
        return Registered(kind, found["schema"], references, found)

    async def has_rights(self) -> bool:
        """Whether the login may read this topic's schemas, so that a 403 is the fault of the id."""
        if self._readable:
            return (await self._ask(*self._readable)).status == 200
        status, body = await self._ask(f"/subjects/{quote(self._subject, safe='')}/versions/latest", {})
        return status == 200 or body.get("error_code") == _NO_SUBJECT

    async def _follow(
        self, found: dict[str, Any], query: dict[str, str], texts: dict[str, str], seen: set[str]
    ) -> None:
        for reference in found.get("references") or ():
            name, subject, version = (str(reference[key]) for key in ("name", "subject", "version"))
            if name in seen:
                continue
            seen.add(name)
            if len(seen) > _MAX_REFERENCES:
                raise ValueError(f"has over {_MAX_REFERENCES} references")
            path = f"/subjects/{quote(subject, safe='')}/versions/{quote(version, safe='')}"
            if (inner := await self._get(path, query)) is None:
                raise ValueError(f"refers to {rejects.quote(subject, 100)}, which the registry lacks")
            await self._follow(inner, query, texts, seen)
            texts[name] = inner["schema"]

    async def _ask(self, path: str, query: dict[str, str]) -> Answer:
        headers = dict(self._headers)
        if self._tokens:
            try:
                headers["Authorization"] = f"Bearer {await self._tokens.fetch()}"
            except UserError as error:
                raise UnavailableError(str(error)) from None
        return await self._server.ask(path, urlencode(query), headers=headers)

    async def _get(self, path: str, query: dict[str, str]) -> dict[str, Any] | None:
        status, body = await self._ask(path, query)
        if status == 200 and isinstance(body.get("schema"), str):
            return body
        if status == 404 and body.get("error_code") in _NOT_FOUND:
            return None
        if status in (400, 404, 405) and path.startswith("/schemas/guids/"):
            # Many registries know no GUIDs. Asking for an id raises if the URL is what is wrong.
            await self._get("/schemas/ids/1", {})
            return None
        if status in (401, 403):
            login = (
                "ADFLOW_KAFKA_OAUTH_CLIENT_ID"
                if self._tokens
                else f"{_SETTING}_USERNAME and {_SETTING}_PASSWORD"
            )
            raise (ForbiddenError if status == 403 else UnavailableError)(
                f"{self._server.name} refused the login (HTTP {status} for {path}); "
                f"check {login}, and that user's rights"
            )
        raise UnavailableError(
            f"{self._server.name} answered {path} with HTTP {status} and no schema; "
            f"check its health, and that {_SETTING} is the root of its Confluent API"
        )
