"""The `adflow` command: the subcommands that all jobs share, and those that the jobs declare."""

import pkgutil

import click

from adflow.cli.group import Group
from adflow.registry import declared

# Each is the function of its name in the module of its name, which is imported only when it is used.
# `--help` lists the jobs' commands between these two groups.
_RUNNING = ("up", "demo", "worker", "check", "report", "feed", "status")
_UPKEEP = (
    *("rejects", "days", "table", "token", "audit", "forget"),
    *("verify", "resync", "backup", "restore", "repartition", "reset"),
)


def _job_commands() -> dict[str, click.Command]:
    return {each.name: each for commands in declared("cli", "COMMANDS").values() for each in commands}


class _Commands(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_RUNNING, *_job_commands(), *_UPKEEP]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _RUNNING + _UPKEEP:
            return _job_commands().get(cmd_name)
        command: click.Command = pkgutil.resolve_name(f"adflow.cli.{cmd_name}:{cmd_name}")
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="adflow")
def main() -> None:
    """Real-time ad-click analytics. Settings come from ADFLOW_* variables and .env."""
