"""Results as a table, JSON or CSV. Users' text stays text in a terminal and in a spreadsheet."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import click
import orjson
from rich.cells import cell_len

from adflow.formats.spreadsheet import csv_header, csv_rows

Row = Mapping[str, Any]

# A table streams, so its first rows set the widths.
_MEASURED_ROWS = 5000
_GAP = "  "
_MIN_WRAP_WIDTH = 30
# These characters move a terminal's cursor or reverse its text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str = "", *, bold: bool = False) -> None:
    click.secho(printable(text), bold=bold or None)


def warn(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(value: Any) -> None:
    click.echo(orjson.dumps(value, option=orjson.OPT_INDENT_2 if sys.stdout.isatty() else None))


def print_json_listing(key: str, rows: Iterable[Row], rest: Row) -> None:
    """One object, written as the rows come, a row a line."""
    out = sys.stdout.buffer
    out.write(b"{" + orjson.dumps(key) + b":[")
    for index, row in enumerate(rows):
        out.write((b",\n" if index else b"\n") + orjson.dumps(row))
    out.write(b"\n]" + (b"," if rest else b"") + orjson.dumps(rest)[1:] + b"\n")
    out.flush()


def print_table(
    rows: Iterable[Row], columns: Sequence[str] | None = None, title: str | None = None, empty: str = "None."
) -> None:
    """Nothing is cut: on a terminal, a long last column wraps. Columns default to the first row's."""
    if title:
        show(title, bold=True)
    rows = iter(rows)
    first = list(islice(rows, _MEASURED_ROWS))
    if not first:
        show(empty)
        return
    names = list(columns or first[0])
    header = [printable(name.replace("_", " ")) for name in names]
    widths = [
        max(cell_len(label), *(cell_len(_as_text(row.get(name))) for row in first))
        for label, name in zip(header, names, strict=True)
    ]
    numeric = [any(type(row.get(name)) in (int, float, Decimal) for row in first) for name in names]
    indent = sum(widths[:-1]) + len(_GAP) * (len(widths) - 1)
    room = shutil.get_terminal_size().columns - indent
    wraps = sys.stdout.isatty() and not numeric[-1] and _MIN_WRAP_WIDTH <= room < widths[-1]
    if wraps:
        widths[-1] = room

    def line(cells: list[str]) -> str:
        if wraps:
            cells[-1] = ("\n" + " " * indent).join(_wrapped(cells[-1], room))
        return _GAP.join(map(_pad, cells, widths, numeric)).rstrip()

    click.secho(line(header), bold=True)
    click.secho(_GAP.join("─" * width for width in widths), dim=True)
    lines = (line([_as_text(row.get(name)) for name in names]) for row in chain(first, rows))
    for text in _joined(lines):
        click.echo(text)


def print_csv(rows: Iterable[Row], columns: Sequence[str]) -> None:
    out, rows = sys.stdout.buffer, iter(rows)
    out.write(csv_header(columns))
    while lines := csv_rows(islice(rows, 10_000), columns):
        out.write(lines)
    out.flush()


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and abs(value) < 1:
        return format(Decimal(f"{value:.4g}"), "f")
    if isinstance(value, int | float | Decimal):
        return f"{value:,}"
    return "" if value is None else printable(orjson.dumps(value).decode())


def _wrapped(text: str, width: int) -> list[str]:
    # These are slow to import, and few tables need them.
    from rich.console import Console
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width)]


def _pad(text: str, width: int, right: bool) -> str:
    blanks = " " * (width - (len(text) if text.isascii() else cell_len(text)))
    return blanks + text if right else text + blanks


def _joined(lines: Iterator[str]) -> Iterator[str]:
    while some := list(islice(lines, 1000)):
        yield "\n".join(some)
