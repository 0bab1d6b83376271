"""What a command says when the address does not answer as a worker should."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.cli.console import Console


@pytest.fixture
def answering():
    """Gives a console whose server has these answers, one for each request."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()

        def console(*given):
            answers.extend(given)
            return Console({"ADFLOW_URL": f"127.0.0.1:{server.server_port}"})

        yield console
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (200, "<html>", "does not answer as an adflow worker"),
        (200, {"hello": 1}, "does not answer as an adflow worker"),
        (302, "", "does not answer as an adflow worker"),
        (401, {"error": "no token"}, "set ADFLOW_API_TOKEN"),
        (503, {"error": "partition 2 has no owner"}, "partition 2 has no owner"),
    ],
)
def test_a_refusal_is_an_error_and_never_an_empty_listing(answering, status, body, words):
    assert words in answering((status, body)).error("counts", "--csv")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((503, {"error": "no owner"}), "no owner"),
        ((200, {"counts": [], "expired": ["2020-08-15"], "timezone": "UTC"}), "a day expired"),
    ],
)
def test_an_export_that_breaks_off_fails_and_says_so(answering, second, words):
    page = {"counts": [{"ad": "1"}], "expired": [], "next": "more", "timezone": "UTC"}
    result = answering((200, page), second).run("counts", "--csv", code=1)
    assert "incomplete" in result.stderr and words in result.stderr


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("keywords", {"days": []}),
        ("counts", {"counts": []}),
        ("trend", {"trend": {"start": "", "end": "", "ads": {}}}),
    ],
)
def test_an_expired_day_is_gone_and_not_empty(answering, command, answer):
    console = answering((200, answer | {"expired": ["2020-08-15"], "timezone": "UTC"}))
    text = console.text(command, "--day", "2020-08-15")
    assert "The detail of 2020-08-15 is gone." in text and "No " not in text


def test_a_bill_names_the_days_with_no_clicks_that_keep_it_from_being_final(answering):
    runs = [{"first": "2020-08-02", "last": "2020-08-03", "final": False}]
    console = answering((200, {"counts": [], "empty_days": runs, "timezone": "UTC"}))
    assert "not final: 2020-08-02 to 2020-08-03" in console.run("counts", "--csv").stderr


def test_an_own_field_is_text_though_it_is_named_like_a_time(answering):
    click = {"time_ms": 1_597_449_600_000, "x_dwell_ms": "250"}
    answer = {"clicks": [click], "fields": ["x_dwell_ms"], "note": None, "timezone": "UTC"}
    [row] = answering((200, answer)).csv("clicks")
    assert (row["time"].strip(), row["x_dwell_ms"]) == ("2020-08-15 00:00:00", "250")


def test_status_names_all_that_needs_an_operator(answering):
    worker = {
        "url": None,
        "shards": [0],
        "lag": {"ad-clicks": 1200},
        "state_bytes": 0,
        "paused": {"searches": "its topic is forbidden"},
        "notes": {"resources": {"problems": ["cannot list the folder"]}},
    }
    state = {"ready": True, "problems": [], "workers": [worker], "lost": {"clicks": 5000}}
    status = {"status": state, "timezone": "UTC"}
    text = answering((200, status)).text("status")
    assert "ad-clicks 1,200" in text
    assert text.splitlines()[-4:] == [
        "The searches job is paused: its topic is forbidden",
        "cannot list the folder",
        "Kafka deleted 5,000 records of the clicks job before they were read.",
        "Ready.",
    ]


@pytest.mark.parametrize("url", ["ftp://localhost", "http://localhost:port", "http://name:secret@localhost"])
def test_a_bad_address_is_named_but_not_quoted(url):
    error = Console({}).error("ledger", "--url", url)
    assert "--url" in error and "secret" not in error
