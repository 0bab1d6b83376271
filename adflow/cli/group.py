"""What holds for every command: a UserError is one line, and no option's value is dropped in silence."""

from collections import Counter
from contextlib import suppress
from typing import Any

import click

from adflow.errors import UserError


class Group(click.Group):
    """The top group of a command line. Its rules hold for all the commands below it."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, name, rest, ctx)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None


def _refuse_repeats(command: click.Command, name: str | None, args: list[str], parent: click.Context) -> None:
    """click keeps only the last value of an option that is given twice, so count them before it runs."""
    ctx = click.Context(command, parent, name, **command.context_settings)
    rest: list[str] = []
    given: list[click.Parameter] = []
    # click reports any other mistake when it parses these arguments itself.
    with suppress(click.UsageError):
        _, rest, given = command.make_parser(ctx).parse_args(list(args))
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and not _may_repeat(option):
            flags = " / ".join(option.opts + option.secondary_opts)
            raise click.UsageError(f"{flags} is given {times} times; give it once", ctx)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(ctx, rest[0])):
        _refuse_repeats(inner, rest[0], rest[1:], ctx)


def _may_repeat(option: click.Option) -> bool:
    return option.multiple or option.count or (option.is_flag and not option.secondary_opts)
