"""The arguments and flags that `report` and `feed` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, allow_dash=True)
FORMATS_HELP = (
    "A FILE may be delimited text, JSON, Parquet, Avro or .xlsx, compressed or in a zip, or a folder of such "
    "files; - is standard input."
)
files_argument = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the whole answer as JSON.")
top_option = click.option("--top", "top_n", type=int, help="Entries in each ranking. Default: 3.")


def file_options(command: _Command) -> _Command:
    """Beside `encoding` and `rejects`, each is named after the setting that it overrides."""
    options = [
        click.option("--separator", metavar="TEXT", help="Between columns. Default: detected."),
        click.option("--encoding", metavar="NAME", default="utf-8", help="Such as gbk. Default: utf-8."),
        click.option("--timezone", metavar="ZONE", help="Whose midnight ends a day, such as Asia/Shanghai."),
        click.option(
            "--input-timezone", metavar="ZONE", help="Of times that name none. Default: --timezone."
        ),
        click.option("--time-format", metavar="PATTERN", help="A strptime pattern, tried first."),
        click.option(
            "--nulls", metavar="LIST", help="The words that mean a missing value, such as NULL,N/A."
        ),
        click.option(
            "--rejects",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Write each unusable record here, as a line of JSON.",
        ),
    ]
    return with_options(command, options)


def layout_options(prefix: str | None, flag_prefix: str = "") -> Callable[[_Command], _Command]:
    """The flags that override ADFLOW_<PREFIX>_FIELDS and its like. A schema with no prefix has none.

    A command that reads two kinds of record gives the second a `flag_prefix`, such as "user-".
    """
    flags = {
        "fields": (
            "MAPPING",
            "The layout: the fields in their order, where _ skips a column, or by name, as in "
            "time=date+clock,user=context.user.id,ad=request?ad.",
        ),
        "where": ("CONDITIONS", "Keep only some records, as in event=click,op=c|r."),
        "unwrap": ("PATH", "The field of an envelope that holds the record, such as payload."),
        "format": ("NAME", "combined, for the access logs of nginx and Apache."),
    }
    options = [
        click.option(
            f"--{flag_prefix}{name}",
            f"{prefix}_{name}",
            metavar=metavar,
            help=f"As --{name}, for the {prefix} files." if flag_prefix else text,
        )
        for name, (metavar, text) in flags.items()
        if prefix
    ]
    return lambda command: with_options(command, options)


def with_options(command: _Command, options: list[Any]) -> _Command:
    for option in reversed(options):
        command = option(command)
    return command
