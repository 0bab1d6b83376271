"""Watches the records of one topic or file, and warns where they may mean something else than was read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from adflow.formats.cells import TIME_FORMAT
from adflow.formats.conditions import names_kind_of_event
from adflow.formats.record import RecordParser
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import UNKNOWN_WIDTH, Chunk
from adflow.formats.suggest import Values, find_kinds, gather, open_record
from adflow.formats.values import decode, is_json, unframe
from adflow.lazy import np

# The first records are all looked at, and after them one in so many, which costs no measurable time.
FIRST_RECORDS = 200
_ONE_IN = 1000
_MAX_KINDS = 20


class Watcher:
    """It rejects only a line that has plainly lost a cell."""

    def __init__(self, parser: RecordParser) -> None:
        self._parser = parser
        self._accepted = 0
        # The distinct values of each field that may name a kind of event.
        self._kinds: Values = {}
        # How many of the first lines had each separator and number of columns.
        self._shapes: Counter[tuple[str, int]] = Counter()
        self._short_line: str | None = None
        # How many of the sampled rows have an IP address, under True, and how many have it empty.
        self._has_address: Counter[bool] = Counter()

    def look_at(self, chunk: Chunk) -> None:
        rows, first = range(len(chunk.accepted)), max(FIRST_RECORDS - self._accepted, 0)
        sample = [*rows[:first], *rows[first + -(self._accepted + first) % _ONE_IN :: _ONE_IN]]
        self._accepted += len(rows)
        if sample:
            self._look_into(chunk, sample)
        if self._shapes:
            self._find_short_lines(chunk)

    def lines_among(
        self, chunk: Chunk, is_sought: np.ndarray, separator: str
    ) -> Iterator[tuple[int, str, list[str]]]:
        """The index, text and cells of each accepted line with this separator that is sought, or may be."""
        found = np.flatnonzero(is_sought | (chunk.widths == UNKNOWN_WIDTH)).tolist()
        for index in sorted(set(found).intersection(chunk.accepted)) if found else ():
            record = chunk.records[index]
            line = decode(unframe(record)) if isinstance(record, bytes) else None
            if line and not is_json(line) and self._parser.separator(line) == separator:
                yield index, line, self._cells(line)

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

    def _no_addresses(self) -> Iterator[str]:
        example = self._parser.cells.no_address
        if example and self._has_address[False] > self._has_address[True]:
            yield (
                f"most records have no IP address: a value such as {quote(example)} counts as empty; "
                f"correct {self._parser.mapping.setting}, or map such values to a field named x_…"
            )

    def _look_into(self, chunk: Chunk, rows: list[int]) -> None:
        parser = self._parser
        for field in parser.mapping.fields:
            if field.kind == "address":
                self._has_address.update(chunk.frame[field.name].item(row) is not None for row in rows)
        seeks_kinds = parser.schema.event and not parser.mapping.where
        learns_shape = parser.takes_header and self._shapes.total() < FIRST_RECORDS
        if not (seeks_kinds or learns_shape):
            return
        opened = [open_record(chunk.records[chunk.accepted[row]]) for row in rows]
        lines = [each for each in opened if isinstance(each, str)]
        if seeks_kinds:
            named = [
                dict(zip(parser.header, self._cells(line), strict=False)) for line in lines if parser.header
            ]
            self._note_kinds([each for each in opened if isinstance(each, dict)] + named)
        if learns_shape:
            self._shapes.update((parser.separator(line), len(self._cells(line))) for line in lines)

    def _note_kinds(self, objects: list[dict[str, Any]]) -> None:
        for path, texts in gather(objects).items():
            if names_kind_of_event(path) and (path in self._kinds or len(self._kinds) < _MAX_KINDS):
                known = [*self._kinds.get(path, ()), *texts]
                self._kinds[path] = list(dict.fromkeys(known))[:_MAX_KINDS]

    def _find_short_lines(self, chunk: Chunk) -> None:
        """Find the lines that lack a cell and were accepted, because an unused column filled the gap."""
        separator, usual = max(self._shapes, key=lambda shape: (self._shapes[shape], shape))
        last_read = max(at or 0 for at in self._parser.columns or [0])
        if usual <= last_read + 1 or (self._short_line and separator != " "):
            return
        misfits = {}
        for index, line, cells in self.lines_among(
            chunk, (chunk.widths > 0) & (chunk.widths < usual), separator
        ):
            if not 0 < len(cells) < usual:
                continue
            short = f"it has {len(cells)} columns where most have {usual}"
            if separator == " " and "  " in line:
                misfits[index] = f"{short}, and a gap; blanks cannot part an empty cell, so write NULL in it"
            elif not self._short_line:
                where = "line" if chunk.partition is None else f"partition {chunk.partition}, offset"
                self._short_line = (
                    f"{where} {chunk.offsets[index]} is short: {short}; if a cell was left out, the later "
                    "columns are misread"
                )
        chunk.reject_misfits(misfits)

    def _cells(self, line: str) -> list[str]:
        with suppress(RejectError):
            return self._parser.split_line(line)
        return []
