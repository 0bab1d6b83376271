"""`verify` and `resync`: each check in turn. One that cannot be made fails, and does not stop the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adflow.admin.app import open_app
from adflow.admin.findings import Check
from adflow.admin.replica import ChangelogReplica, open_replica
from adflow.errors import UserError
from adflow.outputs.compare import compare, repair
from adflow.outputs.runner import OUTPUTS, sink_specs
from adflow.registry import declared
from adflow.settings import Settings

Say = Callable[[str], None]


async def verify(settings: Settings, say: Say, *, with_recount: bool = True) -> list[Check]:
    """Compare the outputs with the tables, and then run the `recount` of each job that has one."""
    tables = {table for spec in sink_specs(settings) for table in spec.tables}
    tables.update(*declared("verify", "RECOUNT_TABLES").values())
    say("Reading the tables from Kafka.")
    async with open_app(settings) as app, open_replica(app, tables) as replica:
        checks = await _check_outputs(replica, say, confirm=None)
        for number, (job, recount) in enumerate(
            declared("verify", "recount").items() if with_recount else ()
        ):
            say(f"Counting the {job} again.")
            # Scripts know the first job's check by the plain name.
            with _checking(f"Recount of {job}" if number else "Recount", checks) as check:
                await recount(replica, check)
        return checks


def refuse(question: str) -> None:
    raise UserError(f"{question} Nothing was changed; run `adflow resync` in a terminal, or add --yes")


async def resync(settings: Settings, say: Say, confirm: Say = refuse) -> list[Check]:
    """Repair the outputs, and check them afterwards.

    `confirm` is told of results that may not be the app's own, and raises UserError to keep them.
    """
    tables = {table for spec in sink_specs(settings) for table in spec.tables}
    if not tables:
        variables = " or ".join(output.variable() for output in OUTPUTS)
        raise UserError(f"no output is on; give this command the workers' {variables}")
    say("Reading the tables from Kafka.")
    async with open_app(settings) as app, open_replica(app, tables) as replica:
        return await _check_outputs(replica, say, confirm)


async def _check_outputs(replica: ChangelogReplica, say: Say, confirm: Say | None) -> list[Check]:
    """Given `confirm`, it repairs each output first."""
    checks: list[Check] = []
    for kind in OUTPUTS:
        with _checking(kind.name, checks) as check:
            if not kind.is_on(replica.app.settings):
                check.notes.append(f"{kind.variable()} is not set.")
                continue
            async with kind.connect(replica.app.settings) as output:
                if confirm:
                    say(f"Filling {kind.name} again.")
                    await repair(replica, output, check, confirm)
                say(f"Comparing {kind.name} with the tables.")
                await compare(replica, output, check)
    return checks


@contextmanager
def _checking(name: str, checks: list[Check]) -> Iterator[Check]:
    checks.append(check := Check(name))
    try:
        yield check
    except UserError as error:
        check.problem = str(error)
