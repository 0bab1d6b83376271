"""Three workers with a token."""

import pytest

from adflow.web.api import ROUTES
from tests.support import until
from tests.web.traffic import DAYS, LAST_MS, PLACES, counts_of, top_of

TOKEN = "a-token-for-the-test"


def start(make_traffic):
    traffic = make_traffic(api_token=TOKEN, jobs="clicks")
    traffic.send_two_days()
    workers = [traffic.app.worker(wait=False) for _ in range(3)]

    def shares_the_work(worker):
        status = worker.wait_ready().get("/api/status")["status"]
        assert (status["problems"], len(status["workers"])) == ([], 3), status
        return status["workers"][0]["shards"]

    until(lambda: all(map(shares_the_work, workers)))
    traffic.settle(workers[0])
    return traffic


@pytest.fixture(scope="module")
def traffic(make_traffic):
    return start(make_traffic)


@pytest.fixture
def workers(traffic):
    return traffic.app.workers


def test_each_worker_gives_the_whole_answer(workers, traffic):
    for worker in workers:
        assert worker.get("/api/ledger")["ledger"] == traffic.ledger()
        assert top_of(worker.get("/api/top-ads")) == traffic.recount.top()
        assert counts_of(worker.get("/api/counts")["counts"]) == traffic.recount.counts()
        assert worker.get("/api/trend", end=LAST_MS)["trend"]["ads"] == traffic.recount.trend(LAST_MS)
        assert worker.get("/api/blacklist/bot")["totals"]["invalid"] == 72
        assert worker.get("/api/what-if", threshold=70)["what_if"]["changes"]["freed"] == 1
        assert worker.request("GET", "/api/tables/counts?prefix=a%00").status == 400


@pytest.mark.parametrize("header", ["", "Bearer ", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x"])
def test_all_but_the_probes_and_the_page_need_the_token(workers, header):
    guarded = [(route.method, route.path.replace("{", "").replace("}", "")) for route in ROUTES]
    guarded += [("GET", "/metrics"), ("GET", "/api/openapi.json")]
    guarded += [("POST", "/internal/probe"), ("POST", "/internal/status")]
    for method, path in guarded:
        response = workers[0].request(method, path, None, {"Authorization": header})
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer"), path
    for path in ("/healthz", "/readyz", "/", "/static/main.js"):
        assert workers[0].request("GET", path, None, {"Authorization": header}).status == 200


def test_with_the_token_any_host_name_will_do(workers):
    assert workers[0].request("GET", "/api/ledger", None, {"Host": "adflow.example"}).status == 200


def test_a_ban_on_one_worker_holds_on_all(workers, traffic):
    valid = traffic.ledger()["valid"]
    traffic.command(workers[1], "newcomer", "ban", day=DAYS[1])
    traffic.send([(LAST_MS, *place, "newcomer", str(ad)) for place in PLACES for ad in range(12)])
    assert traffic.ledger()["valid"] == valid
    for worker in workers:
        traffic.settle(worker)
        assert counts_of(worker.get("/api/counts")["counts"]) == traffic.recount.counts()
        assert worker.get("/api/blacklist/newcomer")["totals"] == {"gross": 48, "valid": 0, "invalid": 48}


def test_with_the_owner_down_the_answer_is_a_503_until_it_is_whole_again(make_traffic):
    traffic = start(make_traffic)
    workers, key = traffic.app.workers, (DAYS[1], "华北")
    [row] = workers[0].get(f"/api/tables/top_ads/row?key={DAYS[1]}&key=area&key=华北")["rows"]
    [owner] = [w for w in workers if row["shard"] in w.get("/api/status")["status"]["workers"][0]["shards"]]
    others = [worker for worker in workers if worker is not owner]
    seen = []

    def ask(worker):
        top = worker.request("GET", f"/api/top-ads?day={DAYS[1]}&area=华北")
        counts = worker.request("GET", "/api/counts")
        seen.extend([(top, top_of), (counts, lambda answer: counts_of(answer["counts"]))])
        return top.status, counts.status

    owner.kill()
    assert [ask(worker) for worker in others] == [(503, 503)] * 2
    assert owner.url in seen[0][0].json()["error"]
    assert not others[0].get("/api/status")["status"]["ready"]
    until(lambda: [ask(worker) for worker in others] == [(200, 200)] * 2)
    whole = [{key: traffic.recount.top()[key]}, traffic.recount.counts()]
    for response, read in seen:
        assert response.status == 503 or read(response.json()) in whole
    assert not [worker for worker in workers if TOKEN in worker.log]
