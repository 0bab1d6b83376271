"""Kafka's tombstones on a topic that holds the latest record of each id. The record's key is that id."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from adflow.formats.cells import as_text, has_bad_bytes, parse_id
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.record import Record
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Chunk
from adflow.formats.values import decode, unframe
from adflow.settings import Settings


class Tombstones:
    """Turns each tombstone into a row that has only the schema's first field, which is the id."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self._name = layout.parser.mapping.paths[0].text.rpartition(".")[2]
        self._spellings = {fold(self._name), fold(layout.schema.fields[0].name)}
        self._registry = None
        if settings.schema_registry:
            from adflow.formats.registry import RegistryDecoder

            self._registry = RegistryDecoder(layout, settings, all_fields=True, part="key")

    async def prepare(self, keys: Sequence[bytes]) -> None:
        """As a decoder's `prepare`."""
        if self._registry:
            await self._registry.prepare(keys)

    def add_to(self, chunk: Chunk, keys: Mapping[int, bytes]) -> None:
        """`keys` are the tombstones' keys by offset. The chunk has each tombstone as a reject or a skip."""
        records = self._registry.objects(list(keys.values())) if self._registry else list(keys.values())
        by_offset: dict[int, Record] = dict(zip(keys, records, strict=True))
        rows = dict(zip(chunk.accepted, chunk.rows, strict=True))
        rejects = [reject for reject in chunk.rejects if chunk.offsets[reject[0]] not in keys]
        for index in [index for index, offset in enumerate(chunk.offsets) if offset in keys]:
            try:
                rows[index] = (self._read_id(by_offset[chunk.offsets[index]]),)
            except RejectError as error:
                rejects.append((index, error.reason, f"a tombstone's key: {error}"))
        chunk.accepted, chunk.rejects = sorted(rows), sorted(rejects, key=itemgetter(0))
        chunk.rows = [rows[index] for index in chunk.accepted]
        chunk.skipped = len(chunk.offsets) - len(rows) - len(rejects)

    def _read_id(self, key: Any) -> str:
        if isinstance(key, RejectError):
            raise RejectError(key.reason, str(key))
        if isinstance(key, bytes):
            text = decode(unframe(key))
            key = parse_json(text) if text.lstrip().startswith(("{", '"')) else text
        # Kafka Connect's JSON converter wraps a key with its schema.
        if isinstance(key, dict) and key.keys() == {"schema", "payload"}:
            key = key["payload"]
        if isinstance(key, dict):
            # A field of another name may be another id, and would delete somebody else.
            key = next((value for name, value in key.items() if fold(name) in self._spellings), None)
        if not (id_ := parse_id(as_text(key))) or has_bad_bytes(id_):
            raise RejectError("bad_id", f"expected the id as text, or an object with the field {self._name}")
        return id_
