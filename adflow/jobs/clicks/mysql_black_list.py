"""Turns each row that another program inserts into `black_list` into one ban.

Such a row is `new` until its command is safe in Kafka, and `taken` until adflow's own row replaces it.
A crash in between sends the command again under the same id, which does nothing, even after an unban.
"""

from time import time

from adflow.engine.state.table import shard_of
from adflow.formats.cells import parse_id
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.outputs.mysql.connection import Database, SqlRow, placeholders
from adflow.outputs.status import log
from adflow.runtime.task_context import TaskContext

_INTAKE_ROWS = 2000
# A taken row that nothing has replaced by then was spelled differently, or was overruled by an unban.
_TAKEN_S = 30


async def take_inserted_bans(database: Database, context: TaskContext) -> None:
    # New rows are found by their source and not by the highest id seen, since ids may commit out of order.
    while rows := await database.run(
        "SELECT id, userid, changed, TIMESTAMPDIFF(MICROSECOND, changed, NOW(6)) DIV 1000 FROM black_list "
        f"WHERE source = 'new' ORDER BY id LIMIT {_INTAKE_ROWS}"
    ):
        # MySQL, unlike MariaDB, leaves an invisible column's time at zero if an INSERT names no columns.
        if untimed := [id_ for id_, _, _, age_ms in rows if age_ms is None]:
            await _mark(database, untimed, "new")
        else:
            await _take(database, context, rows)
    replaced = await database.run(
        "SELECT id FROM black_list AS taken WHERE source = 'taken' "
        f"AND (changed < NOW(6) - INTERVAL {_TAKEN_S} SECOND "
        "OR EXISTS (SELECT 1 FROM black_list WHERE userid = taken.userid AND source = 'adflow')) "
        f"LIMIT {_INTAKE_ROWS}"
    )
    if ids := [id_ for (id_,) in replaced]:
        await database.run(
            f"DELETE FROM black_list WHERE source = 'taken' AND id IN ({placeholders(len(ids))})", ids
        )


async def _take(database: Database, context: TaskContext, rows: list[SqlRow]) -> None:
    now_ms = int(time() * 1000)
    commands: dict[int, list[Command]] = {}
    outcomes: dict[str, list[int]] = {}
    for id_, text, inserted, age_ms in rows:
        user = _user(text)
        outcomes.setdefault("taken" if user else "refused", []).append(id_)
        if user:
            command = Command(
                # The id includes the time, since a table that was emptied or made again repeats its ids.
                id=f"black_list {id_} {inserted}",
                user=user,
                action="ban",
                reason="Inserted into MySQL's black_list",
                time_ms=now_ms - max(age_ms, 0),  # MySQL's clock may differ from ours.
                day=FIRST_DAY,
                unless_banned=True,
                bulk=True,
                source="mysql",
            )
            commands.setdefault(shard_of(user, context.settings.partitions), []).append(command)
    for shard, items in commands.items():
        await context.send(channels.COMMANDS, shard, items)
    for source, ids in outcomes.items():
        await _mark(database, ids, source)
    if refused := outcomes.get("refused"):
        log.warning(
            "%d rows inserted into black_list ban nobody, as their userid is empty or no usable id; "
            "see them with SELECT userid FROM black_list WHERE source = 'refused'",
            len(refused),
        )


async def _mark(database: Database, ids: list[int], source: str) -> None:
    await database.run(
        "UPDATE black_list SET source = %s, changed = NOW(6) "
        f"WHERE source = 'new' AND id IN ({placeholders(len(ids))})",
        (source, *ids),
    )


def _user(text: str) -> str:
    try:
        return parse_id(text)
    except ValueError:
        return ""
