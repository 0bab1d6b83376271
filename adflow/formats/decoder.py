"""The seam between a topic's bytes and a job's records. Every reader of an input topic goes through it."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal

from adflow.formats.cells import as_text, has_bad_bytes, parse_id
from adflow.formats.objects import parse_json
from adflow.formats.paths import fold
from adflow.formats.record import Record
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError
from adflow.formats.schema import TOMBSTONE, Chunk, Schema
from adflow.formats.shapes import Columns
from adflow.formats.values import decode, unframe
from adflow.lazy import np, pl
from adflow.settings import Settings


class Decoder:
    """Reads the values of one topic. Call `prepare`, and then `decode` with the same values.

    This one reads delimited text, log lines and JSON, none of which needs a schema to be fetched.
    """

    needs_schemas = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    async def prepare(self, values: Sequence[bytes | None]) -> None:
        """Fetch the schemas that these values need. Raises UnavailableError while the registry is down."""

    def open(self, value: bytes | None) -> Record:
        """A prepared value as an object or a RejectError, or as it came if it is text or JSON."""
        return value

    def decode(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Accept, reject or skip each record. This never raises and does no I/O."""
        records, columns = self._open_all(values)
        return self.layout.parse(
            source, partition, offsets, records, now_ms, timestamps, values=values, columns=columns
        )

    def _open_all(self, values: Sequence[bytes | None]) -> tuple[Sequence[Record], Iterable[Columns]]:
        """Each value as `open` gives it, and those of them that a library can put in columns at once."""
        return values, ()


def decoder_for(
    schema: Schema,
    settings: Settings,
    *,
    all_fields: bool = False,
    part: Literal["key", "value"] = "value",
) -> Decoder:
    """The decoder that the settings ask for. Raises UserError on a bad setting.

    With `all_fields`, objects also have the fields that the mapping does not need, as a sample should.
    """
    layout = Layout(schema, settings)
    if settings.schema_registry is None:
        return Decoder(layout)
    # Imported here because Avro and Protobuf take time to load, and most topics need neither.
    from adflow.formats.registry import RegistryDecoder

    return RegistryDecoder(layout, settings, all_fields=all_fields, part=part)


class Tombstones:
    """For a topic that holds the latest record of each id, which is its schema's first field and its key."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self._name = layout.parser.mapping.paths[0].text.rpartition(".")[2]
        self._spellings = {fold(self._name), fold(layout.schema.fields[0].name)}
        self._keys = decoder_for(layout.schema, settings, all_fields=True, part="key")
        self.prepare = self._keys.prepare

    def add_to(self, chunk: Chunk, keys: Mapping[int, bytes]) -> None:
        """Give each tombstone a row, in place of its reject or skip. `keys` are their keys by offset."""
        ids = {}
        rejects = [reject for reject in chunk.rejects if chunk.offsets[reject[0]] not in keys]
        for index in [index for index, offset in enumerate(chunk.offsets) if offset in keys]:
            try:
                ids[index] = self._read_id(self._keys.open(keys[chunk.offsets[index]]))
            except RejectError as error:
                rejects.append((index, error.reason, f"a tombstone's key: {error}"))
        indexes = [*chunk.accepted, *ids]
        gone = pl.Series(chunk.schema.fields[0].name, list(ids.values()), pl.String).to_frame()
        frame = pl.concat([chunk.frame, gone], how="diagonal")
        is_gone = pl.Series(TOMBSTONE, np.arange(len(frame)) >= len(chunk.frame))
        chunk.frame = frame.with_columns(is_gone)[np.argsort(indexes)]
        chunk.accepted, chunk.rejects = sorted(indexes), sorted(rejects, key=itemgetter(0))
        chunk.skipped = len(chunk.offsets) - len(indexes) - len(rejects)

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
