"""The arguments and flags that `report` and `feed` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)
files_argument = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)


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
            "--rejects",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Write each unusable record here, as a line of JSON.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _fields_option(setting: str, by_position: str, by_name: str) -> Callable[[_Command], _Command]:
    text = f"The layout, by position ({by_position}; _ skips a column) or by name ({by_name})."
    return click.option("--fields", setting, metavar="MAPPING", help=text)


click_fields = _fields_option("click_fields", "user,ad,_,city,time", "user=ip,ad=app")
search_fields = _fields_option("search_fields", "time,user,keyword,city", "keyword=query")
measurement_fields = _fields_option("measurement_fields", "time,_,int_id", "int_id=cell")
