"""The rows of a Parquet file, as objects."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from adflow.errors import UserError
from adflow.formats.files.opening import MIB, Part, damage_named

_BATCH_ROWS = 512
_MAX_BATCH_BYTES = 64 * MIB


def read_parquet(
    part: Part, needed: Callable[[list[str]], Collection[str]]
) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Runs of rows, each with its size in bytes. Raises UserError.

    The first run is whole, so that a message can show what the file has. Later ones have only the columns
    that `needed` picks.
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
        # A 32-bit float stands for its shortest decimal, so it is widened by way of text.
        with_text, schema = (
            pyarrow.schema([_plain(pyarrow, field, is_utc, floats) for field in file.schema_arrow])
            for floats in (pyarrow.string(), pyarrow.float64())
        )
        rows, wanted = 0, list(needed(schema.names)) or schema.names[:1]
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            if batch.nbytes > _MAX_BATCH_BYTES:
                raise UserError(
                    f"{part.name}: {len(batch)} rows hold over {_MAX_BATCH_BYTES // MIB} MiB; "
                    "export it without its large columns"
                )
            batch.validate(full=True)
            plain = batch.cast(with_text, safe=False).cast(schema)
            plain = plain.select(wanted) if rows else plain
            rows += len(batch)
            columns, names = list(map(_values, plain.columns)), plain.schema.names
            yield [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)], plain.nbytes
        if rows != file.metadata.num_rows:
            raise ValueError(f"it holds {rows:,} of its {file.metadata.num_rows:,} rows")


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
