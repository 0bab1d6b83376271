"""Writes and deletes many rows of one table."""

from collections.abc import Sequence

from adflow.outputs.mysql.connection import Database, Row
from adflow.outputs.mysql.tables import SqlTable

# Few enough that the optimiser looks each one up by its key, and never falls back on a scan.
_CONDITIONS = 250


async def put_rows(database: Database, table: SqlTable, rows: Sequence[Row]) -> None:
    # REPLACE is the one way to overwrite that both servers take with no warning.
    await database.insert(f"REPLACE INTO {table.name} ({table.column_list}) VALUES {{rows}}", rows)


async def delete_rows(database: Database, table: SqlTable, keys: Sequence[Row]) -> None:
    terms = [f"`{column}` = %s" for column in table.columns[: table.key_size]]
    await delete_where(database, table, " AND ".join([*terms, table.ours]), keys)


async def delete_where(database: Database, table: SqlTable, condition: str, arguments: Sequence[Row]) -> None:
    """Delete the rows that meet the condition with any one of the lists of arguments."""
    for start in range(0, len(arguments), _CONDITIONS):
        part = arguments[start : start + _CONDITIONS]
        await database.run(
            f"DELETE FROM {table.name} WHERE " + " OR ".join([f"({condition})"] * len(part)),
            [value for values in part for value in values],
        )
