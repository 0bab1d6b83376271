"""What workers with default settings let out: over the network, to their logs, and to other users."""

import json
import socket
import stat
import sys
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

from adflow.errors import UserError
from adflow.outputs.mysql.connection import connect_mysql
from adflow.runtime.state_directory import StateDirectory
from adflow.settings import Settings
from tests.runtime.clicks import clicks, expect, status
from tests.support import own_mysql, until, until_equal
from tests.support.secured import Certificates

TOKEN = "the-workers-own-token"
ADDRESS = "alice@example.com"


class Relay(ThreadingTCPServer):
    """Stands between the workers, as a network would, and keeps what is sent to the port `target`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Link)
        self.target, self.sent = 0, []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Link(BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as worker:
            threading.Thread(target=copy, args=(worker, self.request, []), daemon=True).start()
            copy(self.request, worker, self.server.sent)


def copy(source, target, kept):
    with suppress(OSError):
        while data := source.recv(65536):
            kept.append(data)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def relay():
    with Relay() as relay:
        yield relay
        relay.shutdown()


@pytest.fixture(scope="module")
def app(make_module_app, relay):
    """The first worker is active, and is reached through the relay. The second stands by."""
    app = make_module_app(redis_url=None, mysql_url=None, jobs="clicks", partitions=2, api_token=TOKEN)
    program = (
        "import adflow.runtime.worker as w, faust.cli.faust as f; run = w.Worker.run; "
        f"w.Worker.run = lambda self, url, *a: run(self, 'http://127.0.0.1:{relay.server_address[1]}', *a); "
        "f.cli()"
    )
    app.faust = [sys.executable, "-c", program, "-A", "adflow"]
    app.send("click", clicks(7, user="华 北/1"))
    active = app.worker()
    app.faust, relay.target = None, active.port
    app.worker(ban_threshold=5)
    expect(active, 7)
    return app


def test_a_worker_that_stands_by_passes_requests_on_and_never_the_token(app, relay):
    active, standby = app.workers
    expect(standby, 7)  # Its own threshold would have voided all seven.
    assert status(standby)["shards"] == []
    until_equal(lambda: standby.get("/api/status")["status"]["problems"], [])
    for path in ("/api/counts?csv=counts", "/api/counts?day=never", "/api/tables/none"):
        passed_on, direct = standby.request("GET", path), active.request("GET", path)
        assert (passed_on.status, passed_on.body) == (direct.status, direct.body)
        assert passed_on.headers["Content-Type"] == direct.headers["Content-Type"]

    def token(name, role):
        made = app.run("token", "create", name, "--role", role, "--json", url=standby.url).stdout
        return json.loads(made)["token"]["secret"]

    operator, reader = token("ana", "operate"), token("bo", "read")
    ban = ("blacklist", "ban", "华 北/1", "--reason", "a test")
    assert "needs the role" in app.run(*ban, url=standby.url, api_token=reader, check=False).stderr
    app.run(*ban, url=standby.url, api_token=operator)
    [entry] = active.get("/api/audit", action="ban")["audit"]
    assert (entry["actor"], entry["target"]) == ("ana", "华 北/1")

    sent = b"".join(relay.sent).decode()
    assert "/internal/probe" in sent and "/ban" in sent
    assert not [secret for secret in (TOKEN, operator, reader, "Authorization") if secret in sent]


def test_only_a_worker_may_name_the_caller(app):
    headers = {"Authorization": "", "Adflow-Caller": '["ana", "operate"]'}
    assert app.workers[0].request("GET", "/api/ledger", None, headers).status == 401
    headers["Adflow-Worker-Key"] = "of no worker"
    assert app.workers[0].request("GET", "/api/ledger", None, headers).status == 403


def test_the_log_and_the_status_give_a_rejects_reason_and_offset_only(make_app):
    app = make_app(redis_url=None, mysql_url=None, jobs="clicks", partitions=1)
    app.send("click", clicks(7) + [f"{ADDRESS},a,b,{ADDRESS},1"] * 30)
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["rejected"], 30)
    warning = until(lambda: status(worker)["warnings"].get(app.topic("click")))
    assert ADDRESS in worker.get("/api/rejects")["rejects"][0]["value"]
    for text in (worker.log, *(str(worker.request("GET", p).body) for p in ("/api/status", "/metrics"))):
        assert "alice" not in text
    assert "bad_time at partition 0, offset 7" in warning


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_data_folder_and_a_backup_are_their_owners_alone(app):
    app.run("backup", app.folder / "state.adflow")
    assert (mode(app.workers[0].datadir), mode(app.folder / "state.adflow")) == (0o700, 0o600)


@pytest.mark.parametrize(("other", "expected"), [("member", 0o700), ("notes.txt", 0o755)])
def test_an_earlier_releases_folder_is_closed_unless_it_has_other_uses(tmp_path, other, expected):
    (tmp_path / "v1/tables").mkdir(parents=True)
    (tmp_path / other).touch()
    for folder in (tmp_path, tmp_path / "v1"):
        folder.chmod(0o755)
    StateDirectory(Settings(), tmp_path)._lock.close()
    assert (mode(tmp_path), mode(tmp_path / "v1")) == (expected, 0o700)


async def cipher(url):
    async with connect_mysql(Settings(mysql_url=url)) as database:
        return (await database.run("SHOW SESSION STATUS LIKE 'Ssl_cipher'"))[0][1]


async def test_mysql_gets_tls_if_it_offers_it_and_else_is_used_unless_tls_is_required(tmp_path):
    certificates = Certificates(tmp_path)
    options = [f"--ssl-cert={certificates.server_cert}", f"--ssl-key={certificates.server_key}"]
    with own_mysql(tmp_path / "mysql", options) as mysql:
        assert await cipher(mysql.url)
        assert not await cipher(f"{mysql.url}?ssl_mode=DISABLED")
        assert mode(mysql.folder) == 0o700

    with own_mysql(tmp_path / "mysql", ["--loose-skip-ssl", "--tls-version="]) as mysql:
        assert not await cipher(mysql.url)
        with pytest.raises(UserError, match="offers no TLS"):
            await cipher(f"{mysql.url}?ssl_mode=REQUIRED")
