"""Two workers with ADFLOW_API_TOKEN, and a named token of each role."""

import csv
import json
import re
import signal

import pytest
from aiohttp import web

from adflow.engine.topology import build_topology
from adflow.runtime.worker import Worker
from adflow.settings import Settings
from adflow.web.server import install
from tests.support import free_port, until, until_equal

SHARED = "the-workers-own-token"
ROLES = ("metrics", "read", "operate")

# Any other GET under /api needs `read`, any other POST there needs `operate`, and the rest is for workers.
EXCEPTIONS = {
    "GET /": "anyone",
    "GET /healthz": "anyone",
    "GET /readyz": "anyone",
    "GET /static": "anyone",
    "GET /metrics": "metrics",
    "GET /api/caller": "metrics",
    "GET /api/tokens": "operate",
    "POST /api/what-if": "read",
    "POST /api/change-tokens": "read",
    "POST /api/sessions": "read",
    "POST /api/sessions/start": "read",
}


def every_route():
    """The method, path and least role of all that a worker's router holds."""
    web_app, settings = web.Application(), Settings(_env_file=None)
    install(web_app, Worker(build_topology(settings)), "127.0.0.1")
    for route in web_app.router.routes():
        path, method = route.resource.canonical, route.method.replace("HEAD", "GET")
        usual = ("read" if method == "GET" else "operate") if path.startswith("/api/") else "workers"
        example = re.sub(r"{\w+}", "x", path).replace("/static", "/static/main.js")
        yield route.method, example, EXCEPTIONS.get(f"{method} {path}", usual)


def ask(worker, token, method="GET", path="/api/ledger"):
    return worker.request(method, path, None, {"Authorization": f"Bearer {token}"})


@pytest.fixture
def app(make_app):
    return make_app(redis_url=None, mysql_url=None, jobs="clicks,sessions", partitions=2, api_token=SHARED)


@pytest.fixture
def workers(app):
    """The owner of partition 0, which holds the tokens, comes first."""
    workers = [app.worker(wait=False) for _ in range(2)]

    def shards(worker):
        status = worker.wait_ready().get("/api/status")["status"]
        assert (status["ready"], len(status["workers"])) == (True, 2)
        return status["workers"][0]["shards"]

    return until(lambda: sorted(workers, key=shards))


@pytest.fixture
def tokens(workers):
    made = (workers[1].post("/api/tokens", {"name": f"{role}-er", "role": role}) for role in ROLES)
    return {answer["token"]["role"]: answer["token"]["secret"] for answer in made}


def test_every_route_against_every_role(workers, tokens):
    callers = {"none": "", "wrong": tokens["operate"][:-1], **tokens, "shared": SHARED}
    allowed = {
        "anyone": set(callers),
        "metrics": {"metrics", "read", "operate", "shared"},
        "read": {"read", "operate", "shared"},
        "operate": {"operate", "shared"},
        "workers": set(),
    }
    routes = list(every_route())
    assert {role for _, _, role in routes} == allowed.keys()
    for method, path, role in routes:
        for caller, token in callers.items():
            # A parameter that is given twice is refused before the route does any work.
            status = ask(workers[1], token, method, f"{path}?x=1&x=2").status
            refusal = 401 if caller in ("none", "wrong") else 403
            assert status in ((200, 400) if caller in allowed[role] else (refusal,)), (method, path, caller)


def test_a_token_is_made_listed_and_revoked_on_every_worker(app, workers, tokens):
    operator = {"api_token": tokens["operate"]}
    secret = app.run(
        "token", "create", "安娜", "--role", "read", "--reason", "audits", **operator
    ).stdout.strip()
    for worker in workers:
        assert ask(worker, secret, path="/api/caller").json()["caller"] == {"name": "安娜", "role": "read"}
    listed = json.loads(app.run("token", "list", "--json").stdout)["tokens"]
    assert [(each["name"], each["made_by"], each["reason"]) for each in listed[-2:]] == [
        ("read-er", "ADFLOW_API_TOKEN", None),
        ("安娜", "operate-er", "audits"),
    ]
    refused = app.run("blacklist", "ban", "7", "--reason", "x", check=False, api_token=secret)
    assert "needs the role operate" in refused.stderr
    for name in ("安娜", "adflow_api_token", "two words", ""):
        assert workers[0].request("POST", "/api/tokens", {"name": name, "role": "operate"}).status == 400

    app.run("token", "revoke", "安娜", **operator)
    until_equal(lambda: [ask(worker, secret).status for worker in workers], [401, 401])
    assert workers[0].request("POST", "/api/tokens/安娜/revoke").status == 404
    again = workers[0].post("/api/tokens", {"name": "安娜", "role": "read"})["token"]["secret"]
    assert [ask(workers[1], token).status for token in (secret, again)] == [401, 200]

    seen = str([workers[0].get("/api/tables/tokens"), *(worker.log for worker in workers)])
    assert "安娜" in seen
    assert not [token for token in (secret, again, *tokens.values()) if token in seen]


def test_the_audit_names_who_changed_what(app, workers, tokens):
    app.send("click", ["2020-08-15 09:00,河北,唐山,=bot,2"] * 3)
    for user in ("=bot", "left", "stays"):
        app.topics.send(app.topic("user"), [f"{user},a,b,30,p,c,male"], key=user.encode())
    app.topics.send(app.topic("user"), [None], key=b"left")
    until_equal(lambda: workers[0].get("/api/ledger")["ledger"]["valid"], 3)

    def profiles():
        return [row["key"]["user"] for row in workers[0].get("/api/tables/profiles")["rows"]]

    until_equal(profiles, ["=bot", "stays"])
    operator = {"api_token": tokens["operate"]}
    app.run("blacklist", "ban", "=bot", "--day", "2020-08-15", "--reason", "a script", **operator)
    said = app.run("forget", "=bot", "--reason", "ticket 7", **operator).stdout
    assert "Deleted of =bot: evidence 0, profile 1, sessions 0." in said
    assert re.search(r"The clicks of open days.*: until 2020-08-15 closes, at \d{4}-", said)
    assert profiles() == ["stays"]
    app.run("days", "close", "--through", "2020-08-15", "--reason", "billed", "--yes")

    listed = app.run("audit", "--csv", "--limit", "3", api_token=tokens["read"])
    assert [row[1:8] for row in csv.reader(listed.stdout.splitlines()[1:])] == [
        ["ADFLOW_API_TOKEN", "close_days", "2020-08-15", "", "", "true", "billed"],
        ["operate-er", "forget", "'=bot", "", "", "true", "ticket 7"],
        ["operate-er", "ban", "'=bot", "3", "0", "true", "a script"],
    ]
    assert "there are more" in listed.stderr
    made = workers[1].get("/api/audit", action="create_token", target="read-er")["audit"]
    assert [(entry["actor"], entry["detail"]) for entry in made] == [("ADFLOW_API_TOKEN", "Role: read.")]


def test_a_worker_that_cannot_read_the_tokens_lets_only_monitoring_in(workers, tokens):
    owner, other = workers
    revoked = owner.post("/api/tokens", {"name": "gone", "role": "read"})["token"]["secret"]
    owner.post("/api/tokens/gone/revoke")
    until_equal(lambda: [ask(worker, revoked).status for worker in workers], [401, 401])
    owner.signal(signal.SIGKILL)

    # This route needs no partition, so only the check of the token can fail it.
    until_equal(lambda: ask(other, tokens["read"], path="/api/tables").status, 503)
    assert ask(other, tokens["metrics"], path="/metrics").status == 200
    assert ask(other, tokens["read"], path="/api/status").status == 200
    assert ask(other, SHARED, path="/api/tables").status == 200
    assert ask(other, revoked, path="/metrics").status in (401, 503)

    # The other worker restores the tokens from Kafka.
    until_equal(lambda: [ask(other, token).status for token in (tokens["read"], revoked)], [200, 401])

    # A worker that starts again with no Kafka has only what it saved.
    owner.wait()
    owner.env["ADFLOW_KAFKA"] = f"127.0.0.1:{free_port()}"
    owner.start(wait=False)
    until(lambda: "Restarting" in owner.log.rpartition("ƒaµS†")[2])
    assert ask(owner, tokens["metrics"], path="/metrics").status == 200
    assert ask(owner, tokens["operate"], path="/api/tables").status == 503
    assert ask(owner, revoked, path="/metrics").status == 503
