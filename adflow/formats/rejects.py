"""Why a record cannot be used, and how to tell a person."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from adflow.formats.schema import Schema

# These become metric labels, so the set stays small and fixed.
Reason = Literal[
    "empty",
    "too_large",
    "bad_encoding",
    "bad_json",
    "unknown_schema",
    "bad_body",
    "bad_columns",
    "missing_field",
    "bad_id",
    "bad_number",
    "bad_time",
    "too_old",
    "too_far_ahead",
    "ambiguous",
]

# Stands in for a cell that could not be read. Its record is left to `RecordParser`, which says why.
UNUSABLE = object()


class RejectError(ValueError):
    """An unusable record or value. The message says what was wrong."""

    # The record's time, if only another field is at fault.
    time_ms: int | None = None

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def attempt(
    function: Callable[[Any], Any], items: Iterable[Any], otherwise: Any, error: type[Exception] = ValueError
) -> list[Any]:
    """Map at full speed, with `otherwise` for each item that raises the error."""
    results: list[Any] = []
    remaining = map(function, items)
    while True:
        try:
            results.extend(remaining)
        except error:
            results.append(otherwise)
        else:
            return results


def quote(text: str, limit: int = 40) -> str:
    """Someone's text, cut short and safe to put in a log, a terminal or JSON."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


def likely_fix(schema: Schema, reason: str, *, is_file: bool) -> str | None:
    """The setting most likely to be wrong when many records are rejected like this one."""
    fields = schema.prefix and ("--fields" if is_file else schema.variable("fields"))
    separator = "--separator" if is_file else "ADFLOW_SEPARATOR"
    if reason == "bad_encoding":
        if schema.prefix == "resource":
            return "name the encoding, such as gbk, with ADFLOW_RESOURCE_ENCODING or a report's --encoding"
        return "name the encoding with --encoding, such as gbk" if is_file else "make the producer send UTF-8"
    if reason == "too_far_ahead":
        zone = "--input-timezone" if is_file else "ADFLOW_INPUT_TIMEZONE"
        pattern = "--time-format" if is_file else "ADFLOW_TIME_FORMAT"
        return f"check the zone of the times ({zone}), their spelling ({pattern}) and this machine's clock"
    if reason in ("missing_field", "bad_columns", "bad_id", "bad_number", "bad_time", "too_old"):
        layout = ",".join(field.name for field in schema.fields)
        settings = f"{fields} and {separator}" if fields else separator
        return f"check {settings}; the standard layout is {layout}"
    return None


def mostly_rejected(
    schema: Schema,
    source: str,
    read: int,
    rejected: int,
    first: tuple[bytes | None, str, str],
    *,
    is_file: bool = False,
) -> str | None:
    """The warning for a topic or file of which over half was rejected; None for any other.

    `first` is the value, reason and detail of the first reject, or of the first of the commonest kind.
    """
    if rejected * 2 <= read:
        return None
    value, reason, detail = first
    example = f"{quote(value[:1000].decode(errors='replace'), 120)} ({detail})" if value else detail
    fix = likely_fix(schema, reason, is_file=is_file)
    return f"MOST OF {source} WAS REJECTED: {rejected:,} of {read:,} records. For example, {example}." + (
        f" To fix it, {fix}." if fix else ""
    )
