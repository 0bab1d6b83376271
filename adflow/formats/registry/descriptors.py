"""A registry's Protobuf schemas to descriptors. Text goes through Google's compiler."""

import re
import subprocess
import sys
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from adflow.errors import UnavailableError
from adflow.formats.registry.client import Registered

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
