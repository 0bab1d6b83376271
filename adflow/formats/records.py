"""Runs of records to chunks of rows."""

from collections.abc import Sequence
from itertools import compress

from adflow.formats.bulk import parse_in_bulk
from adflow.formats.record import RecordParser
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Chunk, Row, Schema
from adflow.formats.times import NO_TIMESTAMP
from adflow.settings import Settings

# Few enough that a slice's cells stay in the processor's cache.
_SLICE = 1024


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.parser = RecordParser(schema, settings)

    def parse(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Never raises: each value gives a row or a reject. Rows may share their lists of ids.

        An optional time that is missing is the record's entry in `timestamps`, or else `now_ms`.
        """
        timestamps = timestamps or [NO_TIMESTAMP] * len(values)
        rows: list[Row] = []
        for start in range(0, len(values), _SLICE):
            part = slice(start, start + _SLICE)
            rows += parse_in_bulk(self.parser, values[part], now_ms, timestamps[part])
        accepted: Sequence[int] = range(len(values))
        rejects: list[tuple[int, str, str]] = []
        if not all(rows):
            for index in [index for index, row in enumerate(rows) if not row]:
                try:
                    rows[index] = self.parser.parse(values[index], now_ms, timestamps[index])
                except RejectError as error:
                    rejects.append((index, error.reason, str(error)))
            accepted, rows = list(compress(accepted, rows)), list(filter(None, rows))
        return Chunk(source, partition, offsets, values, rows, accepted, rejects)
