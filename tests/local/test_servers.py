import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import redis

from adflow.errors import UserError
from adflow.supervisor import is_free
from tests.support import own_mysql, own_redis, until
from tests.support.app import run_sql


def test_redis_keeps_its_data_across_a_stop_and_a_kill(tmp_path):
    with own_redis(tmp_path) as server:
        redis.Redis.from_url(server.url).set("a", "1")
        server.restart()
        redis.Redis.from_url(server.url).set("b", "2")
        server.kill()
        server.start()
        assert redis.Redis.from_url(server.url).mget("a", "b") == [b"1", b"2"]
    assert is_free(server.port)


def test_mysql_starts_after_an_interrupted_first_start_and_keeps_its_data(tmp_path):
    folder = tmp_path / "my 数据"
    (folder / "new").mkdir(parents=True)
    (folder / "new" / "ibdata1").write_text("half written")
    with own_mysql(folder) as server:
        run_sql(server.url, "CREATE TABLE t AS SELECT 7 AS n")
        server.kill()
        server.start()
        assert run_sql(server.url, "SELECT n FROM t") == [(7,)]


def test_a_server_that_cannot_start_names_its_log(tmp_path):
    server = own_redis(tmp_path, options=["--no-such-option", "1"])
    with pytest.raises(UserError, match=f"Redis did not start; its log is {server.log_file}"):
        server.start()
    assert "no-such-option" in server.log_file.read_text()


def test_another_programs_port_is_not_taken_for_our_server(tmp_path):
    server = own_redis(tmp_path)
    with socket.create_server(("127.0.0.1", server.port)), pytest.raises(UserError, match="in use"):
        server.start()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's death")
def test_a_server_ends_when_its_owner_is_killed(tmp_path):
    port = own_redis(tmp_path).port
    script = f"""
import pathlib, time
from adflow.local.stack import Redis
print(Redis(pathlib.Path.cwd(), {port}).start().pid, flush=True)
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as owner:
        assert psutil.Process(int(owner.stdout.readline())).ppid() == owner.pid
        os.kill(owner.pid, signal.SIGKILL)
    until(lambda: is_free(port), 30)
