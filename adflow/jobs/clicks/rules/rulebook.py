"""Turns an operator's rules file into the next version, on shard 0, and sends it to every shard."""

from collections.abc import Iterator, Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.dates import DAY_MS
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.tables import RULE_FILES, RULE_REQUESTS, RULEBOOK

_PART_CHARACTERS = 200_000
_RETRY_MS = 200
_KEY = "rules"


def apply_messages(
    file: RuleFile, id_: str, reason: str, time_ms: int, actor: str | None = None
) -> Iterator[tuple[Channel[Any], int, Sequence[Any]]]:
    """The channel, shard and items to send, in order, to apply a file. A repeated `id_` does nothing."""
    packed = file.pack()
    parts = [packed[first : first + _PART_CHARACTERS] for first in range(0, len(packed), _PART_CHARACTERS)]
    request = channels.RuleRequest(
        id=id_,
        reason=reason,
        time_ms=time_ms,
        actor=actor,
        digest=file.digest,
        rules=[{"name": rule.name, "mode": rule.mode, "digest": rule.digest} for rule in file.rules],
        parts=len(parts),
    )
    yield channels.RULE_REQUESTS, 0, [request]
    for index, text in enumerate(parts):
        yield channels.FILE_PARTS, 0, [(id_, index, text)]


def read_book(view: View) -> dict[str, Any]:
    """The newest version, the highest number of a rule so far, and the ids of the requests that wait."""
    book: dict[str, Any] = view.rows(RULEBOOK).get(_KEY, {"newest": None, "last_number": 0, "queue": []})
    return book


def keep_book(batch: Batch) -> None:
    book = read_book(batch)
    _take_requests(batch, book)
    if book["queue"]:
        _advance(batch, book)
        batch.rows(RULEBOOK).put(_KEY, book)


def _take_requests(batch: Batch, book: dict[str, Any]) -> None:
    """A request joins the queue with the last part of its file. A file that stays incomplete is deleted."""
    requests = batch.rows(RULE_REQUESTS)
    for request in batch.received(channels.RULE_REQUESTS).get("", ()):
        if requests.get(request["id"]) is None:
            progress = {"stored": 0, "sent": 0, "version": None, "drop_ms": batch.now_ms + DAY_MS}
            requests.put(request["id"], {**request, **progress})
    for id_, index, text in batch.received(channels.FILE_PARTS).get("", ()):
        if (row := requests.get(id_)) and index == row["stored"]:
            batch.rows(RULE_FILES).put(join_key(id_, f"{index:04}"), text)
            row["stored"] += 1
            if row["stored"] == row["parts"]:
                row["drop_ms"] = None
                book["queue"].append(id_)
            requests.put(id_, row)


def _advance(batch: Batch, book: dict[str, Any]) -> None:
    """Take one step with the oldest request."""
    request = batch.rows(RULE_REQUESTS).get(book["queue"][0])
    newest = book["newest"] or {"version": 0, "digest": RuleFile("", ()).digest, "rules": []}
    if request["digest"] == newest["digest"]:
        request |= {"version": newest["version"], "changed": False, "drop_ms": batch.now_ms}
    elif request["sent"] < request["parts"]:
        text = batch.rows(RULE_FILES).get(join_key(request["id"], f"{request['sent']:04}"))
        batch.broadcast(channels.VERSION_PARTS, [(newest["version"] + 1, request["sent"], text)])
        request["sent"] += 1
    elif any(entry["step"] == "close screen" for _, entry in batch.rows(CALENDAR).scan(batch.job)):
        # Some shards may have closed the day and others not, and all must close it under one version.
        batch.wake_at(batch.now_ms + _RETRY_MS)
        return
    else:
        _publish(batch, book, request, newest)
    batch.rows(RULE_REQUESTS).put(request["id"], request)
    if request["version"] is not None:
        book["queue"].pop(0)
        _drop_old_files(batch)
    batch.wake_at(batch.now_ms)


def _publish(batch: Batch, book: dict[str, Any], request: dict[str, Any], old: dict[str, Any]) -> None:
    numbers = {rule["digest"]: rule["number"] for rule in old["rules"]}
    for rule in request["rules"]:
        if rule["digest"] not in numbers:
            numbers[rule["digest"]] = book["last_number"] = book["last_number"] + 1
    request |= {"version": old["version"] + 1, "changed": True}
    book["newest"] = {
        name: request[name] for name in ("version", "id", "reason", "time_ms", "actor", "digest")
    }
    book["newest"]["rules"] = [rule | {"number": numbers[rule["digest"]]} for rule in request["rules"]]
    batch.broadcast(channels.VERSIONS, [book["newest"]])
    if old["version"]:
        drop_ms = batch.now_ms + int(batch.settings.history_days * DAY_MS)
        batch.rows(RULE_REQUESTS).put(
            old["id"], batch.rows(RULE_REQUESTS).get(old["id"]) | {"drop_ms": drop_ms}
        )


def _drop_old_files(batch: Batch) -> None:
    requests = batch.rows(RULE_REQUESTS)
    for id_, row in list(requests.scan()):
        if row["drop_ms"] is not None and row["drop_ms"] <= batch.now_ms:
            batch.rows(RULE_FILES).update({join_key(id_, f"{part:04}"): None for part in range(row["parts"])})
            requests.put(id_, None if row["version"] is None else row | {"drop_ms": None})
