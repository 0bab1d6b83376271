"""The fast path: records are read a column at a time, straight into Polars frames.

For each record it gives what `RecordParser` would, or leaves the record to it. It never rejects. A cell is
taken as it stands only if it is plainly in its one spelling, and `Cells` reads each distinct other one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from operator import itemgetter
from types import NoneType
from typing import Any

from adflow.formats.cells import MAX_ID_CHARACTERS, Cells
from adflow.formats.conditions import Condition
from adflow.formats.further import MAX_NOTE_CHARACTERS, PLAIN_ADDRESS
from adflow.formats.mapping import Binding, Names
from adflow.formats.objects import load_all
from adflow.formats.paths import Getter, Part, step_into
from adflow.formats.record import Record, RecordParser, is_line
from adflow.formats.rejects import UNUSABLE, RejectError, attempt
from adflow.formats.schema import ID_SEPARATOR, Field, as_column
from adflow.formats.shapes import (
    MIN_LINES_OF_SHAPE,
    Columns,
    JsonShape,
    common_shapes,
    having_shape,
    text_lines,
)
from adflow.formats.times import (
    EARLIEST_MS,
    MAX_AHEAD_MS,
    MICROSECONDS_FROM,
    MILLISECONDS_FROM,
    NANOSECONDS_FROM,
    NO_TIMESTAMP,
)
from adflow.formats.values import MAX_RECORD_BYTES, decode, unframe
from adflow.lazy import np, pl

# Each call to Polars has a fixed cost, so fewer cells than this are sooner read one by one.
MIN_CELLS = 150
# Parsed JSON is bulky, and only so many objects stay in the processor's cache.
_OBJECTS_AT_ONCE = 512

_INNER = r"[^\x00-\x1f\x7f-\x9f]"
_EDGE = r"[^\x00-\x1f\x7f-\x9f\s+]"
# A plus sign before two last digits may mean that a spreadsheet rounded the id.
_PLAIN_ID = rf"{_EDGE}|{_EDGE}(?:{_INNER}*[^\x00-\x1f\x7f-\x9f+]{_INNER}|{_INNER})?{_EDGE}"
# By the field's kind: text that is its own value, unless it spells a missing one or is too long.
_PLAIN = {
    "id": _PLAIN_ID,
    "text": _PLAIN_ID,
    # An agent with no blank may have its blanks encoded.
    "note": rf"{_EDGE}{_INNER}* {_INNER}*{_EDGE}",
    "ids": "[0-9]+(?:,[0-9]+)*",
    "address": PLAIN_ADDRESS.pattern,
    # An amount such as 1.205 may have a thousands separator.
    "amount": r"0(?:\.[0-9]{0,5}[1-9])?|[1-9][0-9]{0,8}(?:\.(?:[0-9]?|[0-9]{3,5})[1-9])?",
}
_PLAIN_INTEGER = "0|-?[1-9][0-9]{0,14}"
# A calendar time in any spelling, cut around its minutes and seconds.
_CLOCK = (
    r"^(?<head>.*?[0-9]:|[0-9]{8}T?[0-9]{2})(?<minute>[0-5][0-9])"
    r"(?:(?<colon>:?)(?<second>[0-5][0-9])(?<mark>[.,]?)(?<fraction>[0-9]*))?(?<tail>[^:0-9].*)?$"
)
# The same for a time whose first colon is that of its clock. It leaves no choice, so it runs far faster.
_USUAL_CLOCK = (
    r"^(?<head>[^:]*:)(?<minute>[0-5][0-9])"
    r"(?:(?<colon>:)(?<second>[0-5][0-9])(?<mark>[.,]?)(?<fraction>[0-9]*))?(?<tail>[^:0-9.,].*)?$"
)
_HOUR_MS = 3_600_000

# What a condition says of a record. A doubtful one is left to `RecordParser`.
_FAILS, _HOLDS, _DOUBTFUL = range(3)


class FrameReader:
    """Reads one chunk. Each method takes some of its records, with their indexes in it."""

    def __init__(self, parser: RecordParser, now_ms: int, timestamps: Sequence[int], count: int) -> None:
        self._parser = parser
        self._values = ValueReader(parser.cells, now_ms)
        self._timestamps = timestamps
        # The accepted records, in parts: their indexes, and their columns.
        self.parts: list[tuple[np.ndarray, pl.DataFrame]] = []
        self.skipped = 0
        # As in `Chunk`.
        self.widths = np.zeros(count, np.int32)
        self._is_left = np.ones(count, bool)
        # Python cuts a few hundred records at a time. Their cells wait here, to be read in larger columns.
        # For each tuple of fields: the records' indexes, and then a list of cells for each field.
        self._gathered: dict[tuple[Field, ...], list[list[Any]]] = {}

    def left(self) -> np.ndarray:
        """Finish the reading so far. Gives the records that are neither accepted nor skipped."""
        while self._gathered:
            fields, (indexes, *columns) = self._gathered.popitem()
            self._accept(fields, np.array(indexes), columns)
        return np.flatnonzero(self._is_left)

    def read_left(self, records: Sequence[Record]) -> None:
        """Read those of the chunk's records that are left."""
        indexes = self.left()
        self._read_whole(indexes, _picked(records, indexes), is_json=False, is_unwrapped=False)

    def read_columns(self, columns: Columns, *, is_unwrapped: bool = False) -> None:
        mapping, is_json = self._parser.mapping, columns.sample is not None
        if callable(columns.cells):
            self._read_texts(columns.indexes, columns.cells(), is_unwrapped=is_unwrapped)
            return
        names = mapping.names_of(columns.sample) if columns.sample else Names.OTHER
        binding = mapping.bind_object(tuple(columns.cells), names, is_unwrapped=is_unwrapped)
        self._read_bound(binding, columns, is_json=is_json, is_unwrapped=is_unwrapped)

    def _read_whole(
        self, indexes: np.ndarray, records: Sequence[Any], *, is_json: bool, is_unwrapped: bool
    ) -> None:
        """Raw values and objects, in any mix. `is_json` says that the objects came from JSON."""
        kinds = set(map(type, records))
        for kind in filter(kinds.__contains__, (bytes, str, dict)):
            at, alike = indexes, records
            if len(kinds) > 1:
                places = np.flatnonzero([type(record) is kind for record in records])
                at, alike = indexes[places], _picked(records, places)
            if kind is dict:
                self._read_objects(at, alike, is_json=is_json, is_unwrapped=is_unwrapped)
            else:
                alike = alike if kind is bytes else [text.encode(errors="surrogatepass") for text in alike]
                self._read_texts(at, alike, is_unwrapped=is_unwrapped)

    def _read_texts(self, indexes: np.ndarray, values: Any, *, is_unwrapped: bool) -> None:
        """Lines and JSON, as a series or as a list of bytes. Polars cuts those of the common shapes."""
        takes_lines = is_unwrapped or not self._parser.mapping.unwrap
        is_left = np.ones(len(values), bool)
        if len(values) >= MIN_LINES_OF_SHAPE:
            lines = text_lines(values)
            for shape in common_shapes(self._parser, lines, takes_lines=takes_lines):
                fits, alike = having_shape(shape, lines)
                if alike.is_empty():
                    continue
                is_left &= ~fits
                columns = Columns(indexes[fits], shape.cut(alike))
                if isinstance(shape, JsonShape):
                    self.read_columns(columns._replace(sample=shape.sample), is_unwrapped=is_unwrapped)
                else:
                    self._read_lines(shape.separator, columns, is_unwrapped=is_unwrapped)
        places = np.flatnonzero(is_left)
        values = (
            values.gather(places).cast(pl.Binary)
            if isinstance(values, pl.Series)
            else _picked(values, places)
        )
        for start in range(0, len(places), _OBJECTS_AT_ONCE):
            part = slice(start, start + _OBJECTS_AT_ONCE)
            self._cut_each(indexes[places[part]], list(values[part]), takes_lines, is_unwrapped=is_unwrapped)

    def _cut_each(
        self, indexes: np.ndarray, values: list[Any], takes_lines: bool, *, is_unwrapped: bool
    ) -> None:
        """Python cuts the values that have no common shape."""
        values = [value if value and len(value) <= MAX_RECORD_BYTES else b"" for value in values]
        values = values if is_unwrapped else attempt(unframe, values, b"")
        objects = load_all([value if value.startswith(b"{") else b"" for value in values])
        self._read_whole(indexes, objects, is_json=True, is_unwrapped=is_unwrapped)
        groups: dict[tuple[str, int], list[list[Any]]] = defaultdict(list)
        for index, value, found in zip(indexes.tolist(), values, objects, strict=True):
            try:
                if takes_lines and found is None and is_line(line := decode(value)):
                    separator = self._parser.separator(line)
                    cells = self._parser.split_line(line, separator)
                    groups[separator, len(cells)].append([index, *cells])
            except RejectError:
                continue
        for (separator, _), rows in groups.items():
            at, *columns = map(list, zip(*rows, strict=True))
            by_position = {position: column.copy for position, column in enumerate(columns)}
            self._read_lines(separator, Columns(np.array(at), by_position), is_unwrapped=is_unwrapped)

    def _read_lines(self, separator: str, columns: Columns, *, is_unwrapped: bool) -> None:
        self.widths[columns.indexes] = len(columns.cells)
        try:
            binding = self._parser.bind_line(separator)
        except RejectError:
            return
        self._read_bound(binding, columns, is_json=False, is_unwrapped=is_unwrapped)

    def _read_objects(
        self, indexes: np.ndarray, objects: Sequence[Any], *, is_json: bool, is_unwrapped: bool
    ) -> None:
        mapping = self._parser.mapping
        by_shape: dict[tuple[Any, Names], list[int]] = defaultdict(list)
        for at, each in enumerate(objects):
            by_shape[tuple(each), mapping.names_of(each) if is_json else Names.OTHER].append(at)
        # Objects that differ only in keys that nothing reads have equal bindings, and are read together.
        by_binding: dict[Binding, list[int]] = defaultdict(list)
        for shape, places in by_shape.items():
            by_binding[mapping.bind_object(*shape, is_unwrapped=is_unwrapped)] += places
        for binding, places in by_binding.items():
            alike = [objects[at] for at in places]
            cells = {key: partial(_values_at, key, alike) for key in alike[0]}
            self._read_bound(
                binding, Columns(indexes[places], cells), is_json=is_json, is_unwrapped=is_unwrapped
            )

    def _read_bound(self, binding: Binding, columns: Columns, *, is_json: bool, is_unwrapped: bool) -> None:
        for condition in binding.conditions:
            if not len(columns.indexes):
                break
            verdicts = _verdicts(condition, _column(condition.getter, columns), is_unwrapped)
            failing = columns.indexes[verdicts == _FAILS]
            self._is_left[failing] = False
            self.skipped += len(failing)
            columns = columns.filter(verdicts == _HOLDS)
        if not len(columns.indexes):
            return
        if binding.is_envelope:
            self._unwrap(binding.getters[0], columns, is_json=is_json)
            return
        found = [_column(getter, columns) for getter in binding.getters]
        if any(isinstance(column, pl.Series) for column in found):
            self._accept(binding.fields, columns.indexes, found)
            return
        gathered = self._gathered.setdefault(binding.fields, [[] for _ in range(len(found) + 1)])
        for column, more in zip(gathered, [columns.indexes.tolist(), *found], strict=True):
            column += more

    def _unwrap(self, getter: Getter, envelopes: Columns, *, is_json: bool) -> None:
        for part in getter.parts:
            inside, _ = _find(part, envelopes.cells)
            if isinstance(inside, dict) and not part.parameter:
                getter.path.was_found = True
                sample = envelopes.sample and _find(part, envelopes.sample)[0]
                self.read_columns(Columns(envelopes.indexes, inside, sample), is_unwrapped=True)
            elif isinstance(inside := _column(getter, envelopes), list):
                self._read_whole(envelopes.indexes, inside, is_json=is_json, is_unwrapped=True)
            elif inside.dtype == pl.String:
                self._read_texts(envelopes.indexes, inside, is_unwrapped=True)

    def _accept(self, fields: Sequence[Field], indexes: np.ndarray, columns: Sequence[Any]) -> None:
        """Read the cells of each field, and keep the records in which all are usable."""
        found, is_unusable = [], np.zeros(len(indexes), bool)
        for field, cells in zip(fields, columns, strict=True):
            values = self._values.read(field, cells, is_unusable)
            if field.kind == "time" and not field.required and values.has_nulls():
                stamps = np.array(self._timestamps)[indexes] if self._timestamps else NO_TIMESTAMP
                values = self._values.with_default_times(values, stamps, is_unusable)
            found.append(values.alias(field.name))
        frame = pl.DataFrame(found)
        if is_unusable.any():
            indexes, frame = indexes[~is_unusable], frame.filter(pl.Series(~is_unusable))
        if len(indexes):
            self._is_left[indexes] = False
            self.parts.append((indexes, frame))


class ValueReader:
    """Reads the cells of one field, which are a series or a list, to a column as `as_column` makes it."""

    def __init__(self, cells: Cells, now_ms: int) -> None:
        self._cells = cells
        self._now_ms = now_ms

    def read(self, field: Field, cells: Any, is_unusable: np.ndarray) -> pl.Series:
        """It also sets the flag in `is_unusable` of each cell that cannot be read."""
        series = _as_series(field, cells, is_unusable) if len(cells) >= MIN_CELLS else None
        if series is None:
            return self._read_each(field, list(cells), is_unusable)
        if field.kind == "time":
            plain = self._plain_times(field, series)
            odd = series.filter(plain.is_null()) if plain.has_nulls() else series.clear()
        else:
            plain, odd = series.cast(pl.String), self._odd_texts(field, series)
            plain = plain.str.replace_all(",", ID_SEPARATOR, literal=True) if field.kind == "ids" else plain
        if odd.is_empty():
            return plain
        odd = odd.unique(maintain_order=True)
        values = self._read_each(field, odd.to_list(), is_bad := np.zeros(len(odd), bool))
        if is_bad.any():
            is_unusable |= series.is_in(odd.filter(is_bad).implode(), nulls_equal=True).to_numpy()
        return series.replace_strict(odd, values, default=plain, return_dtype=values.dtype)

    def with_default_times(self, times: pl.Series, stamps: Any, is_unusable: np.ndarray) -> pl.Series:
        """As `default_time`, for the times that are null."""
        is_missing = times.is_null().to_numpy()
        is_unusable |= is_missing & (stamps != NO_TIMESTAMP) & ~self._is_in_range(np.array(stamps))
        defaults = np.where(stamps == NO_TIMESTAMP, self._now_ms, stamps)
        return pl.Series(np.where(is_missing, defaults, times.fill_null(0).to_numpy()))

    def _read_each(self, field: Field, cells: list[Any], is_unusable: np.ndarray) -> pl.Series:
        values = _for_each(partial(self._read_cell, field), cells)
        if UNUSABLE in values:
            is_unusable |= np.array([value is UNUSABLE for value in values])
            values = [None if value is UNUSABLE else value for value in values]
        return as_column(field, values)

    def _read_cell(self, field: Field, cell: Any) -> Any:
        try:
            return cell if cell is UNUSABLE else self._cells.read(field, cell, self._now_ms)
        except RejectError:
            return UNUSABLE

    def _odd_texts(self, field: Field, cells: pl.Series) -> pl.Series:
        """The cells that are not plainly their own values."""
        if field.recurs or field.kind not in ("id", "text", "address"):
            cells = cells.unique(maintain_order=True)
        missing = self._cells.missing(field)
        # A missing value that is spelled in digits could lie inside a list.
        if field.unit or (field.kind == "ids" and any(map(str.isdecimal, missing))):
            return cells
        texts = cells.cast(pl.String).alias("text")
        is_odd = texts.to_frame().select(_is_odd(field.kind, missing)).to_series()
        if field.kind == "amount":
            # One plain amount with a point shows `Cells` the column's decimal mark.
            is_odd.scatter((~is_odd & texts.str.contains(".", literal=True)).arg_true()[:1], True)
        return cells.filter(is_odd) if is_odd.any() else cells.clear()

    def _plain_times(self, field: Field, cells: pl.Series) -> pl.Series:
        """Each cell's time, or null where `Cells` has to read it."""
        if isinstance(cells.dtype, pl.Datetime):
            times, is_exact = _numbers(cells.dt.epoch("ms")), bool(cells.dtype.time_zone)
        else:
            times = np.zeros(len(cells), np.int64) if self._cells.has_digit_pattern else _epoch_ms(cells)
            is_exact = not (self._cells.pattern or field.unit == "local")
        is_epoch = self._is_in_range(times, 0 if is_exact else 24 * _HOUR_MS)
        if np.count_nonzero(is_epoch) * 2 < len(cells) and not isinstance(cells.dtype, pl.Datetime):
            distinct = cells.unique(maintain_order=True)
            hours, clocks = _hours_and_clocks(distinct.cast(pl.String), self._cells.pattern)
            found = self._by_hour(field, distinct, hours, clocks)
            return cells.replace_strict(distinct, found) if len(distinct) < len(cells) else found
        found = (
            pl.Series(times) if is_epoch.all() else pl.Series(times).scatter(np.flatnonzero(~is_epoch), None)
        )
        return found if is_exact else self._by_hour(field, cells, found // _HOUR_MS, found)

    def _by_hour(self, field: Field, cells: pl.Series, hours: pl.Series, clocks: pl.Series) -> pl.Series:
        """The times of cells that are grouped by `hours`. `clocks` has their milliseconds within the group.

        `Cells` reads only the first and the last cell of each group. If those are as far apart as their
        clocks, then no zone changed in between, and the other times follow. Otherwise they are null.
        """
        cell, clock = pl.col("cell"), pl.col("clock")
        table = pl.DataFrame({"cell": cells, "hour": hours, "clock": clocks}).drop_nulls()
        ends = table.group_by("hour", maintain_order=True).agg(
            first=cell.get(clock.arg_min()), last=cell.get(clock.arg_max()), low=clock.min(), high=clock.max()
        )
        offsets = []
        for _, first, last, low, high in ends.iter_rows():
            start, end = self._read_cell(field, first), self._read_cell(field, last)
            agree = type(start) is type(end) is int and end - start == high - low
            offsets.append(start - low if agree else None)
        by_hour = pl.Series(offsets, dtype=pl.Int64)
        return clocks + hours.replace_strict(ends["hour"], by_hour, default=None, return_dtype=pl.Int64)

    def _is_in_range(self, times: np.ndarray, margin_ms: int = 0) -> np.ndarray:
        return (times >= EARLIEST_MS) & (times <= self._now_ms + MAX_AHEAD_MS + margin_ms)


@lru_cache(maxsize=64)
def _is_odd(kind: str, missing: frozenset[str]) -> pl.Expr:
    text, longest = pl.col("text"), MAX_NOTE_CHARACTERS if kind == "note" else MAX_ID_CHARACTERS
    is_plain = text.str.contains(f"^(?:{_PLAIN.get(kind, _PLAIN_INTEGER)})$")
    return (~is_plain | (text.str.len_bytes() > longest) | text.is_in(list(missing))).fill_null(True)


def _numbers(cells: pl.Series) -> np.ndarray:
    """0 for a cell that is no integer."""
    numbers = cells.cast(pl.Int64, strict=False)
    return (numbers.fill_null(0) if numbers.has_nulls() else numbers).to_numpy()


def _epoch_ms(cells: pl.Series) -> np.ndarray:
    """The milliseconds of each epoch number, and 0 for any other cell."""
    if not cells.dtype.is_integer():
        cells = cells.cast(pl.String)
        if "." in (cells[0] or ""):
            has_fraction = cells.str.contains(r"^[1-9](?:[0-9]{9}|[0-9]{12})\.[0-9]{1,20}$").fill_null(False)
            cells = (
                (cells.str.replace(".", "", literal=True) + "00").str.head(13).zip_with(has_fraction, cells)
            )
    numbers = _numbers(cells)
    if cells.dtype == pl.String:
        numbers = numbers * _numbers(cells.str.contains("^[1-9]"))
    if numbers.min() >= MILLISECONDS_FROM and numbers.max() < MICROSECONDS_FROM:
        return numbers
    sizes = [numbers < limit for limit in (0, MILLISECONDS_FROM, MICROSECONDS_FROM, NANOSECONDS_FROM)]
    return np.select(sizes, [0, numbers * 1000, numbers, numbers // 1000], numbers // 1_000_000)


def _hours_and_clocks(texts: pl.Series, pattern: str | None) -> tuple[pl.Series, pl.Series]:
    """Of each calendar time: all that it says but its minutes and seconds, and those in milliseconds."""
    clock = _USUAL_CLOCK if texts.str.contains(_USUAL_CLOCK).sum() > 0.95 * len(texts) else _CLOCK
    parts = texts.str.extract_groups(clock).struct.unnest().with_columns(length=texts.str.len_bytes())
    fraction = (pl.col("fraction").fill_null("") + "000").str.head(3).cast(pl.Int64)
    fixed = ["head", "colon", "mark", "tail"]
    if pattern:
        # Digits after the clock may be a date, as in 09:00:50,16.08.2020.
        fixed += [name for name, code in (("second", "%S"), ("fraction", "%f")) if code not in pattern]
    hours, clocks = parts.select(
        hour=pl.concat_str(pl.col(fixed).fill_null(""), "length", separator="\n"),
        clock=pl.col("minute").cast(pl.Int64) * 60_000
        + pl.col("second").cast(pl.Int64).fill_null(0) * 1000
        + fraction,
    )
    return hours, clocks


def _as_series(field: Field, cells: Any, is_unusable: np.ndarray) -> pl.Series | None:
    """The cells as a series, if their type can be plain. A few of other types are marked as unusable."""
    if not isinstance(cells, pl.Series):
        kinds = set(map(type, cells)) - {NoneType}
        if len(kinds) > 1:
            counts = Counter(map(type, cells))
            rare = {kind for kind in kinds if counts[kind] * 20 < len(cells)}
            is_unusable |= np.array([type(cell) in rare for cell in cells])
            cells, kinds = [None if type(cell) in rare else cell for cell in cells], kinds - rare
        if not (
            kinds <= {str} or kinds in ({int}, {float}) or (kinds == {int, float} and field.kind == "amount")
        ):
            return None
        try:
            cells = pl.Series(
                cells, dtype=pl.Float64 if float in kinds else pl.Int64 if int in kinds else pl.String
            )
        except (UnicodeError, OverflowError, TypeError):
            return None  # Half a surrogate pair, or a huge number.
    series: pl.Series = cells
    others = {"time": (pl.Float64, pl.Datetime), "amount": (pl.Float64,)}.get(field.kind, ())
    return series if series.dtype.is_integer() or series.dtype in (pl.String, *others) else None


def _for_each(function: Callable[[Any], Any], cells: Sequence[Any]) -> list[Any]:
    """What the function gives for each cell. It is asked only once about a text or a decimal that recurs."""
    known: dict[Any, Any] = {}
    results = []
    for cell in cells:
        # 1.5 and 1.50 are equal decimals, and different ids.
        key = cell if type(cell) is str else (str(cell),) if type(cell) is Decimal else None
        if key is None or key not in known:
            known[key] = function(cell)
        results.append(known[key])
    return results


def _picked(items: Sequence[Any], indexes: np.ndarray) -> Sequence[Any]:
    return list(items) if len(indexes) == len(items) else [items[index] for index in indexes.tolist()]


def _values_at(key: Any, objects: list[Any]) -> list[Any]:
    return list(map(itemgetter(key), objects))


def _find(part: Part, cells: dict[Any, Any]) -> tuple[Any, tuple[str, ...]]:
    """What lies along a path in `Columns.cells`, and the steps that lead on into that column's own cells."""
    found, steps = cells.get(part.key), part.steps
    while steps and isinstance(found, dict | list):
        found, steps = step_into(found, steps)
    return found, steps


def _column(getter: Getter, columns: Columns) -> Any:
    """The getter's cell in each record, as a series or a list."""
    count = len(columns.indexes)
    parts, found = [], []
    for part in getter.parts:
        read, steps = _find(part, columns.cells)
        if read is UNUSABLE or isinstance(read, list):
            return [UNUSABLE] * count
        parts.append(part._replace(steps=steps))
        found.append(read() if callable(read) else [read] * count)
    getter.path.was_sought = True
    return getter._replace(parts=tuple(parts)).read_columns(found) if found else [None] * count


def _verdicts(condition: Condition, cells: Any, is_unwrapped: bool) -> np.ndarray:
    def verdict(cell: Any) -> int:
        # A record may have null in place of this object, or of the whole unwrapped one. Columns hide that.
        if not condition.test and (isinstance(cell, dict) or (is_unwrapped and cell is None)):
            return _DOUBTFUL
        try:
            return _HOLDS if condition.holds(cell) else _FAILS
        except RejectError:
            return _DOUBTFUL

    if isinstance(cells, pl.Series) and (cells.dtype == pl.String or cells.dtype.is_integer()):
        distinct = cells.unique(maintain_order=True)
        has_gist = condition.gist and cells.dtype == pl.String
        texts = distinct.str.extract_all(condition.gist).list.join("") if has_gist else distinct
        verdicts = pl.Series(_for_each(verdict, texts.to_list()), dtype=pl.Int8)
        return cells.replace_strict(distinct, verdicts, return_dtype=pl.Int8).to_numpy()
    return np.array(_for_each(verdict, list(cells)), np.int8)
