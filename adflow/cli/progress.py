"""Progress on standard error."""

import sys
import time

import click

from adflow.cli.render import printable

_QUIET_START_S = 2
_REDRAW_S = 0.2
_LOG_LINE_S = 5


class Progress:
    """Shown only once the work has proved long: in place on a terminal, and now and then in a log."""

    def __init__(self) -> None:
        self._next_s = time.monotonic() + _QUIET_START_S

    def show(self, text: str) -> None:
        if time.monotonic() < self._next_s:
            return
        is_terminal = sys.stderr.isatty()
        self._next_s = time.monotonic() + (_REDRAW_S if is_terminal else _LOG_LINE_S)
        self.erase()
        click.echo(printable(text) + ("\r" if is_terminal else "\n"), err=True, nl=False)

    def erase(self) -> None:
        if sys.stderr.isatty():
            click.echo("\x1b[K", err=True, nl=False)
