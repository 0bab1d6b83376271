import re
import shutil
import signal
import socket
import subprocess

import pytest
import redis

from adflow.supervisor import is_free
from tests.support import free_port, until_equal
from tests.support.app import clean_environment, run_sql
from tests.support.command import Command
from tests.support.topics import Topics


def banned(web):
    return {row["user"] for row in web.get("/api/blacklist")["blacklist"]}


def ledger(web):
    return web.get("/api/ledger")["ledger"]


def test_the_demo_runs_every_job_shows_its_bans_and_keeps_its_data(tmp_path, installs):
    """It runs from an installed wheel, so that these slow starts also test the package."""
    # A user's own layout must not make the demo's records rejects.
    (tmp_path / ".env").write_text("ADFLOW_CLICK_FIELDS=user,ad,time\nADFLOW_TIMEZONE=Asia/Shanghai\n")
    with Command(tmp_path, "demo", "--workers", "2", bin_folder=installs.from_wheel) as demo:
        demo.until(
            lambda: demo.stdout.count("Banned user") >= 2 and re.search(r"华北 +ad \d+ \(", demo.stdout)
        )
        shown = set(re.findall(r"Banned user (\d+)", demo.stdout))
        exports, web = demo.exports, demo.web(1)
        assert f"Dashboard  {demo.web().url}" in demo.stderr
        assert demo.web().request("GET", "/").status == 200
        assert shown <= banned(web)
        assert web.get("/api/ledger")["timezone"] == "Asia/Shanghai"
        demo.until(lambda: ledger(web)["valid"] > 40_000 and ledger(web)["invalid"] > 200)
        # Every starting rule and the blacklist find their pattern, and a resend is no click.
        demo.until(lambda: [row["marked"] > 0 for row in web.get("/api/rules")["rules"]] == [True] * 7)
        demo.until(lambda: ledger(web)["duplicate"] >= 120 and "In shadow: data_centres" in demo.stdout)
        demo.until(lambda: len({row["finding"] for row in web.get("/api/suspects")["suspects"]}) == 7)
        user = min(shown)
        hint = f". '{demo.datadir}/env' && adflow blacklist why {user} --json"
        assert user in subprocess.check_output(["/bin/sh", "-c", hint], cwd=tmp_path, env={}, text=True)

        client = redis.Redis.from_url(exports["ADFLOW_REDIS_URL"], decode_responses=True)
        demo.until(lambda: shown <= client.smembers("ads:blacklist"))
        in_mysql = lambda: run_sql(exports["ADFLOW_MYSQL_URL"], "SELECT userid FROM black_list")  # noqa: E731
        demo.until(lambda: shown <= {user for (user,) in in_mysql()})
        demo.until(lambda: "火锅" in str(web.get("/api/keywords")["days"]))
        demo.until(lambda: web.post("/api/sessions", {"sex": "female"})["sessions"] > 100)
        topics = Topics(exports["ADFLOW_KAFKA"])
        demo.until(lambda: any(b'"enodeb_id":"50' in event for event in topics.read("measurements-enriched")))
        assert all(b"no click" in reject for reject in topics.read("adflow-rejects"))

        before = ledger(web)["read"]
        assert demo.interrupt() == 0
        # Had Kafka or an output gone first, the workers would have said so.
        assert not re.search("WARNING|ERROR|CRITICAL|Traceback", demo.stderr)
        assert demo.stderr.count("Banned for an offence") >= len(shown)

    with Command(tmp_path, "demo", bin_folder=installs.from_wheel) as demo:
        demo.until(lambda: "clicks read" in demo.stdout)
        assert shown <= banned(demo.web())
        assert "Applied the starting rules" not in demo.stdout
        # What was counted stays, and the past hour is not sent a second time.
        assert before <= ledger(demo.web())["read"] < before + 40_000
        mysql_url = demo.exports["ADFLOW_MYSQL_URL"]
        [server] = [child for child in demo.children() if child.name().startswith(("mariadbd", "mysqld"))]
        server.kill()
        demo.until(lambda: "MySQL has stopped, and starts again" in demo.stderr)
        demo.until(lambda: not is_free(demo.port + 3))
        demo.until(lambda: run_sql(mysql_url, "SELECT SUM(invalid) FROM ad_day HAVING SUM(invalid) > 200"))
        assert demo.interrupt(signal.SIGTERM) == 0


@pytest.mark.slow
def test_up_goes_on_without_redis_and_leaves_the_users_own_alone(tmp_path, app):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "java").symlink_to(shutil.which("java"))
    (tmp_path / ".env").write_text(
        f"ADFLOW_REDIS_URL={app.redis_url}\nADFLOW_REDIS_PREFIX={app.redis_prefix}\n"
    )
    with Command(tmp_path, "up", env=clean_environment() | {"PATH": str(tools)}) as up:
        up.until(lambda: "Ctrl-C stops" in up.stderr)
        assert re.search("Redis is not installed: apt install redis-server.* without that output", up.stderr)
        assert up.exports["ADFLOW_REDIS_URL"] == ""
        Topics(up.exports["ADFLOW_KAFKA"]).send("ad-clicks", ["2020-08-15 09:00,河北,唐山,1,2"])
        until_equal(lambda: ledger(up.web())["valid"], 1)

        (other := tmp_path / "other").mkdir()
        with Command(other, "up", "--datadir", up.datadir) as second:
            assert second.process.wait(60) == 1
            assert "already runs" in second.stderr
        assert up.interrupt() == 0
    assert not app.redis.keys(f"{app.redis_prefix}*")


@pytest.mark.parametrize(("offset", "flag"), [(1, "--kafka-port"), (3, "--mysql-port"), (5, "--web-port")])
def test_a_busy_port_is_one_line_that_names_its_flag(tmp_path, offset, flag):
    port = free_port()
    with (
        socket.create_server(("127.0.0.1", port + offset)),
        Command(tmp_path, "up", "--workers", "2", port=port) as up,
    ):
        assert up.process.wait(60) == 1
        assert re.fullmatch(f"Error: port {port + offset} is in use.*{flag}\n", up.stderr)


@pytest.mark.parametrize("banner", [None, 'openjdk version "11.0.2"', 'java version "1.8.0_402"'])
def test_a_missing_or_old_java_is_one_line(tmp_path, banner):
    if banner:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho '{banner}' >&2\n")
        (tmp_path / "java").chmod(0o755)
    with Command(tmp_path, "demo", env={"PATH": str(tmp_path)}) as demo:
        assert demo.process.wait(60) == 1
        assert re.fullmatch("Error: Kafka needs Java 17 or later: apt install .*\n", demo.stderr)
