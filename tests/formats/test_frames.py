"""Frames hold what the rows of the same records do."""

import polars as pl

from adflow.formats.frames import frame_of
from adflow.formats.records import Layout
from adflow.jobs.clicks.schema import CLICK
from adflow.settings import Settings

NOW_MS = 1_700_000_000_000


def test_a_frame_has_each_further_field_that_any_record_was_read_with():
    fed = b'{"time":1600000000001,"province":"p","city":"c","user":"v","ad":"b","x_a":"1","adflow_feed":true}'
    layout = Layout(CLICK, Settings(click_fields="time,province,city,user,ad,cost"))
    chunk = layout.parse("clicks", 0, range(3), [b"1600000000,,c,u,a,0.50", b"bad", fed], NOW_MS)
    frame = frame_of(CLICK, chunk)
    assert frame.columns == ["time", "province", "city", "user", "ad", "cost", "x_a"]
    assert frame.dtypes == [pl.Int64, *[pl.String] * 6]
    assert frame.rows() == [
        (1600000000000, "unknown", "c", "u", "a", "0.5", None),
        (1600000000001, "p", "c", "v", "b", None, "1"),
    ]
