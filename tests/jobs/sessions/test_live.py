"""The session job on two real workers, beside the click job, a paused job and one that is off."""

import json
import subprocess
import sys
import time
from random import Random
from uuid import uuid4

import pytest

from adflow.jobs.sessions.routes import MAX_TASKS
from tests.jobs.sessions import generate, held
from tests.jobs.sessions.recount import counted, recount
from tests.support import until, until_equal

ZONE = "Asia/Shanghai"
ACTIONS = list(generate.actions(3, 600))
PROFILES = generate.profiles(3)
TASK = {"startDate": "2020-08-15", "endAge": 27, "keywords": ["火锅", "👍", "a|b=c,d"], "sampleSize": 40}


def expected(task):
    return recount(ACTIONS, PROFILES, task, ZONE)


def status(worker):
    return worker.get("/api/status")["status"]


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app(jobs="clicks,searches,sessions", timezone=ZONE, redis_url=None)
    app.faust = [sys.executable, held.__file__, "-A", "adflow"]
    # Kafka will not create a topic whose name differs from another's only by "." and "_".
    app.topics.create(app.topic("search").replace(".", "_"))
    app.send("measurement", ["7,-85"])
    app.send_lines("action", [each.line() for each in Random(0).sample(ACTIONS, len(ACTIONS))], partitions=5)
    app.send_lines("user", [each.line() for each in PROFILES], partitions=2)
    first, _ = app.worker(wait=False), app.worker()
    until(lambda: len(status(first.wait_ready())["workers"]) == 2)
    for task in ({}, {"startAge": 0}):
        until_equal(lambda task=task: counted(first.post("/api/sessions", task)), expected(task))
    return app


def test_either_worker_gives_the_recount_and_the_other_has_the_answer(app):
    for seed in range(4):
        runner, other = app.workers[seed % 2], app.workers[1 - seed % 2]
        answer = runner.post("/api/sessions", generate.task(seed))
        assert counted(answer) == expected(generate.task(seed))
        assert counted(other.get(f"/api/sessions/{answer['task_id']}")) == counted(answer)


def test_the_command_gives_the_recount_and_mysql_holds_it_under_the_id(app):
    answer = json.loads(app.run("sessions", "--task", "-", "--json", stdin=json.dumps(TASK)).stdout)
    wanted = expected(TASK)
    assert counted(answer) == wanted

    def rows(table, columns):
        return sorted(app.sql(f"SELECT {columns} FROM {table} WHERE task_id = %s", [answer["task_id"]]))

    counts = {
        f"{kind}_{name}_ratio": count
        for kind in ("visit_length", "step_length")
        for name, count in wanted[kind].items()
    }
    until_equal(
        lambda: rows("session_aggr_stat", ", ".join(["session_count", *counts])),
        [pytest.approx((wanted["sessions"], *(count / wanted["sessions"] for count in counts.values())))],
    )
    until_equal(
        lambda: rows("session_random_extract", "session_id, search_keywords"),
        sorted((each["session"], ",".join(each["search_keywords"])) for each in wanted["sample"]),
    )
    categories = wanted["categories"]
    until_equal(
        lambda: rows("top10_category", "category_id, click_count, order_count, pay_count"),
        sorted((each["category"], each["clicks"], each["orders"], each["payments"]) for each in categories),
    )
    until_equal(
        lambda: rows("top10_session", "category_id, session_id, click_count"),
        sorted((c["category"], top["session"], top["clicks"]) for c in categories for top in c["sessions"]),
    )


def test_long_tasks_show_progress_are_limited_and_do_not_stall_the_clicks(app):
    worker, other = app.workers
    task = {"seed": "held"}
    ids = [worker.post("/api/sessions/start", task)["task_id"] for _ in range(MAX_TASKS)]
    command = [app.bin / "adflow", "sessions", "--id", ids[0], "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=app.env(url=other.url), **pipes) as watcher:
        try:
            until(lambda: 0 < other.get(f"/api/sessions/{ids[0]}")["progress"] < 1)
            refused = worker.request("POST", "/api/sessions", {})
            assert (refused.status, "limit" in refused.json()["error"]) == (429, True)
            app.send("click", [f"{int(time.time())},河北,石家庄,{user},7" for user in range(20)])
            until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 20)
            assert watcher.stderr.readline().startswith(f"Task {ids[0]}: ")
            assert [other.get(f"/api/sessions/{id_}")["state"] for id_ in ids] == ["running"] * MAX_TASKS
        finally:
            (app.folder / "go").touch()
        assert counted(json.loads(watcher.communicate()[0])) == expected(task)
    until_equal(lambda: other.get(f"/api/sessions/{ids[1]}")["state"], "done")


@pytest.mark.parametrize("path", ["/api/sessions", "/api/sessions/start"])
@pytest.mark.parametrize(
    ("task", "key"), [({"startAge": "young"}, "startAge"), ({"endDate": 3}, "endDate"), ({"town": 1}, "town")]
)
def test_a_bad_task_is_a_400_that_names_the_key(app, path, task, key):
    response = app.workers[0].request("POST", path, task)
    assert (response.status, key in response.json()["error"]) == (400, True)


def test_an_unknown_task_is_a_404(app):
    assert app.workers[0].request("GET", f"/api/sessions/{uuid4()}").status == 404


def test_a_job_whose_topic_cannot_be_created_is_the_only_one_paused(app):
    for worker in status(app.workers[0])["workers"]:
        assert list(worker["paused"]) == ["searches"]
        assert f"the topic {app.topic('search')} is missing" in worker["paused"]["searches"]


def test_a_job_that_is_off_reads_nothing_and_creates_no_topic(app):
    assert app.workers[0].get("/api/enrichment")["enrichment"]["events"]["read"] == 0
    assert app.topic("enriched") not in app.topics.names()
