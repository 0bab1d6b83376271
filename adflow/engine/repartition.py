"""The rule by which each table moves to another number of shards, and those of the engine's own tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from adflow.engine.days.close_commands import CLOSE_COMMANDS
from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, THROUGH
from adflow.engine.days.day_state import CUTOFFS, DAY_STATES
from adflow.engine.rejects import INTAKE, RECENT_REJECTS, RECENT_SLOTS, SLOTS_PER_REASON, reject_key
from adflow.engine.state.migrations import FORMATS
from adflow.engine.state.spread import Move, Rule, add_up, copy_to_all, follow_input, keep_on_first
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.engine.topology import Topology
from adflow.registry import declared

_BY_SPREAD: dict[str | Spread, Rule] = {
    Spread.SUMMED: add_up,
    Spread.COPIED: copy_to_all,
    Spread.FIRST_SHARD: keep_on_first,
    Spread.INPUT_PARTITION: follow_input,
}
_DAY_STATE_ORDER = ("open", "closed", "expired")


def rules_of(topology: Topology) -> dict[Table, Rule]:
    """In the order that they must run. A table whose rows move by their keys alone is left out.

    Declared rules come last, in the order of their declaration, so each may read what earlier ones wrote.
    Raises LookupError for a table that needs a rule and has none.
    """
    own: dict[Table, Rule] = {
        FORMATS: copy_to_all,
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
