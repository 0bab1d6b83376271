"""`verify` and `resync`: each check in turn. One that cannot be made fails, and does not stop the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adflow.admin.app import open_app
from adflow.admin.replica import ChangelogReplica, open_mirror
from adflow.errors import UserError
from adflow.jobs.clicks.verify import RECOUNT_TABLES, recount
from adflow.outputs.compare import compare, repair
from adflow.outputs.findings import Check
from adflow.outputs.outlets import outlets
from adflow.outputs.registry import outputs
from adflow.settings import Settings

Say = Callable[[str], None]


async def verify(settings: Settings, say: Say, *, with_recount: bool = True) -> list[Check]:
    tables = {table for outlet in outlets(settings) for table in outlet.tables}
    say("Reading the tables from Kafka.")
    async with open_app(settings) as app, open_mirror(app, [*tables, *RECOUNT_TABLES]) as mirror:
        checks = await _check_outputs(mirror, say, repairing=False)
        if with_recount:
            say(f"Counting {settings.click_topic} again.")
            with _checking("Recount", checks) as check:
                await recount(mirror, check)
        return checks


async def resync(settings: Settings, say: Say) -> list[Check]:
    """Repair the outputs, and check them afterwards."""
    tables = {table for outlet in outlets(settings) for table in outlet.tables}
    if not tables:
        raise UserError(
            "no output is on; give this command the workers' ADFLOW_REDIS_URL or ADFLOW_MYSQL_URL"
        )
    say("Reading the tables from Kafka.")
    async with open_app(settings) as app, open_mirror(app, tables) as mirror:
        return await _check_outputs(mirror, say, repairing=True)


async def _check_outputs(mirror: ChangelogReplica, say: Say, *, repairing: bool) -> list[Check]:
    checks: list[Check] = []
    for name, open_output in outputs(mirror.app.settings).items():
        with _checking(name, checks) as check:
            if not open_output:
                check.notes.append(f"ADFLOW_{name.upper()}_URL is not set.")
                continue
            async with open_output(mirror.app) as output:
                if repairing:
                    say(f"Filling {name} again.")
                    await repair(mirror, output, check)
                say(f"Comparing {name} with the tables.")
                await compare(mirror, output, check)
    return checks


@contextmanager
def _checking(name: str, checks: list[Check]) -> Iterator[Check]:
    checks.append(check := Check(name))
    try:
        yield check
    except UserError as error:
        check.problem = str(error)
