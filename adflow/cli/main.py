"""The command group: finds each subcommand, and turns a UserError into one line."""

import pkgutil
from typing import Any

import click

from adflow.errors import UserError

# Imported on demand, so that a command pays only for its own dependencies.
_COMMANDS = {
    "up": "cli.up:up",
    "demo": "cli.demo:demo",
    "worker": "cli.worker:worker",
    "check": "cli.check:check",
    "report": "cli.report:report",
    "feed": "cli.feed:feed",
    "status": "cli.status:status",
    "ledger": "jobs.clicks.cli.views:ledger",
    "top-ads": "jobs.clicks.cli.views:top_ads",
    "counts": "jobs.clicks.cli.views:counts",
    "trend": "jobs.clicks.cli.views:trend",
    "what-if": "jobs.clicks.cli.what_if:what_if",
    "keywords": "jobs.clicks.cli.views:keywords",
    "sessions": "jobs.sessions.cli:sessions",
    "blacklist": "jobs.clicks.cli.blacklist:blacklist",
    "rejects": "cli.rejects:rejects",
    "table": "cli.table:table",
    "verify": "cli.verify:verify",
    "resync": "cli.resync:resync",
    "reset": "cli.reset:reset",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"adflow.{_COMMANDS[cmd_name]}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="adflow")
def main() -> None:
    """Real-time ad-click analytics. Settings come from ADFLOW_* variables and .env."""
