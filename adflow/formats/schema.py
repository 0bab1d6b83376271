"""What a kind of record holds, and what parsing a run of them gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# One accepted record: a value for each field of its schema, in the schema's order.
Row = Sequence[Any]

USUAL_SEPARATORS = "\t,; "


@dataclass(frozen=True)
class Field:
    """One field of a record.

    An `id` is trimmed text of at most 255 characters with no control character. A `time` becomes epoch
    milliseconds, `ids` a list of ids, a `number` an int or a float. `text` is an id that JSON may also give
    as a fraction, true or false. A `value` is a number where that loses nothing (not `007`), and otherwise
    text. A missing value is a reject if the field is required, and `default` otherwise.
    """

    name: str
    kind: Literal["id", "time", "ids", "number", "text", "value"] = "id"
    required: bool = True
    default: str | None = None
    aliases: tuple[str, ...] = ()
    # Few values recur, so rows share them, which keeps more of a round in the processor's cache.
    recurs: bool = False


@dataclass(frozen=True)
class Schema:
    """A kind of record. The order of `fields` is its standard layout."""

    name: str
    fields: tuple[Field, ...]
    # The setting that remaps the fields, such as "click_fields".
    setting: str | None = None
    # Unless one is given, the separator is the first of these that occurs; " " stands for any run of blanks.
    separators: str = USUAL_SEPARATORS
    # Spellings of a missing value, beside the empty cell.
    missing: frozenset[str] = frozenset()


@dataclass
class Chunk:
    """A run of records from one partition or file, parsed."""

    # The topic and partition, or the file's name and None.
    source: str
    partition: int | None
    # For every record, accepted or not: its offset or line number, and its bytes.
    offsets: Sequence[int]
    values: Sequence[bytes | None]
    rows: list[Row]
    # The index in `values` of each row.
    accepted: Sequence[int]
    # The index in `values`, the reason (one of a few fixed words) and the detail of each unusable record.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)
