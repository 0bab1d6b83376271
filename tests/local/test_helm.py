"""What can be checked of the Helm chart with no cluster."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from adflow.settings import Settings
from tests.support import free_port, until, until_equal
from tests.support.app import BIN, clean_environment
from tests.support.worker import Http

CHART = Path(__file__).parents[2] / "docker" / "helm"
# Where scripts/install-tools.sh puts it.
INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adflow" / "helm" / "bin"
HELM = shutil.which("helm") or shutil.which("helm", path=INSTALLED)
LEAST = {"image": "adflow:1", "settings": {"ADFLOW_KAFKA": "kafka:9092"}}
FULL = {
    "image": "adflow:1",
    "imagePullSecrets": [{"name": "pull"}],
    "settings": {
        "ADFLOW_KAFKA": "kafka:9092",
        "ADFLOW_BAN_THRESHOLD": 1_000_000,
        "ADFLOW_NULLS": '$(a),"b": $$',
    },
    "secret": {"name": "7", "settings": ["ADFLOW_MYSQL_URL", "ADFLOW_API_TOKEN"]},
    "storage": {"className": "fast"},
    "volumes": [{"name": "files", "configMap": {"name": "files"}}],
    "volumeMounts": [{"name": "files", "mountPath": "/files"}],
    "podAnnotations": {"prometheus.io/scrape": "true"},
    "tolerations": [{"operator": "Exists"}],
}

pytestmark = [
    pytest.mark.servers,
    pytest.mark.skipif(not HELM, reason="helm is missing: run `sh scripts/install-tools.sh helm`"),
]


def helm(values, *arguments):
    command = [HELM, *arguments, CHART, "--namespace=ads", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(values):
    """The Service for clients, the one for workers, and the StatefulSet."""
    done = helm(values, "template", "clicks")
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def as_in_pod(container, pod_name):
    """The command and the variables, with $(NAME) and $$ expanded as Kubernetes does."""
    env = {}

    def expand(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env[found[1]] if found[1] else "$", text)

    for each in container["env"]:
        fields = {"metadata.name": pod_name}
        env[each["name"]] = (
            expand(each["value"]) if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        )
    return list(map(expand, container["command"])), env


@pytest.mark.parametrize("values", [LEAST, FULL])
def test_the_chart_passes_helms_lint_and_kubernetes_schemas(values):
    assert helm(values, "lint", "--strict").returncode == 0
    clients, workers, stateful_set = documents = render(values)
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
    pod = stateful_set["spec"]["template"]
    assert clients["spec"]["selector"] == workers["spec"]["selector"] == pod["metadata"]["labels"]
    assert stateful_set["spec"]["serviceName"] == workers["metadata"]["name"]
    [container] = pod["spec"]["containers"]
    volumes = pod["spec"]["volumes"] + [
        each["metadata"] for each in stateful_set["spec"]["volumeClaimTemplates"]
    ]
    assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in volumes}
    command, env = as_in_pod(container, "clicks-1")
    assert f"--web-host=clicks-1.{workers['metadata']['name']}.ads.svc" in command
    assert {name: str(value) for name, value in values["settings"].items()}.items() <= env.items()


@pytest.mark.parametrize(
    ("change", "named"),
    [({"image": ""}, "image"), ({"settings": {}}, "ADFLOW_KAFKA"), ({"replicas": 3}, "replicas")],
)
def test_a_missing_or_misspelt_value_is_named(change, named):
    done = helm(LEAST | change, "template", "clicks")
    assert (done.returncode, named in done.stderr) == (1, True)


def test_the_chart_knows_every_secret_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    secrets = {
        f"ADFLOW_{name.upper()}" for name in Settings.model_fields if f"{name}_file" in Settings.model_fields
    }
    assert set(schema["properties"]["secret"]["properties"]["settings"]["items"]["enum"]) == secrets


def start_pod(app, container, name, secrets, stack):
    """Run the container's command here: on loopback, with a port of its own and folders for its mounts."""
    root, web = app.folder / name, Http(free_port(), secrets)
    for mount in container["volumeMounts"]:
        (root / mount["mountPath"].lstrip("/")).mkdir(parents=True)
    (root / "data" / "lost+found").mkdir()
    for key, secret in secrets.items():
        (root / "secrets" / key).write_text(f"{secret}\n")

    def here(text):
        text = re.sub(r"(^|=)/(data|secrets)/", rf"\1{root}/\2/", text)
        return re.sub(r"=(0\.0\.0\.0|.*\.svc)$", "=127.0.0.1", text).replace("=6066", f"={web.port}")

    command, env = as_in_pod(container, name)
    env = clean_environment() | {"PATH": str(BIN)} | {key: here(value) for key, value in env.items()}
    process = stack.enter_context(subprocess.Popen(map(here, command), cwd=root / "data", env=env))
    stack.callback(process.kill)
    return process, web


@pytest.mark.slow
def test_two_workers_run_with_the_rendered_command_and_variables(make_app):
    app = make_app(mysql_url=None, api_token="a-long-enough-token", jobs="clicks")
    settings = {f"ADFLOW_{name.upper()}": value for name, value in app.values.items() if value}
    secrets = {name: settings.pop(name) for name in ("ADFLOW_API_TOKEN", "ADFLOW_REDIS_URL")}
    *_, stateful_set = render(LEAST | {"settings": settings, "secret": {"settings": ["ADFLOW_REDIS_URL"]}})
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    app.send("click", [f"2020-08-15 09:00,河北,唐山,{user},2" for user in range(20)])
    with ExitStack() as stack:
        pods = [
            start_pod(app, container, f"clicks-{n}", secrets, stack)
            for n in range(stateful_set["spec"]["replicas"])
        ]
        for _, web in pods:
            until(web.is_ready)
            until_equal(
                lambda web=web: [len(w["shards"]) for w in web.get("/api/status")["status"]["workers"]],
                [2, 2],
            )
            until_equal(lambda web=web: web.get("/api/ledger")["ledger"]["valid"], 20)
            no_token = {"Authorization": ""}
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert web.request("GET", container[probe]["httpGet"]["path"], None, no_token).status == 200
            assert web.request("GET", "/api/ledger", None, no_token).status == 401
        until(lambda: app.redis.keys(f"{app.redis_prefix}*"))
        for process, _ in pods:
            process.terminate()
        assert [process.wait(60) for process, _ in pods] == [0, 0]
