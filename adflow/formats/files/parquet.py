"""The rows of a Parquet file, as objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from adflow.errors import UserError
from adflow.formats.files.lines import BLOCK_CHARACTERS, Block
from adflow.formats.files.opening import MIB, Part, damage_named
from adflow.formats.shapes import Columns
from adflow.formats.times import MICROSECONDS_FROM
from adflow.lazy import np, pl

_BATCH_ROWS = 512
_MAX_BATCH_BYTES = 64 * MIB
_BLOCK_ROWS = 200_000
_SIMPLE_TYPE = re.compile(r"(large_)?string|u?int\d+|double|timestamp\[us(, tz=UTC)?\]")


def read_parquet(part: Part, needed: Callable[[list[str]], Collection[str]]) -> Iterator[Block]:
    """Blocks of rows. Raises UserError.

    The first block is small and whole, so that a message can show what the file has. Later ones have
    only the columns that `needed` picks.
    """
    with damage_named(part.name, "Parquet"):
        import pyarrow
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(
            part.stream,
            buffer_size=MIB // 4,
            pre_buffer=False,
            coerce_int96_timestamp_unit="ms",
            page_checksum_verification=True,
        )
        # Spark and Hive write instants as INT96, which is in UTC and does not say so.
        is_utc = any(column.physical_type == "INT96" for column in file.schema)
        rows, size = 0, 0
        batches: list[Any] = []

        def block() -> Block:
            table, first = pyarrow.Table.from_batches(batches), rows - sum(map(len, batches)) + 1
            table.validate(full=True)
            # A 32-bit float stands for its shortest decimal, so it is widened by way of text.
            with_text, schema = (
                pyarrow.schema([_plain(pyarrow, field, is_utc, floats) for field in table.schema])
                for floats in (pyarrow.string(), pyarrow.float64())
            )
            records = Rows(table.cast(with_text, safe=False).cast(schema))
            return Block(range(first, rows + 1), records if first > 1 else list(records))

        names = file.schema_arrow.names
        for batch in _batches(file, list(needed(names)) or names[:1]):
            if (batch_bytes := batch.get_total_buffer_size()) > _MAX_BATCH_BYTES:
                raise UserError(
                    f"{part.name}: {len(batch)} rows hold over {_MAX_BATCH_BYTES // MIB} MiB; "
                    "export it without its large columns"
                )
            batches.append(batch)
            rows, size = rows + len(batch), size + batch_bytes
            if rows == len(batch) or size >= BLOCK_CHARACTERS or len(batches) * _BATCH_ROWS >= _BLOCK_ROWS:
                yield block()
                batches, size = [], 0
        if batches:
            yield block()
        if rows != file.metadata.num_rows:
            raise ValueError(f"it holds {rows:,} of its {file.metadata.num_rows:,} rows")


def _batches(file: Any, wanted: list[str]) -> Iterator[Any]:
    """The first rows with all their columns, and then the others with only the wanted ones."""
    done = 0
    for batch in islice(file.iter_batches(_BATCH_ROWS, use_threads=False), 1):
        yield batch
        done = len(batch)
    for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
        if len(batch) > done:
            yield batch.slice(done)
        done = max(0, done - len(batch))


class Rows(Sequence[dict[str, Any]]):
    """Rows that stay in an Arrow table, until one is asked for."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns, names = list(map(_values, self._table.columns)), self._table.schema.names
        return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Rows(self._table[index])
        return {
            name: _value(column[index])
            for name, column in zip(self._table.schema.names, self._table.columns, strict=True)
        }

    def columns(self) -> Columns:
        return Columns(np.arange(len(self)), _cells(self._table.schema, self._table.columns))


def _cells(fields: Iterable[Any], columns: Sequence[Any]) -> dict[str, Any]:
    """As in `Columns.cells`."""
    cells: dict[str, Any] = {}
    for field, column in zip(fields, columns, strict=True):
        is_struct = str(field.type).startswith("struct")
        cells[field.name] = _cells(field.type, column.flatten()) if is_struct else partial(_column, column)
    return cells


def _column(column: Any) -> Any:
    """A series, for a type that frames are made of at once. Otherwise a list."""
    if str(column.type).startswith("dictionary"):
        column = column.cast(column.type.value_type)
    if not _SIMPLE_TYPE.fullmatch(str(column.type)):
        return _values(column)
    series = pl.Series(column).rechunk()
    if series.dtype == pl.Datetime and not series.dt.epoch("ms").is_between(0, MICROSECONDS_FROM).all():
        return _values(column)
    return series


def _plain(pyarrow: Any, field: Any, is_utc: bool, floats: Any) -> Any:
    """The field with its times in microseconds, since Python's own times hold no nanoseconds."""
    kind, types = field.type, pyarrow.types
    if types.is_timestamp(kind):
        kind = pyarrow.timestamp("us", "UTC" if kind.tz or (is_utc and kind.unit == "ms") else None)
    elif types.is_float32(kind):
        kind = floats
    elif types.is_time64(kind):
        kind = pyarrow.time64("us")
    elif types.is_duration(kind):
        kind = pyarrow.int64()
    elif types.is_struct(kind):
        kind = pyarrow.struct([_plain(pyarrow, inner, is_utc, floats) for inner in kind])
    elif types.is_map(kind):
        kind = pyarrow.map_(kind.key_field, _plain(pyarrow, kind.item_field, is_utc, floats))
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = pyarrow.large_list(_plain(pyarrow, kind.value_field, is_utc, floats))
    return field.with_type(kind)


def _values(column: Any) -> Any:
    try:
        # Asking for dicts makes the library several times slower, also where there is no map.
        return column.to_pylist(maps_as_pydicts="lossy" if "map<" in str(column.type) else None)
    except (OverflowError, ValueError):
        return list(map(_value, column))


def _value(cell: Any) -> Any:
    """A date that Python cannot hold becomes text, which spoils its row only if it is mapped."""
    try:
        return cell.as_py(maps_as_pydicts="lossy")
    except (OverflowError, ValueError):
        kind = str(cell.type)
        if kind.startswith("struct"):
            return {name: _value(inner) for name, inner in cell.items()}
        if kind.startswith("map"):
            return {entry[0].as_py(): _value(entry[1]) for entry in cell.values}
        if kind.startswith("large_list"):
            return _values(cell.values)
        return "a date outside the years 1 to 9999"
