"""A backup file gives back exactly what was written, or is refused."""

from random import Random

import pytest

from adflow.admin.moving import backup_file
from adflow.admin.moving.backup_file import Header, drafting, open_backup, write_backup
from adflow.admin.moving.snapshot import Page, new_snapshot
from adflow.errors import UserError
from adflow.runtime.manifest import FORMAT_VERSION, succeeds, successor

HEADER = Header("app", 5, {"format": 1}, {})
PAGES = [
    Page(0, ["U北京\tx".encode(), b"Uy"], [b"[1]", b"2"]),
    Page(3, [b"screen"], [b"[]"], is_messages=True),
]


def write(path, header=HEADER, pages=PAGES):
    with drafting(path) as file:
        write_backup(file, header, iter(pages))
    return path


def read(path):
    with open_backup(path) as backup:
        return backup.header, list(backup.pages())


def test_a_change_of_any_byte_or_of_the_length_is_refused(tmp_path):
    path = write(tmp_path / "whole")
    assert read(path) == (HEADER, PAGES)
    assert path.stat().st_mode & 0o777 == 0o600
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:size] for size in range(len(whole))), whole + b"\n", whole * 2]:
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"damaged|file version 3"), open_backup(path):
            pass


def test_a_newer_version_or_format_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=f"newer adflow, in format {FORMAT_VERSION + 1}"):
        read(write(tmp_path / "b", Header("app", 5, {"format": FORMAT_VERSION + 1}, {})))
    with monkeypatch.context() as later:
        later.setattr(backup_file, "VERSION", backup_file.VERSION + 1)
        write(tmp_path / "b")
    with pytest.raises(UserError, match="newer adflow, in file version"):
        read(tmp_path / "b")


def test_a_backup_that_fails_leaves_the_earlier_file(tmp_path):
    path = write(tmp_path / "b")
    with pytest.raises(UserError, match="did not write"):
        write(path, pages=[Page(0, [b"U\n"], [b"1"])])
    assert read(path) == (HEADER, PAGES)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(UserError, match="cannot write"):
        write(tmp_path / "no folder" / "b")


def test_a_snapshot_on_disk_keeps_its_rows_and_the_order_of_its_messages(tmp_path):
    random = Random(0)
    rows = {b"%c%d" % (random.choice(b"#Uu~"), n): b"%d" % n for n in range(30_000)}
    messages = [(random.choice([b"a", b"z"]), b"%d" % n) for n in range(500)]
    with new_snapshot(2) as first, new_snapshot(2) as second:
        first.add(Page(1, list(rows), list(rows.values())))
        for key, value in messages:
            first.add(Page(1, [key], [value], is_messages=True))
        for page in read(write(tmp_path / "b", pages=first.pages()))[1]:
            second.add(page)
        taken = [
            pair for p in iter(lambda: second.take_messages(1), None) for pair in zip(*p[1:3], strict=True)
        ]
        assert taken == messages
        assert {k: v for page in second.pages() for k, v in zip(page.keys, page.values, strict=True)} == rows


def test_only_a_later_state_of_the_same_app_succeeds_another():
    first, stranger = "f" * 32, "0" * 32
    second = successor(first, 1000)
    third = successor(second, 5)  # The clock has gone back.
    epochs = [stranger, first, second, third]
    pairs = {(later, earlier) for later in epochs for earlier in epochs if succeeds(later, earlier)}
    assert pairs == {(second, first), (third, first), (third, second)}
