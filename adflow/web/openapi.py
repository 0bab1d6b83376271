"""The OpenAPI document, made from the routes' declarations."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from adflow.web.change_tokens import HEADER
from adflow.web.downloads import listings_of
from adflow.web.route import Route, Shape

_ERRORS = {
    "400": "A bad parameter, which the message names.",
    "401": "The token is missing, wrong or revoked.",
    "403": "The token's role is not enough. With no token: another site's page, or another host name.",
    "404": "There is no such thing.",
    "409": "Another version has come since the one that the change names.",
    "413": "The body is over the route's limit, which is 1 MiB for most.",
    "429": "The worker already has as many requests of this kind as it may take. Ask again.",
    "503": "A whole answer cannot be given now. Ask again.",
}
_CHANGE_TOKEN = {
    "description": "It changes when the answer may have: see /api/change-tokens.",
    "schema": {"type": "string"},
}


class Error(Shape):
    error: str


class _Freshness(Shape):
    timezone: str
    """The zone of the answer's days."""
    as_of: datetime | None
    """The input that was in Kafka at this time has been read. Null if that is not yet known."""


class _Untitled(GenerateJsonSchema):
    """Gives fields no titles, from which client generators would make classes with clashing names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def openapi_document(routes: Sequence[Route]) -> dict[str, Any]:
    shapes: list[type[BaseModel]] = [Error, *(_answer_shape(route.shape, route.under) for route in routes)]
    references, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in shapes],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Untitled,
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        answer = references[_answer_shape(route.shape, route.under), "validation"]
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, answer)
    error = references[Error, "validation"]
    return {
        "openapi": "3.1.0",
        "info": {"title": "adflow", "version": version("adflow")},
        "paths": paths,
        # A worker takes either no token or the token, as it is set up.
        "security": [{}, {"token": []}],
        "components": {
            "schemas": definitions["$defs"],
            "responses": {code: {"description": text, **_json(error)} for code, text in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


@cache
def _answer_shape(shape: type[Shape], under: str | None) -> type[BaseModel]:
    """The query's result, with the keys that every answer has."""
    fields: dict[str, Any] = {under: (shape, ...)} if under else {}
    bases = (_Freshness,) if under else (_Freshness, shape)
    return create_model(f"{shape.__name__}Answer", __base__=bases, **fields)


def _operation(route: Route, answer: dict[str, Any]) -> dict[str, Any]:
    schema = TypeAdapter(route.body or route.parameters).json_schema(schema_generator=_Untitled)
    in_path = re.findall(r"{(\w+)}", route.path)
    fields, required = schema.get("properties", {}), schema.get("required", [])
    outside_body = [name for name in fields if name in in_path or route.method == "GET"]
    operation: dict[str, Any] = {
        "summary": route.summary,
        "description": f"The least role that may call it is `{route.least_role}`.",
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", route.path)[1:]]),
        "parameters": [
            {
                "name": name,
                "in": "path" if name in in_path else "query",
                "required": name in required or name in in_path,
                "description": fields[name].pop("description", ""),
                "schema": fields.pop(name),
            }
            for name in outside_body
        ],
        "responses": {
            "200": {"description": "The answer.", "headers": {HEADER: _CHANGE_TOKEN}, **_json(answer)},
            **{code: {"$ref": f"#/components/responses/{code}"} for code in _ERRORS},
        },
    }
    if listings := listings_of(route):
        choices = {"type": "string", "enum": list(listings)}
        texts = {"type": "array", "items": {"type": "string"}}
        for name, about, kind in [
            ("csv", "Give every row of this list of the answer as CSV.", choices),
            ("parquet", "Give every row of this list of the answer as Parquet.", choices),
            ("where", "With csv or parquet: only the rows with this COLUMN:VALUE.", texts),
        ]:
            operation["parameters"].append(
                {"name": name, "in": "query", "description": about, "schema": kind}
            )
        for media_type in ("text/csv", "application/vnd.apache.parquet"):
            operation["responses"]["200"]["content"][media_type] = {"schema": {"type": "string"}}
    if route.method == "POST":
        del schema["title"]
        operation["requestBody"] = _json(schema | {"required": [n for n in required if n not in in_path]})
    return operation


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
