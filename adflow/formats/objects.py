"""JSON text to values and back, within limits."""

import json
import re
from functools import lru_cache
from itertools import accumulate
from typing import Any

from adflow.formats.rejects import RejectError

MAX_JSON_DEPTH = 32

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def parse_json(text: str) -> Any:
    """Raises ValueError, in words for a person. Unlike orjson, keeps every digit of a long integer."""
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH and _depth(text) > MAX_JSON_DEPTH:
        raise RejectError("too_large", f"JSON nested over {MAX_JSON_DEPTH} deep")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RejectError("bad_json", f"not JSON: {error}") from None
    except ValueError:
        raise RejectError("too_large", "a JSON integer of thousands of digits") from None


def is_too_deep(value: bytes) -> bool:
    """Whether valid JSON is nested past the limit. This is quick for records that share their structure."""
    if b"\\" in value:
        value = value.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = value.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    return _structure_depth(structure) > MAX_JSON_DEPTH


def dump_json(record: dict[str, Any]) -> bytes:
    """A decoded object as JSON, for a person to read in a reject. Never raises."""
    try:
        return json.dumps(record, ensure_ascii=False, default=_spell, skipkeys=True).encode(errors="replace")
    except (ValueError, RecursionError):
        return b"{}"


def _spell(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _depth(text: str) -> int:
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
    return max(accumulate(steps), default=0)


@lru_cache(maxsize=64)
def _structure_depth(structure: bytes) -> int:
    return _depth(structure.decode())
