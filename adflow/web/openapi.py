"""The OpenAPI document, made from the routes' declarations."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from adflow.web.route import Route

_ERRORS = {
    "400": "A bad parameter, which the message names.",
    "401": "The token is missing or wrong.",
    "403": "There is no token, and the request is from another site's page or for another host name.",
    "404": "There is no such thing.",
    "413": "The body is over 1 MiB.",
    "429": "The worker already runs as many session tasks or what-ifs as it may.",
    "503": "A whole answer cannot be given now. Ask again.",
}
_ANSWER = {
    "type": "object",
    "description": "What every answer holds beside its own keys.",
    "required": ["timezone", "as_of"],
    "properties": {
        "timezone": {"type": "string", "description": "The zone of the answer's days."},
        "as_of": {
            "type": ["string", "null"],
            "format": "date-time",
            "description": "The input that was in Kafka at this time has been read. Null if not yet known.",
        },
        "next": {"type": ["string", "null"], "description": "Of a paged list: the next page's cursor."},
    },
}
_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}


def openapi_document(routes: Iterable[Route[Any]]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "adflow", "version": version("adflow")},
        "paths": paths,
        # Either no token or the token, as the worker is set up.
        "security": [{}, {"token": []}],
        "components": {
            "schemas": {"Answer": _ANSWER, "Error": _ERROR},
            "responses": {code: _response(text, "Error") for code, text in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route[Any]) -> dict[str, Any]:
    schema = route.parameters.model_json_schema()
    in_path = re.findall(r"{(\w+)}", route.path)
    fields, required = schema.get("properties", {}), schema.get("required", [])
    outside_body = [name for name in fields if name in in_path or route.method == "GET"]
    operation: dict[str, Any] = {
        "summary": route.summary,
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
            "200": _response("The answer.", "Answer"),
            **{code: {"$ref": f"#/components/responses/{code}"} for code in _ERRORS},
        },
    }
    if route.method == "POST":
        body = schema | {"required": [name for name in required if name not in in_path]}
        operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
    return operation


def _response(description: str, schema: str) -> dict[str, Any]:
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}
    return {"description": description, "content": content}
