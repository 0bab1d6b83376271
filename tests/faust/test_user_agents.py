"""`adflow.app` as a Faust user meets it. These also show that each hook in faust/patches.py is called."""

import asyncio
import json
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
from aiokafka import AIOKafkaProducer

from tests.support import own_kafka, until, until_equal

ROOT = str(Path(__file__).parents[2])
NOW_MS = int(time.time()) * 1000
DAY = time.strftime("%Y-%m-%d", time.gmtime(NOW_MS // 1000))
BOTS = [str(user) for user in range(40, 48)]
_ids = count()


def start(make_app):
    app = make_app(ban_threshold=2, redis_url=None, mysql_url=None, jobs="clicks")
    app.faust = [app.bin / "faust", "-A", "tests.faust.user_module"]
    app.questions, app.answers = f"{app.id}.questions", f"{app.id}.answers"
    app.user_env = {
        "PYTHONPATH": ROOT,
        "QUESTIONS": app.questions,
        "ANSWERS": app.answers,
    }
    for topic in (app.questions, app.answers):
        app.topics.create(topic)
    app.send("click", [f"{NOW_MS},p,c,{user},7" for user in [*BOTS * 3, "honest"]])
    wait_for_ledger(app.worker(env=app.user_env), valid=1)
    return app


@pytest.fixture(scope="module")
def app(make_module_app):
    return start(make_module_app)


def wait_for_ledger(worker, valid):
    expected = {"valid": valid, "invalid": 3 * len(BOTS), "in_flight": 0}
    until(lambda: expected.items() <= worker.get("/api/ledger")["ledger"].items())


def answers(app):
    return dict(map(json.loads, app.topics.read(app.answers)))


def ask(app, *expressions):
    """The value of the last expression."""
    questions = [[next(_ids), expression] for expression in expressions]
    app.topics.send(app.questions, map(json.dumps, questions))
    until(lambda: questions[-1][0] in answers(app), 60)
    return answers(app)[questions[-1][0]]


def check_tables(app):
    read = f"""[
        [user in tables['users'] for user in {[*BOTS, "4", "honest"]}],
        [tables['users'][user]['banned_from'] for user in {BOTS}],
        tables['users'].get('nobody', 'absent'),
        list(tables['users'].keys()),
        len(tables['users']),
        dict((user, row['banned_from']) for user, row in tables['users'].items()),
        tables['counts']['{DAY}', '7', 'p', 'c'],
        list(tables['counts']),
        list(tables['counts'].values()),
        ('{DAY}', '7') in tables['counts'],
        sum(gross for gross, _ in tables['ledger']['screen'].values()),
    ]"""
    assert ask(app, read) == [
        [True] * len(BOTS) + [False, False],
        [DAY] * len(BOTS),
        "absent",
        BOTS,
        len(BOTS),
        dict.fromkeys(BOTS, DAY),
        [25, 24],
        [[DAY, "7", "p", "c"]],
        [[25, 24]],
        False,
        25,
    ]


def test_an_agent_reads_the_tables_as_mappings_and_a_timer_runs(app):
    check_tables(app)
    until((app.folder / "ticked").exists)


def test_an_agent_goes_on_after_it_fails_and_cannot_write_a_table(app):
    assert ask(app, "1 / 0", "tables['users'].__setitem__('42', None)", "'42' in tables['users']") is True
    assert "ZeroDivisionError" in app.workers[0].log
    assert "Starting..." not in app.workers[0].log


def test_an_agent_gets_no_aborted_record(app):
    async def abort():
        async with AIOKafkaProducer(
            bootstrap_servers=app.topics.address, transactional_id=app.id
        ) as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(app.questions, b'["aborted", "1"]')
            await producer.abort_transaction()

    asyncio.run(abort())
    assert ask(app, "2") == 2
    assert "aborted" not in answers(app)


def test_the_tables_are_whole_with_two_workers(app):
    first, second = app.workers[0], app.worker(env=app.user_env)
    until_equal(lambda: [len(w["shards"]) for w in first.get("/api/status")["status"]["workers"]], [2, 2])
    check_tables(app)
    assert second.stop() == 0


def test_a_stuck_agent_holds_up_nothing_and_gets_its_record_again(make_app):
    app = start(make_app)
    worker, blocked = app.workers[0], app.folder / "blocked"
    app.topics.send(app.questions, [json.dumps(["stuck", "block()"])])
    until(blocked.exists, 60)
    app.send("click", [f"{NOW_MS},p,c,another,7"])
    wait_for_ledger(worker, valid=2)
    assert worker.stop() == 0
    blocked.unlink()
    answered = len(app.topics.read(app.answers))
    worker.start()
    until(blocked.exists, 60)
    assert len(app.topics.read(app.answers)) - answered <= 1, "committed records came again"


@pytest.mark.slow
def test_an_agent_starts_once_kafka_is_up(make_app, tmp_path):
    kafka = own_kafka(tmp_path)
    app = make_app(kafka=kafka.address, redis_url=None, mysql_url=None, tidy=False)
    app.faust = [app.bin / "faust", "-A", "tests.faust.user_module"]
    app.questions, app.answers = "questions", "answers"
    worker = app.worker(wait=False, env={"PYTHONPATH": ROOT, "QUESTIONS": "questions", "ANSWERS": "answers"})
    until(lambda: "Your own agents wait" in worker.log)
    with kafka:
        for topic in (app.questions, app.answers):
            app.topics.create(topic)
        assert ask(app, "len(tables['users'])") == 0


def test_faust_lists_the_users_agent_beside_adflows(app):
    listing = subprocess.run(
        [*app.faust, "--json", "agents"], env=app.env() | app.user_env, capture_output=True, check=True
    )
    topics = {agent["name"].rpartition(".")[2]: agent["topic"] for agent in json.loads(listing.stdout)}
    assert topics["answer"] == app.questions
    assert topics["@route"] == app.topic("click")


def test_a_users_own_table_is_refused_with_the_way_that_works():
    code = "from adflow import app; app.Table('mine', default=int)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "'mine'" in done.stderr
    assert "a faust.App of your own" in done.stderr
