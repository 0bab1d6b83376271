"""Avro values to objects."""

from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any

from fastavro import schemaless_reader

from adflow.formats.avro_schema import load_schema, prepare_schema
from adflow.formats.registry.client import Registered
from adflow.formats.registry.encryption import Encryption, Member

# A longer value can unpack to much memory, so its unused fields are dropped at once.
_SMALL_BYTES = 1024


class AvroReader:
    """Reads the values of one schema. Raises if the schema is broken or past the limits."""

    def __init__(
        self, registered: Registered, needed: Callable[[Iterable[str]], list[str]], encryption: Encryption
    ) -> None:
        root = load_schema(registered.text)
        # A topic with several kinds of event has a union of records as its schema.
        self._is_union = isinstance(root, list)
        if self._is_union:
            root = {"type": "record", "name": "AdflowUnion", "fields": [{"name": "value", "type": root}]}
        self._schema = prepare_schema(root, map(load_schema, registered.references.values()))
        self._needed = needed
        fields = self._schema["fields"]
        encryption.check(fields[0]["type"] if self._is_union else self._schema, _members)
        used = needed(field["name"] for field in fields)
        for field in fields:
            if not self._is_union and field["name"] not in used:
                field["type"] = _unconverted(field["type"])

    def read(self, value: bytes) -> dict[str, Any]:
        body = BytesIO(value)
        record: Any = schemaless_reader(body, self._schema, None, handle_unicode_errors="surrogateescape")
        if body.tell() != len(value):
            raise ValueError("bytes are left after the record")
        if self._is_union and not isinstance(record := record["value"], dict):
            raise ValueError("not a record")
        if len(value) > _SMALL_BYTES:
            record = dict.fromkeys(record) | {name: record[name] for name in self._needed(record)}
        return record  # type: ignore[no-any-return]


def _unconverted(kind: Any) -> Any:
    """An unused date or UUID is left as it is, so it takes no time."""
    if isinstance(kind, list):
        return list(map(_unconverted, kind))
    is_primitive = isinstance(kind, dict) and kind["type"] in ("int", "long", "float", "string", "bytes")
    return kind["type"] if is_primitive else kind


def _members(kind: Any) -> Iterator[Member]:
    if isinstance(kind, list):
        for choice in kind:
            yield from _members(choice)
    elif isinstance(kind, dict) and kind["type"] == "record":
        for field in kind["fields"]:
            name = field["name"]
            yield Member(name, f"{kind['name']}.{name}", field.get("confluent:tags", ()), field["type"])
    elif isinstance(kind, dict):
        yield from _members(kind.get("items") or kind.get("values"))
