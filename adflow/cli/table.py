"""`adflow table` and `faust -A adflow table`: look into the tables of live workers or of a stopped one."""

import asyncio
import fcntl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from adflow.cli.client import Client, connect, follow_pages, page_size, segment
from adflow.cli.listing import Form, form_options, local_time, print_listing
from adflow.cli.main import Group
from adflow.cli.render import Row, warn
from adflow.engine.queries.builtin import list_tables, table_get, table_scan, table_stats
from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.engine.queries.parameters import Answer
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.store import RocksStore
from adflow.engine.state.table import Table
from adflow.engine.topology import Topology, build_topology
from adflow.errors import UnavailableError, UserError
from adflow.settings import Settings

# For each subcommand: the end of its route, and the query that answers it from a folder.
_QUERIES: dict[str, tuple[str, Callable[..., Any]]] = {
    "stats": ("/stats", table_stats),
    "get": ("/row", table_get),
    "scan": ("", table_scan),
}


def _shard_folders(folder: Path, below: str = "") -> list[Path]:
    # The runtime is slow to import, and asking a worker does without it.
    from adflow.runtime.state_directory import SHARD_FOLDERS

    return list(folder.glob(below + SHARD_FOLDERS))


def has_tables(folder: Path) -> bool:
    return bool(_shard_folders(folder))


def is_in_use(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class StoppedWorker:
    """A `Cluster` of only the shards in the folder."""

    actor = None

    def __init__(self, settings: Settings, folder: Path) -> None:
        if not has_tables(folder):
            inner = ", ".join(sorted({str(path.parents[2]) for path in _shard_folders(folder, "*/")}))
            fix = f"name one worker's folder: {inner}" if inner else "name a worker's folder with --datadir"
            raise UserError(f"{folder} holds no tables; {fix}")
        self.settings = settings
        self.stores: dict[int, RocksStore] = {}
        paths = {path.name.removeprefix("shard-"): path for path in _shard_folders(folder)}
        for number in sorted(filter(str.isdecimal, paths), key=int):
            try:
                self.stores[int(number)] = RocksStore(paths[number], settings.cache_mb, read_only=True)
            except Exception as error:  # rocksdict has no narrower class
                raise UserError(f"cannot read {paths[number]} ({error}); ask a worker instead") from None

    def saved_ms(self) -> dict[int, int | None]:
        """By shard, the time of its last saved change. None if a kill came before any was saved."""
        from adflow.runtime.state_directory import Checkpoint

        checkpoints = {shard: Checkpoint.read(store) for shard, store in self.stores.items()}
        return {shard: saved.time_ms if saved else None for shard, saved in checkpoints.items()}

    def now_ms(self) -> int:
        return int(time.time() * 1000)

    async def gather(self, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [await self.ask(shard, query, *args, **kwargs) for shard in self.stores]

    async def ask(self, shard: int, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return query(View(Shard(shard, self.stores[shard]), self.settings, self.now_ms()), *args, **kwargs)

    async def fetch(self, table: Table, shard: int, key: str, offset: int | None) -> bytes | None:
        """A folder holds no archived value."""
        return None

    @cached_property
    def topology(self) -> Topology:
        return build_topology(self.settings)


class _Tables:
    """Asks the workers, or reads the folder where one is named or no worker answers."""

    def __init__(self, client: Client, folder: Path | None) -> None:
        self._client = client
        self._stopped: StoppedWorker | None = None
        if folder and is_in_use(folder):
            warn(f"A live worker has {folder}, and its newest rows are in memory; asking {client.url}.")
        elif folder:
            self._open(folder)
            return
        try:
            self.listing = client.get("/api/tables")
        except UnavailableError as error:
            usual = Path(f"{client.settings.app_id}-data")
            if folder or not has_tables(usual) or is_in_use(usual):
                hint = "" if folder else ", or read a stopped worker's folder with --datadir"
                raise UnavailableError(f"{error}{hint}") from None
            self._open(usual)

    def ask(self, subcommand: str, name: str, **parameters: Any) -> Answer:
        route, query = _QUERIES[subcommand]
        if not self._stopped:
            return self._client.get(f"/api/tables/{segment(name)}{route}", **parameters)
        answer: Answer = asyncio.run(query(self._stopped, name=name, **parameters))
        return answer

    def key_of(self, name: str) -> list[str]:
        return next((table["key"] for table in self.listing["tables"] if table["name"] == name), [])

    def _open(self, folder: Path) -> None:
        self._stopped = StoppedWorker(self._client.settings, folder)
        self.listing = asyncio.run(list_tables(self._stopped))
        zone = self._client.settings.timezone
        saved = (
            f"{n} ({local_time(ms, zone) or 'nothing saved'})" for n, ms in self._stopped.saved_ms().items()
        )
        warn(f"Partitions in {folder}, with their last saved change in {zone}: {', '.join(saved)}.")
        warn("What a killed worker had in memory, or another worker wrote, is missing.")


def _inspect(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its `_Tables` and its form. Faust's own --datadir and --json count too."""

    @connect
    @click.option("--datadir", type=click.Path(path_type=Path), help="Read a stopped worker's folder.")
    @form_options
    @wraps(command)
    def inspecting(client: Client, datadir: Path | None, form: Form, **options: Any) -> None:
        root = click.get_current_context().find_root()
        if root.get_parameter_source("datadir") not in (None, ParameterSource.DEFAULT):
            datadir = datadir or Path(root.params["datadir"])
        command(_Tables(client, datadir), "json" if root.params.get("json") else form, **options)

    return inspecting


@click.group(cls=Group)
def table() -> None:
    """Look into the tables, beside live workers or in a stopped one's folder."""


@table.command("list")
@_inspect
def list_(source: _Tables, form: Form) -> None:
    """List the tables, with the parts of their keys."""

    def flatten(rows: Iterable[Row]) -> Iterator[Row]:
        return ({**row, "key": ", ".join(row["key"])} for row in rows)

    print_listing(form, [source.listing], "tables", ["name", "job", "key", "help"], flatten=flatten)


@table.command()
@click.argument("name", required=False)
@_inspect
def stats(source: _Tables, form: Form, name: str | None) -> None:
    """Count the rows and bytes of one table, or of all. It reads every row."""

    def flatten(rows: Iterable[Row]) -> Iterator[Row]:
        return (
            {**row, "by_partition": " ".join(f"{s}:{n}" for s, n in row["shards"].items())} for row in rows
        )

    names = [name] if name else [row["name"] for row in source.listing["tables"]]
    pages = (source.ask("stats", name) for name in names)
    print_listing(form, pages, "stats", ["name", "rows", "bytes", "by_partition"], flatten=flatten)


@table.command()
@click.argument("name")
@click.argument("key", nargs=-1, required=True)
@_inspect
def get(source: _Tables, form: Form, name: str, key: tuple[str, ...]) -> None:
    """Show one row. Give each part of its key as an argument.

    \b
      adflow table get counts 2020-08-15 7 北京 北京
    """
    _print_rows(source, form, name, [source.ask("get", name, key=key)])


@table.command()
@click.argument("name")
@click.argument("prefix", nargs=-1)
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Only the first N rows.")
@_inspect
def scan(source: _Tables, form: Form, name: str, prefix: tuple[str, ...], limit: int | None) -> None:
    """Show the rows in key order: all, or those whose key starts with the parts given."""
    size = page_size(limit)
    pages = follow_pages(lambda cursor: source.ask("scan", name, prefix=prefix, limit=size, cursor=cursor))
    _print_rows(source, form, name, pages, limit)


def _print_rows(
    source: _Tables, form: Form, name: str, pages: Iterable[Answer], limit: int | None = None
) -> None:
    # A key's part may itself be called `value` or `partition`.
    labels = {part: f"key_{part}" if part in ("value", "partition") else part for part in source.key_of(name)}

    def flatten(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            parts = {labels[part]: text for part, text in row["key"].items()}
            yield {**parts, "partition": row["shard"], "value": row["value"]}

    columns = [*labels.values(), "partition", "value"]
    print_listing(form, pages, "rows", columns, flatten=flatten, empty="No rows.", limit=limit)
