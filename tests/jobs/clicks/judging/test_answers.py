"""What `rules show`, `what-if`, `why` and `report` say under rules, against the recount."""

import asyncio
import json
import random
from collections import Counter
from copy import deepcopy

import pytest

from adflow.engine.queries.cluster import off_loop
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api import trial
from adflow.jobs.clicks.api.shared import ROUTES
from adflow.jobs.clicks.rules.file import parse_rules
from tests.cli.console import Console
from tests.jobs.clicks.judging.generate import (
    FURTHER,
    USERS,
    as_toml,
    changed_rules,
    random_clicks,
    random_rules,
)
from tests.jobs.clicks.judging.test_properties import random_event, random_world, recent_clicks, recent_days
from tests.jobs.clicks.judging.test_upgrade import left_by_release_1, upgraded
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, NOON, user_named
from tests.recount import bills
from tests.recount.clicks import Recount, rank
from tests.recount.rules import stands_for_many

__all__ = ["left_by_release_1", "random_world", "upgraded"]

SPREAD = {"kind": "limit", "by": ["user"], "over": 9, "per": "day", "void": "ban", "mode": "enforce"}
TWICE = {"kind": "repeat", "by": ["user", "ad"], "within": "10s"}
FIELDS = ",".join(f"{name}={name}" for name in FURTHER)


async def ask(world, path, method="GET", **given):
    """The route's answer, which must fit its description."""
    [route] = [each for each in ROUTES if (each.method, each.path) == (method, path)]
    answer = await route.answer(world.driver, given)
    assert set(answer) <= set(route.shape.model_fields)
    route.shape.model_validate(answer)
    return answer


def try_rules(world, rules, **given):
    return ask(world, "/api/what-if", "POST", text=as_toml(rules), **given)


def click(user="u", ad="1", time_ms=NOON, **further):
    return time_ms, "p", "c", user, ad, further


def stored(world):
    return [shard.store.scan(b"", b"\xff", 10**6) for shard in world.driver.shards.values()]


@pytest.fixture
def after_history(random_world, monkeypatch, seed):
    """A world with a final day, open days, commands and rules, one of which bans."""
    rng = random.Random(seed)
    monkeypatch.setattr("adflow.jobs.clicks.api.what_if._STEP_USERS", rng.choice([2, 30, 1000]))
    monkeypatch.setattr("adflow.engine.queries.groups._HELD_BYTES", rng.choice([2, 30, 1000]))
    monkeypatch.setattr(trial, "_HELD_CLICKS", seed % 2 * 10**6)
    monkeypatch.setattr(trial, "_PASS_HASHES", rng.choice([300, 10**6]))
    monkeypatch.setattr(trial, "_PASS_SUSPECTS", rng.choice([40, 10**6]))
    world = random_world(rng, keep_days=2)
    world.feed(recent_clicks(rng, world, 60))
    world.apply(random_rules(rng, recent_days(world)) | {"spread": SPREAD | {"over": 20}})
    world.wait(2 * DAY)
    world.feed(recent_clicks(rng, world, 200, DAY + 12 * HOUR))
    for _ in range(4):
        random_event(rng, world)
    world.apply(world.rules | {"spread": SPREAD | {"over": rng.choice([9, 15])}})
    world.driver.settle()
    return world, rng


@pytest.mark.parametrize("seed", range(6))
async def test_other_rules_are_tried_as_if_applied_and_nothing_changes(after_history):
    world, rng = after_history
    before, open_days = stored(world), world.recount.open_days()
    for days in ([], [open_days[-1]], [open_days[0]]):
        rules = changed_rules(rng, world.rules, open_days) | rng.choice(
            [{}, {"spread": SPREAD | {"over": 5}}]
        )
        rules = rng.choice([rules, rules, {"twice": TWICE}])
        answer = await try_rules(world, rules, day=days)
        then = deepcopy(world.recount).apply(as_toml(rules))
        shown = [day for day in open_days if not days or day in days]
        assert answer["rules"] == then.rule_figures(shown)
        assert answer["rules_now"] == world.recount.rule_figures(shown)
        assert [(row["day"], row["gross"], row["valid"], row["valid_after"]) for row in answer["days"]] == [
            (day, *world.recount.counts("day")[day,], then.counts("day")[day,][1]) for day in shown
        ]
        if not days:
            assert answer["banned"] == len(then.blacklist().keys() - world.recount.blacklist().keys())
    assert stored(world) == before


@pytest.mark.parametrize("seed", range(4))
async def test_final_days_are_tried_as_they_would_have_been_while_open(make_world, monkeypatch, seed):
    rng, names = random.Random(seed), ["2020-08-14", "2020-08-15"]
    monkeypatch.setattr(trial, "_HELD_CLICKS", seed % 2 * 10**6)
    monkeypatch.setattr(trial, "_PASS_SUSPECTS", rng.choice([40, 10**6]))
    world = make_world(partitions=3, ban_threshold=6)
    world.apply(random_rules(rng, names) | {"spread": SPREAD | {"over": 12}})
    world.feed(recent_clicks(rng, world, 200, DAY + 12 * HOUR))
    world.command("u2", "allow")
    world.wait(0)
    rules = random_rules(rng, names) | rng.choice([{}, {"spread": SPREAD | {"over": 7}}])
    now, then = deepcopy(world.recount), deepcopy(world.recount).apply(as_toml(rules))
    world.wait(4 * DAY)
    assert not (await try_rules(world, rules))["days"]
    answer = await try_rules(world, rules, month="2020-08")
    assert (answer["rules"], answer["rules_now"]) == (then.rule_figures(names), now.rule_figures(names))
    assert answer["banned"] == len(then.blacklist().keys() - now.blacklist().keys())
    enforced = {name for name, rule in rules.items() if rule.get("mode", "enforce") == "enforce"}
    expected = [(c["time_ms"], c["user"], c["ad"]) for c, marks, _ in then.marks() if enforced & set(marks)]
    file, found = parse_rules(as_toml(rules)), []
    for day in (await ask(world, "/api/days"))["days"]:
        async for clicks in trial.marked_clicks(world.driver, day, file.rules, {}, ["time", "user", "ad"]):
            found += clicks.rows()
    assert sorted(found) == sorted(expected)


async def test_a_trial_says_how_many_users_a_rule_would_ban(make_world):
    world = make_world()
    users = ["bot", "banned", "allowed", "-"] * 10 + ["few"] * 9
    world.feed([click(user, time_ms=NOON + number) for number, user in enumerate(users)])
    world.command("banned", "ban")
    world.command("allowed", "allow")
    world.wait(0)
    answer = await try_rules(world, {"spread": SPREAD, "twice": TWICE})
    assert (answer["bans"], answer["banned"]) == ([{"rule": "spread", "users": 2}], 1)


@pytest.mark.parametrize("seed", range(6))
async def test_another_threshold_is_tried_under_the_rules(after_history):
    world, _ = after_history
    for threshold in (1, 6, 1000):
        answer = (await ask(world, "/api/what-if", threshold=threshold))["what_if"]
        then = deepcopy(world.recount)
        then.threshold = threshold
        old, new = world.recount.blacklist(), then.blacklist()
        assert {row["user"]: (row["day"], row["day_after"]) for row in answer["users"]} == {
            user: (old.get(user), new.get(user)) for user in old | new if old.get(user) != new.get(user)
        }
        assert {row["day"]: row["valid_after"] for row in answer["days"]} == {
            day: then.counts("day")[day,][1] for day in then.open_days()
        }


@pytest.mark.parametrize("seed", range(4))
async def test_each_rules_clicks_by_day_quarter_and_value(after_history):
    world, _ = after_history
    recount, now = world.recount, await ask(world, "/api/rules")
    assert (now["version"], now["judged"], now["rules"]) == (recount.version, True, recount.rule_figures())
    for day in sorted(recount.singles):
        held = deepcopy(recount)
        held.rules = recount.final[day]["rules"] if day in recount.final else recount.rules
        assert (await ask(world, "/api/rules", day=[day]))["rules"] == held.rule_figures([day])
        [totals] = (await ask(world, "/api/days", day=[day]))["days"]
        assert totals.get("rules_version") == recount.final.get(day, {}).get("version")
        timeline, marks = await ask(world, "/api/rules/timeline", day=day), list(recount.marks([day]))
        assert [row["rule"] for row in timeline["rules"]] == [row["rule"] for row in held.rule_figures([day])]
        for row in timeline["rules"]:
            marked = [click for click, names, _ in marks if row["rule"] in names]
            invalid = [click for click, _, reason in marks if reason == row["rule"]]
            for name, clicks in (("marked", marked), ("invalid", invalid)):
                quarters = Counter(click["time_ms"] - click["time_ms"] % (15 * MINUTE) for click in clicks)
                assert Counter(dict(zip(timeline["quarters"], row[name], strict=True))) == quarters
            top = await ask(world, "/api/rules/top", day=day, rule=row["rule"], limit=2)
            assert (len(top["top"]), top["detail_gone"]) == (3, [])
            assert top["more"] == sum(max(0, part["total"] - 2) for part in top["top"])
            for part in top["top"]:
                seen = [c for c in marked if part["field"] != "user" or not stands_for_many(c["user"])]
                values = Counter(c[part["field"]] for c in seen if part["field"] in c)
                assert [(each["value"], each["marked"]) for each in part["values"]] == rank(values, 2)
                assert (part["total"], part["marked"]) == (len(values), values.total())
    every_day = await ask(world, "/api/rules", to="2100-01-01")
    assert sum(row["invalid"] for row in every_day["rules"]) == recount.ledger()["invalid"]


@pytest.mark.parametrize("seed", range(4))
async def test_why_gives_each_users_offences_and_reasons(after_history):
    world, _ = after_history
    for user in map(user_named, range(USERS)):
        why = await ask(world, "/api/blacklist/{user}", user=user)
        assert {(user, row["day"], row["rule"]) for row in why["rule_offences"]} == {
            offence for offence in world.recount.rule_offences() if offence[0] == user
        }
        verdicts = world.recount.verdicts(world.recount.singles.keys() - why["detail_gone"])
        reasons = Counter(each["reason"] for each in verdicts if each["user"] == user and not each["valid"])
        assert [(row["reason"], row["clicks"]) for row in why["reasons"]] == rank(reasons, 99)
        assert "no longer counts" not in why["rule"]


async def test_the_most_marked_of_an_expired_day_are_said_to_be_gone(make_world):
    world = make_world(history_days=5)
    world.apply({"twice": TWICE})
    world.feed([click()] * 3)
    world.wait(4 * DAY)
    world.wait(4 * DAY)
    top = await ask(world, "/api/rules/top", day="2020-08-15", rule="twice")
    assert (top["top"], top["detail_gone"]) == ([], ["2020-08-15"])


async def test_a_ban_names_its_rule_even_once_the_rule_has_gone(make_world):
    world = make_world()
    world.apply({"hopper": SPREAD | {"by": ["user", "ad"], "distinct": "ip", "over": 1, "per": "90m"}})
    world.feed([click(ip="::1"), click(ip="::2")])
    world.wait(4 * DAY)
    world.apply({})
    world.driver.settle()
    why = await ask(world, "/api/blacklist/{user}", user="u")
    assert (
        "broke the rule hopper that day, with over 1 distinct values of ip for one ad in 90m" in why["rule"]
    )
    assert why["reasons"] == [{"reason": "hopper", "clicks": 2}]
    [ban] = (await ask(world, "/api/blacklist"))["blacklist"]
    assert (ban["cause"], ban["rule"], ban["ad"]) == ("offence", "hopper", None)


async def test_the_history_tells_what_each_version_changed(make_world):
    world = make_world()
    world.feed([click()] * 3)
    for rules in ({"a": TWICE}, {"a": TWICE | {"mode": "shadow"}, "b": SPREAD}, {"b": SPREAD}):
        world.driver.settle()
        world.apply(rules)
    world.driver.settle()
    first = await ask(world, "/api/rules/history", limit=1)
    rest = await ask(world, "/api/rules/history", cursor=first["next"])
    keys = ("version", "added", "changed", "removed", "taken_back", "restored")
    assert [[row[key] for key in keys] for row in first["versions"] + rest["versions"]] == [
        [1, ["a"], [], [], 2, 0],
        [2, ["b"], ["a"], [], 0, 2],
        [3, [], [], ["a"], 0, 0],
    ]


async def test_no_whole_figure_is_claimed_while_the_days_are_judged(make_world, small_pages):
    small_pages(3)
    world = make_world(partitions=2)
    world.feed([click(f"u{number}") for number in range(30)] * 2)
    world.driver.settle()
    world.apply({"twice": TWICE})
    while not (answer := await ask(world, "/api/rules"))["version"]:
        world.driver.step()
    assert not answer["judged"]
    for asking in (try_rules(world, {}), ask(world, "/api/what-if", threshold=1)):
        with pytest.raises(UnavailableError, match="being judged"):
            await asking
    while not (answer := await ask(world, "/api/rules"))["judged"]:
        world.driver.step()
    assert answer["rules"] == world.recount.rule_figures()


@pytest.fixture
def between_pages(make_world, monkeypatch):
    """Gives a world, and runs a function once after a trial has taken its first clicks."""

    def make(then):
        monkeypatch.setattr(trial, "_HELD_CLICKS", 0)
        world, waiting, find = make_world(partitions=1), [then], trial._Judge.find_suspects
        world.feed([click(time_ms=NOON + number) for number in range(16 + 15)])
        world.driver.settle()

        def disturb_and_find(judge):
            while waiting:
                waiting.pop()(world)
                world.driver.settle()
            return find(judge)

        monkeypatch.setattr(trial._Judge, "find_suspects", disturb_and_find)
        return world

    return make


async def test_clicks_that_move_to_a_page_during_a_trial_count_once(between_pages):
    world = between_pages(lambda world: world.feed([click(time_ms=NOON + HOUR)] * 20))
    answer = await try_rules(world, {"twice": TWICE})
    assert (answer["days"][0]["gross"], answer["rules"][0]["marked"]) == (31, 30)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda world: world.wait(4 * DAY), "final"), (lambda world: world.apply({"a": TWICE}), "new rules")],
)
async def test_a_trial_is_refused_if_its_clicks_change_under_it(between_pages, change, words):
    with pytest.raises(UnavailableError, match=words):
        await try_rules(between_pages(change), {"twice": TWICE})


async def test_a_trial_that_is_given_up_reads_no_further(between_pages, monkeypatch):
    loop, asked = asyncio.get_running_loop(), []

    def hang_up(world):
        monkeypatch.setattr(world.driver, "ask", lambda *arguments: asked.append(arguments))
        loop.call_soon_threadsafe(task.cancel)

    task = asyncio.create_task(try_rules(between_pages(hang_up), {"twice": TWICE}))
    with pytest.raises(asyncio.CancelledError):
        await task
    await off_loop(list)
    assert not asked


async def test_a_request_never_opens_a_path(make_world, tmp_path):
    (path := tmp_path / "list.txt").write_text("1")
    with pytest.raises(UserError, match=r"line 3: the list .* was not sent"):
        await try_rules(make_world(), {"a": {"kind": "match", "where.ad.in": str(path)}})


@pytest.mark.parametrize("seed", [0])
async def test_warnings_name_what_a_rule_cannot_see(upgraded, seed):
    upgraded.driver.settle()
    rules = {"twice": TWICE, "spread": SPREAD, "own": {"kind": "match", "where.x_os.in": []}}
    unmapped, empty, old = (await try_rules(upgraded, rules))["warnings"]
    assert "own needs x_os, which ADFLOW_CLICK_FIELDS does not name" in unmapped
    assert "empty list for x_os.in" in empty
    assert "with only their minute" in old and old.endswith(": twice, own.")
    upgraded.wait(9 * DAY)
    assert (await try_rules(upgraded, {"twice": TWICE}))["warnings"] == []


def write_clicks(path, rows, **more):
    names = ("time", "province", "city", "user", "ad")
    records = (dict(zip(names, own, strict=True)) | further | more for *own, further in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("seed", range(6))
def test_a_report_gives_the_recounts_verdicts(tmp_path, monkeypatch, seed):
    rng, recount = random.Random(seed), Recount(threshold=12)
    monkeypatch.setattr("adflow.engine.driver._MEMORY_ROWS", rng.choice([20, 50_000]))
    rows = random_clicks(rng, 300, NOON - DAY, NOON + DAY)
    rows = rng.sample(rows, len(rows)) + rows[:40]
    for row in rows:
        recount.click(*row)
    rules = as_toml(random_rules(rng, recount.open_days()) | {"spread": SPREAD | {"over": 18}})
    (tmp_path / "r.toml").write_text(rules, "utf-8")
    command = (
        "report",
        "clicks",
        write_clicks(tmp_path / "c.json", rows),
        "--threshold",
        12,
        "--fields",
        FIELDS,
    )
    for options in ((), ("--rules", tmp_path / "r.toml")):
        recount.apply(rules if options else "")
        report = Console({}).json(*command, *options, "--verdicts", tmp_path / "v.json")
        assert (report["ledger"], report["rules"]) == (recount.ledger(), recount.rule_figures())
        assert {row["user"]: row["day"] for row in report["blacklist"]} == recount.blacklist()
        written = map(json.loads, (tmp_path / "v.json").read_bytes().splitlines())
        assert Counter(map(given_parts, written)) == Counter(map(given_parts, recount.verdicts()))
    assert "spread enforce" in Console({}).text(*command, *options)


def test_a_report_bills_by_the_ads_file_and_by_costs(tmp_path):
    ads = [("1", "Shoes", "Spring", "Acme", "0.25", None), ("2", None, None, "Acme", "0.1", "2020-08-15")]
    (tmp_path / "ads.csv").write_text(bills.as_csv(ads))
    rows = random_clicks(random.Random(1), 200, NOON - DAY, NOON)
    for costs, terms in ((False, ads), (True, ads), (True, []), (False, [])):
        recount, fed = (
            Recount(threshold=6),
            [(*row[:5], {"cost": row[5]["cost"]} if costs else {}) for row in rows],
        )
        for row in fed:
            recount.click(*row)
        command = ["report", "clicks", write_clicks(tmp_path / "c.json", fed), "--threshold", 6]
        command += ["--fields", "cost=cost"] * costs + ["--ads", tmp_path / "ads.csv"] * bool(terms)
        report = Console({}).json(*command)
        assert ("bill" in report) == ("\nBill\n" in Console({}).text(*command)) == bool(costs or terms)
        if costs or terms:
            assert bills.comparable(report["bill"]) == bills.bill(recount.verdicts(), lambda _, t=terms: t)


def given_parts(verdict):
    return frozenset(part for part in verdict.items() if part[1] is not None and part[0] != "marked_by")


def test_a_report_never_counts_a_resend(tmp_path):
    console, resent = Console({}), [click(id="a")] * 120
    mapped = (write_clicks(tmp_path / "mapped.json", resent), "--fields", "id=id")
    fed = write_clicks(tmp_path / "fed.json", resent, adflow_feed=True)
    for arguments in (mapped, (*mapped, "--no-retract"), (fed,)):
        ledger = console.json("report", "clicks", *arguments)["ledger"]
        assert (ledger["valid"], ledger["duplicate"], ledger["in_flight"]) == (1, 119, 0)
    plain = write_clicks(tmp_path / "plain.json", [click()] * 101)
    figures = {"rule": "blacklist", "mode": "enforce", "marked": 101, "invalid": 101}
    assert console.json("report", "clicks", plain)["rules"] == [figures]


def test_a_report_refuses_what_it_cannot_do_and_overwrites_no_input(tmp_path):
    clicks, rules, ads = (
        write_clicks(tmp_path / "c.json", [click()]),
        tmp_path / "r.toml",
        tmp_path / "ads.txt",
    )
    rules.write_text(as_toml({"a": {"kind": "match", "where.ad.in": "ads.txt", "where.ip.missing": False}}))
    ads.write_text("1")
    console, command = Console({}), ("report", "clicks", clicks, "--rules", rules)
    assert "--no-retract" in console.error(*command, "--no-retract")
    for path in (clicks, rules, ads):
        assert "--verdicts would overwrite" in console.error(*command, "--verdicts", path)
    assert "same file" in console.error(*command, "--verdicts", tmp_path / "v", "--rejects", tmp_path / "v")
    assert "cannot write" in console.error(*command, "--verdicts", tmp_path / "none" / "v")
    result = console.run(*command, "--json")
    assert "needs ip, which --fields does not name" in result.stderr
    assert json.loads(result.stdout)["ledger"]["valid"] == 1
