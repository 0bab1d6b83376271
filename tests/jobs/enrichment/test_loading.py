"""Each line of a resource file is taken once."""

from base64 import b64decode

import orjson

from adflow.engine.rejects import INTAKE
from tests.jobs.enrichment.rig import DAY_MS, Rig

EVENT = "7,-85,2020-08-15 12:00:00"
LINES = ["7,500,2020-08-15 06:00:00", "8,501,soon", "9,,2020-08-15 06:00:00", "10,503,2020-08-15 06:00:00"]


def row(enodeb_id):
    return f"7,{enodeb_id},2020-08-15 06:00:00"


def counted(rig):
    intake = rig.view(0).rows(INTAKE).get("load_resources")
    return intake["read"], intake["rejected"]


def test_a_bad_row_is_a_reject_with_its_file_and_line_and_the_rest_loads():
    with Rig() as rig:
        rig.load("a.csv", *LINES)
        assert [(r["topic"], r["line"], r["reason"], r["value"]) for r in rig.rejects] == [
            ("a.csv", 2, "bad_time", LINES[1]),
            ("a.csv", 3, "missing_field", LINES[2]),
        ]
        rig.events(EVENT, "10,-85,2020-08-15 12:00:00")
        assert sorted(rig.take()) == ["500", "503"]
        assert rig.status()["files"] == [{"file": "a.csv", "state": "loaded", "rows": 2, "rejected": 2}]


def test_a_crash_a_repeat_or_a_copy_counts_nothing_twice():
    with Rig() as rig:
        rig.post(*rig.messages("a.csv", LINES, page_lines=2)[:2])
        rig.settle()
        rig.restart()
        for name in ("a.csv", "a.csv", "copy.csv"):
            rig.post(*rig.messages(name, LINES, page_lines=3))
            rig.settle()
            assert ([reject["line"] for reject in rig.rejects], counted(rig)) == ([2, 3], (4, 2))


def test_a_page_after_a_gap_is_not_taken_and_the_file_is_not_called_loaded():
    with Rig() as rig:
        begin, first, _, third, end = rig.messages("a.csv", [row(1), row(2), row(3)], page_lines=1)
        rig.post(begin, first, third, end)
        rig.settle()
        assert rig.status()["files"] == [{"file": "a.csv", "state": "stopped", "rows": 1, "rejected": 0}]


def test_a_replaced_file_wins_over_its_old_content_and_withdraws_nothing():
    with Rig(join_wait=0) as rig:
        old = [row(1), "8,2,2020-08-15 06:00:00"]
        rig.load("b.csv", *old)
        rig.load("b.csv", row(3))
        rig.post(*rig.messages("b.csv", old)[1:])  # a sender of the old content that is still at it
        rig.load("a.csv", row(4))
        rig.events(EVENT, "8,-85,2020-08-15 12:00:00")
        assert sorted(rig.take()) == ["2", "3"]
        rig.load("b.csv", *old)
        rig.events(EVENT)
        assert rig.take() == ["1"]


def test_a_row_of_a_final_day_is_late():
    with Rig() as rig:
        rig.load("a.csv", row(1))
        rig.advance(3 * DAY_MS)
        rig.load("b.csv", "7,2,2020-08-20 06:00:00", row(3))
        [reject] = rig.rejects
        assert (reject["reason"], reject["topic"], reject["line"]) == ("late", "b.csv", 2)
        assert rig.status()["files"][1] == {"file": "b.csv", "state": "loaded", "rows": 1, "rejected": 1}


def test_huge_lines_make_small_pages_and_rejects_that_are_marked_as_cut():
    lines = ["x" + "北" * 300_000, b"\xb1" * 900_000] * 10
    with Rig() as rig:
        assert max(len(orjson.dumps(item)) for _, item in rig.messages("a.csv", lines)) < 900_000
        rig.load("a.csv", *lines)
        text, binary = rig.rejects[:2]
        assert (text["truncated"], text["value"]) == (True, "x" + "北" * 21_845)
        assert (binary["truncated"], b64decode(binary["value"])) == (True, b"\xb1" * 65_536)
        assert counted(rig) == (20, 20)
