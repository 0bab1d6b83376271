"""Protobuf values to objects, which have the field names of the .proto file."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from io import BytesIO
from operator import attrgetter
from typing import Any

from fastavro import schemaless_reader
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from adflow.formats.registry.client import Registered
from adflow.formats.registry.descriptors import load_file
from adflow.formats.rejects import RejectError
from adflow.formats.times import EPOCH
from adflow.formats.values import FRAME_BYTES

# An empty message takes two bytes, and stands for a default in each of its fields.
MAX_VALUES = 100_000
_MAX_INDEXES = 32
_MAX_PREFIXES = 100

_Convert = Callable[[Any], Any]


class ProtobufReader:
    """Reads the values of one schema. Raises if the schema is broken."""

    def __init__(self, registered: Registered, needed: Callable[[Iterable[str]], list[str]]) -> None:
        self._file, self._pool = load_file(registered)
        self._needed = needed
        # The parser and the converter of a message, by the bytes of the indexes that select it.
        self._selected: dict[bytes, tuple[_Convert, _Convert]] = {}
        self._last_prefix = b"\0"
        self._converters: dict[str, _Convert] = {}
        self._values = 0

    def read(self, value: bytes) -> Any:
        prefix = self._last_prefix
        if not (self._selected and value.startswith(prefix, FRAME_BYTES)):
            prefix = self._last_prefix = self._select(value)
        parse, convert = self._selected[prefix]
        self._values = 0
        return convert(parse(value[FRAME_BYTES + len(prefix) :]))

    def _select(self, value: bytes) -> bytes:
        """Read the indexes that say which message of the file this is. They are written as Avro's numbers."""
        for prefix in self._selected:
            if value.startswith(prefix, FRAME_BYTES):
                return prefix
        stream = BytesIO(value[FRAME_BYTES : FRAME_BYTES + 2 * _MAX_INDEXES])
        count: Any = schemaless_reader(stream, "int", None)
        if not 0 <= count <= _MAX_INDEXES:
            raise ValueError(f"it claims {count} message indexes")
        indexes: list[Any] = [schemaless_reader(stream, "int", None) for _ in range(count)] or [0]
        names, messages = [self._file.package], list(self._file.message_type)
        for index in indexes:
            if not 0 <= index < len(messages):
                raise ValueError(f"the schema has no message at {indexes}")
            names.append(messages[index].name)
            messages = list(messages[index].nested_type)
        descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
        used = self._needed(field.name for field in descriptor.fields)
        selected = GetMessageClass(descriptor).FromString, self._message(descriptor, used)
        if len(self._selected) >= _MAX_PREFIXES:
            self._selected.clear()
        prefix = stream.getvalue()[: stream.tell()]
        self._selected[prefix] = selected
        return prefix

    def _message(self, descriptor: Any, used: list[str]) -> _Convert:
        getters = [(field.name, self._getter(field)) for field in descriptor.fields if field.name in used]
        # One unused key stays, so that the layout can warn of a field that may have another name.
        unused = [field.name for field in descriptor.fields if field.name not in used]
        getters += [(name, lambda _: None) for name in unused[:1]]

        def convert(message: Any) -> dict[str, Any]:
            self._values += len(getters)
            if self._values > MAX_VALUES:
                raise RejectError("too_large", f"the record has over {MAX_VALUES:,} values")
            return {name: get(message) for name, get in getters}

        return convert

    def _getter(self, field: Any) -> _Convert:
        """A field that can be absent gives None if it is. Any other gives its default, as proto3 demands."""
        name, get = field.name, attrgetter(field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = self._converter(field.message_type.fields_by_name["value"]) or (lambda item: item)
            return lambda message: {str(key): entry(item) for key, item in get(message).items()}
        convert = self._converter(field)
        if field.is_repeated:
            return lambda message: list(map(convert, get(message)) if convert else get(message))
        if field.has_presence and not field.has_default_value:
            if convert:
                return lambda message: convert(get(message)) if message.HasField(name) else None
            return lambda message: get(message) if message.HasField(name) else None
        return (lambda message: convert(get(message))) if convert else get

    def _converter(self, field: Any) -> _Convert | None:
        """What turns one of the field's values into a plain one. None if it is plain already."""
        if field.enum_type:
            names = {symbol.number: symbol.name for symbol in reversed(field.enum_type.values)}
            return lambda number: names.get(number, number)
        if not (kind := field.message_type):
            return None
        if kind.full_name == "google.protobuf.Timestamp":
            return lambda time: EPOCH + timedelta(0, time.seconds, time.nanos // 1000)
        if kind.file.name == "google/protobuf/wrappers.proto":
            return attrgetter("value")
        if kind.file.name == "google/protobuf/struct.proto":
            return MessageToDict

        def convert(message: Any) -> Any:
            # Made on first use, since a message may hold itself.
            if kind.full_name not in self._converters:
                self._converters[kind.full_name] = self._message(kind, list(kind.fields_by_name))
            return self._converters[kind.full_name](message)

        return convert
