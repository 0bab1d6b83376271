"""Which column or JSON key holds each field."""

import re
from collections.abc import Iterable
from functools import lru_cache

from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.formats.schema import Schema
from adflow.settings import Settings

# For each field of a schema, the index of its column, if it has one.
Columns = tuple[int | None, ...]


def fold(name: str) -> str:
    """A name without its case and punctuation, so that `User ID` is `user_id` and `..ip` is `ip`."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


class Mapping:
    """A schema's field setting, parsed. Raises UserError."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self._fields = schema.fields
        self.setting = f"ADFLOW_{schema.setting.upper()} (--fields)" if schema.setting else ""
        text = (getattr(settings, schema.setting) if schema.setting else None) or ""
        entries = [entry.strip() for entry in re.split("[,，]", text)] if text.strip() else []
        # The user's own name for a field, by the field's index.
        self.own_names: dict[int, str] = {}
        # None if the columns have to be found in a header.
        self.columns: Columns | None = tuple(range(len(schema.fields)))
        self.by_position = bool(entries) and "=" not in text
        if self.by_position:
            self.columns = self._read_positions(entries)
        elif entries:
            self.columns = None
            self._read_names(entries)
        self.find_keys = lru_cache(maxsize=64)(self._find_keys)

    def find(self, names: Iterable[str], *, standard: bool = False) -> Columns:
        """Where each field is among the names of a header or a JSON object. The user's own names win."""
        names = list(names)
        folded = [fold(name) for name in names]

        def position(wanted: Iterable[str]) -> int | None:
            for name in wanted:
                if name in names:
                    return names.index(name)
                if fold(name) in folded:
                    return folded.index(fold(name))
            return None

        own = {} if standard else self.own_names
        return tuple(
            position([own[index]] if index in own else (field.name, *field.aliases))
            for index, field in enumerate(self._fields)
        )

    def lacking(self, columns: Columns) -> list[str]:
        """The names that have to be there, and are not."""
        return [
            self.own_names.get(index, field.name)
            for index, field in enumerate(self._fields)
            if columns[index] is None and (field.required or index in self.own_names)
        ]

    def _find_keys(self, keys: tuple[str, ...]) -> Columns:
        """Like `find`, for a JSON object: that may use the standard names whatever the setting."""
        own, standard = self.find(keys), self.find(keys, standard=True)
        is_from_feed = keys == tuple(field.name for field in self._fields)
        if is_from_feed or (self._fits(standard) and not self._fits(own)):
            return standard
        choices = zip(self._fields, own, standard, strict=True)
        return tuple(usual if at is None and not field.required else at for field, at, usual in choices)

    def _fits(self, columns: Columns) -> bool:
        return all(at is not None for field, at in zip(self._fields, columns, strict=True) if field.required)

    def _read_positions(self, entries: list[str]) -> Columns:
        found: dict[int, int] = {}
        for column, entry in enumerate(entries):
            if entry != "_":
                found[self._index(entry, found)] = column
        columns = tuple(map(found.get, range(len(self._fields))))
        if lacking := self.lacking(columns):
            raise UserError(f"{self.setting}: no column is given for {', '.join(lacking)}")
        return columns

    def _read_names(self, entries: list[str]) -> None:
        for entry in entries:
            field, _, name = map(str.strip, entry.partition("="))
            if not name:
                raise UserError(
                    f"{self.setting}: {quote(entry)} is not field=name; map by position or by name, not both"
                )
            self.own_names[self._index(field, self.own_names)] = name

    def _index(self, name: str, taken: Iterable[int]) -> int:
        for index, field in enumerate(self._fields):
            if fold(name) in map(fold, (field.name, *field.aliases)):
                if index in taken:
                    raise UserError(f"{self.setting}: {field.name} is given twice")
                return index
        known = ", ".join(field.name for field in self._fields)
        raise UserError(f"{self.setting}: {quote(name)} is not one of {known}; _ skips a column")
