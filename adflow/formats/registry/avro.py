"""Avro values to objects, or many of them at once to columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from io import BytesIO
from typing import Any

from fastavro import schemaless_reader

from adflow.formats.avro_schema import load_schema, prepare_schema
from adflow.formats.objects import Convert
from adflow.formats.registry.client import Registered
from adflow.formats.registry.encryption import Encryption, Member
from adflow.formats.rejects import UNUSABLE
from adflow.formats.shapes import Columns
from adflow.formats.times import EPOCH
from adflow.lazy import np, pl

# A longer value can unpack to much memory, so its unused fields are dropped at once.
_SMALL_BYTES = 1024
# Each value in the longest record costs a pass over all records. One with more is read by itself.
_MAX_PASSES = 500
_SIZES = {"null": 0, "boolean": 1, "float": 4, "double": 8}
_TICKS_IN_MS = {"timestamp-millis": 1, "timestamp-micros": 1000}
_LAST_MS = 253_402_300_799_999  # The end of the year 9999.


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

    def read_columns(self, bodies: pl.Series) -> Iterator[Columns]:
        """As `read`, for those of the values that are plainly whole."""
        if not self._is_union:
            cursors = _Cursors(bodies)
            cells = cursors.read(self._schema, np.ones(len(bodies), bool))
            cursors.is_whole &= cursors.at == cursors.ends
            if isinstance(cells, dict):
                yield Columns(np.arange(len(bodies)), cells).filter(cursors.is_whole)


class _Cursors:
    """Walks through many values side by side, a field at a time, with an array that says where each one is.

    Each step is given `has`, which says which of the values have that field, as a union's others do not.
    """

    def __init__(self, bodies: pl.Series) -> None:
        self._bodies = bodies
        self._data = np.frombuffer(b"".join([*bodies.to_list(), b"\0"]), np.uint8)
        sizes = bodies.bin.size().to_numpy().astype(np.int64)
        self.ends = np.cumsum(sizes)
        self._starts = self.ends - sizes
        self.at = self._starts.copy()
        self.is_whole = np.ones(len(bodies), bool)
        self._passes = 0

    def read(self, kind: Any, has: Any) -> Any:
        """Step over a value of this type. Gives what stands for it in `Columns.cells`."""
        self._passes += 1
        if not has.any():
            return None
        if isinstance(kind, list):
            choices = self._index(has, len(kind))
            found = [self.read(each, has & (choices == at)) for at, each in enumerate(kind)]
            found = [each for each in found if each is not None]
            return UNUSABLE if len(found) > 1 else next(iter(found), None)
        kind = {"type": kind} if isinstance(kind, str) else kind
        name, convert = kind["type"], kind.get("convert")
        if self._passes > _MAX_PASSES or (name == "null" and convert):
            self.is_whole &= ~has
            return UNUSABLE
        if name in ("record", "error"):
            cells = {field["name"]: self.read(field["type"], has) for field in kind["fields"]}
            return UNUSABLE if convert else cells
        if name in ("array", "map"):
            self._skip_items(kind, has)
            return UNUSABLE
        if name in ("int", "long"):
            numbers = self._long(has)
            if (ticks := _TICKS_IN_MS.get(kind.get("meaning"))) and convert and convert(0) == EPOCH:
                self.is_whole &= ~has | ((numbers >= 0) & (numbers // ticks <= _LAST_MS))
                return partial(self._column, has, None, _moments, numbers * (1000 // ticks))
            return partial(self._column, has, convert, pl.Series, numbers)
        if name == "enum":
            symbols = pl.Series([*kind["symbols"], None], dtype=pl.String)
            return partial(self._column, has, None, symbols.gather, self._index(has, len(symbols) - 1))
        sizes = self._long(has) if name in ("string", "bytes") else _SIZES.get(name, kind.get("size"))
        self.is_whole &= ~has | ((sizes >= 0) & (sizes <= self.ends - self.at))
        sizes = np.where(has & self.is_whole, sizes, 0)
        starts, self.at = self.at - self._starts, self.at + sizes
        return None if name == "null" else partial(self._column, has, convert, self._cut, name, starts, sizes)

    def _long(self, has: Any) -> Any:
        """Seven bits in each byte, the lowest first. The very lowest is the sign."""
        numbers = np.zeros(len(has), np.int64)
        for shift in range(0, 63, 7):
            if not has.any():
                break
            byte = self._data.take(self.at, mode="clip") * has
            numbers |= (byte & 0x7F).astype(np.int64) << shift
            self.at += has
            has = byte >= 0x80
        self.is_whole &= ~has
        return (numbers >> 1) ^ -(numbers & 1)

    def _index(self, has: Any, count: int) -> Any:
        numbers = self._long(has)
        self.is_whole &= ~has | ((numbers >= 0) & (numbers < count))
        return np.where(self.is_whole, numbers, count)

    def _skip_items(self, kind: dict[str, Any], has: Any) -> None:
        """Items come in blocks, each after its count, and a count of 0 ends them."""
        left = np.zeros(len(has), np.int64)
        while True:
            left += self._long(has & (left == 0))
            self.is_whole &= left >= 0
            has = has & (left > 0) & self.is_whole
            if not has.any():
                return
            for each in ["string", kind["values"]] if kind["type"] == "map" else [kind["items"]]:
                self.read(each, has)
            left -= has

    def _cut(self, name: str, starts: Any, sizes: Any) -> pl.Series:
        cut = pl.select(
            pl.lit(self._bodies).bin.slice(pl.Series(starts), pl.Series(sizes * self.is_whole))
        ).to_series()
        if name in ("float", "double"):
            return cut.bin.reinterpret(dtype=pl.Float32 if name == "float" else pl.Float64)
        return ~cut.bin.starts_with(b"\0") if name == "boolean" else cut.alias(name)

    def _column(self, has: Any, convert: Convert | None, make: Callable[..., pl.Series], *parts: Any) -> Any:
        series, has = make(*parts), has & self.is_whole
        if not has.all():
            series = pl.select(pl.when(pl.Series(has)).then(series)).to_series()
        cells: Any = series
        if series.name == "string":
            try:
                cells = series.cast(pl.String)
            except pl.exceptions.ComputeError:
                cells = [None if raw is None else raw.decode(errors="surrogateescape") for raw in series]
        if not convert:
            return cells
        convert = cache(convert)
        return [None if cell is None else convert(cell) for cell in cells]


def _moments(microseconds: Any) -> pl.Series:
    return pl.Series(microseconds).cast(pl.Datetime("us", "UTC"))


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
