import re
import signal

import pytest

from tests.support import free_port, until_equal
from tests.support.app import clean_environment
from tests.support.command import Command


def test_workers_share_the_work_outlive_a_kill_and_stop_together(tmp_path, make_app):
    app = make_app(redis_url=None, mysql_url=None, jobs="clicks")
    clicks = [f"2020-08-15 09:00,河北,唐山,{user},2" for user in range(50)]
    with Command(tmp_path, "worker", "--workers", "2", env=app.env()) as command:
        first, second = command.web(0), command.web(1)
        command.until(lambda: first.is_ready() and second.is_ready())
        app.send("click", clicks)
        until_equal(lambda: second.get("/api/ledger")["ledger"]["valid"], 50)
        assert sorted(path.name for path in command.datadir.iterdir()) == ["worker-1", "worker-2"]

        [victim] = [child for child in command.children() if str(second.port) in child.cmdline()]
        victim.kill()
        app.send("click", clicks)
        command.until(lambda: "starts again" in command.stderr and second.is_ready())
        until_equal(lambda: second.get("/api/ledger")["ledger"]["valid"], 100)
        assert command.interrupt(signal.SIGTERM) == 0


def test_a_worker_that_refuses_to_run_ends_the_command_with_its_cause(tmp_path, make_app):
    app = make_app(redis_url=None, mysql_url=None, kafka_security="SASL_PLAINTEXT")
    with Command(tmp_path, "worker", "--workers", "1", env=app.env()) as command:
        assert command.process.wait(120) == 1
        assert "ADFLOW_KAFKA_USERNAME" in command.stderr
        assert "Traceback" not in command.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["worker"], {"ADFLOW_AREAS": "no-such.csv"}, "no-such.csv"),
        (["up"], {"ADFLOW_CLICK_FIELDS": "user,ad"}, "ADFLOW_CLICK_FIELDS"),
        (["worker", "--datadir", "file/data"], {}, "--datadir"),
        (["demo", "--datadir", "file/data"], {}, "--datadir"),
    ],
)
def test_a_wrong_setting_or_folder_is_one_line_and_nothing_starts(tmp_path, arguments, variables, cause):
    (tmp_path / "file").touch()
    env = clean_environment() | variables | {"ADFLOW_KAFKA": f"127.0.0.1:{free_port()}"}
    with Command(tmp_path, *arguments, env=env) as command:
        assert command.process.wait(60) == 1
        assert re.fullmatch(f"Error: .*{cause}.*\n", command.stderr)
