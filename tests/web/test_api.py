"""One worker with no token, asked over HTTP."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import jsonschema
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from adflow.web.metrics import definitions
from tests.jobs.enrichment.workload import write_file
from tests.jobs.sessions import generate
from tests.support import until, until_equal
from tests.web.traffic import DAYS, LAST_MS, ODD_IDS, THRESHOLD, ZONE, at, counts_of, top_of, user_path

FORMATS = jsonschema.FormatChecker()
API_PAGE = Path(__file__).parents[2] / "docs" / "reference" / "api.md"


@pytest.fixture(scope="module")
def traffic(make_traffic, redis_url, tmp_path_factory):
    resources = tmp_path_factory.mktemp("resources")
    write_file(resources, "cells.csv", [f"1,100,{LAST_MS}"])
    traffic = make_traffic(redis_url=redis_url, log_format="json", resource_dir=resources)
    traffic.send_two_days()
    return traffic


@pytest.fixture(scope="module")
def worker(traffic):
    worker = traffic.app.worker()
    traffic.settle(worker)
    return worker


def test_the_views_equal_a_recount(worker, traffic):
    recount = traffic.recount
    assert top_of(worker.get("/api/top-ads")) == recount.top()
    assert top_of(worker.get("/api/top-ads", by="province")) == recount.top("province")
    assert counts_of(worker.get("/api/counts")["counts"]) == recount.counts()
    two_ads = {key: value for key, value in recount.counts().items() if key[3] in "12"}
    assert counts_of(worker.get("/api/counts?ad=1&ad=2&province=")["counts"]) == two_ads
    assert [row["job"] for row in worker.get("/api/rejects?job=clicks&job=sessions")["intake"]] == [
        "clicks",
        "sessions",
    ]
    assert worker.get("/api/trend", end="2020-08-15T09:30")["trend"]["ads"] == recount.trend(LAST_MS)
    assert {row["user"]: row["day"] for row in worker.get("/api/blacklist")["blacklist"]} == {"bot": DAYS[1]}
    assert worker.get("/api/blacklist/bot")["totals"] == {"gross": 72, "valid": 0, "invalid": 72}


@pytest.mark.parametrize("path", ["/api/top-ads", "/api/counts", "/api/trend", "/api/days"])
def test_an_answer_says_its_zone_its_freshness_and_whether_the_day_is_final(worker, path):
    asked = datetime.now().astimezone().replace(microsecond=0)

    def fresh():
        answer = worker.get(path, day=DAYS[1])
        return answer["as_of"] and datetime.fromisoformat(answer["as_of"]) >= asked and answer

    answer = until(fresh)
    assert (answer["timezone"], answer["as_of"][-6:]) == (ZONE, "+08:00")
    assert [(row["day"], row["final"]) for row in answer["days"]] == [(DAYS[1], False)]


def test_pages_hold_every_row_once(worker, traffic):
    pages = [worker.get("/api/counts", limit=7)]
    while pages[-1]["next"]:
        pages.append(worker.get("/api/counts", limit=7, cursor=pages[-1]["next"]))
    rows = [row for page in pages for row in page["counts"]]
    assert {len(page["counts"]) for page in pages[:-1]} == {7}
    assert (counts_of(rows), len(rows)) == (traffic.recount.counts(), len(traffic.recount.counts()))


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/api/top-ads?day=yesterday", None, "day"),
        ("/api/trend?day=2020-08-14&day=2020-08-15", None, "day"),
        ("/api/blacklist/7/ban?reason=a", {"reason": "b"}, "reason"),
        ("/api/top-ads?aera=华北", None, "aera"),
        ("/api/top-ads?area=a%00b", None, "area"),
        ("/api/counts?from=2020-08-15&to=2020-08-14", None, "from"),
        ("/api/counts?by=street", None, "by"),
        ("/api/counts?limit=0", None, "limit"),
        ("/api/counts?cursor=zzz", None, "cursor"),
        ("/api/trend?end=noon", None, "end"),
        ("/api/keywords?day=2020-02-30", None, "day"),
        ("/api/what-if", None, "threshold"),
        ("/api/what-if?threshold=-1", None, "threshold"),
        ("/api/rejects?job=ads", None, "job"),
        (f"/api/blacklist/{'x' * 256}", None, "user"),
        ("/api/blacklist/7/ban", {}, "reason"),
        ("/api/blacklist/7/ban", {"reason": " "}, "reason"),
        ("/api/blacklist/7/ban", {"reason": ["a"]}, "reason"),
        ("/api/blacklist/7/ban", {"raeson": "a"}, "raeson"),
        ("/api/blacklist/7/pardon", {"reason": "a"}, "action"),
        ("/api/blacklist/7/ban", {"reason": "a", "day": "2999-01-01"}, "day"),
        ("/api/blacklist/7/ban", b"reason=a", "body"),
        ("/api/blacklist/7/ban", b"[1]", "body"),
        ("/api/blacklist/7/ban", b"[" * 100_000, "body"),
        ("/api/blacklist/7/ban", '{"reason": "机器人"}'.encode("gbk"), "body"),
        ("/api/blacklist/7/ban", b'{"reason": "\\ud800"}', "body"),
        ("/api/blacklist", {"users": [1.5], "reason": "a"}, "users"),
        ("/api/blacklist", {"users": list(range(10_001)), "reason": "a"}, "users"),
    ],
    ids=lambda value: f"{value!r:.40}",
)
def test_a_bad_parameter_is_a_400_that_names_it(worker, path, body, name):
    response = worker.request("GET" if body is None else "POST", path, body)
    assert (response.status, response.json()["error"].partition(":")[0]) == (400, name)


def test_no_parameter_of_any_route_gives_a_500(worker):
    odd = [
        "%FF",
        "%00",
        "-1",
        "9" * 30,
        "0001-01-01",
        "9999-12-31",
        "%09",
        "YWZ0ZXI6",
        "YWZ0ZXI6CQkJCQk",
        "²",
    ]
    asked = 0
    for path, methods in worker.get("/api/openapi.json")["paths"].items():
        names = [each["name"] for each in methods.get("get", {}).get("parameters", [])]
        for name, value in ((name, value) for name in names for value in odd):
            filled = re.sub(r"{\w+}", "counts", path.replace(f"{{{name}}}", value))
            url = filled if f"{{{name}}}" in path else f"{filled}?{name}={value}"
            assert worker.request("GET", url).status in (200, 400, 404), url
            asked += 1
    assert asked > 300


def test_what_is_not_there_is_said_in_json(worker):
    for method, path, status in [
        ("GET", "/api/nothing", 404),
        ("GET", "/api/tables/nothing", 404),
        ("GET", "/table/", 404),
        ("GET", "/static/%2E%2E/guard.py", 404),
        ("GET", "/api/blacklist/7/ban", 405),
    ]:
        response = worker.request(method, path)
        assert response.status == status, path
        assert response.json()["error"]


def test_a_body_past_the_limit_is_refused_unread(worker):
    response = worker.request("POST", "/api/blacklist/7/ban", b"", {"Content-Length": str(2 << 20)})
    assert (response.status, response.json()) == (413, {"error": "body: over the limit of 1 MiB"})


def test_odd_ids_stay_text_and_apart(worker, traffic):
    def each_user(action, **body):
        with ThreadPoolExecutor(len(ODD_IDS)) as pool:
            done = pool.map(lambda user: traffic.command(worker, user, action, reason=user, **body), ODD_IDS)
            assert [command["user"] for command in done] == ODD_IDS
        traffic.settle(worker)

    each_user("ban", day=DAYS[0])
    assert {row["user"] for row in worker.get("/api/blacklist")["blacklist"]} == {"bot", *ODD_IDS}
    for user in ODD_IDS:
        why = worker.get(user_path(user))
        assert (why["user"], why["totals"]["invalid"], why["history"][0]["reason"]) == (user, 1, user)
    each_user("unban")


def test_a_command_that_is_sent_twice_is_obeyed_once(worker):
    for _ in range(2):
        worker.post("/api/blacklist", {"users": [5, "6"], "action": "allow", "reason": "staff", "id": "once"})
    assert [len(worker.get(user_path(user))["history"]) for user in "56"] == [1, 1]


def test_what_if_changes_nothing(worker, traffic):
    users = worker.get("/api/what-if", threshold=THRESHOLD - 3)["what_if"]["users"]
    assert [(row["user"], row["change"]) for row in users] == [("eager", "banned")]
    assert worker.get("/api/ledger")["ledger"] == traffic.ledger()


def test_the_manual_lists_the_routes_of_the_openapi_document(worker):
    document = worker.get("/api/openapi.json")
    served = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    listed = set(re.findall(r"^\| `((?:GET|POST) /api/[^`]+)`", API_PAGE.read_text("utf-8"), re.MULTILINE))
    assert listed == served | {"GET /api/openapi.json"}
    for path, methods in document["paths"].items():
        for operation in methods.values():
            in_path = [each for each in operation["parameters"] if each["in"] == "path" and each["required"]]
            assert [each["name"] for each in in_path] == re.findall(r"{(\w+)}", path)
    counts = document["paths"]["/api/counts"]["get"]["parameters"]
    assert {each["name"] for each in counts} >= {"day", "from", "to", "by", "cursor"}


def closed(schema):
    """The schema, changed to refuse every key that it does not describe."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | strict


def test_every_route_answers_as_the_openapi_document_says(worker, traffic):
    document = closed(worker.get("/api/openapi.json"))
    traffic.app.send("search", [f"{DAYS[1]}\t火锅\t1\t北京"])
    traffic.app.send_lines("action", [each.line() for each in generate.actions(1, 20)])
    until(lambda: worker.get("/api/keywords")["days"] and worker.post("/api/sessions")["categories"])
    until(lambda: worker.get("/api/enrichment")["enrichment"]["files"])
    task_id = worker.post("/api/sessions", {"cities": "北京", "startAge": 1})["task_id"]
    old = "2001-01-01"
    traffic.send([(at(f"{old} 12:00"), "北京", "北京", "early", "1")])
    traffic.settle(worker)
    traffic.app.run("days", "close", "--through", old, "--yes")
    parts = {"user": "bot", "name": "users", "task_id": task_id}
    queries = {
        "/api/top-ads": ["", "?by=province"],
        "/api/counts": ["?limit=2", "?by=hour&sort=-valid", "?by=ad&from=2020-08-01"],
        "/api/trend": [f"?day={DAYS[1]}"],
        "/api/blacklist": ["", "?order=newest"],
        "/api/what-if": ["?threshold=17", "?threshold=99"],
        "/api/tables/{name}/row": ["?key=bot"],
        "/api/rules/timeline": [f"?day={DAYS[1]}"],
        "/api/rules/top": [f"?day={DAYS[1]}&rule=blacklist"],
        "/api/bill": [f"?month={DAYS[1][:7]}"],
        "/api/ads": ["?ad=1&ad=2"],
        "/api/days/close": [f"?through={DAYS[1]}"],
        "/api/days/clear": [f"?day={DAYS[1]}"],
        "/api/names": ["?kind=ad&text=1"],
        "/api/users": ["?contains=o", "?allowed=true"],
    }
    bodies = {
        "/api/blacklist": {"users": ["described"], "action": "allow", "reason": "a"},
        "/api/blacklist/{user}/{action}": {"reason": "a"},
        "/api/days/close": {"through": old},
        "/api/rules": {"text": "", "reason": "a"},
        "/api/what-if": {"text": ""},
        "/api/ads": {"text": "ad,cpc\n1,1\n", "reason": "a"},
        "/api/days/clear": {"day": "2020-01-01", "reason": "a"},
        "/api/adjustments/credit": {"from": old, "to": old, "ad": ["1"], "reason": "a"},
        "/api/adjustments/reprice": {"from": old, "to": old, "dry_run": True},
        "/api/adjustments/{number}/undo": {"reason": "a"},
        "/api/change-tokens": {"tokens": []},
    }
    # This app has no token, so it can make no named one.
    del document["paths"]["/api/tokens"]["post"], document["paths"]["/api/tokens/{name}/revoke"]
    # Nor does it read conversions.
    del document["paths"]["/api/conversions"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert all(each["description"] for each in operation["parameters"]), path
            if method == "get":
                answers = [worker.get(path.format(**parts) + query) for query in queries.get(path, [""])]
            else:
                answers = [
                    worker.post(path.format(user="described", action="unban", number=1), bodies.get(path, {}))
                ]
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            for answer in answers:
                jsonschema.validate(
                    answer, schema | {"components": document["components"]}, format_checker=FORMATS
                )


def test_the_openapi_document_gives_bounds_and_choices(worker):
    parameters = worker.get("/api/openapi.json")["paths"]["/api/counts"]["get"]["parameters"]
    schemas = {each["name"]: each["schema"] for each in parameters}
    assert (schemas["limit"]["minimum"], schemas["limit"]["maximum"]) == (1, 10_000)
    assert "counts" in schemas["csv"]["enum"]
    assert (schemas["day"]["items"]["format"], schemas["ad"]["items"]["maxLength"]) == ("date", 255)


def test_with_no_token_it_makes_no_named_one_and_still_closes_the_workers_routes(worker):
    refused = worker.request("POST", "/api/tokens", {"name": "ana", "role": "read"})
    assert (refused.status, "set ADFLOW_API_TOKEN" in refused.json()["error"]) == (400, True)
    assert worker.get("/api/caller")["caller"] == {"name": None, "role": "operate"}
    assert worker.request("POST", "/internal/status", {}).status == 403


def test_it_listens_on_loopback_only(worker):
    sockets = psutil.Process(worker.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example"},
        {"Host": "localhost.other.example:6066"},
    ],
    ids=str,
)
def test_another_sites_page_can_neither_read_nor_ban(worker, headers):
    assert worker.request("POST", "/api/blacklist/7/ban", {"reason": "a"}, headers).status == 403
    for path in ("/api/ledger", "/metrics"):
        assert worker.request("GET", path, None, headers).status == 403
    assert worker.get("/api/blacklist/7")["history"] == []


def test_the_metrics_equal_a_recount(worker, traffic):
    def scrape():
        families = text_string_to_metric_families(worker.request("GET", "/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    # This app has no ADFLOW_ADS.
    expected = set(definitions()) - {"adflow_ads_file_wrong"}
    until_equal(lambda: {each.name for each in scrape() if each.name.startswith("adflow_")}, expected)
    samples, ledger = scrape(), traffic.ledger()

    def total(name, **labels):
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )

    assert total("adflow_records_read_total", input="clicks") == ledger["read"]
    assert total("adflow_records_rejected_total") == ledger["rejected"]
    assert total("adflow_invalid_clicks") == ledger["invalid"]
    assert total("adflow_invalid_clicks_by_reason", reason="blacklist") == ledger["invalid"]
    assert total("adflow_banned_users") == len(traffic.recount.blacklist())
    for row in worker.get("/api/rejects")["reasons"]:
        assert total("adflow_rejects", reason=row["reason"]) == row["count"]
    assert total("adflow_partitions") == total("adflow_app_partitions") == 4
    assert (
        min(map(total, ["adflow_state_bytes", "adflow_batch_seconds_total", "process_cpu_seconds_total"])) > 0
    )


def test_requests_and_mistakes_are_not_logged(worker):
    before = worker.log
    for path in ("/api/ledger", "/api/counts?day=x", "/nothing", "/metrics", "/"):
        worker.request("GET", path)
    assert worker.log == before
    assert '"level":"info"' in before
    assert "adflow.web" not in before
