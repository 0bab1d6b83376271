"""Runs of records to chunks of rows, with warnings where they may mean something else than was read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from adflow.formats.bulk import parse_in_bulk
from adflow.formats.cells import TIME_FORMAT
from adflow.formats.further import FEED_MARK
from adflow.formats.objects import dump_json
from adflow.formats.record import SKIPPED, Record, RecordParser
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Chunk, Row, Schema
from adflow.formats.suggest import Values, find_kinds, gather, names_kind_of_event, open_record
from adflow.formats.times import NO_TIMESTAMP
from adflow.formats.values import split_lines
from adflow.settings import Settings

# Few enough that a slice's cells stay in the processor's cache.
SLICE = 1024

if TYPE_CHECKING:
    import polars as pl

# The first records are all looked at, and after them one in so many, which costs no measurable time.
_FIRST_RECORDS = 200
_ONE_IN = 1000
# In a shared topic the first records of a rare kind may be long in coming, so they are not waited for.
_MOST_SKIPPED = 20_000
_MAX_KINDS = 20


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.parser = RecordParser(schema, settings)
        self.watcher = RecordWarnings(self.parser)

    def parse(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Give a row, a reject or a skip for each record. Never raises. Rows may share their lists of ids.

        A Kafka value of several lines is several records. A file, which has no partition, comes already cut
        into records. An optional time that is missing is the entry in `timestamps`, or else `now_ms`.
        """
        return self.parse_objects(source, partition, offsets, values, now_ms, timestamps, values)

    def parse_objects(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        objects: Sequence[Record],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
        values: Sequence[bytes | None] | None = None,
    ) -> Chunk:
        """Like `parse`, for objects that a library has decoded. Raw values and RejectErrors may be mixed in.

        `values` are the bytes that the objects came from. Without them, a reject shows its object as JSON.
        """
        chunk = Chunk(
            source, partition, offsets, as_json(objects) if values is None else values, records=objects
        )
        return self._parse(chunk, now_ms, timestamps)

    def needed_keys(self, names: Iterable[str]) -> list[str]:
        """Those of the top-level names that are worth reading, so that a columnar file can skip the rest."""
        names = list(names)
        if FEED_MARK in names:
            return names
        return [name for name in names if self.parser.mapping.may_read(name) or names_kind_of_event(name)]

    def warnings(self) -> list[str]:
        """What looks wrong in all the records so far, although each had one reading. Each is a sentence."""
        return self.watcher.sentences()

    def _parse(self, chunk: Chunk, now_ms: int, timestamps: Sequence[int] | None) -> Chunk:
        timestamps = timestamps or [NO_TIMESTAMP] * len(chunk.records)
        self._fill(chunk, now_ms, timestamps, may_split=chunk.partition is not None)
        return chunk

    def _fill(self, chunk: Chunk, now_ms: int, timestamps: Sequence[int], *, may_split: bool) -> None:
        """Give rows, rejects and skips to a chunk that has only its offsets, values and records."""
        chunk.rows = self._parse_in_bulk(chunk.records, now_ms, timestamps)
        chunk.accepted = range(len(chunk.rows))
        is_complete = all(chunk.rows)
        if may_split and not is_complete:
            # The fast path gives no row for a value of several lines, so only those without one need this.
            left = [index for index, row in enumerate(chunk.rows) if not row]
            if parts := split_values(chunk.records, left):
                timestamps = [timestamps[at] for at in chunk.split(parts)]
                chunk.rows = self._parse_in_bulk(chunk.records, now_ms, timestamps)
        if not is_complete or SKIPPED in chunk.rows:
            self._parse_the_rest(chunk, chunk.records, now_ms, timestamps)
        self.watcher.look_at(chunk, chunk.records)

    def _parse_in_bulk(self, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(records), SLICE):
            part = slice(start, start + SLICE)
            rows += parse_in_bulk(self.parser, records[part], now_ms, timestamps[part])
        return rows

    def _parse_the_rest(
        self, chunk: Chunk, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]
    ) -> None:
        """Parse one by one the records that have no row yet, and leave only real rows in the chunk."""
        rows = chunk.rows
        for index in [index for index, row in enumerate(rows) if not row]:
            try:
                rows[index] = self.parser.parse(records[index], now_ms, timestamps[index])
            except RejectError as error:
                chunk.rejects.append((index, error.reason, str(error)))
                if error.time_ms is not None:
                    chunk.reject_times[index] = error.time_ms
        chunk.accepted = [index for index, row in enumerate(rows) if row and row is not SKIPPED]
        chunk.rows = [rows[index] for index in chunk.accepted]
        chunk.skipped = len(rows) - len(chunk.rows) - len(chunk.rejects)


def split_values(records: Sequence[Record], indexes: Iterable[int]) -> dict[int, Sequence[Record]]:
    """The records in each of these values that has several lines, by the value's index."""
    split: dict[int, Sequence[Record]] = {}
    for index in indexes:
        if isinstance(value := records[index], bytes):
            try:
                if (lines := split_lines(value)) != [value]:
                    split[index] = lines
            except RejectError as error:
                split[index] = [error]
    return split


def as_json(records: Sequence[Record]) -> Sequence[bytes | None]:
    """The records as bytes. An object is written as JSON only when it is asked for, which few are."""

    def write(record: Record) -> bytes | None:
        if isinstance(record, dict):
            return dump_json(record)
        return record if isinstance(record, bytes) else None

    return OnDemand(write, records)


class OnDemand(Sequence[Any]):
    """What a function gives for each of some items. It is called each time that one is asked for."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return map(self._function, self._items)

    def __getitem__(self, index: Any) -> Any:
        found = self._items[index]
        return OnDemand(self._function, found) if isinstance(index, slice) else self._function(found)


class RecordWarnings:
    """Watches the records of one topic or file. It rejects only a line that has plainly lost a cell."""

    def __init__(self, parser: RecordParser) -> None:
        self._parser = parser
        self._accepted = self._skipped = 0
        # The distinct values of each field that may name a kind of event.
        self._kinds: Values = {}
        # How many of the first lines had each separator and number of columns.
        self._widths: Counter[tuple[str, int]] = Counter()
        self._short_line: str | None = None
        # How many of the sampled rows have an IP address, under True, and how many have it empty.
        self._has_address: Counter[bool] = Counter()

    def look_at(self, chunk: Chunk, records: Sequence[Record]) -> None:
        first = max(_FIRST_RECORDS - self._accepted, 0)
        later = first + -(self._accepted + first) % _ONE_IN
        sample = [*chunk.accepted[:first], *chunk.accepted[later::_ONE_IN]]
        self._accepted += len(chunk.accepted)
        self._skipped += chunk.skipped
        self._note_addresses([*chunk.rows[:first], *chunk.rows[later::_ONE_IN]])
        self._look_into([records[index] for index in sample])
        if self._parser.takes_header:
            self._find_short_line(chunk, records)

    def look_at_frame(self, frame: "pl.DataFrame", records: Sequence[Record]) -> None:
        """For records that come after the first ones. The frame's `index` says where each is in `records`."""
        sample = frame[list(range(-self._accepted % _ONE_IN, len(frame), _ONE_IN))]
        self._accepted += len(frame)
        for field in self._parser.mapping.fields:
            if field.kind == "address":
                self._has_address.update(sample[field.name].is_not_null())
        self._look_into([records[index] for index in sample["index"]])

    @property
    def has_seen_first_records(self) -> bool:
        return self._accepted >= _FIRST_RECORDS or self._skipped >= _MOST_SKIPPED

    @property
    def usual_shape(self) -> tuple[str, int]:
        """The separator and the number of columns of most of the first lines. ("", 0) if there were none."""
        return max(self._widths, key=lambda shape: (self._widths[shape], shape), default=("", 0))

    def _look_into(self, sample: list[Record]) -> None:
        parser = self._parser
        opened = list(map(open_record, sample))
        lines = [each for each in opened if isinstance(each, str)]
        if opened and parser.schema.event and not parser.mapping.where:
            objects = [each for each in opened if isinstance(each, dict)]
            self._note_kinds([*objects, *map(self._named_cells, lines if parser.header else ())])
        if parser.takes_header:
            self._learn_width(lines)

    def sentences(self) -> list[str]:
        return [
            *self._absent_fields(),
            *self._other_events(),
            *self._other_times(),
            *self._no_addresses(),
            *filter(None, [self._short_line]),
        ]

    def _absent_fields(self) -> Iterator[str]:
        mapping = self._parser.mapping
        named = [(text, path, "where") for text, path in mapping.where.items()]
        named += [(text, mapping.paths[index], "fields") for index, text in mapping.own_names.items()]
        if mapping.by_position:
            named += [
                (path.text, path, "fields") for path in mapping.paths[len(self._parser.schema.fields) :]
            ]
        named += [(mapping.unwrap.text, mapping.unwrap, "unwrap")] if mapping.unwrap else []
        for text, path, option in named:
            if path.was_sought and not path.was_found:
                yield f"no record has {quote(text, 100)}, which {mapping.label(option)} names"
        # Like a header, objects get this only if they have keys that could hold the absent field.
        absent = [
            field.name
            for index, (field, path) in enumerate(zip(mapping.fields, mapping.paths, strict=True))
            if not (field.required or path.was_found or index in mapping.own_names)
            and path.was_sought
            and (field.kind == "time" or (field.default and not mapping.renames_standard_fields))
        ]
        if absent and self._accepted and mapping.saw_unused_key and mapping.setting:
            names = " or a ".join(absent)
            yield f"no record has a {names}; if another key holds it, map that with {mapping.setting}"

    def _other_events(self) -> Iterator[str]:
        schema, setting = self._parser.schema, self._parser.mapping.label("where")
        if self._parser.mapping.saw_unchecked_json:
            yield f"JSON with only the standard names, like `adflow feed`'s, is not filtered by {setting}"
        for kind in find_kinds(schema, self._kinds):
            if kind.unwanted:
                yield (
                    f"records whose {kind.path} is {quote(kind.unwanted)} are counted as {schema.name}; "
                    f"to skip them, set {setting}, as in {kind.path}={kind.wanted}"
                )

    def _other_times(self) -> Iterator[str]:
        cells = self._parser.cells
        if cells.against_pattern:
            yield (
                f"{quote(cells.against_pattern)} contradicts {TIME_FORMAT}; if the pattern has day and month "
                "the wrong way round, the records that did fit it are on wrong days"
            )
        if cells.off_pattern:
            yield f"{quote(cells.off_pattern)} does not fit {TIME_FORMAT}, and was read without it"

    def _note_addresses(self, rows: list[Row]) -> None:
        for field in self._parser.mapping.fields:
            if field.kind == "address":
                self._has_address.update(row[-1][field.name] is not None for row in rows)

    def _no_addresses(self) -> Iterator[str]:
        example = self._parser.cells.no_address
        if example and self._has_address[False] > self._has_address[True]:
            yield (
                f"most records have no IP address: a value such as {quote(example)} counts as empty; "
                f"correct {self._parser.mapping.setting}, or map such values to a field named x_…"
            )

    def _named_cells(self, line: str) -> dict[str, Any]:
        with suppress(RejectError):
            return dict(zip(self._parser.header, self._parser.split_line(line), strict=False))
        return {}

    def _note_kinds(self, objects: list[dict[str, Any]]) -> None:
        for path, texts in gather(objects).items():
            if names_kind_of_event(path) and (path in self._kinds or len(self._kinds) < _MAX_KINDS):
                known = [*self._kinds.get(path, ()), *texts]
                self._kinds[path] = list(dict.fromkeys(known))[:_MAX_KINDS]

    def _learn_width(self, lines: list[str]) -> None:
        if lines and sum(self._widths.values()) < _FIRST_RECORDS:
            self._widths.update((self._parser.splitter.separator(line), self._width(line)) for line in lines)

    def _find_short_line(self, chunk: Chunk, records: Sequence[Record]) -> None:
        """Find a line that lacks a cell and was accepted, because an unused column filled the gap."""
        parser = self._parser
        separator, usual = self.usual_shape
        if usual <= max(at or 0 for at in parser.columns or [0]) + 1:
            return
        lines: Sequence[Any] = (
            records if len(records) == len(chunk.accepted) else [records[at] for at in chunk.accepted]
        )
        if set(map(type, lines)) != {bytes} or (self._short_line and separator != " "):
            return
        counts = list(map(bytes.count, lines, repeat(separator.encode(errors="replace"))))
        has_gaps = separator == " " and b"  " in b"".join(lines)
        if not has_gaps and min(counts) == max(counts) == usual - 1:
            return
        # Lines with as many separators and double blanks are equally wide, so one of them is enough to split.
        gaps = map(bytes.count, lines, repeat(b"  ")) if has_gaps else repeat(0)
        shapes = list(zip(counts, gaps, strict=False))
        first_of = dict(zip(reversed(shapes), reversed(chunk.accepted), strict=True))
        misfits = {}
        for shape, index in sorted(first_of.items(), key=itemgetter(1)):
            line = open_record(records[index])
            if not isinstance(line, str) or parser.splitter.separator(line) != separator:
                continue
            if not 0 < (width := self._width(line)) < usual:
                continue
            short = f"it has {width} columns where most have {usual}"
            if shape[1]:
                misfits[shape] = f"{short}, and a gap; blanks cannot part an empty cell, so write NULL in it"
            elif not self._short_line:
                where = "line" if chunk.partition is None else f"partition {chunk.partition}, offset"
                self._short_line = (
                    f"{where} {chunk.offsets[index]} is short: {short}; if a cell was left out, the later "
                    "columns are misread"
                )
        pairs = zip(chunk.accepted, shapes, strict=True)
        chunk.reject_misfits({index: misfits[shape] for index, shape in pairs if shape in misfits})

    def _width(self, line: str) -> int:
        with suppress(RejectError):
            return len(self._parser.split_line(line))
        return 0
