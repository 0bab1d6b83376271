"""The `adflow` command: the subcommands that all jobs share, and those that the jobs declare.

In every command a UserError is one line, and no option's value is dropped in silence.
"""

import pkgutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from adflow.errors import UserError
from adflow.registry import JOBS, declared

# Each is the function of its name. Its module is imported only when it is used.
# `--help` lists the jobs' commands between these two groups.
_RUNNING = ("up", "demo", "worker", "check", "report", "feed", "status")
_UPKEEP = (
    *("rejects", "days", "table", "token", "audit", "forget"),
    *("verify", "resync", "backup", "restore", "repartition", "reset"),
)
# A command that is not listed here lies in the module of its own name.
_MODULES = {
    **dict.fromkeys(("up", "demo"), "worker"),
    "rejects": "status",
    **dict.fromkeys(("token", "audit", "forget"), "access"),
    **dict.fromkeys(("check", "verify", "resync", "backup", "restore", "repartition", "reset"), "admin"),
}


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


def _job_commands() -> Iterator[click.Command]:
    """A job's commands are imported only once those of the jobs before it have been gone through."""
    for job in JOBS:
        yield from declared("cli", "COMMANDS", [job]).get(job, ())


class _Commands(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_RUNNING, *(str(each.name) for each in _job_commands()), *_UPKEEP]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _RUNNING + _UPKEEP:
            return next((each for each in _job_commands() if each.name == cmd_name), None)
        module = _MODULES.get(cmd_name, cmd_name)
        command: click.Command = pkgutil.resolve_name(f"adflow.cli.{module}:{cmd_name}")
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="adflow")
def main() -> None:
    """Real-time ad-click analytics. Settings come from ADFLOW_* variables and .env."""
