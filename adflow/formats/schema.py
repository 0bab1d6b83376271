"""What a kind of record holds, and what parsing a run of them gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal

import orjson

from adflow.lazy import np, pl

# One accepted record: a value for each field of its schema, in the schema's order. If it has further
# fields, one more item follows: a dict of each one's text, or None where it is empty.
Row = Sequence[Any]

USUAL_SEPARATORS = "\t\x01,; "
# A frame may end with this column. It is true in a row that stands for a tombstone, and has only its key.
TOMBSTONE = "tombstone"
# No id has a control character, so this one can part those of a list.
ID_SEPARATOR = "\x02"
UNKNOWN_WIDTH = -1


@dataclass(frozen=True)
class Field:
    """One field of a record.

    An `id` is trimmed text of at most 255 characters with no control character. A `time` becomes epoch
    milliseconds, `ids` a list of ids, a `number` an int or a float. `text` is an id that JSON may also give
    as a fraction, true or false. A `value` is a number where that loses nothing (not `007`), and otherwise
    text. A missing value is a reject if the field is required, and `default` otherwise.

    An `amount` is an exact decimal, as text. An `address` is an IP address in its one spelling, and a `note`
    is any text, cut short and with blanks for control characters. These two are missing where they are unfit.
    """

    name: str
    kind: Literal["id", "time", "ids", "number", "text", "value", "amount", "address", "note"] = "id"
    required: bool = True
    default: str | None = None
    aliases: tuple[str, ...] = ()
    # The field has few distinct values, so it pays to find them first and check only those.
    recurs: bool = False
    # People type the value, as they do a keyword, so "null" and "None" are words and not missing values.
    is_free_text: bool = False
    # Spellings of a missing value that hold for this field, whatever ADFLOW_NULLS says.
    missing: frozenset[str] = frozenset()
    # How one source writes the value, as its mapping or its names say. For a time: "local" if a number counts
    # the wall clock, or "utc" if no other zone is given. For an amount: "micros", "cents" or "per_thousand".
    unit: str = ""
    # An amount's decimal mark, as `parse_amount` takes it.
    mark: str | None = None


@dataclass(frozen=True)
class Schema:
    """A kind of record. The order of `fields` is its standard layout."""

    name: str
    fields: tuple[Field, ...]
    # How its settings' names start: "click" for ADFLOW_CLICK_FIELDS, _WHERE, _UNWRAP and _FORMAT.
    prefix: str | None = None
    # Unless one is given, the separator is the first of these that occurs; " " stands for any run of blanks.
    separators: str = USUAL_SEPARATORS
    # Spellings of a missing value that hold whatever ADFLOW_NULLS says, beside the empty cell.
    missing: frozenset[str] = frozenset()
    # Spellings that this schema adds to the usual ones. ADFLOW_NULLS replaces them too.
    nulls: frozenset[str] = frozenset()
    # The word for such a record in a feed of mixed events, such as "click". Other kinds are not counted.
    event: str | None = None
    # Optional fields that are read only if the mapping names them, or a record has one of their aliases.
    # With any, the mapping may also name its own, x_….
    further: tuple[Field, ...] = ()

    def variable(self, option: str) -> str:
        """The name of one of its settings, such as ADFLOW_CLICK_WHERE for "where"."""
        return f"ADFLOW_{self.prefix}_{option}".upper()


@dataclass
class Chunk:
    """A run of records from one partition or file, parsed."""

    schema: Schema
    # The topic and partition, or the file's name and None.
    source: str
    partition: int | None
    # For every record, whether accepted, rejected or skipped: its offset or line number, and its bytes.
    # A Kafka value of several lines has an entry for each line, so an offset may repeat.
    offsets: Sequence[int]
    values: Sequence[bytes | None]
    # Each record as it was parsed: its bytes, or the object that a library decoded.
    records: Sequence[Any]
    # The accepted records. The schema's fields come first, and then each further field that any of them was
    # read with. A time is in epoch milliseconds, `ids` are a list, a `number` or a `value` is its JSON text,
    # and all else is text. A missing value is null, or the field's default.
    frame: pl.DataFrame
    # The index in `values` of each row of the frame.
    accepted: Sequence[int] = ()
    # The index in `values`, the reason (one of a few fixed words) and the detail of each unusable record.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)
    # By that index: the time of each unusable record in which only another field is at fault.
    reject_times: dict[int, int] = field(default_factory=dict)
    # How many records did not meet --where, or are requests other than GET and POST.
    skipped: int = 0
    # Each record's index within its Kafka value. Empty if no value was split.
    lines: Sequence[int] = ()
    # For each accepted record: how many cells it has if it is a line, 0 if it is an object, or UNKNOWN_WIDTH.
    widths: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def rows(self) -> list[Row]:
        """The frame as rows. They are made each time."""
        return rows_of(self.schema, self.frame)

    def split(self, parts: dict[int, Sequence[Any]]) -> list[int]:
        """Replace some values, by their indexes, with their lines. Gives the index that each record had."""
        origins, records, values, lines = [], [], [], []
        for at, whole in enumerate(self.records):
            for line, record in enumerate(parts.get(at, [whole])):
                origins.append(at)
                lines.append(line)
                records.append(record)
                values.append(record if isinstance(record, bytes) else self.values[at])
        self.offsets = [self.offsets[at] for at in origins]
        self.records, self.values, self.lines = records, values, lines
        return origins

    def reject_misfits(self, details: dict[int, str]) -> None:
        """Reject rows, by their indexes in `values`, whose neighbours show that their cells have shifted."""
        if details:
            is_kept = [at not in details for at in self.accepted]
            self.accepted = list(compress(self.accepted, is_kept))
            self.frame = self.frame.filter(pl.Series(is_kept))
            self.rejects = sorted(self.rejects + [(at, "bad_columns", text) for at, text in details.items()])


def as_column(field: Field, values: Sequence[Any]) -> pl.Series:
    """A field's values as a frame holds them, but with each list of ids still joined, which is quicker."""
    if field.kind == "ids":
        values = [value and ID_SEPARATOR.join(value) for value in values]
    elif field.kind in ("number", "value"):
        values = [None if value is None else orjson.dumps(value).decode() for value in values]
    return pl.Series(field.name, values, pl.Int64 if field.kind == "time" else pl.String)


def rows_of(schema: Schema, frame: pl.DataFrame) -> list[Row]:
    """The rows of a chunk's frame, or of a part of one."""
    columns: list[list[Any]] = []
    for each in schema.fields:
        cells = frame.get_column(each.name).to_list()
        is_json = each.kind in ("number", "value")
        columns.append([cell and orjson.loads(cell) for cell in cells] if is_json else cells)
    more = frame.columns[len(schema.fields) :]
    if more and schema.further:
        columns.append(frame.select(more).to_dicts())
    rows: list[Row] = list(zip(*columns, strict=True))
    if TOMBSTONE in more:
        return [row[:1] if is_gone else row for row, is_gone in zip(rows, frame[TOMBSTONE], strict=True)]
    return rows
