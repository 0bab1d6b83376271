"""How a new rules file or ads file comes into force, with no restart.

1. A worker sends shard 0 a request, and then the file in parts that fit into Kafka's records.
2. Shard 0 takes the requests in turn. It drops one that changes nothing or was made from an old version.
3. It sends the parts of any other to every shard, and then the new version's row, which puts it in force.

A file is stored twice. Its packed form is what the agents need, and every shard holds that of the version in
force. Its source is what a person wrote, and stays on shard 0.

A request from the watcher of ADFLOW_ADS has a `look`, which says what that host has found in the file.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.dates import DAY_MS
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key
from adflow.jobs.clicks import channels, tables
from adflow.jobs.clicks.rules.model import RuleFile, digest_of, to_stored
from adflow.jobs.clicks.tables import FILE_SOURCES, RULE_FILES, RULE_REQUESTS, RULEBOOK

_PART_CHARACTERS = 200_000
_RETRY_MS = 200
_VERSION_KEY = "version"
# So many of the newest looks at ADFLOW_ADS are remembered.
_LOOKS = 200

Messages = Iterator[tuple[Channel[Any], int, Sequence[Any]]]


class Book(NamedTuple):
    """One kind of versioned file."""

    name: str
    # On every shard: a row for each version, and the packed file of the one in force.
    versions: Table
    in_force: Table
    # To the agent that follows the file: the packed parts, and then the version's row.
    parts_channel: Channel[tuple[int, int, str]]
    versions_channel: Channel[dict[str, Any]]

    def number(self, view: View) -> int:
        """The number of the version in force on this shard, or 0."""
        return int(view.rows(self.in_force).get(_VERSION_KEY, 0))

    def packed(self, view: View, number: int) -> str:
        return "".join(text for _, text in view.rows(self.in_force).scan(version_key(number)))

    def take_versions(self, batch: Batch) -> bool:
        """Store what shard 0 has sent. Gives whether another version has come into force."""
        table = batch.rows(self.in_force)
        for number, index, text in batch.received(self.parts_channel).get("", ()):
            table.put(join_key(version_key(number), f"{index:04}"), text)
        versions = batch.received(self.versions_channel).get("", ())
        for version in versions:
            table.update({key: None for key, _ in table.scan(version_key(self.number(batch)))})
            table.put(_VERSION_KEY, version["version"])
            batch.rows(self.versions).put(version_key(version["version"]), version)
        return bool(versions)


RULES = Book("rules", tables.RULE_VERSIONS, tables.RULES_IN_FORCE, channels.VERSION_PARTS, channels.VERSIONS)
ADS = Book("ads", tables.AD_VERSIONS, tables.ADS_IN_FORCE, channels.ADS_PARTS, channels.ADS_VERSIONS)
BOOKS = {book.name: book for book in (RULES, ADS)}


def version_key(number: int) -> str:
    return f"{number:06}"


# Requests.


class Filing(NamedTuple):
    """A file that has been checked, ready to be sent."""

    book: Book
    packed: str
    # `text`, and any `lists` by name. With None, the digest alone decides whether the file is a new one.
    source: Mapping[str, Any] | None
    # What the version's row says of the file. Its `digest` is equal for files that mean the same.
    about: Mapping[str, Any]

    def messages(self, id_: str, reason: str, time_ms: int, actor: str | None, **more: Any) -> Messages:
        """The channel, shard and items to send, in order. A repeated `id_` does nothing.

        `more` may have `from_version`, the version that must still be the newest, or a `look`.
        """
        packed, source = _cut(self.packed), _cut(to_stored(self.source) if self.source else "")
        request = {"id": id_, "reason": reason, "time_ms": time_ms, "actor": actor, **self.about, **more}
        request |= {"book": self.book.name, "content": self.content()}
        yield channels.RULE_REQUESTS, 0, [request | {"parts": len(packed), "source_parts": len(source)}]
        for index, text in enumerate(packed + source):
            yield channels.FILE_PARTS, 0, [(id_, index, text)]

    def content(self) -> str | None:
        """Equal only for files that are the same to the last comment."""
        return None if self.source is None else digest_of(self.source)


def _cut(text: str) -> list[str]:
    return [text[first : first + _PART_CHARACTERS] for first in range(0, len(text), _PART_CHARACTERS)]


def file_rules(file: RuleFile, source: Mapping[str, Any] | None) -> Filing:
    rules = [{"name": rule.name, "mode": rule.mode, "digest": rule.digest} for rule in file.rules]
    return Filing(RULES, file.pack(), source, {"digest": file.digest, "rules": rules})


def apply_messages(file: RuleFile, id_: str, reason: str, time_ms: int, actor: str | None = None) -> Messages:
    """The messages that apply rules on the driver, which has no use for their source."""
    return file_rules(file, None).messages(id_, reason, time_ms, actor)


# The agent on shard 0.


def read_book(view: View, book: Book = RULES) -> dict[str, Any]:
    """The `newest` version, the highest number of a rule so far, and the ids of the requests that wait."""
    state: dict[str, Any] = view.rows(RULEBOOK).get(
        book.name, {"newest": None, "last_number": 0, "queue": []}
    )
    return state


def keep_books(batch: Batch) -> None:
    states = {name: read_book(batch, book) for name, book in BOOKS.items()}
    _take_requests(batch, states)
    for name, state in states.items():
        if state["queue"]:
            _advance(batch, BOOKS[name], state)
            batch.rows(RULEBOOK).put(name, state)


def _take_requests(batch: Batch, states: dict[str, Any]) -> None:
    """A request joins its queue with the last part of its file."""
    requests = batch.rows(RULE_REQUESTS)

    def store(row: dict[str, Any]) -> None:
        if row["stored"] == row["parts"] + row.get("source_parts", 0):
            row["drop_ms"] = None
            states[row.get("book", RULES.name)]["queue"].append(row["id"])
        requests.put(row["id"], row)

    for request in batch.received(channels.RULE_REQUESTS).get("", ()):
        if requests.get(request["id"]) is None:
            store({**request, "stored": 0, "sent": 0, "version": None, "drop_ms": batch.now_ms + DAY_MS})
    for id_, index, text in batch.received(channels.FILE_PARTS).get("", ()):
        if (row := requests.get(id_)) and index == row["stored"]:
            table = RULE_FILES if index < row["parts"] else FILE_SOURCES
            batch.rows(table).put(join_key(id_, f"{index:04}"), text)
            store(row | {"stored": index + 1})


def _advance(batch: Batch, book: Book, state: dict[str, Any]) -> None:
    """Take one step with the oldest request. Nothing else numbers a version, so its checks cannot race."""
    request = batch.rows(RULE_REQUESTS).get(state["queue"][0])
    newest = state["newest"] or {"version": 0, "digest": RuleFile("", ()).digest, "rules": []}
    is_refused = request.get("from_version") not in (None, newest["version"])
    if is_refused or _changes_nothing(request, newest, state):
        request |= {"version": newest["version"], "changed": False, "refused": is_refused}
        request["drop_ms"] = batch.now_ms
    elif request["sent"] < request["parts"]:
        text = batch.rows(RULE_FILES).get(join_key(request["id"], f"{request['sent']:04}"))
        batch.broadcast(book.parts_channel, [(newest["version"] + 1, request["sent"], text)])
        request["sent"] += 1
    elif _must_wait(batch, book, newest["version"]):
        batch.wake_at(batch.now_ms + _RETRY_MS)
        return
    else:
        _publish(batch, book, state, request, newest)
    batch.rows(RULE_REQUESTS).put(request["id"], request)
    if request["version"] is not None:
        state["queue"].pop(0)
        if "look" in request:
            _note_look(batch, state, request)
        _drop_unused_files(batch)
    batch.wake_at(batch.now_ms)


def _changes_nothing(request: dict[str, Any], newest: dict[str, Any], state: dict[str, Any]) -> bool:
    # ADFLOW_ADS is compared with its own last content, and not with what was applied by hand since.
    look, last_content = request.get("look"), state.get("watched", {}).get("content")
    if look and (not request["parts"] or look["content"] == last_content):
        return True
    return request["digest"] == newest["digest"] and request.get("content") in (None, newest.get("content"))


def _must_wait(batch: Batch, book: Book, version: int) -> bool:
    """A new version waits while a day is closing, since every shard must close it under the same one."""
    if book is ADS and not version:
        return False  # After an upgrade it is the day that waits: see `pricing.may_close`.
    step = f"close {book.versions_channel.stage}"
    return any(entry["step"] == step for _, entry in batch.rows(CALENDAR).scan(batch.job))


def _publish(
    batch: Batch, book: Book, state: dict[str, Any], request: dict[str, Any], old: dict[str, Any]
) -> None:
    request |= {"version": old["version"] + 1, "changed": True}
    row = {name: request.get(name) for name in ("version", "id", "reason", "time_ms", "actor", "digest")}
    row["content"] = request.get("content")
    if book is RULES:
        numbers = {rule["digest"]: rule["number"] for rule in old["rules"]}
        for rule in request["rules"]:
            if rule["digest"] not in numbers:
                numbers[rule["digest"]] = state["last_number"] = state["last_number"] + 1
        row["rules"] = [rule | {"number": numbers[rule["digest"]]} for rule in request["rules"]]
    else:
        row |= {"ads": request["ads"], "file": request.get("look", {}).get("file")}
    state["newest"] = row
    batch.broadcast(book.versions_channel, [row])


def _note_look(batch: Batch, state: dict[str, Any], request: dict[str, Any]) -> None:
    """Tell every shard what ADFLOW_ADS last held, and which host has seen which saving of it."""
    look, old = request["look"], state.get("watched", {"content": None, "looks": []})
    state["watched"] = {
        "content": look["content"] if request["parts"] else old["content"],
        "looks": [*old["looks"], [look["host"], look["stamp"], request["id"]]][-_LOOKS:],
    }
    batch.broadcast(channels.ADS_WATCHED, [state["watched"]])


def _drop_unused_files(batch: Batch) -> None:
    """Delete the files that made no version, and those that have stayed incomplete."""
    requests = batch.rows(RULE_REQUESTS)
    for id_, row in list(requests.scan()):
        if not row.get("changed") and row["drop_ms"] is not None and row["drop_ms"] <= batch.now_ms:
            for table in (RULE_FILES, FILE_SOURCES):
                batch.rows(table).update({key: None for key, _ in batch.rows(table).scan(id_)})
            # A request that was answered stays, so that a repeat of it gets the same answer.
            may_recur = row["version"] is not None and "look" not in row
            requests.put(id_, row | {"drop_ms": None} if may_recur else None)


def versions_on_the_way(view: View, *books: Book) -> int:
    """Over all shards this adds up to 0 once no request waits, and each shard has the newest versions."""
    total = 0
    for book in books or BOOKS.values():
        # Only shard 0 knows of these.
        state = read_book(view, book)
        newest = state["newest"]["version"] if state["newest"] else 0
        total += len(state["queue"]) + newest * view.settings.partitions - book.number(view)
    return total
