"""JSON text to values and back, within limits."""

import json
import re
from itertools import accumulate, compress, count
from typing import Any

import orjson

from adflow.formats.columns import attempt
from adflow.formats.rejects import RejectError

MAX_JSON_DEPTH = 32

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)

_NOT_OPENINGS = bytes(set(range(256)) - set(b"\0[{"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'\0"[]{}'))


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


def load_all(values: list[bytes]) -> list[Any]:
    """The fast way to parse many JSON values. Gives None for each that is broken or nested too deep."""
    objects = attempt(orjson.loads, values, None)
    # Valid JSON has no zero byte, so that can keep the values apart.
    joined = b"\0".join(compress(values, objects))
    openings = joined.translate(None, _NOT_OPENINGS).split(b"\0")
    if max(map(len, openings)) > MAX_JSON_DEPTH:
        if b"\\" in joined:
            joined = joined.replace(b"\\\\", b"").replace(b'\\"', b"")
        # Records mostly share their structure, which is what is left of them without text and numbers.
        structures = joined.translate(None, _NOT_STRUCTURE).split(b"\0")
        too_deep = {each for each in set(structures) if _depth(each.decode()) > MAX_JSON_DEPTH}
        for index, structure in zip(list(compress(count(), objects)), structures, strict=True):
            if structure in too_deep:
                objects[index] = None
    return objects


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
