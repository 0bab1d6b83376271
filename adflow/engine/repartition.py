"""How the rows of each table move when the number of shards changes.

A row whose key names its shard moves as it is. Every other table has a rule, which reads the old shards and
writes the new ones. The old shards are at rest: only the calendar has messages left, and the only paged work
under way is the deletion of a day's rows. A job declares the rules of its own tables as `RULES` in its
module `repartition`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from heapq import merge
from itertools import groupby
from operator import itemgetter
from typing import Any

from adflow.engine.access.forget import TO_BLANK
from adflow.engine.days.closer import CALENDAR, CLOSE_COMMANDS, CLOSED_THROUGH, THROUGH
from adflow.engine.days.day_state import CUTOFFS, DAY_STATES
from adflow.engine.rejects import INTAKE, RECENT_REJECTS, RECENT_SLOTS, SLOTS_PER_REASON, reject_key
from adflow.engine.state.migrations import FORMATS
from adflow.engine.state.shard import ARCHIVE_OFFSETS, Shard
from adflow.engine.state.table import Spread, Table, join_key, shard_of, split_key
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.registry import declared
from adflow.settings import Settings

_BUFFERED_ROWS = 2000
_DAY_STATE_ORDER = ("open", "closed", "expired")


@dataclass
class Move:
    """What a rule is given. The new shards hold only what rules have written."""

    old: Sequence[Shard]
    new: Sequence[Shard]
    settings: Settings
    _buffered: int = 0

    def rows(self, table: Table) -> Iterator[tuple[str, list[Any]]]:
        """Each key of the old shards in order, with its value on every shard that has it."""
        rows = merge(*(shard.rows(table).scan() for shard in self.old), key=itemgetter(0))
        for key, same in groupby(rows, itemgetter(0)):
            yield key, [value for _, value in same]

    def shard_of(self, id_: str) -> int:
        return shard_of(id_, len(self.new))

    def put(self, table: Table, shard: int, key: str, value: Any) -> None:
        self.new[shard].rows(table).put(key, value)
        self._buffered += 1
        if self._buffered >= _BUFFERED_ROWS:
            self.flush()

    def put_everywhere(self, table: Table, key: str, value: Any) -> None:
        for shard in self.new:
            self.put(table, shard.index, key, value)

    def flush(self) -> None:
        self._buffered = 0
        for shard in self.new:
            shard.apply(shard.take_changes())


Rule = Callable[[Move, Table], None]


def total(values: Iterable[Any]) -> Any:
    """The sum of numbers, or of lists or objects of them, item by item."""
    return reduce(_add, values)


def _add(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return first | second | {name: _add(first[name], second[name]) for name in first if name in second}
    if isinstance(first, list):
        return [_add(*pair) for pair in zip(first, second, strict=True)]
    return first + second


def add_up(move: Move, table: Table) -> None:
    """One new shard gets the whole of each sum. That is right only if every reader adds up all the shards."""
    for key, shares in move.rows(table):
        move.put(table, move.shard_of(key), key, total(shares))


def copy_to_all(move: Move, table: Table) -> None:
    for key, copies in move.rows(table):
        if copies != copies[:1] * len(move.old):
            raise UserError(
                f"the partitions disagree on the row {key!r} of the table {table.name}, so their number "
                "cannot change; run the workers with the old number until they are idle, and try again"
            )
        move.put_everywhere(table, key, copies[0])


def keep_on_first(move: Move, table: Table) -> None:
    for key, value in move.old[0].rows(table).scan():
        move.put(table, 0, key, value)


def leave_behind(move: Move, table: Table) -> None:
    """For a table that another table's rule writes, or that is made again from the others."""


def expect_none(move: Move, table: Table) -> None:
    """For a table of work in progress, which is empty at rest."""
    if any(move.rows(table)):
        raise RuntimeError(f"the table {table.name} still has rows, which a repartition would lose")


def follow_input(move: Move, table: Table) -> None:
    """The input partition is a part of the key, or else each row is an object with an entry for each."""
    count = len(move.new)
    for key, values in move.rows(table):
        if "partition" in table.key:
            move.put(table, int(split_key(key)[table.key.index("partition")]) % count, key, values[0])
            continue
        # Even a shard with no partition gets a row, or it would take the topic for one that was never read.
        for shard in range(count):
            entries = {p: entry for row in values for p, entry in row.items() if int(p) % count == shard}
            move.put(table, shard, key, entries)


_BY_SPREAD: dict[str | Spread, Rule] = {
    Spread.SUMMED: add_up,
    Spread.COPIED: copy_to_all,
    Spread.FIRST_SHARD: keep_on_first,
    Spread.INPUT_PARTITION: follow_input,
}


def rules_of(topology: Topology) -> dict[Table, Rule]:
    """In the order that they must run. A table whose rows move by their keys alone is left out.

    Declared rules come last, in the order of their declaration, so each may read what earlier ones wrote.
    Raises LookupError for a table that needs a rule and has none.
    """
    own: dict[Table, Rule] = {
        FORMATS: copy_to_all,
        TO_BLANK: expect_none,
        ARCHIVE_OFFSETS: leave_behind,
        DAY_STATES: _earliest_day_state,
        CUTOFFS: _earliest_cutoff,
        CLOSE_COMMANDS: lambda move, table: _repeat_close_commands(topology, move),
        RECENT_REJECTS: _newest_rejects,
    }
    for job, job_rules in declared("repartition", "RULES").items():
        own |= job_rules if job in topology.jobs else {}
    usual = [t for t in topology.tables.values() if isinstance(t.sharded_by, Spread) and t not in own]
    if lacking := [table.name for table in usual if table.sharded_by not in _BY_SPREAD]:
        raise LookupError(f"no rule in a job's repartition.py says how to move {', '.join(lacking)}")
    return {table: _BY_SPREAD[table.sharded_by] for table in usual} | own


def _earliest_day_state(move: Move, table: Table) -> None:
    """The shards differ only while a close command waits on some, and every new shard gets that command."""
    for key, states in move.rows(table):
        move.put_everywhere(table, key, min(states, key=_DAY_STATE_ORDER.index))


def _earliest_cutoff(move: Move, table: Table) -> None:
    """A shard that has yet to read its backlog must still take those days in, wherever its input goes."""
    for stage, days in move.rows(table):
        if len(days) == len(move.old):
            move.put_everywhere(table, stage, min(days))


def _repeat_close_commands(topology: Topology, move: Move) -> None:
    """Every new shard gets a command that waits on any old one, and the calendar waits for them all."""
    for key, commands in move.rows(CLOSE_COMMANDS):
        move.put_everywhere(CLOSE_COMMANDS, key, commands[0] | {"swept": {}})
        stage, day = split_key(key)
        table = CLOSED_THROUGH if day.startswith(THROUGH) else CALENDAR
        entry_key = join_key(topology.job_of[stage], day.removeprefix(THROUGH))
        entry = move.new[0].rows(table).get(entry_key)
        move.put(table, 0, entry_key, entry | {"waiting": entry["waiting"] + len(move.new) - len(commands)})


def _newest_rejects(move: Move, table: Table) -> None:
    """A reject goes where its replay would be noted, into the slot that its age there gives it."""
    found: defaultdict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for reject in (reject for _, rejects in move.rows(table) for reject in rejects):
        stage = reject["stage"]
        # One reject may fill two slots.
        found[stage, (reject["partition"] or 0) % len(move.new)][reject_key(stage, reject)] = reject
    for (stage, shard), by_key in found.items():
        intake = move.new[shard].rows(INTAKE).get(stage, {"rejected": 0, "replayed": 0, "reasons": {}})
        newest = sorted(
            by_key.values(), key=lambda reject: (reject["time_ms"], reject["offset"]), reverse=True
        )
        for slot, reject in _slots(newest, intake):
            move.put(table, shard, join_key(stage, slot), reject)


def _slots(newest: list[Any], intake: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The slots as `count_records` fills them, so that later rejects replace the oldest first."""
    ages: Counter[str] = Counter()
    for age, reject in enumerate(newest):
        if age < RECENT_SLOTS:
            yield f"{(intake['rejected'] + intake['replayed'] - age) % RECENT_SLOTS:02}", reject
        if ages[reason := reject["reason"]] < SLOTS_PER_REASON:
            yield f"{reason} {(intake['reasons'].get(reason, 0) - ages[reason]) % SLOTS_PER_REASON}", reject
        ages[reason] += 1
