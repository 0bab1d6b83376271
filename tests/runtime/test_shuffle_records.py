"""A message comes out of the shuffle topic as it went in, whether or not it is packed."""

import pytest

from adflow.engine.bulk_json import Packed
from adflow.engine.channel import Channel
from adflow.errors import UnknownMessageError
from adflow.runtime.repartition import decode_record, encode_record

ITEMS = [
    [[1, "a"]],
    [[[1], 2], 3],
    ["],5", ",[", "],7]", "\n"],
    [[number, "北京" * 200, {"x": None}] for number in range(2000)],
]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("day", ["", "2020-08-15"])
@pytest.mark.parametrize("items", ITEMS, ids=range(len(ITEMS)))
def test_items_survive_the_shuffle(items, day, is_packed):
    records = list(encode_record(Channel("stage", "kind", is_packed).record(3, items, day)))
    received = [decode_record(3, key, value) for key, value in records]

    assert max(len(value) for _, value in records) <= 900_000
    assert {(each.stage, each.shard, *each.message[:2]) for each in received} == {("stage", 3, "kind", day)}
    assert [item for each in received for item in each.message.items] == items
    assert sum(len(each.message.items) for each in received) == len(items)
    assert isinstance(received[0].message.items, Packed) == (is_packed and len(records) == 1)


def test_a_message_of_format_1_is_not_taken_for_a_packed_one():
    assert decode_record(0, b"stage", b'[1,"kind","",[[1],2]]').message.items == [[1], 2]


@pytest.mark.parametrize("value", [b"],5]", b"[1,[2],3]", b'[99,"kind","",[1],1]'])
def test_a_foreign_record_that_ends_like_a_packed_one_is_refused(value):
    with pytest.raises(UnknownMessageError):
        decode_record(0, b"stage", value)
