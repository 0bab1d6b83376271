"""Sending clicks, and waiting for the ledger."""

import time

from tests.support import until, until_equal

NOW_MS = int(time.time() * 1000)


def clicks(count, user="u", ad="1", time_ms=NOW_MS):
    return [f"{time_ms},华北,北京,{user},{ad}"] * count


def expect(worker, valid, invalid=0, rejected=0):
    ledger = {"valid": valid, "invalid": invalid, "rejected": rejected, "in_flight": 0}
    ledger |= {"skipped": 0, "duplicate": 0, "removed": 0}
    until_equal(lambda: worker.get("/api/ledger")["ledger"], ledger | {"read": valid + invalid + rejected})


def status(worker):
    return worker.get("/api/status")["status"]["workers"][0]


def wait_until_level(worker):
    """Until it has read all that is in Kafka now."""
    now_ms = time.time() * 1000
    until(lambda: (status(worker)["caught_up_ms"] or 0) > now_ms)


def answer(worker, path):
    """The status and text of a GET. It fails an assert while the worker is not listening."""
    try:
        response = worker.request("GET", path)
    except OSError as error:
        raise AssertionError(error) from error
    return response.status, response.body.decode().strip()
