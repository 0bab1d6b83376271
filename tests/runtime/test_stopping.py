"""A worker exits on SIGTERM, whatever its web server is waiting for."""

import socket


def test_a_request_that_never_ends_does_not_keep_the_worker_alive(click_app):
    worker = click_app().worker()
    head = b"POST /api/blacklist HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", worker.port), timeout=60) as client:
        client.sendall(head + b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        # aiohttp alone would wait a minute for the body, so the worker would have to end itself by force.
        assert worker.stop(timeout_s=45) == 0
    assert "has not finished" not in worker.log


def test_a_thread_that_never_ends_does_not_either(click_app):
    app = click_app()
    module = "import threading\nfrom adflow import app\nthreading.Timer(3600, print).start()\n"
    (app.folder / "stuck.py").write_text(module)
    app.faust = [app.bin / "faust", "-A", "stuck"]
    worker = app.worker()
    assert worker.stop(timeout_s=45) == 0
    assert "has not finished" in worker.log
