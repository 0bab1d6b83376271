"""A registry's Protobuf schemas to descriptors. Text goes through Google's compiler."""

import re
import subprocess
import sys
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from adflow.errors import UnavailableError
from adflow.formats.registry.client import Registered

_MAIN = "adflow-registered.proto"
_COMPILE_TIMEOUT_S = 30
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
# Serializers do not register these files, since every Protobuf library has them.
_WELL_KNOWN = re.compile(r"google/protobuf/[a-z_]+\.proto")
# Confluent's serializers do not register these types either, and this Protobuf library lacks them.
_UNREGISTERED_TYPE = re.compile(r"\.?(confluent|google)\.type\.")
_EMPTY = "google/protobuf/empty.proto"

_Files = dict[str, FileDescriptorProto]


def load_file(registered: Registered) -> tuple[FileDescriptorProto, Any]:
    """The schema's own file, and a pool with all its types. Raises UnavailableError with no compiler."""
    loaded: _Files = {}
    for name, text in [*registered.references.items(), (_MAIN, registered.text)]:
        if _WELL_KNOWN.fullmatch(name):
            _add_well_known(name, loaded)
            continue
        is_compiled = _BASE64.fullmatch(text)
        file = FileDescriptorProto.FromString(b64decode(text)) if is_compiled else _compile(text, loaded)
        file.name = name
        if any(_UNREGISTERED_TYPE.match(d.replace("/", ".")) and d not in loaded for d in file.dependency):
            _blank_unregistered(file.message_type)
            file.dependency[:] = dict.fromkeys([*file.dependency, _EMPTY])
        for dependency in file.dependency:
            _add_well_known(dependency, loaded)
        # An import that only defines options, such as confluent/meta.proto, is not needed for reading.
        file.dependency[:] = [dependency for dependency in file.dependency if dependency in loaded]
        del file.public_dependency[:], file.weak_dependency[:]
        loaded[name] = file
    pool: Any = DescriptorPool()
    for file in loaded.values():
        pool.Add(file)
    return loaded[_MAIN], pool


def _blank_unregistered(messages: Iterable[DescriptorProto]) -> None:
    """Read each field of such a type as an empty message, so that the other fields can still be read."""
    for message in messages:
        _blank_unregistered(message.nested_type)
        for field in message.field:
            if _UNREGISTERED_TYPE.match(field.type_name):
                field.type, field.type_name = field.TYPE_MESSAGE, ".google.protobuf.Empty"


def _add_well_known(name: str, loaded: _Files) -> None:
    if name not in loaded and _WELL_KNOWN.fullmatch(name):
        with suppress(ImportError):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            for dependency in file.dependency:
                _add_well_known(dependency, loaded)
            loaded[name] = file


def _compile(text: str, loaded: _Files) -> FileDescriptorProto:
    """Imports are given as descriptors, so no name from the registry ever becomes a path."""
    if find_spec("grpc_tools") is None:
        raise UnavailableError(
            "the schema registry serves Protobuf as text, which needs grpcio-tools; "
            "install it with: pip install '.[all]'"
        )
    command = [sys.executable, "-P", "-m", "grpc_tools.protoc", "-I.", f"-I{files('grpc_tools') / '_proto'}"]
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
