"""Avro values to objects."""

import json
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any

from fastavro import parse_schema, schemaless_reader

from adflow.formats.avro_schema import check_schema
from adflow.formats.registry.client import Registered
from adflow.formats.values import FRAME_BYTES

# A longer value can unpack to much memory, so its unused fields are dropped at once.
_SMALL_BYTES = 1024


class AvroReader:
    """Reads the values of one schema. Raises if the schema is broken or past the limits."""

    def __init__(self, registered: Registered, needed: Callable[[Iterable[str]], list[str]]) -> None:
        named: dict[str, Any] = {}
        for text in registered.references.values():
            parse_schema(json.loads(text), named)
        # A topic with several kinds of event has a union of records as its schema.
        root = json.loads(registered.text)
        is_union = isinstance(root, list)
        if is_union:
            root = {"type": "record", "name": "adflow.Union", "fields": [{"name": "value", "type": root}]}
        self._is_union = is_union
        schema: Any = parse_schema(root, named)
        check_schema(schema)
        self._schema = schema
        self._needed = needed
        used = needed(field["name"] for field in schema["fields"])
        for field in schema["fields"]:
            if not is_union and field["name"] not in used:
                field["type"] = _without_logical_type(field["type"])

    def read(self, value: bytes) -> dict[str, Any]:
        body = BytesIO(value)
        body.seek(FRAME_BYTES)
        record: Any = schemaless_reader(body, self._schema, None, handle_unicode_errors="surrogateescape")
        if body.tell() != len(value):
            raise ValueError("bytes are left after the record")
        if self._is_union and not isinstance(record := record["value"], dict):
            raise ValueError("not a record")
        if len(value) > _SMALL_BYTES:
            record = dict.fromkeys(record) | {name: record[name] for name in self._needed(record)}
        return record  # type: ignore[no-any-return]


def _without_logical_type(kind: Any) -> Any:
    """An unused date or UUID is not converted, so it takes no time and a bad one rejects nothing."""
    if isinstance(kind, list):
        return list(map(_without_logical_type, kind))
    is_primitive = isinstance(kind, dict) and kind["type"] in ("int", "long", "string", "bytes")
    return kind["type"] if is_primitive else kind
