"""Fetches a schema and all that it refers to, through Confluent's API."""

from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from adflow.errors import UnavailableError, UserError
from adflow.formats import rejects
from adflow.http_client import JsonServer
from adflow.settings import Settings
from adflow.tls import client_context

_SETTING = "ADFLOW_SCHEMA_REGISTRY"
_MAX_REFERENCES = 200
# The registry's own codes for a missing subject, version and schema. A bare 404 means a wrong URL.
_NOT_FOUND = (40401, 40402, 40403)


class Registered(NamedTuple):
    # AVRO, PROTOBUF or JSON.
    kind: str
    text: str
    # The text of each schema that it refers to, by name. Each comes after those that it refers to itself.
    references: dict[str, str]


class RegistryClient:
    """Raises UserError on a bad setting."""

    def __init__(self, settings: Settings) -> None:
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

    async def fetch(self, schema_id: int) -> Registered | None:
        """None if there is no such id. Raises UnavailableError, or ValueError for a broken reference."""
        path = f"/schemas/ids/{schema_id}"
        if (found := await self._get(path)) is None:
            return None
        kind, query = str(found.get("schemaType") or "AVRO"), ""
        if kind == "PROTOBUF":
            # A registry that knows this form spares the compiler. Any other answers with the text again.
            query = "format=serialized"
            found = await self._get(path, query) or found
        references: dict[str, str] = {}
        if kind != "JSON":
            await self._follow(found, query, references, set())
        return Registered(kind, found["schema"], references)

    async def _follow(self, found: dict[str, Any], query: str, texts: dict[str, str], seen: set[str]) -> None:
        for reference in found.get("references") or ():
            name, subject, version = (str(reference[key]) for key in ("name", "subject", "version"))
            if name in seen:
                continue
            seen.add(name)
            if len(seen) > _MAX_REFERENCES:
                raise ValueError(f"has over {_MAX_REFERENCES} references")
            path = f"/subjects/{quote(subject, safe='')}/versions/{quote(version, safe='')}"
            if (inner := await self._get(path, f"deleted=true&{query}".rstrip("&"))) is None:
                raise ValueError(f"refers to {rejects.quote(subject, 100)}, which the registry lacks")
            await self._follow(inner, query, texts, seen)
            texts[name] = inner["schema"]

    async def _get(self, path: str, query: str = "") -> dict[str, Any] | None:
        status, body = await self._server.ask(path, query)
        if status == 200 and isinstance(body.get("schema"), str):
            return body
        if status == 404 and body.get("error_code") in _NOT_FOUND:
            return None
        if status in (401, 403):
            raise UnavailableError(
                f"{self._server.name} refused the login (HTTP {status}); "
                f"check {_SETTING}_USERNAME and {_SETTING}_PASSWORD, and that user's rights"
            )
        raise UnavailableError(
            f"{self._server.name} answered {path} with HTTP {status} and no schema; "
            f"check its health, and that {_SETTING} is the root of its Confluent API"
        )
