"""Advice from a sample of records: the fields that they really have, the settings that would read them, and
warnings where they may mean something else than was read.
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from adflow.formats.cells import TIME_FORMAT, as_text
from adflow.formats.conditions import CHANGES, names_kind_of_event, names_other_event
from adflow.formats.delimited import COMBINED_NAMES, Splitter, split, split_combined
from adflow.formats.further import parse_address
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.paths import CLOCK_ONLY, holds_json, query_of
from adflow.formats.record import RecordParser
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import UNKNOWN_WIDTH, Chunk, Field, Schema
from adflow.formats.times import EARLIEST_MS, parse_time
from adflow.formats.values import decode, is_json, unframe
from adflow.lazy import np

# The first records are all looked at. `Watcher` then takes one in so many, which costs no measurable time.
_MAX_RECORDS = 200
_ONE_IN = 1000
_MAX_KINDS = 20
_MAX_PATHS = 300
_MAX_DEPTH = 8
_MAX_SHOWN = 40
_LATEST_MS = 4_102_444_800_000  # 2100-01-01

# Names that other systems use for a field, folded, the likeliest first. They are only ever suggested.
_USER_NAMES = "uid userpseudoid visitorid anonymousid deviceid clientid cookieid idfa ip clientip cip"
_OTHER_NAMES = {
    "user": _USER_NAMES,
    "user_id": _USER_NAMES,
    "ad": "creativeid bannerid creative campaignid campaign itemid app",
    "province": "region state regionname",
    "city": "cityname town",
    "keyword": "q term searchterm searchquery search",
    "session_id": "session sid",
    "id": "clickid eventid messageid requestid uuid",
    "click": "clid gclid msclkid fbclid subid",
    "ip": "clientip ipaddress userip remoteaddr remoteip cip",
    "agent": "useragent ua httpuseragent csuseragent",
    "publisher": "publisherid pubid pub siteid site affiliateid channel",
    "cost": "cpc clickcost price payprice",
}

# The values found at each path, in the order of the records.
Values = dict[str, list[str]]


class Sample(NamedTuple):
    # An example value for each path. Lines with no names have "column 1" and so on.
    fields: dict[str, str]
    # Values to start from for "format", "unwrap", "where" and "fields". PATH marks a field to fill in.
    options: dict[str, str]


class Kind(NamedTuple):
    """A field that tells kinds of events apart."""

    path: str
    # The choices that --where should keep, and a value that it should not, if the sample has one.
    wanted: str
    unwanted: str | None


def describe_sample(schema: Schema, records: Iterable[Any]) -> Sample:
    """What the first of these raw values or objects hold. Never raises."""
    opened = [each for each in map(open_record, islice(records, _MAX_RECORDS)) if each]
    values = gather([each for each in opened if isinstance(each, dict)])
    lines = [each for each in opened if isinstance(each, str)]
    options, inside = {}, ""
    if len(lines) * 2 <= len(opened):
        paths = (path for path, texts in values.items() if _is_record_line(schema, texts[0]))
        inside = next(paths, "")
        lines = values.get(inside, [])
    else:
        values = {}
    inner = values
    if inside:
        options["unwrap"], inside = inside, f"{inside}."
    if logged := [cells for cells in map(_log_line, lines) if cells]:
        options["format"], inner = "combined", gather(logged)
        # Inside an envelope, a log line's own fields replace the parameters that were found in its text.
        values = {path: texts for path, texts in values.items() if not path.startswith(f"{inside[:-1]}?")}
        values |= {inside + path: texts for path, texts in inner.items()}
    if lines and not logged:
        columns = _cells(schema, lines[len(lines) // 2])
        values |= {f"column {number}": [cell] for number, cell in enumerate(columns, 1)}
        options |= _by_position(schema, columns)
    elif inner:
        options |= _by_name(schema, inner, may_unwrap=not logged)
    if kinds := list(find_kinds(schema, values)):
        options["where"] = ",".join(f"{kind.path}={kind.wanted}" for kind in kinds)
    return Sample({path: texts[0] for path, texts in values.items()}, options)


def advice(schema: Schema, records: Iterable[Any], *, is_file: bool) -> str:
    """Some lines for a person: the sample's fields, and the flags or variables to start from."""
    fields, options = describe_sample(schema, records)
    if not fields:
        return ""
    lines = ["The sample has these fields:"]
    for path, example in islice(fields.items(), _MAX_SHOWN):
        lines.append(f"  {quote(path, 100)[1:].removesuffix(chr(39))} = {quote(example, 60)}")
    if len(fields) > _MAX_SHOWN:
        lines.append(f"  and {'at least ' * (len(fields) >= _MAX_PATHS)}{len(fields) - _MAX_SHOWN} more")
    if options and schema.prefix:
        words = (
            (f"--{name} " if is_file else f"{schema.variable(name)}=") + shlex.quote(value)
            for name, value in options.items()
        )
        lines.append(f"Check this guess, and start from it: {' '.join(words)}")
    return "\n".join(lines)


def offer_further(schema: Schema, records: Iterable[Any], unwrap: str) -> dict[str, str]:
    """Where the records seem to hold each further field: at a path below `unwrap`, or in a "column 6"."""
    found = describe_sample(schema, records).fields
    values = {path: [example] for path, example in found.items()}
    return _further_paths(schema, values, f"{unwrap}." if unwrap else "")


def open_record(record: Any) -> dict[str, Any] | str | None:
    """A record as an object or as a line of text, or None if it is neither."""
    if isinstance(record, bytes):
        with suppress(RejectError):
            text = decode(unframe(record))
            first_line = text.partition("\n")[0]
            return dict(parse_json(text)) if is_json(text) else first_line
    return record if isinstance(record, dict) else None


def gather(objects: Iterable[dict[str, Any]]) -> Values:
    """The values at each path of these objects, those in URLs and in JSON inside strings included."""
    values: Values = {}
    for record in objects:
        # Kafka Connect's description of the payload would crowd out the payload.
        is_described = "schema" in record and "payload" in record
        for path, text in islice(_leaves({"payload": record["payload"]} if is_described else record), 1000):
            if text and (path in values or len(values) < _MAX_PATHS):
                values.setdefault(path, []).append(text)
    return values


def likely_names(field: Field) -> list[str]:
    """The field's own names, and then those that other systems use. All are folded."""
    return [*map(fold, (field.name, *field.aliases)), *_OTHER_NAMES.get(field.name, "").split()]


def misplaced_column(fields: Iterable[Field], columns: Iterable[int | None], names: list[str]) -> str | None:
    """A name in an unknown header that other systems use for a required field, which is read elsewhere."""
    for field, column in zip(fields, columns, strict=True):
        fitting = [at for at, name in enumerate(names) if fold(name) in likely_names(field)]
        if field.required and fitting and column not in fitting:
            return names[fitting[0]]
    return None


def find_kinds(schema: Schema, values: Values) -> Iterator[Kind]:
    """The fields that say what kind of event or change a record is."""
    for path in filter(names_kind_of_event, values) if schema.event else ():
        found = [text for text in dict.fromkeys(values[path]) if _is_safe(text)]
        inserts, changes = CHANGES.get(_last_names(path)[0], ("", set()))
        if not (found and _is_safe(path)):
            continue
        if changes.union(inserts.split("|")).issuperset(found):
            yield Kind(path, inserts, next((text for text in found if text in changes), None))
            continue
        wanted = [text for text in found if str(schema.event) in text.lower()]
        others = [text for text in found if text not in wanted]
        if wanted or any(names_other_event(str(schema.event), text.lower()) for text in others):
            yield Kind(path, "|".join(wanted) or str(schema.event), next(iter(others), None))


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and holds_json(value):
        with suppress(RejectError):
            value = parse_json(value)
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value[:2])
        for key, item in items if depth < _MAX_DEPTH else ():
            yield from _leaves(item, f"{path}.{key}" if path else str(key), depth + 1)
        return
    with suppress(RejectError):
        text = as_text(value)
        yield path, text
        for name, equals, encoded in (pair.partition("=") for pair in query_of(text)):
            if name and equals:
                yield f"{path}?{unquote_plus(name)}", unquote_plus(encoded)


def _by_name(schema: Schema, values: Values, *, may_unwrap: bool) -> dict[str, str]:
    paths = [path for path in values if _is_safe(path)]
    chosen: dict[Field, str] = {}
    # The time comes last. Envelopes have times of their own, so the one beside the other fields is best.
    for field in sorted(schema.fields, key=lambda field: field.kind == "time"):
        free = [path for path in paths if path not in chosen.values()]
        if path := _best_path(field, free, values, _shared_parent(chosen.values())):
            chosen[field] = path
    parent = _shared_parent(chosen.values()) if may_unwrap and len(chosen) > 1 else ""
    entries = []
    for field in schema.fields:
        path = chosen.get(field, "PATH" if field.required else field.name).removeprefix(parent)
        if path != field.name:
            entries.append(f"{field.name}={path}")
    entries += [f"{name}={path}" for name, path in _further_paths(schema, values, parent).items()]
    options = {"unwrap": parent[:-1], "fields": ",".join(entries)}
    return {name: value for name, value in options.items() if value}


def _further_paths(schema: Schema, values: Values, parent: str) -> dict[str, str]:
    inside = {
        path.removeprefix(parent): texts
        for path, texts in values.items()
        if _is_safe(path) and path.startswith(parent)
    }
    found = {}
    for field in schema.further:
        fitting = [path for path, texts in inside.items() if _may_hold(field, path, texts[0])]
        # Unlike the others, an address and a browser's name can be told by their values.
        telling = (
            path for path in fitting if field.kind == "address" or inside[path][0].startswith("Mozilla/")
        )
        by_value = next(telling, None) if field.kind in ("address", "note") else None
        if path := _best_path(field, fitting, inside, "") or by_value:
            found[field.name] = path
    return found


def _may_hold(field: Field, path: str, example: str) -> bool:
    if field.kind == "address":
        return parse_address(example) is not None
    if field.kind == "amount":
        return example[:1].isdecimal()
    # `user.id` is the id of something else than the record.
    last, last_two = _last_names(path)
    return last != "id" or last_two in (field.name, *_OTHER_NAMES.get(field.name, "").split())


def _best_path(field: Field, paths: list[str], values: Values, parent: str) -> str | None:
    names = likely_names(field)

    def rank(path: str) -> int:
        return min((names.index(name) for name in _last_names(path) if name in names), default=len(names))

    def doubts(path: str) -> tuple[bool, bool, int, int]:
        is_old_row = bool({"before", "old"} & set(path.split(".")))
        return (
            is_old_row or path.startswith("referrer?"),
            not path.startswith(parent),
            rank(path),
            -len(values[path]),
        )

    if field.kind != "time":
        return min((path for path in paths if rank(path) < len(names)), key=doubts, default=None)
    best = min((path for path in paths if _is_time(values[path][0])), key=doubts, default=None)
    clock = next((path for path in paths if CLOCK_ONLY.fullmatch(values[path][0])), None)
    return (
        f"{best}+{clock}"
        if best and clock and len(values[best][0]) <= len("2020-08-15") and not values[best][0].isdecimal()
        else best
    )


def _by_position(schema: Schema, cells: list[str]) -> dict[str, str]:
    """Only the time can be told by its value. The user has to name the other columns."""
    times = [at for at, cell in enumerate(cells) if _is_time(cell)]
    for at, field in enumerate(schema.fields):
        if field.kind == "time" and times and at not in times:
            return {"fields": ",".join(field.name if at == times[0] else "_" for at in range(len(cells)))}
    return {}


def _shared_parent(paths: Iterable[str]) -> str:
    """The start that all the paths have in common, with its closing dot."""
    shared = ""
    for steps in zip(*(path.partition("?")[0].split(".")[:-1] for path in paths), strict=False):
        if len(set(steps)) > 1:
            break
        shared += f"{steps[0]}."
    return shared


def _last_names(path: str) -> list[str]:
    """The path's last name, and its last two as one, so that `user.id` is also `userid`. Both are folded."""
    steps = path.replace("?", ".").split(".")
    return [fold(steps[-1]), fold("".join(steps[-2:]))]


def _is_safe(text: str) -> bool:
    """Whether the text can be written in a setting and shown in a terminal."""
    return len(text) <= 100 and text.isprintable() and not set(text) & set(",，=|")


def _is_time(text: str) -> bool:
    try:
        return EARLIEST_MS <= parse_time(text, UTC) < _LATEST_MS
    except RejectError as error:
        return error.reason == "ambiguous"


def _log_line(line: str) -> dict[str, Any] | None:
    with suppress(RejectError):
        return dict(zip(COMBINED_NAMES, split_combined(line), strict=True))
    return None


def _cells(schema: Schema, line: str) -> list[str]:
    with suppress(RejectError):
        return split(line, Splitter(schema, None).separator(line))[:_MAX_PATHS]
    return [line]


def _is_record_line(schema: Schema, text: str) -> bool:
    """Whether a string inside an object looks like a whole record, as a log shipper's `message` does."""
    if _log_line(text):
        return True
    cells = _cells(schema, text)
    return len(cells) > 2 and not _is_time(text) and any(map(_is_time, cells))


class Watcher:
    """Watches the records of one topic or file. It rejects only a line that has plainly lost a cell."""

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
        rows, first = range(len(chunk.accepted)), max(_MAX_RECORDS - self._accepted, 0)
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
        learns_shape = parser.takes_header and self._shapes.total() < _MAX_RECORDS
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
