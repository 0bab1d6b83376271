"""JSON text to values, within limits."""

import json
import re
from itertools import accumulate
from typing import Any

from adflow.formats.rejects import RejectError

MAX_JSON_DEPTH = 32

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)


def parse_json(text: str) -> Any:
    """Raises ValueError, in words for a person. Unlike orjson, keeps every digit of a long integer."""
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
        steps = (1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
        if max(accumulate(steps), default=0) > MAX_JSON_DEPTH:
            raise RejectError("too_large", f"JSON nested over {MAX_JSON_DEPTH} deep")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RejectError("bad_json", f"not JSON: {error}") from None
    except ValueError:
        raise RejectError("too_large", "a JSON integer of thousands of digits") from None
