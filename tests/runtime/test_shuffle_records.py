"""A message comes out of the shuffle topic as it went in."""

import random

import polars as pl
import pytest

from adflow.engine.channel import Channel, Message, RepartitionRecord
from adflow.errors import UnknownMessageError
from adflow.runtime.repartition import decode_record, encode_record

ITEMS = [
    [[1, "a"]],
    ["],5", ",[", "\n"],
    [[number, "北京" * 200, {"x": None}] for number in range(2000)],
]


def through_kafka(record):
    records = list(encode_record(record))
    assert max(len(value) for _, value in records) <= 900_000
    received = [decode_record(3, key, value) for key, value in records]
    assert {(each.stage, each.shard, *each.message[:2]) for each in received} == {
        ("stage", 3, "kind", "a day")
    }
    return [each.message for each in received]


@pytest.mark.parametrize("items", ITEMS, ids=range(len(ITEMS)))
def test_items_survive_the_shuffle(items):
    messages = through_kafka(Channel("stage", "kind").record(3, items, "a day"))
    assert [item for message in messages for item in message.items] == items


@pytest.mark.parametrize("rows", [1, 200, 201, 3000])
def test_a_frame_survives_the_shuffle_however_badly_it_compresses(rows):
    rng = random.Random(rows)
    texts = ["\n{" + rng.randbytes(2500).hex() for _ in range(rows)]
    frame = pl.DataFrame(
        {"time": range(rows), "text": texts, "empty": pl.Series([None] * rows, dtype=pl.String)}
    )
    messages = through_kafka(RepartitionRecord("stage", 3, Message("kind", "a day", [["about"]], frame)))
    assert all(message.items == [["about"]] and message.frame.schema == frame.schema for message in messages)
    assert pl.concat(message.frame for message in messages).equals(frame)


@pytest.mark.parametrize("value", [b'[1,"kind","",[[1],2]]', b'[2,"kind","",[[1],2],2]'])
def test_a_message_of_an_earlier_format_is_read(value):
    assert decode_record(0, b"stage", value).message == Message("kind", "", [[1], 2])


@pytest.mark.parametrize(
    "value", [b"],5]", b"[1,[2],3]", b'[99,"kind","",[1],1]', b'[3,"kind","",[1]]\nno frame']
)
def test_a_foreign_record_is_refused(value):
    with pytest.raises(UnknownMessageError):
        decode_record(0, b"stage", value)
