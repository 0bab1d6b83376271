"""The chart's Job, for the commands that need stopped workers."""

from contextlib import ExitStack

import kubernetes_validate
import pytest
import yaml

from tests.local import test_helm
from tests.local.test_helm import FULL, LEAST, as_in_pod, helm, render, start_pod
from tests.support import until_equal

pytestmark = test_helm.pytestmark


def render_job(values, arguments):
    done = helm(values, "template", "clicks", "--show-only=templates/job.yaml", f"--set=job={arguments}")
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


def test_the_job_has_the_workers_settings_and_is_no_part_of_an_upgrade():
    job = render_job(FULL, "{restore,/files/$(a),--yes}")
    kubernetes_validate.validate(job, "1.33", strict=True)
    pod, workers = job["spec"]["template"], render(FULL)[-1]["spec"]["template"]
    [container], [worker] = pod["spec"]["containers"], workers["spec"]["containers"]
    command, env = as_in_pod(container, "job")
    assert command == ["adflow", "restore", "/files/$(a)", "--yes"]
    assert env | {"POD_NAME": "job"} == as_in_pod(worker, "job")[1]
    assert container["volumeMounts"] == worker["volumeMounts"]
    assert {each["name"] for each in pod["spec"]["volumes"]} == {
        each["name"] for each in worker["volumeMounts"]
    }
    assert "labels" not in pod["metadata"]
    assert "rollback" in helm(LEAST | {"job": ["reset"]}, "template", "clicks", "--is-upgrade").stderr


@pytest.mark.slow
def test_the_job_repartitions(make_app):
    app = make_app(mysql_url=None, redis_url=None, jobs="clicks")
    app.send("click", ["2020-08-15 09:00,河北,唐山,7,2"])
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 1)
    worker.stop()
    settings = {f"ADFLOW_{name.upper()}": value for name, value in app.values.items() if value}
    job = render_job(LEAST | {"settings": settings}, "{repartition,3}")
    [container] = job["spec"]["template"]["spec"]["containers"]
    with ExitStack() as stack:
        process, _ = start_pod(app, container, "job", {"ADFLOW_API_TOKEN": "a-token-that-is-long"}, stack)
        assert process.wait(180) == 0
    worker = app.worker(partitions=3)
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 1)
