"""What --fields, --where and --unwrap say, and where that puts each field in a record of a given shape."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any, NamedTuple

from adflow.errors import UserError
from adflow.formats.conditions import BuiltInConditions, Condition, names_kind_of_event
from adflow.formats.further import FEED_MARK, MAX_OWN_FIELDS, further_fields, has_too_many, unit_of
from adflow.formats.paths import Getter, Key, Part, Path
from adflow.formats.paths import fold as fold
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import MICROSECONDS_FROM, MILLISECONDS_FROM
from adflow.settings import Settings

# For each field of a mapping, the index of its column, if it has one.
Columns = tuple[int | None, ...]

# What may follow a mapped name, as in cost=price:cents, and the kind of field that it is for.
_NOTATIONS = {"local": "time"} | dict.fromkeys(("micros", "cents", "units", "point", "comma"), "amount")
_DECIMAL_MARKS = {"point": ".", "comma": ","}
# Names, folded, that only logs in the W3C format have. Such logs are in UTC.
_W3C_NAMES = {"csmethod", "csuristem", "csuriquery", "csuseragent"}


def option(schema: Schema, settings: Settings, name: str) -> str:
    """The schema's own "fields", "where", "unwrap" or "format" setting. Empty if it has no such setting."""
    return (getattr(settings, f"{schema.prefix}_{name}", None) or "").strip()


def split_list(text: str) -> list[str]:
    return [entry.strip() for entry in re.split("[,，]", text)] if text else []


def split_notations(entry: str) -> tuple[str, list[str]]:
    """An entry of --fields without the words that say how its value is written, and those words."""
    rest, colon, word = entry.rpartition(":")
    if not colon or word not in _NOTATIONS:
        return entry, []
    bare, words = split_notations(rest)
    return bare, [*words, word]


class Names(IntEnum):
    """How far a JSON object is what `adflow feed` sends: the exact standard names and epoch milliseconds."""

    OTHER = 0
    STANDARD_AND_MORE = 1
    SOME_STANDARD_ONLY = 2
    ALL_STANDARD_ONLY = 3


class Binding(NamedTuple):
    """How to read records of one shape: the conditions to check, and then a getter for each field."""

    conditions: tuple[Condition, ...]
    getters: tuple[Getter, ...]
    # The schema's fields, and then any further ones.
    fields: tuple[Field, ...] = ()
    # The record is an envelope, and the only getter gives what is inside.
    is_envelope: bool = False
    # The standard names, for standard JSON in which a mapped path turns out to lead nowhere.
    fallback: tuple[Getter, ...] = ()


class Mapping:
    """A schema's settings for fields, conditions and envelope, parsed. Raises UserError."""

    def __init__(
        self, schema: Schema, settings: Settings, check_currency: Callable[[str], None] | None = None
    ) -> None:
        self._schema = schema
        self.setting = self.label("fields") if schema.prefix else ""
        written = [split_notations(entry) for entry in split_list(option(schema, settings, "fields"))]
        entries = [entry for entry, _ in written]
        # The schema's fields, and then the further ones that the setting names.
        self.fields = schema.fields + self._read_further(entries)
        for entry, notations in written:
            for notation in notations:
                self._read_notation(entry.partition("=")[0].strip(), notation)
        fields = self.fields
        # The further fields that a record brings in by having one of their aliases.
        mapped = {field.name for field in fields}
        self._unmapped = {
            field: Path(field.name) for field in schema.further if field.aliases and field.name not in mapped
        }
        self.unwrap = Path(text) if (text := option(schema, settings, "unwrap")) else None
        # Conditions on an envelope, and conditions on the record itself, each as a path and its choices.
        self._envelope_where: list[tuple[Path, frozenset[str]]] = []
        self._record_where: list[tuple[Path, frozenset[str]]] = []
        # The path of each condition, by the text that the user wrote.
        self.where: dict[str, Path] = {}
        self._read_where(option(schema, settings, "where"))

        # The user's own name for a field, by the field's index.
        self.own_names: dict[int, str] = {}
        # None if the columns have to be found in a header.
        self.columns: Columns | None = tuple(range(len(fields)))
        self._position_names = [field.name for field in fields]
        self.by_position = bool(entries) and not any("=" in entry for entry in entries)
        if self.by_position:
            self._read_positions(entries)
        elif entries:
            self._read_names(entries)
        self.paths = [Path(self.own_names.get(index, field.name)) for index, field in enumerate(fields)]
        self.renames_standard_fields = any(index < len(schema.fields) for index in self.own_names)
        self._is_custom = bool(self.renames_standard_fields or self.where or self.unwrap)
        self._is_custom |= any(field.unit == "local" for field in fields)
        has_amount = any(field.kind == "amount" for field in fields)
        self._built_in = BuiltInConditions(schema, self.where, check_currency if has_amount else None)
        # Whether an object has had a key that nothing reads.
        self.saw_unused_key = False
        # Whether standard JSON has passed a condition on one of its own keys unchecked.
        self.saw_unchecked_json = False

        self._names = {field.name for field in schema.fields}
        self._required = {field.name for field in fields if field.required}
        self._time = next((field for field in fields if field.kind == "time"), None)
        heads = [path.heads() for path in (*self.paths, *self.where.values(), self.unwrap) if path]
        heads += [set(field.aliases) for field in (*fields, *self._unmapped)]
        looked_at = {"date", "c-ip", *_W3C_NAMES, *self._built_in.heads()}
        self.may_read = _Spellings(self._names.union(looked_at, *heads)).__getitem__
        self._bind_keys = lru_cache(maxsize=256)(self._bind_object)
        self._bind_fed = lru_cache(maxsize=8)(self._bind_fed_object)
        self.bind_line = lru_cache(maxsize=8)(self._bind_line)

    def label(self, name: str) -> str:
        """How messages name a setting, such as "ADFLOW_CLICK_WHERE (--where)"."""
        return f"{self._schema.variable(name)} (--{name})"

    def find(self, names: Iterable[str]) -> Columns:
        """The column of a header at which each field starts. The user's own names win."""
        getters = self._getters(partial(_find_column, list(names)))
        return tuple(int(getter.parts[-1].key) if getter.parts else None for getter in getters)

    def lacking(self, columns: Columns) -> list[str]:
        """The names that have to be there, and are not."""
        return [
            self.own_names.get(index, field.name)
            for index, field in enumerate(self.fields)
            if columns[index] is None and (field.required or index in self.own_names)
        ]

    def needed_keys(self, names: Iterable[str]) -> list[str]:
        """Those of the top-level names that are worth reading, so that a reader can skip the rest."""
        names = list(names)
        if FEED_MARK in names:
            return names
        return [name for name in names if self.may_read(name) or names_kind_of_event(name)]

    def names_of(self, record: dict[str, Any]) -> Names:
        """How far this JSON object is what `adflow feed` sends."""
        keys = record.keys()
        if not (self._is_custom and keys >= self._required):
            return Names.OTHER
        if self._time and ((time := record.get(self._time.name)) is not None or self._time.required):
            is_epoch_ms = type(time) is int and MILLISECONDS_FROM <= time < MICROSECONDS_FROM
            if not is_epoch_ms:
                return Names.OTHER
        if keys <= self._names:
            return Names.ALL_STANDARD_ONLY if len(keys) == len(self._names) else Names.SOME_STANDARD_ONLY
        return Names.STANDARD_AND_MORE

    def bind_object(self, keys: tuple[str, ...], names: Names, *, is_unwrapped: bool) -> Binding:
        """How to read an object with these keys. `is_unwrapped` says that it came out of an envelope."""
        if FEED_MARK in keys and (fed := self._bind_fed(keys, is_unwrapped)):
            return fed
        used = tuple(filter(self.may_read, keys))
        if len(used) < len(keys) and (is_unwrapped or not self.unwrap):
            self.saw_unused_key = True
        return self._bind_keys(used, names, is_unwrapped)

    def _bind_fed_object(self, keys: tuple[str, ...], is_unwrapped: bool) -> Binding | None:
        """What `adflow feed` sent is read by its own names. A field that only this mapping has is empty."""
        sent = further_fields(self._schema, keys)
        if not (sent and self._names.issubset(keys)) or has_too_many(sent):
            return None
        fields = self._schema.fields + further_fields(
            self._schema, (each.name for each in self.fields + sent)
        )
        conditions = _bind(self._record_where, partial(_find_key, tuple(filter(self.may_read, keys))))
        if not is_unwrapped:
            self.saw_unchecked_json |= any(condition.getter.parts for condition in conditions)
        return Binding(conditions if is_unwrapped else (), _by_standard_name(fields, keys), fields)

    def _bind_object(self, keys: tuple[str, ...], names: Names, is_unwrapped: bool) -> Binding:
        find = partial(_find_key, keys)
        by_key: dict[Key, str] = {key: key for key in keys}
        passes = names >= Names.SOME_STANDARD_ONLY and not is_unwrapped
        if self.unwrap and not (is_unwrapped or passes):
            inside = (self.unwrap.locate(find),)
            conditions = _bind(self._envelope_where, find) + self._built_in.bind(by_key, inside)
            if not inside[0].parts:
                # With nothing at that path, the conditions below it fail too.
                conditions += _bind(self._record_where, lambda name: None)
            return Binding(conditions, inside, is_envelope=True)
        conditions = _bind(self._record_where, find)
        if passes:
            self.saw_unchecked_json |= any(condition.getter.parts for condition in conditions)
            conditions = ()
        own = self._getters(find, partial(_find_spelling, keys))
        # Notations such as :local hold for a row inside an envelope, but not for what `feed` has sent.
        as_fed = (
            self.fields if is_unwrapped else self._schema.fields + self.fields[len(self._schema.fields) :]
        )
        if names is Names.OTHER:
            return self._complete(Binding(conditions, own, self.fields), by_key)
        standard = _by_standard_name(self._schema.fields, keys) + own[len(self._schema.fields) :]
        if names is Names.ALL_STANDARD_ONLY:
            return Binding(conditions, standard, as_fed)
        for getter in own:
            getter.path.was_sought |= not getter.parts
        if any(field.required and not getter.parts for field, getter in zip(self.fields, own, strict=True)):
            return self._complete(Binding(conditions, standard, as_fed), by_key)
        getters = tuple(
            getter if getter.parts else usual for getter, usual in zip(own, standard, strict=True)
        )
        return self._complete(Binding(conditions, getters, self.fields, fallback=standard), by_key)

    def _complete(self, binding: Binding, names: dict[Key, str]) -> Binding:
        """Add what the names of a record's keys or columns say by themselves."""
        key_of = {fold(name): key for key, name in reversed(names.items())}
        is_w3c = "c-ip" in names.values() or not _W3C_NAMES.isdisjoint(key_of)
        fields = []
        for field, getter in zip(binding.fields, binding.getters, strict=True):
            unit = field.unit
            if field.kind == "time" and is_w3c:
                unit = unit or "utc"
            elif field.kind == "amount" and getter.parts:
                key, steps, parameter = getter.parts[0]
                unit = unit or unit_of(" ".join([names.get(key, ""), *steps, parameter]))
            fields.append(replace(field, unit=unit))
        added: tuple[Getter, ...] = ()
        for field, path in self._unmapped.items():
            if keys := [key_of[alias] for alias in map(fold, field.aliases) if alias in key_of]:
                fields.append(field)
                added += (Getter(path, (Part(keys[0]),)),)
        return Binding(
            binding.conditions + self._built_in.bind(names, binding.getters),
            binding.getters + added,
            tuple(fields),
            fallback=binding.fallback and binding.fallback + added,
        )

    def _bind_line(self, header: tuple[str, ...], columns: Columns | None, has_semicolons: bool) -> Binding:
        """How to read a delimited line, given its file's header, if any. Raises RejectError."""
        by_position = self._position_names if columns == self.columns else []

        def find(name: str) -> Key | None:
            found = _find_column(header, name)
            return _find_column(by_position, name) if found is None else found

        if header and (self.own_names or columns is None):
            getters = self._getters(partial(_find_column, header))
        elif columns is None:
            raise RejectError(
                "bad_columns", f"{self.setting} maps by name, which needs JSON or a file's header"
            )
        else:
            getters = tuple(
                _with_date(field, Getter(path, () if at is None else (Part(at),)), find)
                for field, path, at in zip(self.fields, self.paths, columns, strict=True)
            )
        conditions = _bind(self._record_where, find)
        for condition in conditions:
            if not condition.getter.parts:
                name = quote(condition.getter.path.text)
                raise RejectError("bad_columns", f"no column is called {name}, as in {self.label('where')}")
        fields = self.fields
        if has_semicolons:
            # Semicolons part the cells where the comma marks decimals, so 1.200 may well be 1200.
            fields = tuple(replace(field, mark=field.mark or "either") for field in fields)
        return self._complete(Binding(conditions, getters, fields), dict(enumerate(header)))

    def _getters(
        self, find: Callable[[str], Key | None], find_standard: Callable[[str], Key | None] | None = None
    ) -> tuple[Getter, ...]:
        """A mapped field is sought at its path alone, and any other under its name and its aliases."""
        find_standard = find_standard or find
        getters = []
        for index, (field, path) in enumerate(zip(self.fields, self.paths, strict=True)):
            if index in self.own_names:
                getters.append(path.locate(find, is_time=field.kind == "time"))
                continue
            keys = [key for key in map(find_standard, (field.name, *field.aliases)) if key is not None]
            getters.append(_with_date(field, Getter(path, tuple(map(Part, keys[:1]))), find_standard))
        return tuple(getters)

    def _read_further(self, entries: list[str]) -> tuple[Field, ...]:
        names = [entry.partition("=")[0].strip() for entry in entries]
        folded = set(map(fold, names))
        names += [
            field.name for field in self._schema.further if folded.intersection(map(fold, field.aliases))
        ]
        fields = further_fields(
            self._schema, (name if name.startswith("x_") else fold(name) for name in names)
        )
        if has_too_many(fields):
            raise UserError(f"{self.setting}: at most {MAX_OWN_FIELDS} fields may be named x_…")
        return fields

    def _read_notation(self, name: str, notation: str) -> None:
        index = self._index(name, ())
        field = self.fields[index]
        if field.kind != _NOTATIONS[notation]:
            raise UserError(f"{self.setting}: :{notation} does not apply to {field.name}")
        if notation in _DECIMAL_MARKS:
            field = replace(field, mark=_DECIMAL_MARKS[notation])
        else:
            field = replace(field, unit=notation)
        self.fields = (*self.fields[:index], field, *self.fields[index + 1 :])

    def _read_where(self, text: str) -> None:
        inside = f"{self.unwrap.text}." if self.unwrap else ""
        for entry in split_list(text):
            name, equals, choices = map(str.strip, entry.partition("="))
            if not (name and equals) or name[-1] in "!<>" or choices.startswith("="):
                raise UserError(
                    f"{self.label('where')}: {quote(entry)} is not name=value; write it as event=click,op=c|r"
                )
            if name in self.where:
                raise UserError(f"{self.label('where')}: {quote(name)} is given twice; | separates choices")
            # A condition below the envelope's path is checked once the record is out, whatever its format.
            path = self.where[name] = Path(name.removeprefix(inside))
            conditions = self._record_where if name.startswith(inside) else self._envelope_where
            conditions.append((path, frozenset(map(str.strip, choices.split("|")))))

    def _read_positions(self, entries: list[str]) -> None:
        # Besides fields, a position may name a column for --where, or the date that belongs to the time.
        others = {fold(head) for path, _ in self._record_where for head in path.heads()}
        others -= {fold(name) for field in self.fields for name in (field.name, *field.aliases)}
        if "time" in map(fold, entries) and all(field.name != "date" for field in self.fields):
            others.add("date")
        found: dict[int, int] = {}
        for column, entry in enumerate(entries):
            if entry != "_" and fold(entry) not in others:
                found[self._index(entry, found)] = column
        self.columns = tuple(map(found.get, range(len(self.fields))))
        self._position_names = entries
        if lacking := self.lacking(self.columns):
            raise UserError(f"{self.setting}: no column is given for {', '.join(lacking)}")

    def _read_names(self, entries: list[str]) -> None:
        self.columns, self._position_names = None, []
        for entry in entries:
            field, _, name = map(str.strip, entry.partition("="))
            if not name:
                raise UserError(
                    f"{self.setting}: {quote(entry)} is not field=name; map by position or by name, not both"
                )
            self.own_names[self._index(field, self.own_names)] = name

    def _index(self, name: str, taken: Iterable[int]) -> int:
        for index, field in enumerate(self.fields):
            spellings = map(fold, (field.name, *field.aliases))
            if name == field.name or (fold(name) in spellings and not field.name.startswith("x_")):
                if index in taken:
                    raise UserError(f"{self.setting}: {field.name} is given twice")
                return index
        known = ", ".join(field.name for field in self._schema.fields + self._schema.further)
        if self._schema.further:
            known += ", or x_ and up to 62 of the letters a to z, digits and _"
        raise UserError(f"{self.setting}: {quote(name)} is not one of {known}; _ skips a column")


class _Spellings(dict[Any, bool]):
    """Says whether a key is some spelling of one of the names, and remembers a bounded number of answers."""

    def __init__(self, names: Iterable[str]) -> None:
        self._folded = set(map(fold, names))

    def __missing__(self, key: Any) -> bool:
        if type(key) is not str:
            return False
        answer = fold(key) in self._folded
        if len(key) < 200 and len(self) < 10_000:
            self[key] = answer
        return answer


def _bind(
    where: list[tuple[Path, frozenset[str]]], find: Callable[[str], Key | None]
) -> tuple[Condition, ...]:
    return tuple(Condition(path.locate(find), choices) for path, choices in where)


def _by_standard_name(fields: Iterable[Field], keys: Sequence[str]) -> tuple[Getter, ...]:
    return tuple(Getter(Path(each.name), (Part(each.name),) if each.name in keys else ()) for each in fields)


def _with_date(field: Field, getter: Getter, find: Callable[[str], Key | None]) -> Getter:
    """Join a column named Date to a time that is read from a column named Time."""
    if field.kind != "time" or not getter.parts or getter.parts[0].key != find("time"):
        return getter
    date = find("date")
    return getter if date is None else Getter(getter.path, (Part(date), *getter.parts), is_automatic=True)


def _find_key(keys: Sequence[str], name: str) -> str | None:
    """The key that the user means by a name. Only its case may differ."""
    return name if name in keys else next((key for key in keys if key.casefold() == name.casefold()), None)


def _find_spelling(keys: Sequence[str], name: str) -> str | None:
    """The key that spells a name in any case and with any punctuation."""
    return name if name in keys else next((key for key in keys if fold(key) == fold(name)), None)


def _find_column(names: Sequence[str], name: str) -> int | None:
    """The index of a name in a header. A path never matches a mere look-alike, as `user.id` and `user_id`."""
    found = _find_key(names, name) if re.search(r"[.?+]", name) else _find_spelling(names, name)
    return None if found is None else names.index(found)
