"""Rejects that an operator sends again, on the driver."""

import json
from base64 import b64encode

import pytest

from adflow.engine.channel import replays
from adflow.engine.intake import QUEUED_REPLAYS, TopicChunk, next_replays, take_replays
from adflow.engine.rejects import INTAKE
from adflow.formats.decoder import decoder_for
from tests.jobs.enrichment.rig import DAY_MS, START_MS, WAIT_MS, Rig

STAGE = "route_events"
SENT_MS = START_MS + 8 * DAY_MS


@pytest.fixture
def rig():
    with Rig(partitions=1) as rig:
        rig.decoder = decoder_for(rig.topology.stages[STAGE].source.schema, rig.settings)
        yield rig


def replay(rig, *items, at_once=1000):
    """Each item is an offset, a value, and the optional fields that release 1 does not send."""
    sent = [["t", 0, offset, "bad_id", b64encode(value).decode(), *more] for offset, value, *more in items]
    rig.send(replays(STAGE), 0, sent)
    rig.settle()
    rig.restart()
    while queued := next_replays(rig.shards[0], STAGE, at_once, 1 << 20):
        for chunk in take_replays(rig.shards[0], STAGE, queued, rig.decoder, rig.now_ms()):
            rig.feed(STAGE, chunk)
        rig.settle()
    assert not rig.stored(QUEUED_REPLAYS.name)
    rig.advance(2 * WAIT_MS)
    return sorted(rig.take("mro_timestamp"))


def test_a_reject_notes_its_kafka_timestamp_and_a_replay_takes_that_time(rig):
    chunk = rig.decoder.decode("t", 0, [4], [b"\xff,-85"], rig.now_ms(), [SENT_MS])
    rig.feed(STAGE, TopicChunk(**vars(chunk), timestamps={4: SENT_MS}))
    rig.settle()
    assert [reject["timestamp_ms"] for reject in rig.rejects] == [SENT_MS]
    assert replay(rig, (4, b"7,-85", {"timestamp_ms": SENT_MS})) == [SENT_MS]


def test_a_message_of_release_1_is_read_but_no_time_is_made_up(rig):
    timed = json.dumps({"int_id": 7, "rsrp": -85, "time": SENT_MS}).encode()
    assert replay(rig, (0, timed), (1, b"7,-85")) == [SENT_MS]
    assert replay(rig, (0, timed), (1, b"7,-85", {"timestamp_ms": SENT_MS + 1})) == [SENT_MS + 1]


def test_records_that_share_an_offset_are_each_taken_in_once(rig):
    names = [{}, {"index": 0}, {"index": 1}, {"generation": 1}, {"generation": 1, "index": 1}]
    items = [(3, b"7,-85", name | {"timestamp_ms": SENT_MS + number}) for number, name in enumerate(names)]
    assert replay(rig, *items, *items, at_once=2) == list(range(SENT_MS, SENT_MS + 5))
    assert replay(rig, *items) == []


def test_a_rejected_value_of_several_lines_is_taken_in_whole_or_not_at_all(rig):
    stamp = {"timestamp_ms": SENT_MS}
    assert replay(rig, (0, b"7,-85\n8,-86", stamp), (1, b"7,-85\n\xff", stamp)) == [SENT_MS] * 2
    intake = rig.view(0).rows(INTAKE).get(STAGE)
    assert (intake["read"] - intake["rejected"], intake["replayed"]) == (2, 1)
