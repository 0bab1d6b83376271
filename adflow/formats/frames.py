"""Records as Polars frames."""

import polars as pl

from adflow.formats.further import further_fields
from adflow.formats.schema import Chunk, Row, Schema


def frame_of(schema: Schema, chunk: Chunk) -> pl.DataFrame:
    """The chunk's accepted records in their order: row i is the record `chunk.accepted[i]`.

    A time is in epoch milliseconds, and every other column is text. The schema's fields come first, and then
    each further field that any of the records was read with, which is null where it is empty.
    """
    return _from_rows(schema, chunk.rows)


def _from_rows(schema: Schema, rows: list[Row]) -> pl.DataFrame:
    columns = []
    for at, field in enumerate(schema.fields):
        dtype = pl.Int64 if field.kind == "time" else pl.String
        columns.append(pl.Series(field.name, [row[at] for row in rows], dtype))
    standard = len(schema.fields)
    further: list[dict[str, str | None]] = [row[standard] if len(row) > standard else {} for row in rows]
    for field in further_fields(schema, set().union(*further)):
        columns.append(pl.Series(field.name, [each.get(field.name) for each in further], pl.String))
    return pl.DataFrame(columns)
