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

# Each command's module, and its line in `--help`. The module is imported only when the command is used, since
# all of them together take a second. `--help` lists the jobs' commands between these two groups.
_RUNNING = {
    "up": ("worker", "Run Kafka, Redis, MySQL and workers on this machine."),
    "demo": ("worker", "Run the local stack with live traffic for every job, and clicks that break rules."),
    "worker": ("worker", "Run several workers on this machine, and stop them together."),
    "check": ("admin", "Try every connection, right and topic, and a sample of the input."),
    "report": ("report", "Run a job's rules over files, with no server."),
    "feed": ("feed", "Send files to a job's Kafka topic."),
    "status": ("status", "Show each worker's lag, recovery and outputs."),
}
_UPKEEP = {
    "rejects": ("status", "Show the newest rejects, and how many each reason has."),
    "days": ("days", "Make days final, clear a wrong load, or allow earlier deadlines."),
    "table": ("table", "Look into the tables, beside live workers or in a stopped one's folder."),
    "token": ("access", "Make, list and revoke named tokens."),
    "audit": ("access", "List who changed what, when and why, newest first."),
    "forget": ("access", "Delete what is stored of a user, for good, and say what remains."),
    "verify": ("admin", "Check Redis, MySQL and the tables; exit 1 on any difference."),
    "resync": ("admin", "Have the workers fill Redis and MySQL again, and check the result."),
    "backup": ("admin", "Write one consistent copy of every job's state to FILE."),
    "restore": ("admin", "Load the backup FILE into an empty app, in ADFLOW_PARTITIONS partitions."),
    "repartition": ("admin", "Change the app's number of partitions to N."),
    "reset": ("admin", "Delete this app's own topics, offsets, state and results."),
}
_SHARED = _RUNNING | _UPKEEP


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
        if cmd_name not in _SHARED:
            return next((each for each in _job_commands() if each.name == cmd_name), None)
        module, _ = _SHARED[cmd_name]
        command: click.Command = pkgutil.resolve_name(f"adflow.cli.{module}:{cmd_name}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        lines: dict[str | None, str] = {each.name: each.get_short_help_str(200) for each in _job_commands()}
        lines.update((name, line) for name, (_, line) in _SHARED.items())
        with formatter.section("Commands"):
            formatter.write_dl([(name, lines[name]) for name in self.list_commands(ctx)])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="adflow")
def main() -> None:
    """Real-time ad-click analytics. Settings come from ADFLOW_* variables and .env."""
