"""The tree of blocks: what it shows, how it is read while it changes, and how earlier rows get into it."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from zlib import crc32

import polars as pl
import pytest

from adflow.engine.frames import pack_to_fit
from adflow.engine.state.table import shard_of, split_key
from adflow.jobs.sessions import store
from adflow.jobs.sessions.upkeep import ACTION_ROWS, SESSION_DAYS, SESSIONS
from tests.jobs.sessions import generate
from tests.jobs.sessions.generate import START_MS, Action
from tests.jobs.sessions.recount import counted, recount
from tests.jobs.sessions.rig import Rig
from tests.moving.drivers import migrate, repartition

ACTIONS = list(generate.actions(1, 200))


def count_writes(monkeypatch, most_bytes=800_000):
    """Gives a list that gets the number of entries in each block that is written."""
    written = []

    def pack(entries):
        for block, packed in pack_to_fit(entries, most_bytes):
            written.append(len(block))
            yield block, packed

    monkeypatch.setattr(store, "pack_to_fit", pack)
    return written


def day_of(action):
    return datetime.fromtimestamp(action.time_ms // 1000, UTC).date().isoformat()


def summaries(actions):
    """The rows of `sessions`, as formats 1 and 2 stored them."""
    by_key = defaultdict(list)
    for action in actions:
        who = f"{action.user}\t{action.session}"
        by_key[f"{day_of(action)}\t{crc32(who.encode()) % 65536:05}\t{who}"].append(action)
    return {
        key: [
            min(action.time_ms for action in own),
            max(action.time_ms for action in own),
            len(own),
            sorted({action.keyword for action in own} - {None}),
            Counter(action.click for action in own if action.click),
            Counter(category for action in own for category in action.orders),
            Counter(category for action in own for category in action.payments),
        ]
        for key, own in by_key.items()
    }


def test_the_tables_show_a_summary_of_each_session_and_day(small_slices, monkeypatch):
    monkeypatch.setattr("adflow.jobs.sessions.upkeep.ROUND_ROWS", 100)
    expected = sorted(summaries(ACTIONS).items())
    key, _ = expected[70]
    with Rig(partitions=1) as rig:
        rig.act(ACTIONS)
        rig.settle()
        assert rig.shown(SESSIONS) == expected
        assert rig.shown(SESSIONS, after=key) == expected[71:]
        for parts in range(1, 5):
            prefix = split_key(key)[:parts]
            assert rig.shown(SESSIONS, *prefix) == [
                row for row in expected if split_key(row[0])[:parts] == prefix
            ]
        assert dict(rig.shown(SESSION_DAYS)) == Counter(key[:10] for key, _ in expected)


async def test_a_quiet_day_has_one_block_in_each_leaf_and_none_above(rig, small_slices):
    def untidy():
        nodes = rig.stored(store.SESSION_NODES)
        return [key for key, node in nodes if len(node["blocks"]) > (not node["has_children"])]

    for start in range(0, len(ACTIONS), 40):
        rig.act(ACTIONS[start : start + 40])
        rig.settle()
    assert untidy()
    for shard in rig.shards.values():
        shard.page_share = 0.001
    rig.advance(store.QUIET_MS)
    assert not untidy()
    assert counted(await rig.answer()) == recount(ACTIONS, [], {})


def test_a_leaf_that_needs_several_blocks_is_tidied_only_once(monkeypatch):
    written = count_writes(monkeypatch, most_bytes=2000)
    with Rig(partitions=1) as rig:
        rig.act([Action("u", f"{number:0100}", START_MS) for number in range(50)])
        rig.settle()
        rig.advance(store.QUIET_MS)
        assert len(rig.stored(store.SESSION_BLOCKS)) > 1
        written.clear()
        rig.restart()
        rig.settle()
    assert written == []


def test_a_day_that_comes_in_bursts_is_not_rewritten_after_each(monkeypatch):
    written = count_writes(monkeypatch)
    with Rig(partitions=1) as rig:
        for burst in range(64):
            rig.act([Action("u", f"{burst} {number}", START_MS) for number in range(5)])
            rig.settle()
            rig.advance(5 * 60_000)
        rig.advance(10 * 60_000)
        assert len(rig.stored(store.SESSION_BLOCKS)) == 1
    # Merging blocks of equal size writes each entry at most 7 times, and the last tidying once more.
    assert sum(written) <= 8 * 64 * 5


def test_new_actions_rewrite_little_of_a_giant_session_with_long_keywords(small_slices, monkeypatch):
    monkeypatch.setattr(store, "_SMALL_BLOCK", 20)
    written = count_writes(monkeypatch, most_bytes=3000)
    with Rig(partitions=1) as rig:
        for turn in range(8):
            written.clear()
            rig.act([Action("bot", "s", START_MS, f"{turn}{number:0200}") for number in range(70)])
            rig.settle()
        assert [row[2] for _, row in rig.shown(SESSIONS)] == [8 * 70]
    assert sum(written) <= 2 * 70


@pytest.mark.parametrize("reads_before_the_move", range(1, 4))
def test_entries_that_move_during_a_read_count_once(small_slices, monkeypatch, reads_before_the_move):
    actions = [Action("u", str(number), START_MS) for number in range(400)]
    with Rig(partitions=1) as rig:
        for part in (actions[:150], actions[150:200]):
            rig.act(part)
            rig.settle()
        shard, reads = rig.shards[0], []

        def moving(method):
            def read(*arguments):
                reads.append(found := method(*arguments))
                if len(reads) == reads_before_the_move:
                    rig.act(actions[200:])
                    rig.settle()
                return found

            return read

        for name in ("get_many", "scan"):
            monkeypatch.setattr(shard.store, name, moving(getattr(shard.store, name)))
        entries = pl.concat(store.read(shard, [day_of(actions[0])], [(0, store.SLOTS)]))
    assert entries["session"].is_unique().all()
    assert {action.session for action in actions[:200]} <= set(entries["session"])


@pytest.mark.parametrize("sessions_a_day", [50, 200])
async def test_a_task_over_many_days_reads_each_entry_once(small_slices, monkeypatch, sessions_a_day):
    actions = [
        Action("u", f"{day} {number}", START_MS + day * 86_400_000, click="1")
        for day in range(10)
        for number in range(sessions_a_day)
    ]
    read, unpack_all = [], store._unpack_all
    monkeypatch.setattr(store, "_unpack_all", lambda blocks: read.append(unpack_all(blocks)) or read[-1])
    with Rig(partitions=1) as rig:
        rig.act(actions)
        assert counted(await rig.answer(sampleSize=0)) == recount(actions, [], {"sampleSize": 0})
        assert sum(map(len, read)) == len(actions)
        read.clear()
        # Each session of the sample adds at most its own leaf.
        assert counted(await rig.answer(sampleSize=10)) == recount(actions, [], {"sampleSize": 10})
        assert sum(map(len, read)) <= len(actions) + 10 * store._NODE_ENTRIES


async def test_a_session_far_larger_than_a_slice_is_summed_in_parts(rig, small_slices):
    actions = [Action("bot", "s", START_MS + n, f"k{n}", str(n % 7), ("1",)) for n in range(1000)] + ACTIONS
    rig.act(actions)
    for task in ({}, {"keywords": ["k3"], "categoryIds": ["6"]}):
        assert counted(await rig.answer(**task)) == recount(actions, [], task)


@pytest.mark.parametrize("format_", [1, 2])
async def test_an_earlier_formats_rows_and_messages_are_taken_over(rig, small_slices, monkeypatch, format_):
    monkeypatch.setattr("adflow.engine.state.migrations.ROUND_ROWS", 50)
    for number, (key, row) in enumerate(summaries(ACTIONS[::3]).items()):
        shard = rig.shards[shard_of(split_key(key)[2], 3)]
        if number % 2:  # A long session's keywords and categories lay in a page.
            shard.rows(SESSIONS).put(f"{key}\t{row[2]:012}", [*row[:2], 0, *row[3:]])
            row = [*row[:3], [], {}, {}, {}]
        shard.rows(SESSIONS).put(key, row)
        shard.rows(SESSION_DAYS).put(key[:10], 1)
    for action in ACTIONS[1::3]:
        item = (*action[:5], action.orders or None, action.payments or None)
        rig.send(ACTION_ROWS, shard_of(action.user, 3), [item], day_of(action))
    migrate(rig, format_)
    rig.act(ACTIONS[2::3])
    assert counted(await rig.answer()) == recount(ACTIONS, [], {})
    assert rig.stored(SESSIONS) == rig.stored(SESSION_DAYS) == []
    repartition(rig, 2)
    assert dict(rig.shown(SESSIONS)) == summaries(ACTIONS)
