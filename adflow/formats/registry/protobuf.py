"""Protobuf values to objects, which have the field names of the .proto file.

A registry's schemas first become descriptors. One that is text goes through Google's compiler.
"""

from __future__ import annotations

import re
import subprocess
import sys
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from zoneinfo import ZoneInfo

from fastavro import schemaless_reader
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from adflow.errors import UnavailableError
from adflow.formats.avro_schema import leniently, shortest_float
from adflow.formats.objects import Convert, scaled_decimal, time_converter
from adflow.formats.registry.client import Registered
from adflow.formats.registry.encryption import Encryption, Member
from adflow.formats.rejects import RejectError, attempt
from adflow.formats.shapes import Columns, sample_of
from adflow.formats.times import EPOCH
from adflow.lazy import pl

# An empty message takes two bytes, and stands for a default in each of its fields.
MAX_VALUES = 100_000
_MAX_INDEXES = 32
_MAX_PREFIXES = 100
# So many messages stay in the processor's cache while their fields are read.
_AT_ONCE = 256

_Getters = list[tuple[str, Convert]]

_MONEY = "google.type.Money"

_MAIN = "adflow-registered.proto"
_COMPILE_TIMEOUT_S = 30
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
# Serializers do not register these files, since their own libraries have them.
_GOOGLE_FILE = re.compile(r"google/(?:protobuf|type|api|rpc)/[a-z_]+\.proto")
_IMPORTED = re.compile(r"""["']((?:google|confluent)/[a-z_/]+\.proto)["']""")
_META = "confluent/meta.proto"
_DECIMAL = "confluent/type/decimal.proto"
# Confluent's files: each message's fields, which are numbered from 1. A dotted type is a repeated message.
_CONFLUENT_FILES = {
    _META: {
        "Meta": {
            "doc": "string",
            "params": ".confluent.Param",
            "tags": "strings",
            "rules": ".confluent.Rule",
        },
        "Param": {"key": "string", "value": "string"},
        "Rule": {"name": "string", "doc": "string", "expr": "string", "sql": "string"},
    },
    _DECIMAL: {"Decimal": {"value": "bytes", "precision": "uint32", "scale": "int32"}},
    "confluent/type/variant.proto": {"Variant": {"metadata": "bytes", "value": "bytes"}},
}
_OLD_DECIMAL = "confluent/types/decimal.proto"
# Each of these things may have a Meta among its options, under this field number.
_WITH_META = {
    "file": "File",
    "message": "Message",
    "field": "Field",
    "enum": "Enum",
    "enum_value": "EnumValue",
}
_META_NUMBER = 1088

_Files = dict[str, FileDescriptorProto]


def _date_time(time: Any) -> datetime:
    """With neither an offset nor a zone, it is a local time."""
    zone: tzinfo | None = None
    if time.HasField("utc_offset"):
        zone = timezone(timedelta(seconds=time.utc_offset.seconds))
    elif time.HasField("time_zone"):
        zone = ZoneInfo(time.time_zone.id)
    clock = time.hours, time.minutes, time.seconds, time.nanos // 1000
    return datetime(time.year, time.month, time.day, *clock, zone)


# The messages that stand for one value.
_SINGLE_VALUES: dict[str, Convert] = {
    "google.protobuf.Timestamp": lambda time: EPOCH + timedelta(0, time.seconds, time.nanos // 1000),
    "google.type.DateTime": _date_time,
    "google.type.Date": lambda day: date(day.year, day.month, day.day),
    "google.type.Decimal": lambda number: number.value,
    _MONEY: lambda money: f"{money.units + Decimal(money.nanos).scaleb(-9):f} {money.currency_code}",
    "confluent.type.Decimal": lambda number: scaled_decimal(number.value, number.scale),
}


class ProtobufReader:
    """Reads the values of one schema. Raises if the schema is broken.

    `with_zero` has the case-folded names of the fields that --where compares with 0.
    """

    def __init__(
        self,
        registered: Registered,
        needed: Callable[[Iterable[str]], list[str]],
        encryption: Encryption,
        with_zero: Collection[str],
    ) -> None:
        self._file, self._pool = load_file(registered)
        self._encryption = encryption
        self._with_zero = with_zero
        self._needed = needed
        # The parser and the getters of a message, by the bytes of the indexes that select it.
        self._selected: dict[bytes, tuple[Convert, _Getters]] = {}
        self._last_prefix = b"\0"
        self._nested: dict[str, _Getters] = {}
        self._values = 0

    def read(self, value: bytes) -> Any:
        prefix = self._last_prefix
        if not (self._selected and value.startswith(prefix)):
            prefix = self._last_prefix = self.select(value)
        parse, getters = self._selected[prefix]
        self._values = 0
        return self._convert(getters, parse(value[len(prefix) :]))

    def read_columns(self, bodies: pl.Series) -> Iterator[Columns]:
        """As `read`, for the whole values of each common kind of message."""
        prefixes = set()
        for body in sample_of(bodies):
            with suppress(ValueError, EOFError, IndexError, UnavailableError):
                prefixes.add(self.select(body))
        for prefix in sorted(prefixes & self._selected.keys()):
            is_alike = bodies.bin.starts_with(prefix)
            alike = bodies.filter(is_alike).bin.slice(len(prefix)).to_list()
            parse, getters = self._selected[prefix]
            columns: dict[str, list[Any]] = {name: [] for name, _ in getters}
            is_whole: list[bool] = []
            for start in range(0, len(alike), _AT_ONCE):
                part = alike[start : start + _AT_ONCE]
                messages = attempt(parse, part, None, DecodeError)
                whole = [message for message in messages if message is not None]
                self._values = len(getters)
                try:
                    found = [list(map(get, whole)) for _, get in getters]
                except Exception:  # `read` says which of them is at fault, and why.
                    is_whole += [False] * len(part)
                    continue
                is_whole += [message is not None for message in messages]
                for column, cells in zip(columns.values(), found, strict=True):
                    column += cells
            indexes = is_alike.arg_true().to_numpy()[is_whole]
            yield Columns(indexes, {name: column.copy for name, column in columns.items()})

    def select(self, value: bytes) -> bytes:
        """Read the indexes that say which message of the file this is. They are written as Avro's numbers."""
        for prefix in self._selected:
            if value.startswith(prefix):
                return prefix
        stream = BytesIO(value[: 2 * _MAX_INDEXES])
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
        self._encryption.check(descriptor, _members)
        used = self._needed(field.name for field in descriptor.fields)
        selected = GetMessageClass(descriptor).FromString, self._getters(descriptor, used)
        if len(self._selected) >= _MAX_PREFIXES:
            self._selected.clear()
        prefix = stream.getvalue()[: stream.tell()]
        self._selected[prefix] = selected
        return prefix

    def _getters(self, descriptor: Any, used: list[str]) -> _Getters:
        getters = [(field.name, self._getter(field)) for field in descriptor.fields if field.name in used]
        for field in descriptor.fields:
            # Money is read as one value, so its currency gets a key that spells the path to it.
            is_money = field.message_type and field.message_type.full_name == _MONEY
            if is_money and field.name in used and not field.is_repeated:
                getters.append((path := f"{field.name}.currency_code", attrgetter(path)))
        # One unused key stays, so that the layout can warn of a field that may have another name.
        unused = [field.name for field in descriptor.fields if field.name not in used]
        return getters + [(name, lambda _: None) for name in unused[:1]]

    def _convert(self, getters: _Getters, message: Any) -> dict[str, Any]:
        self._values += len(getters)
        if self._values > MAX_VALUES:
            raise RejectError("too_large", f"the record has over {MAX_VALUES:,} values")
        return {name: get(message) for name, get in getters}

    def _getter(self, field: Any) -> Convert:
        """Gives None for a field that is absent, or that may be."""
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
        is_number = field.type not in (field.TYPE_STRING, field.TYPE_BYTES, field.TYPE_BOOL, field.TYPE_ENUM)
        if is_number and not field.has_presence and name.casefold() not in self._with_zero:
            # proto3 sends nothing for a 0, so a 0 is as missing as an empty string. Only --where may test it.
            if convert:
                return lambda message: convert(number) if (number := get(message)) else None
            return lambda message: get(message) or None
        return (lambda message: convert(get(message))) if convert else get

    def _converter(self, field: Any) -> Convert | None:
        """What turns one of the field's values into a plain one. None if it is plain already."""
        if field.enum_type:
            names = {symbol.number: symbol.name for symbol in reversed(field.enum_type.values)}
            return lambda number: names.get(number, number)
        if not (kind := field.message_type):
            return _number_converter(field, field)
        if kind.full_name in _SINGLE_VALUES:
            return partial(leniently, _SINGLE_VALUES[kind.full_name])
        if kind.name == "VariableScaleDecimal":  # Debezium's, for a column with no fixed scale.
            return partial(leniently, _SINGLE_VALUES["confluent.type.Decimal"])
        if kind.file.name == "google/protobuf/wrappers.proto":
            unwrap = _number_converter(field, kind.fields[0])
            return (lambda wrapper: unwrap(wrapper.value)) if unwrap else attrgetter("value")
        if kind.file.name == "google/protobuf/struct.proto":
            return MessageToDict

        def convert(message: Any) -> Any:
            # Made on first use, since a message may hold itself.
            if kind.full_name not in self._nested:
                self._nested[kind.full_name] = self._getters(kind, list(kind.fields_by_name))
            return self._convert(self._nested[kind.full_name], message)

        return convert


def _number_converter(field: Any, number: Any) -> Convert | None:
    """For a 32-bit float, and for one of Debezium's times. `number` is the field or what it wraps."""
    if number.type == number.TYPE_FLOAT:
        return shortest_float
    params = {param.key: param.value for param in meta_of(field).params}
    convert = time_converter(params.get("connect.name", ""))
    return partial(leniently, convert) if convert else None


def _members(message: Any) -> Iterator[Member]:
    for field in message.fields if message else ():
        kind = field.message_type
        if kind and kind.GetOptions().map_entry:
            kind = kind.fields_by_name["value"].message_type
        if kind and kind.file.name == "google/protobuf/wrappers.proto":
            kind = None
        yield Member(field.name, field.full_name, meta_of(field).tags, kind)


def load_file(registered: Registered) -> tuple[FileDescriptorProto, Any]:
    """The schema's own file, and a pool with all its types. Raises UnavailableError with no compiler."""
    loaded: _Files = {}
    for name, text in [*registered.references.items(), (_MAIN, registered.text)]:
        if name in loaded or name.startswith("google/protobuf/"):
            continue
        if _BASE64.fullmatch(text):
            file = FileDescriptorProto.FromString(b64decode(text))
            _add_built_in(file.dependency, loaded)
        else:
            _add_built_in(_IMPORTED.findall(text), loaded)
            file = _compile(text, loaded)
        file.name = name
        if not set(file.dependency) <= loaded.keys():
            # An import that only defines options is not needed for reading.
            file.dependency[:] = [dependency for dependency in file.dependency if dependency in loaded]
            del file.public_dependency[:], file.weak_dependency[:]
        loaded[name] = file
    return loaded[_MAIN], _pool(loaded)


def meta_of(field: Any) -> Any:
    """What Confluent's option says of a field: its `tags`, and its `params` of a `key` and a `value` each."""
    options, extension = _field_options()
    return options.FromString(field.GetOptions().SerializeToString()).Extensions[extension]


@cache
def _field_options() -> tuple[Any, Any]:
    loaded: _Files = {}
    _add_built_in([_META], loaded)
    extension = _pool(loaded).FindExtensionByName("confluent.field_meta")
    return GetMessageClass(extension.containing_type), extension


def _pool(loaded: _Files) -> Any:
    pool: Any = DescriptorPool()
    for file in loaded.values():
        pool.Add(file)
    return pool


def _add_built_in(names: Iterable[str], loaded: _Files) -> None:
    for name in names:
        if name not in loaded and (file := _built_in(name)):
            _add_built_in(file.dependency, loaded)
            loaded[name] = file


def _built_in(name: str) -> FileDescriptorProto | None:
    if _GOOGLE_FILE.fullmatch(name):
        with suppress(ImportError):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    if name == _OLD_DECIMAL:
        return FileDescriptorProto(name=name, dependency=[_DECIMAL], public_dependency=[0])
    if name not in _CONFLUENT_FILES:
        return None
    package = name.rpartition("/")[0].replace("/", ".")
    file: Any = FileDescriptorProto(name=name, package=package, syntax="proto3")
    for message_name, fields in _CONFLUENT_FILES[name].items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number, label="LABEL_OPTIONAL")
            if kind.startswith("."):
                field.type, field.type_name, field.label = field.TYPE_MESSAGE, kind, field.LABEL_REPEATED
            elif kind == "strings":
                field.type, field.label = field.TYPE_STRING, field.LABEL_REPEATED
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    if name == _META:
        file.dependency.append("google/protobuf/descriptor.proto")
        for thing, options in _WITH_META.items():
            extension = file.extension.add(name=f"{thing}_meta", number=_META_NUMBER, label="LABEL_OPTIONAL")
            extension.type, extension.type_name = extension.TYPE_MESSAGE, ".confluent.Meta"
            extension.extendee = f".google.protobuf.{options}Options"
    return cast(FileDescriptorProto, file)


def _compile(text: str, loaded: _Files) -> FileDescriptorProto:
    """Imports are given as descriptors, so no name from the registry ever becomes a path."""
    if find_spec("grpc_tools") is None:
        raise UnavailableError(
            "the schema registry serves Protobuf as text, which needs grpcio-tools; "
            "install it with: pip install '.[all]'"
        )
    command = [sys.executable, "-P", "-m", "grpc_tools.protoc", "-I."]
    command += ["--descriptor_set_in=imports", "--descriptor_set_out=compiled", _MAIN]
    try:
        with TemporaryDirectory() as name:
            folder = Path(name)
            (folder / _MAIN).write_bytes(text.encode())
            (folder / "imports").write_bytes(FileDescriptorSet(file=loaded.values()).SerializeToString())
            done = subprocess.run(
                command, cwd=folder, capture_output=True, timeout=_COMPILE_TIMEOUT_S, check=False
            )
            if done.returncode == 0:
                return FileDescriptorSet.FromString((folder / "compiled").read_bytes()).file[0]
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"cannot run the Protobuf compiler ({type(error).__name__})") from None
    message = done.stderr.decode(errors="replace")
    # The compiler's own log lines may come before the first error.
    if not (error_line := re.search(rf"^{re.escape(_MAIN)}:(?!.*: warning:) ?(.*)", message, re.MULTILINE)):
        raise UnavailableError(
            f"the Protobuf compiler failed with status {done.returncode}: {message[-200:]}"
        )
    raise ValueError(f"line {error_line[1]}")
