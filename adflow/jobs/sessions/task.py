"""A task: which sessions to keep, and how to sample them."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from difflib import get_close_matches
from typing import Annotated, Any, cast

import orjson
from pydantic import PlainValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from adflow.engine.days.dates import DAY_MS
from adflow.engine.queries.parameters import about
from adflow.errors import UserError
from adflow.formats.cells import parse_id
from adflow.formats.objects import parse_json
from adflow.formats.rejects import quote
from adflow.formats.times import EPOCH, MILLISECOND, parse_time
from adflow.formats.values import MAX_RECORD_BYTES

log = logging.getLogger(__name__)

PROFILE_KEYS = frozenset({"startAge", "endAge", "professionals", "cities", "sex"})

_EPOCH_NUMBER = re.compile(r"(?!20\d{6}$)\d+([.,]\d+)?")
_COMMA = re.compile("[,，]")
# The Spark jobs read their tasks with a lenient parser, so theirs may have what JSON forbids.
_LOOSE_JSON = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*+"?) | '(?P<single>[^'\\]*+)' | (?<!\w)(?P<key>[A-Za-z]\w*+)(?=\s*:)
    | ,(?=\s*[}\]]) | \\(?=\r?\n)""",
    re.VERBOSE,
)


def _text(value: Any) -> str:
    if value is not None and type(value) not in (str, int):
        raise ValueError("expected text or a whole number")
    return "" if value is None else parse_id(str(value))


def _one(value: Any) -> str:
    # The Spark jobs' tasks wrap every value in an array.
    if type(value) is list and len(value) > 1:
        raise ValueError("expected one value, not a list")
    return _text(next(iter(value), None) if type(value) is list else value)


def _choice(value: Any) -> str:
    text = _one(value)
    if _COMMA.search(text):
        raise ValueError("expected one value, not a list")
    return text


def _list(value: Any) -> list[str]:
    items = _COMMA.split(value) if type(value) is str else value if type(value) is list else [value]
    return list(filter(None, dict.fromkeys(map(_text, items))))


def _whole_number(value: Any) -> int | str:
    text = _one(int(value) if type(value) is float and value.is_integer() else value)
    if text and not re.fullmatch(r"[0-9]{1,15}", text):
        raise ValueError(f"expected a whole number, 0 or more, of up to 15 digits, not {quote(text)}")
    return text and int(text)


def _day(value: Any) -> str:
    if not (text := _one(value)):
        return ""
    with suppress(ValueError, OverflowError):
        time_ms = parse_time(text, UTC)
        # An epoch number or a time of day would promise a bound finer than the day that is applied.
        if time_ms % DAY_MS == 0 and not _EPOCH_NUMBER.fullmatch(text):
            return (EPOCH + time_ms * MILLISECOND).date().isoformat()
    raise ValueError(f"expected a date such as 2020-08-15, not {quote(text)}")


# Each reader takes several spellings, gives "" or [] for an empty value, and raises ValueError.
_Day = Annotated[str, PlainValidator(_day, json_schema_input_type=str)]
_Number = Annotated[int, PlainValidator(_whole_number, json_schema_input_type=int)]
_List = Annotated[list[str], PlainValidator(_list, json_schema_input_type=list[str])]


class Task(TypedDict, total=False):
    """Every key is optional, and an empty value is no filter. A list may also be comma-separated text."""

    startDate: Annotated[_Day, about("The first day of actions, such as 2020-08-15.")]
    endDate: Annotated[_Day, about("The last day of actions.")]
    startAge: Annotated[_Number, about("The youngest age of a user.")]
    endAge: Annotated[_Number, about("The oldest age of a user.")]
    professionals: Annotated[_List, about("The user has one of these professions.")]
    cities: Annotated[_List, about("The user lives in one of these cities.")]
    sex: Annotated[
        str,
        PlainValidator(_choice, json_schema_input_type=str),
        about("The user's sex, spelled as in the profiles."),
    ]
    keywords: Annotated[_List, about("The session searched for one of these.")]
    categoryIds: Annotated[_List, about("The session clicked on one of these.")]
    sampleSize: Annotated[_Number, about("The sessions in the random sample, by default 100.")]
    seed: Annotated[
        str, PlainValidator(_one, json_schema_input_type=str), about("Another seed draws another sample.")
    ]


def has_day(task: Task, day: str) -> bool:
    return task.get("startDate", day) <= day <= task.get("endDate", day)


def parse_task(text: str) -> Task:
    """Raises UserError, which names the key at fault."""
    try:
        given = parse_json(_LOOSE_JSON.sub(_strict_json, text)) if text.strip() else {}
    except ValueError as error:
        raise UserError(f"task: {error}") from None
    if not isinstance(given, dict):
        raise UserError('task: expected a JSON object, such as {"startAge": 20}')
    return check_task(given)


def check_task(given: Mapping[str, Any]) -> Task:
    """Raises UserError, which names the key at fault."""
    keys = list(Task.__annotations__)
    for key in (key for key in given if key not in keys):
        if key != "targetPageFlow":
            close = get_close_matches(key[:40], keys, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"
            raise UserError(f"task: unknown key {quote(key)}; {hint}")
        log.warning("task: targetPageFlow is ignored, since adflow computes no page flow")
    try:
        read = TypeAdapter(Task).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"task: {problem['loc'][0]}: {problem['ctx']['error']}") from None
    task: dict[str, Any] = {"sampleSize": 100, "seed": "0"}
    task |= {key: value for key, value in read.items() if value not in ("", [])}
    for start, end in (("startDate", "endDate"), ("startAge", "endAge")):
        if start in task and end in task and task[start] > task[end]:
            raise UserError(f"task: {start} ({task[start]}) is past {end} ({task[end]}); swap them")
    if len(orjson.dumps(task)) > MAX_RECORD_BYTES:
        raise UserError(f"task: it is over the limit of {MAX_RECORD_BYTES // 1024} KiB; shorten its lists")
    return cast(Task, task)


def _strict_json(match: re.Match[str]) -> str:
    """Quote a bare key or a single-quoted text, and drop a last comma or a line's closing backslash."""
    word = match["key"] or match["single"]
    return match["text"] or ("" if word is None else json.dumps(word))
