"""What can be checked of docker/ with no Docker engine."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from adflow.settings import Settings
from tests.support import free_port, until, until_equal
from tests.support.app import BIN
from tests.support.worker import Http

DOCKER = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()


def test_the_workers_settings_are_valid_and_name_the_services():
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    values = {
        name.removeprefix("ADFLOW_").lower(): re.sub(r"\$\{.*?\}", "a-long-enough-word", value)
        for name, value in services["worker"]["environment"].items()
    }
    assert values.keys() <= Settings.model_fields.keys()
    settings = Settings(**values)
    assert f"://{settings.kafka}," in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service["ports"])


def test_the_workers_get_the_checkouts_settings_and_a_resource_folder():
    worker = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["worker"]
    assert [(DOCKER / each["path"]).resolve() for each in worker["env_file"]] == [DOCKER.parent / ".env"]
    [(outside, inside, _)] = (volume.split(":") for volume in worker["volumes"])
    assert (
        DOCKER / outside / Path(worker["environment"]["ADFLOW_RESOURCE_DIR"]).relative_to(inside)
    ).is_dir()


def test_the_images_command_and_health_check_run(make_app):
    app, web = make_app(redis_url=None, mysql_url=None, api_token="a-long-enough-token"), Http(free_port())
    health, command = map(json.loads, re.findall(r"CMD (\[.*\])", DOCKERFILE))
    env = app.env() | {"PATH": f"{BIN}:/usr/bin:/bin"}
    web.env = env
    # Outside a container, on loopback and with a folder and port of the test's own.
    command[-1] = command[-1].replace("/data", "data").replace("0.0.0.0", "127.0.0.1")
    command[-1] += f" --web-port {web.port}"
    health[-1] = health[-1].replace("6066", str(web.port))
    with subprocess.Popen(command, cwd=app.folder, env=env) as worker:
        try:
            until(lambda: subprocess.run(health, env=env, capture_output=True, check=False).returncode == 0)
            app.send("click", ["2020-08-15 09:00,河北,唐山,1,2"])
            until(web.is_ready)
            until_equal(lambda: web.get("/api/ledger")["ledger"]["valid"], 1)
            worker.terminate()
            assert worker.wait(30) == 0
        finally:
            worker.kill()
