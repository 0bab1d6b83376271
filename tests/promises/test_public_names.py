"""Every name that a release made public is still there. Names may be added, and never taken away.

`public_names.txt` has a line for each: its kind, a colon, and the name. The test writes today's names to a
file of the same form in its temporary folder (see pytest's --basetemp). Each release adds its own from there,
but for new tables and agents, which the manual does not promise.
"""

import json
import pkgutil
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests.chaos.traffic import midday_zone
from tests.jobs.enrichment.workload import write_file
from tests.jobs.sessions import generate
from tests.support import until, until_equal

ROOT = Path(__file__).parents[2]
PROMISED = Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()

GETS = """
ledger  days  top-ads  top-ads?by=province  counts  counts?by=ad  trend  blacklist  blacklist/bot
blacklist/banned  near-limit  what-if?threshold=2  keywords  enrichment  rejects  status  tables  tables/users
tables/users/row?key=bot  tables/users/stats  clicks  bill?from={day}&to={day}  ads?ad=1
rules  rules/file  rules/history
rules/timeline?day={day}  rules/top?day={day}&rule=twice  counts?by=reason  counts?by=publisher
counts?by=hour  users?contains=bot  users/bot/preview  audit  caller  sessions
ads/history  adjustments  suspects?from={day}&to={day}  bill?from={day}&to={day}&by=publisher
"""
# In this order: those that change something come last.
COMMANDS = """
report clicks click.txt
report clicks click.txt --rules rules.toml --ads ads.csv
report searches search.txt
report sessions --actions action.txt --users user.txt
report enrich measurement.txt --resources resources
check
status
ledger
top-ads
counts
trend
what-if --threshold 2
what-if --rules rules.toml
clicks
bill --from {day} --to {day}
rules show
rules history
ads show
ads history
adjust list
suspects --from {day} --to {day}
audit
keywords
sessions
blacklist list
blacklist near
blacklist why bot
blacklist why banned
rejects
table list
table get users bot
table scan users
table stats users
verify
resync
blacklist ban someone --reason test
blacklist unban someone --reason test
blacklist allow someone --reason test
blacklist import ids.txt --reason test
rules apply rules.toml --reason test
forget someone --reason test
rejects replay
feed clicks click.txt
feed searches search.txt
feed measurements measurement.txt
feed actions action.txt
feed users user.txt
"""
RULES = '[rules.twice]\nkind = "repeat"\nby = ["user"]\nwithin = "1s"\nmode = "shadow"\n'
FAUST_NAMES = """
import adflow
for kind in ("agents", "tables"):
    for name in getattr(adflow.app, kind):
        print(kind, name)
"""


def entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return pkgutil.resolve_name(project["scripts"]["adflow"])


def command_names(command, path="adflow"):
    yield path
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for number, argument in enumerate(arguments, 1):
        yield f"{path} argument {number}"
        if argument.nargs == -1:
            yield f"{path} argument {number} repeats"
        if not argument.required:
            yield f"{path} argument {number} is optional"
    for option in (each for each in command.params if isinstance(each, click.Option)):
        for flag in option.opts + option.secondary_opts:
            yield f"{path} {flag}" if option.is_flag else f"{path} {flag} VALUE"
            yield from (f"{path} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_names(command.get_command(context, name), f"{path} {name}")


def route_names(document):
    def resolve(node):
        if "$ref" not in node:
            return node
        target = document
        for part in node["$ref"].split("/")[1:]:
            target = target[part]
        return resolve(target)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (f"{route} {resolve(each)['name']}" for each in operation.get("parameters", ()))
            for content in resolve(operation.get("requestBody", {})).get("content", {}).values():
                yield from (f"{route} {name}" for name in resolve(content["schema"]).get("properties", ()))


def json_keys(value, path):
    """The path of each key, at any depth. What is inside a stored row's `value` is private."""
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key != "value":
                yield from json_keys(item, f"{path}.{key}")


def start_with_input(app):
    """A worker whose lists all have an entry, so that every nested key shows. The input is also in files."""
    now_ms = int(time.time()) * 1000
    users = ["bot"] * 5 + ["near"] * 3 + ["ann", "banned"]
    actions = generate.actions(1, 20, start_ms=now_ms - 7_200_000, hours=1)
    inputs = {
        "click": [f"{now_ms},河北,石家庄,{user},1" for user in users] + ["never,河北,石家庄,ann,1"],
        "search": [f"{now_ms}\t火锅\t1\t北京"],
        "measurement": [f"1,-80,{now_ms}"],
        "action": [action.line() for action in actions if action.time_ms < now_ms],
        "user": [profile.line() for profile in generate.profiles(1)],
    }
    (app.folder / "resources").mkdir()
    write_file(app.folder / "resources", "cells.csv", [f"1,100,{now_ms - 1000}"])
    write_file(app.folder, "ids.txt", ["9001", "9002"])
    for kind, lines in inputs.items():
        write_file(app.folder, f"{kind}.txt", lines)
        app.send_lines(kind, lines)
    write_file(app.folder, "ads.csv", ["ad,name,campaign,advertiser,cpc", "1,Boots,Autumn,Acme,0.40"])
    write_file(app.folder, "rules.toml", [RULES])
    worker = app.worker(resource_dir=app.folder / "resources", ads=app.folder / "ads.csv")
    worker.post("/api/rules", {"text": RULES, "reason": "test"})
    worker.post("/api/blacklist/banned/ban", {"reason": "test"})
    ledger = {"read": 11, "valid": 4, "invalid": 6, "rejected": 1, "in_flight": 0}
    until(lambda: ledger.items() <= worker.get("/api/ledger")["ledger"].items())
    until_equal(lambda: worker.get("/api/enrichment")["enrichment"]["events"]["matched"], 1)
    until(lambda: worker.post("/api/sessions")["categories"])
    until(lambda: len(app.redis.keys(f"{app.redis_prefix}*")) >= 6 and app.sql("SELECT 1 FROM ad_day"))
    return worker


def today(worker):
    return worker.get("/api/days")["days"][-1]["day"]


def answer_keys(worker):
    for path in GETS.format(day=today(worker)).split():
        yield from json_keys(worker.get(f"/api/{path}"), f"GET /api/{path} ")
    posts = {
        "blacklist/other/ban": {"reason": "test"},
        "blacklist": {"users": ["another"], "action": "ban", "reason": "test"},
        "rules": {"text": RULES, "reason": "test"},
        "what-if": {"text": RULES},
        "sessions": {},
        "sessions/start": {},
    }
    answers = {path: worker.post(f"/api/{path}", body) for path, body in posts.items()}
    for path, answer in answers.items():
        yield from json_keys(answer, f"POST /api/{path} ")
    task = worker.get(f"/api/sessions/{answers['sessions']['task_id']}")
    yield from json_keys(task, "GET /api/sessions/{task_id} ")
    yield from json_keys(worker.request("GET", "/api/counts?day=never").json(), "an error ")


def printed_keys(app, worker):
    def run(line):
        result = CliRunner().invoke(entry_point(), [*line.split(), "--json"], env=app.env(url=worker.url))
        assert result.stdout, f"adflow {line}: {result.stderr} {result.exception!r}"
        return json_keys(json.loads(result.stdout), f"adflow {line} ")

    for line in COMMANDS.format(day=today(worker)).strip().splitlines():
        yield from run(line)
    worker.stop()
    yield from run(f"reset --yes --datadir {worker.datadir.name}")


def metric_names(worker):
    for family in text_string_to_metric_families(worker.request("GET", "/metrics").body.decode()):
        for sample in family.samples:
            yield f"{sample.name} is a {family.type}"
            yield from (f"{sample.name} has the label {label}" for label in sample.labels)


def redis_keys(app):
    for key in app.redis.scan_iter(f"{app.redis_prefix}*", count=1000):
        yield f"{key.removeprefix(app.redis_prefix)} is a {app.redis.type(key)}"


def mysql_columns(app):
    query = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = DATABASE()"
    return map(".".join, app.sql(query))


def record_keys(app):
    for name, topic in {"rejects": f"{app.id}-rejects", "enriched": app.topic("enriched")}.items():
        for record in app.topics.read(topic):
            yield from json_keys(json.loads(record), f"{name} ")


def faust_names(app):
    command = [sys.executable, "-c", FAUST_NAMES]
    return subprocess.check_output(command, env=app.env(), text=True).splitlines()


@pytest.fixture(scope="module")
def todays_names(make_module_app):
    app = make_module_app(timezone=midday_zone(), ban_threshold=4, mysql_user_counts=True)
    worker = start_with_input(app)
    pages = ("/", "/healthz", "/readyz", "/metrics", "/api/openapi.json")
    kinds = {
        "command": command_names(entry_point()),
        "setting": re.findall(r"^#? ?(ADFLOW_\w+=.*)$", (ROOT / ".env.example").read_text("utf-8"), re.M),
        "page": [path for path in pages if worker.request("GET", path).status == 200],
        "route": route_names(worker.get("/api/openapi.json")),
        "faust": faust_names(app),
        "answer": answer_keys(worker),
        "metric": metric_names(worker),
        "redis": redis_keys(app),
        "mysql": mysql_columns(app),
        "record": record_keys(app),
        "printed": printed_keys(app, worker),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(app.folder)
        lines = [f"{kind}: {name}" for kind, names in kinds.items() for name in names]
    names = {re.sub(r"\d{4}-\d\d-\d\d", "DAY", line).replace(app.id, "APP") for line in lines}
    write_file(app.folder, "public_names.txt", sorted(names))
    return names


@pytest.mark.parametrize("kind", sorted({line.partition(":")[0] for line in PROMISED}))
def test_no_public_name_is_gone(todays_names, kind):
    gone = [line for line in PROMISED if line.startswith(f"{kind}:") and line not in todays_names]
    assert not gone, "\n".join(gone)
