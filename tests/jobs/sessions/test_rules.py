"""Each rule of session statistics, on a case small enough to count by eye."""

import hashlib

import pytest

from adflow.errors import UserError
from adflow.jobs.sessions.answer import share_out
from adflow.jobs.sessions.cli import print_sessions
from adflow.jobs.sessions.store import SESSION_BLOCKS
from tests.jobs.sessions import generate
from tests.jobs.sessions.generate import START_MS, Action, Profile
from tests.jobs.sessions.recount import counted, recount
from tests.jobs.sessions.rig import Rig

MIDNIGHT_MS = START_MS + 2 * 3_600_000


def filled(buckets):
    return {name: count for name, count in buckets.items() if count}


def sampled(answer):
    return sorted(entry["session"] for entry in answer["sample"])


async def test_no_sessions_is_a_result_with_every_bucket(rig):
    answer = await rig.answer()
    assert counted(answer) == recount([], [], {})
    assert list(answer["visit_length_ratio"].values()) == [0] * 10
    assert list(answer["step_length_ratio"].values()) == [0] * 6


async def test_a_visit_counts_whole_seconds_and_ends_are_inclusive(rig):
    for session, length_ms in enumerate([999, 30_999, 31_000, 1_801_000]):
        rig.act([Action("u", str(session), START_MS + 500 + at_ms) for at_ms in (length_ms, 0)])
    answer = await rig.answer()
    assert filled(answer["visit_length"]) == {"0s": 1, "10s_30s": 1, "30s_60s": 1, "30m": 1}
    assert set(filled(answer["visit_length_ratio"]).values()) == {0.25}
    assert filled(answer["step_length_ratio"]) == {"1_3": 1}


async def test_dates_cut_a_session_that_spans_midnight(rig):
    rig.act(
        [Action("u", "s", MIDNIGHT_MS - 1000, keyword="before"), Action("u", "s", MIDNIGHT_MS, click="1")]
    )
    assert filled((await rig.answer())["visit_length"]) == {"1s_3s": 1}
    assert (await rig.answer(keywords="before", categoryIds="1"))["sessions"] == 1
    after = await rig.answer(startDate="2020-08-15")
    assert filled(after["visit_length"]) == {"0s": 1}
    assert after["sample"][0]["search_keywords"] == []
    assert (await rig.answer(startDate="2020-08-15", keywords="before"))["sessions"] == 0
    assert (await rig.answer(endDate="2020-08-14"))["categories"] == []


async def test_keywords_and_categories_match_whole(rig):
    both = [("新辣道鱼火锅", None), ("火锅", None), (None, "15"), (None, "1")]
    rig.act([Action("u", "both", START_MS, *what) for what in both])
    rig.act([Action("u", "longer", START_MS, *what) for what in both[::2]])
    rig.act([Action("u", "ordered", START_MS, orders=("1",))])
    for task in ({"keywords": "火锅"}, {"categoryIds": "1"}):
        [entry] = (await rig.answer(**task))["sample"]
        assert (entry["search_keywords"], entry["click_category_ids"]) == (
            ["新辣道鱼火锅", "火锅"],
            ["1", "15"],
        )


async def test_separators_in_ids_keep_sessions_apart(rig):
    rig.act([Action("a_b", "c", START_MS, keyword="x|y=z,w"), Action("a", "b_c", START_MS, keyword="w")])
    assert sampled(await rig.answer()) == ["b_c", "c"]
    [entry] = (await rig.answer(keywords=["x|y=z,w"]))["sample"]
    assert (entry["user"], entry["search_keywords"]) == ("a_b", ["x|y=z,w"])


async def test_top_sessions_rank_by_number(rig):
    for session, clicks in [("a", 19), ("b", 100), ("c", 92), ("10", 5), ("9", 5)]:
        rig.act([Action("u", session, START_MS, click="1")] * clicks)
    [category] = (await rig.answer())["categories"]
    ranked = [(entry["session"], entry["clicks"]) for entry in category["sessions"]]
    assert ranked == [("b", 100), ("c", 92), ("a", 19), ("9", 5), ("10", 5)]


async def test_categories_rank_by_clicks_then_orders_then_payments_then_id(rig):
    rig.act([Action("u", "s", START_MS, click=category) for category in ("10", "9", "ordered", "paid")])
    rig.act([Action("u", "s", START_MS, orders=("ordered", "unclicked"), payments=("paid", "paid"))])
    categories = (await rig.answer())["categories"]
    assert [entry["category"] for entry in categories] == ["ordered", "paid", "9", "10", "unclicked"]
    assert categories[-1] == {
        "category": "unclicked",
        "clicks": 0,
        "orders": 1,
        "payments": 0,
        "sessions": [],
    }


async def test_the_last_profile_wins_and_a_missing_one_fails_only_profile_filters(rig):
    rig.act([Action(user, user, START_MS, keyword="k") for user in ("moved", "ageless", "unknown")])
    rig.introduce([Profile("moved", 20, city="北京"), Profile("ageless", city="北京")])
    assert sampled(await rig.answer(cities="北京")) == ["ageless", "moved"]
    rig.introduce([Profile("moved", 20, city="天津"), Profile("moved", 21, city="上海")])
    assert sampled(await rig.answer(cities="北京,天津")) == ["ageless"]
    assert sampled(await rig.answer(startAge=0)) == sampled(await rig.answer(endAge=21)) == ["moved"]
    assert sampled(await rig.answer(keywords="k", cities="")) == ["ageless", "moved", "unknown"]


async def test_a_person_is_told_that_a_profile_filter_may_have_left_no_session(rig, capsys):
    rig.act([Action("u", "s", START_MS)])
    rig.introduce([Profile("u", sex="male")])
    for task, is_told in [({"sex": "Male"}, True), ({"sex": "male"}, False), ({"keywords": "k"}, False)]:
        print_sessions(await rig.answer(**task))
        assert ("Filtering by sex needs" in capsys.readouterr().err) == is_told


def test_places_go_by_largest_remainder_and_ties_to_the_earlier_hour():
    assert share_out(4, {3: 5, 1: 1, 2: 4}) == {2: 2, 3: 2}
    assert share_out(2, {3: 1, 1: 1, 2: 1}) == {1: 1, 2: 1}


async def test_an_hour_gives_its_lowest_hashes(rig):
    rig.act([Action("用户", str(session), START_MS) for session in range(50)])
    lowest = sorted(range(50), key=lambda n: hashlib.sha256(f"7\0用户\0{n}".encode()).digest())[:3]
    assert [int(entry["session"]) for entry in (await rig.answer(sampleSize=3, seed=7))["sample"]] == lowest


async def test_an_hour_that_the_clocks_repeat_is_one_start_hour():
    first_ms = 1_572_757_200_000  # 01:00 on November 3, 2019 in New York, for the first time
    actions = [Action("u", str(n), first_ms + n * 600_000) for n in range(18)]
    with Rig(timezone="America/New_York") as rig:
        rig.act(actions)
        sample = (await rig.answer(sampleSize=2))["sample"]
    assert [entry["start_time"][11:13] for entry in sample] == ["01", "02"]


async def test_only_a_sample_that_would_pass_the_limit_is_refused(rig, monkeypatch):
    monkeypatch.setattr("adflow.jobs.sessions.answer.MAX_SAMPLE", 2)
    rig.act([Action("u", str(session), START_MS, keyword=str(session)) for session in range(3)])
    assert sampled(await rig.answer(sampleSize=10**9, keywords="0,1")) == ["0", "1"]
    with pytest.raises(UserError, match=r"sampleSize: .* at most 2"):
        await rig.answer(sampleSize=3)


async def test_a_giant_session_makes_no_giant_row(rig):
    actions = [Action("bot", "s", START_MS + n, f"{n:𠮷>255}", f"{n:𠮷>255}") for n in range(1500)]
    actions.append(Action("bot", "s", START_MS, orders=tuple(map(str, range(11_000)))))
    rig.act(actions)
    task = {"keywords": [actions[700].keyword], "categoryIds": [actions[5].click]}
    answer = await rig.answer(**task)
    assert counted(answer) == recount(actions, [], task)
    assert answer["sample"][0]["truncated"]
    assert max(len(block) for _, block in rig.stored(SESSION_BLOCKS)) < 900_000


async def test_progress_rises_in_small_steps_to_the_end(rig, small_slices):
    rig.act(list(generate.actions(1, 200)))
    told = []

    async def tell(done):
        told.append(done)

    await rig.answer(tell)
    assert told == sorted(told)
    assert (told[0], told[-1]) == (0, 1)
    assert len(set(told)) > 10


@pytest.mark.parametrize(
    ("action", "profile"),
    [
        ("d\tu\ts\t1\t2020-08-15 9:30:00\t\t\\N\t\t1,2\t\t\t", "u\ta\tb\t20\tp\tc\tmale"),
        ("d_u_s_1_2020-08-15 09:30:00_null_-1_-1_1,2_5,6,7,8,9,1,2,3,4,5,6_null_null_3", "u_a_b_20_p_c_male"),
        (
            "d\x01u\x01s\x011\x012020-08-15 09:30\x01\\N\x01\\N\x01\\N\x011,2\x01\x01\x01",
            "u\x01\x01\x0120\x01\x01c\x01",
        ),
        ('d,u,s,1,2020-08-15 09:30:00,,,,"1,2","3,4",,,', "u,a_1,b_1_1,20,p_1_1,c,male"),
        (
            '{"user_id":"u","session_id":"s","action_time":1597483800,"order_category_ids":[1,"2"]}',
            '{"user_id":"u","age":20,"city":"c"}',
        ),
    ],
)
async def test_every_format_gives_the_same_session(rig, action, profile):
    rig.act([action])
    rig.introduce([profile])
    expected = recount([Action("u", "s", 1_597_483_800_000, orders=("1", "2"))], [], {})
    assert counted(await rig.answer(startAge=20, cities="c")) == expected


async def test_unusable_records_are_rejects(rig):
    rig.act([Action("-1", "s", START_MS), Action("u", "null", START_MS), "short", Action("u", "s", START_MS)])
    rig.introduce(["u\ta\tb\told\tp\tc\tmale"])
    assert (await rig.answer())["sessions"] == 1
    assert [reject["reason"] for reject in rig.rejects] == ["missing_field"] * 3 + ["bad_number"]
