"""The alert rules, the Grafana dashboard and the manual name only what a worker really serves."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from adflow.web.metrics import definitions

METRICS = definitions()
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/guide/monitoring.md").read_text("utf-8")
RULES = yaml.safe_load((ROOT / "docker/monitoring/alerts.yml").read_text())["groups"][0]["rules"]
ALERTS = [rule for rule in RULES if "alert" in rule]
RECORDED = {rule["record"]: (rule["expr"], "") for rule in RULES if "record" in rule}
PANELS = json.loads((ROOT / "docker/monitoring/grafana.json").read_text())["panels"]

LABELS = {name: metric.labels for name, metric in METRICS.items()} | dict.fromkeys(
    ("up", "process_cpu_seconds_total", "process_resident_memory_bytes", *RECORDED), ()
)
QUERIES = RECORDED | {rule["alert"]: (rule["expr"], str(rule["annotations"])) for rule in ALERTS}
QUERIES |= {
    panel["title"]: (target["expr"], target.get("legendFormat", ""))
    for panel in PANELS
    for target in panel["targets"]
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_names_real_metrics_and_their_labels(name):
    query, text = QUERIES[name]
    not_metrics = r"\w+ by \(.*?\)|{.*?}|\[.*?\]|\w+\(|\b(?:and|or|unless|offset)\b"
    metrics = re.findall(r"\b[a-z][\w:]*", re.sub(not_metrics, " ", query))
    assert metrics
    assert set(metrics) <= set(LABELS)
    labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
    labels += re.findall(r'(\w+)=~?"', query) + re.findall(r"(?:\$labels\.|{{)(\w+)", text)
    for metric in metrics:
        assert set(labels) <= {"job", "instance", *LABELS[metric]}
    for counter in re.findall(r"(?:rate|increase)\((\w+)", query):
        assert counter.endswith("_total")


def test_the_manual_lists_every_metric_and_alert():
    listed = re.findall(r"^\| `(adflow_\w+)` \| (.*?) ?\|", MANUAL, re.MULTILINE)
    assert {name: tuple(re.findall(r"\w+", labels)) for name, labels in listed} == {
        name: metric.labels for name, metric in METRICS.items()
    }
    assert re.findall(r"^\| `(Adflow\w+)`", MANUAL, re.MULTILINE) == [rule["alert"] for rule in ALERTS]


def promtool(*arguments):
    assert shutil.which("promtool"), "install promtool: sh scripts/install-tools.sh promtool"
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.servers
def test_the_alerts_on_traffic_fire_when_they_should_and_only_then():
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yml"))


@pytest.mark.servers
def test_prometheus_can_parse_every_panels_query(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query, _ in QUERIES.values()]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")
