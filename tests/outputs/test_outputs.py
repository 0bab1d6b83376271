"""One worker with both outputs, and other programs and operators beside it. The tests share the app."""

import json
from datetime import datetime

import pytest

from adflow.admin.verify import resync, verify
from tests.outputs.contents import DAY_MS, both_catch_up, clicks, in_mysql, in_redis, now_ms, send
from tests.recount.clicks import Recount
from tests.support import until, until_equal

AREAS = {"河北": "华北", "山西": "华北"}
RULES = {"timezone": "Asia/Kolkata"}


@pytest.fixture(scope="module")
def recount():
    return Recount(threshold=5, areas=AREAS, **RULES)


@pytest.fixture(scope="module")
def app(make_module_app, recount, tmp_path_factory):
    areas = tmp_path_factory.mktemp("areas") / "areas.csv"
    areas.write_text("".join(f"{province},{area}\n" for province, area in AREAS.items()), encoding="utf-8")
    app = make_module_app(ban_threshold=5, areas=areas, mysql_user_counts=True, **RULES)
    send(app, recount, clicks(1, 600))
    app.worker()
    both_catch_up(app, recount)
    assert recount.blacklist()
    return app


def test_a_ban_empties_a_field_and_an_unban_fills_it_again(app, recount):
    time_ms = now_ms()
    key = f"province:ads:count{recount.day_of(time_ms)}"
    send(app, recount, [f"{time_ms},西藏,拉萨,lone,rare"] * 3)
    both_catch_up(app, recount)
    assert in_redis(app)[key]["西藏"] == '[{"rare":3}]'

    send(app, recount, [f"{time_ms},西藏,拉萨,lone,rare"] * 3)
    both_catch_up(app, recount)
    assert "西藏" not in in_redis(app)[key]
    assert "rare" not in in_redis(app)["last:ads:hour:count"]

    app.workers[0].post("/api/blacklist/lone/unban", {"reason": "a person"})
    recount.command("lone", "unban", now_ms())
    both_catch_up(app, recount)
    assert in_redis(app)[key]["西藏"] == '[{"rare":6}]'


def test_a_row_in_black_list_is_one_ban_of_all_open_days(app, recount):
    def history():
        return len(app.workers[0].get("/api/tables/commands", prefix="42")["rows"])

    send(app, recount, [f"{now_ms() - days * DAY_MS},河北,保定,42,1" for days in range(3)])
    both_catch_up(app, recount)
    assert app.sql("SELECT COUNT(*) FROM black_list WHERE source != 'adflow'") == [(0,)]
    app.sql("INSERT INTO black_list VALUES (42)")
    recount.command("42", "ban", now_ms(), day="2000-01-01")
    both_catch_up(app, recount)
    assert history() == 1

    # A listed user again changes nothing, and a bot keeps the day of its offence.
    bot = next(user for user in recount.blacklist() if user.startswith("bot"))
    app.sql("INSERT INTO black_list VALUES (42), (%s)", [bot])
    both_catch_up(app, recount)
    listed = app.workers[0].get("/api/blacklist")["blacklist"]
    assert {row["user"]: row["day"] for row in listed}[bot] == recount.blacklist()[bot]

    # Deleting the row does not unban.
    app.sql("DELETE FROM black_list WHERE userid = '42'")
    send(app, recount, [f"{now_ms()},河北,保定,42,2"])
    until_equal(lambda: in_mysql(app)["ad_day"][-1][1], recount.counts("day")[max(recount.counts("day"))][0])
    assert "42" in in_redis(app)["ads:blacklist"]

    app.workers[0].post("/api/blacklist/42/unban", {"reason": "a mistake"})
    recount.command("42", "unban", now_ms())
    both_catch_up(app, recount)


def test_an_unusable_row_in_black_list_bans_nobody_and_stops_nothing(app, recount):
    app.sql("INSERT INTO black_list VALUES (''), ('a\\tb'), ('spare')")
    recount.command("spare", "ban", now_ms())
    until_equal(lambda: app.sql("SELECT COUNT(*) FROM black_list WHERE source = 'refused'"), [(2,)])
    until(lambda: "FROM black_list shows them as refused" in app.workers[0].log)
    app.sql("DELETE FROM black_list WHERE source = 'refused'")
    both_catch_up(app, recount)


def test_a_session_task_fills_its_four_tables(app):
    def action(user, session, second, keyword="", click="", order="", pay=""):
        cells = [
            "2020-08-15",
            user,
            session,
            1,
            f"2020-08-15 09:00:{second:02}",
            keyword,
            click,
            "",
            order,
            "",
            pay,
            "",
        ]
        return "\t".join(map(str, cells))

    actions = [
        action("a", "s1", 0, keyword="火锅"),
        action("a", "s1", 2, click=15),
        action("a", "s1", 4, click=15),
        action("a", "s1", 5, order=15, pay=1),
        action("b", "s2", 30, click=15),
    ]
    app.send("action", actions)

    def task_over_all():
        answer = app.workers[0].post("/api/sessions")
        return answer["step_length"]["4_6"] == answer["step_length"]["1_3"] == 1 and answer["task_id"]

    task = until(task_over_all)

    def rows(columns, table):
        return sorted(app.sql(f"SELECT {columns} FROM {table} WHERE task_id = %s", [task]))

    visits, steps = (0.5, 0, 0.5, 0, 0, 0, 0, 0, 0, 0), (0.5, 0.5, 0, 0, 0, 0)
    until_equal(lambda: rows("*", "session_aggr_stat"), [(task, 2, *visits, *steps)])
    assert rows("visit_length_4s_6s_ratio, step_length_60_ratio", "session_aggr_stat") == [(0.5, 0)]
    assert rows("session_id, start_time, search_keywords, click_category_ids", "session_random_extract") == [
        ("s1", datetime(2020, 8, 15, 9, 0, 0), "火锅", "15"),
        ("s2", datetime(2020, 8, 15, 9, 0, 30), "", "15"),
    ]
    categories = rows("category_id, click_count, order_count, pay_count", "top10_category")
    assert categories == [("1", 0, 0, 1), ("15", 3, 1, 0)]
    assert rows("category_id, session_id, click_count", "top10_session") == [("15", "s1", 2), ("15", "s2", 1)]


@pytest.mark.parametrize("statement", ["TRUNCATE ad_stat", "DROP TABLE ad_day", "DELETE FROM black_list"])
def test_an_emptied_table_is_filled_again_even_if_a_click_comes_first(app, recount, statement):
    app.sql(statement)
    send(app, recount, clicks(statement, 3))
    both_catch_up(app, recount)


@pytest.mark.parametrize("key", ["ads:blacklist", "province:ads:count{day}"])
def test_an_evicted_key_is_filled_again_even_if_a_click_comes_first(app, recount, key):
    assert app.redis.delete(app.redis_prefix + key.format(day=recount.day_of(now_ms() - DAY_MS)))
    send(app, recount, [f"{now_ms() - DAY_MS},河北,保定,{key},1"])
    both_catch_up(app, recount)


def test_verify_lists_each_kind_of_damage_and_resync_repairs_it(app, recount):
    app.send("search", [f"{now_ms()}\t火锅\tu1\t北京"])
    until(lambda: app.sql("SELECT * FROM search_top3") and any("search" in key for key in in_redis(app)))
    both_catch_up(app, recount)
    assert "Passed." in app.run("verify").stdout

    day, prefix = min(recount.counts("day"))[0], app.redis_prefix
    [(ad, province, city, count)] = app.sql(
        "SELECT ad_id, province, city, click_count FROM ad_stat WHERE date = %s LIMIT 1", [day]
    )
    app.sql("UPDATE ad_stat SET click_count = click_count + 1 WHERE date = %s LIMIT 1", [day])
    app.sql("DELETE FROM ad_click_trend LIMIT 1")
    app.sql("INSERT INTO ad_province_top3 VALUES (%s, 'nowhere', '1', 5, 1)", [day])
    app.sql("UPDATE tmp_advclick_count SET click_count = 1000 LIMIT 1")
    app.sql("UPDATE search_top3 SET uv = 2")
    app.redis.hset(f"{prefix}area:ads:count{day}", "华北", '[{"1":1}]')
    app.redis.sadd(f"{prefix}ads:blacklist", "innocent")
    # Neither is this app's.
    app.sql("INSERT INTO ad_day VALUES ('2001-01-01', 1, 1, 0, 1)")
    app.redis.hset(f"{prefix}area:ads:count2001-01-01", "华北", "[]")

    failed = app.run("verify", "--json", check=False)
    differences = json.loads(failed.stdout)["differences"]
    assert failed.returncode == 1
    assert sorted(each["where"].removeprefix(prefix) for each in differences) == [
        "ad_click_trend",
        "ad_province_top3",
        "ad_stat",
        "ads:blacklist",
        f"area:ads:count{day}",
        "search_top3",
        "tmp_advclick_count",
    ]
    [changed] = [each for each in differences if each["where"] == "ad_stat"]
    assert changed["row"] == {"date": day, "ad_id": ad, "province": province, "city": city}
    assert (changed["expected"]["click_count"], changed["found"]["click_count"]) == (count, count + 1)

    app.redis.set(f"{prefix}province:ads:count{day}", "another type")
    assert "Passed." in app.run("resync").stdout
    assert app.redis.delete(f"{prefix}area:ads:count2001-01-01") == 1
    assert app.sql("SELECT gross FROM ad_day WHERE date = '2001-01-01'") == [(1,)]
    app.sql("DELETE FROM ad_day WHERE date = '2001-01-01'")
    both_catch_up(app, recount)
    assert app.sql("SELECT uv FROM search_top3") == [(1,)]


def test_verify_refuses_to_pass_without_the_workers_outputs(app):
    done = app.run("verify", check=False, mysql_url=None)
    assert (done.returncode, done.stdout) == (1, "")
    assert "ADFLOW_MYSQL_URL" in done.stderr


async def test_resync_removes_nothing_where_another_app_writes(app, recount):
    places, blacklist = (app.redis_prefix + name for name in ("adflow:places", "ads:blacklist"))
    app.redis.hset(places, "neighbour epoch 0", "1 stamp")
    app.redis.sadd(blacklist, "theirs")
    redis, _ = await resync(app.settings(mysql_url=None), print)
    assert (redis.different, app.redis.srem(blacklist, "theirs")) == (1, 1)
    assert "neighbour" in redis.notes[0]
    app.redis.hdel(places, "neighbour epoch 0")


async def test_the_recount_names_the_settings_when_it_cannot_read_the_clicks(app):
    settings = app.settings(redis_url=None, mysql_url=None, click_fields="user,ad,province,city,time")
    *_, recounted = await verify(settings, print)
    assert not recounted.passed
    assert "ADFLOW_CLICK_FIELDS" in recounted.notes[0]
