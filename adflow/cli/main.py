"""The command group: finds each subcommand, and turns a UserError into one line."""

import pkgutil
from typing import Any

import click

from adflow.errors import UserError

# Imported on demand, so that a command pays only for its own dependencies.
_COMMANDS = {
    "up": "up:up",
    "demo": "demo:demo",
    "worker": "worker:worker",
    "check": "check:check",
    "report": "report:report",
    "feed": "feed:feed",
    "status": "status:status",
    "ledger": "views:ledger",
    "top-ads": "views:top_ads",
    "counts": "views:counts",
    "trend": "views:trend",
    "what-if": "what_if:what_if",
    "keywords": "views:keywords",
    "sessions": "sessions:sessions",
    "blacklist": "blacklist:blacklist",
    "rejects": "rejects:rejects",
    "table": "table:table",
    "verify": "verify:verify",
    "resync": "resync:resync",
    "reset": "reset:reset",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"adflow.cli.{_COMMANDS[cmd_name]}")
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
