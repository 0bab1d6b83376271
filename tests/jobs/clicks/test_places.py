"""A place from the address, by small databases that the tests write."""

import gzip
import json
import random
import time
from ipaddress import ip_address, ip_network

import polars as pl
import pytest
from mmdb_writer import MMDBWriter, TreeWriter
from netaddr import IPSet

from adflow.errors import UserError
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.places import Places
from tests.jobs.clicks.world import NOON
from tests.support import until

NOWHERE = ("unknown", "unknown")


def record(province, city):
    names = {"subdivisions": [{"names": {"en": province}}, {"names": {"en": "a county"}}]} if province else {}
    return names | ({"city": {"names": {"en": city}}} if city else {})


def write_database(path, records, ip_version=6):
    writer = MMDBWriter(ip_version=ip_version, ipv4_compatible=ip_version == 6, database_type="Test-City")
    for network, content in records.items():
        writer.insert_network(IPSet([str(network)]), content)
    writer.to_db_file(str(path))
    return path


def filled(places, rows):
    frame = pl.DataFrame(rows, dict.fromkeys(["ip", "province", "city"], pl.String), orient="row")
    return places.fill(frame).select("province", "city").rows()


@pytest.mark.parametrize("record_size", [24, 28, 32])
@pytest.mark.parametrize("ip_version", [4, 6])
def test_each_address_gets_the_place_of_its_network(tmp_path, monkeypatch, ip_version, record_size):
    monkeypatch.setattr(TreeWriter, "_adjust_record_size", lambda self: _set_size(self, record_size))
    rng, networks = random.Random(record_size), {}
    for number in range(1, 120):
        is_ipv6 = ip_version == 6 and number % 2
        start = (
            (0x2001_0000 + number << 96) + rng.getrandbits(96)
            if is_ipv6
            else (number << 24) + rng.getrandbits(24)
        )
        network = ip_network((start, rng.randint(32, 128) if is_ipv6 else rng.randint(8, 32)), strict=False)
        networks[network] = (rng.choice([f"省{number % 7}", None]), f"city{number % 50}")
    file = write_database(
        tmp_path / "a.mmdb", {n: record(*place) for n, place in networks.items()}, ip_version
    )
    places = Places(file, "en")
    assert places._reader.metadata().record_size == record_size
    for _ in range(3):
        addresses = [ip_address("2001:db8::1")]
        for network in rng.sample(list(networks), 60):
            addresses += [network[0] - 1, network[0], network[-1], network[-1] + 1]
        expected = [next((p for n, p in networks.items() if ip in n), NOWHERE) for ip in addresses]
        found = filled(places, [(str(ip), *NOWHERE) for ip in addresses])
        assert found == [(province or "unknown", city) for province, city in expected]


def _set_size(tree, record_size):
    tree.record_size, tree.data_offset = record_size, record_size * 2 / 8 * tree._node_counter


def test_a_place_of_its_own_stays_and_a_name_falls_back_to_english(tmp_path):
    names = {
        "subdivisions": [{"names": {"en": "Beijing", "zh-CN": "北京"}}],
        "city": {"names": {"en": "Miyun"}},
    }
    records = {
        "192.0.2.0/24": names,
        "198.51.100.0/24": record("a\tb", " c "),
        "203.0.113.0/24": {"city": "x"},
    }
    places = Places(write_database(tmp_path / "a.mmdb", records), "zh-CN")
    rows = [("192.0.2.1", *NOWHERE), ("192.0.2.1", "own", "unknown"), ("192.0.2.1", "unknown", "own")]
    rows += [(None, *NOWHERE), ("198.51.100.1", *NOWHERE), ("203.0.113.1", *NOWHERE)]
    assert filled(places, rows) == [
        ("北京", "Miyun"),
        rows[1][1:],
        rows[2][1:],
        NOWHERE,
        ("unknown", "c"),
        NOWHERE,
    ]


def test_a_wrong_file_is_refused_with_its_cause(tmp_path):
    good = write_database(tmp_path / "good.mmdb", {"192.0.2.0/24": record("p", "c")}).read_bytes()
    countries = write_database(tmp_path / "c.mmdb", {"192.0.2.0/24": {"country": {"names": {"en": "x"}}}})
    for content, language, cause in [
        (None, "en", "cannot be read: No such file"),
        (b"", "en", "not a whole MaxMind DB"),
        (good[: len(good) // 2], "en", "not a whole MaxMind DB"),
        (good[len(good) // 2 :], "en", "not a whole MaxMind DB"),
        (gzip.compress(good), "en", "not a whole MaxMind DB"),
        (countries.read_bytes(), "en", "has no cities"),
        (good, "fr", "no names in fr; set ADFLOW_GEOIP_LANGUAGE to one of en"),
    ]:
        if content is not None:
            (tmp_path / "x.mmdb").write_bytes(content)
        with pytest.raises(UserError, match=f"ADFLOW_GEOIP.*x.mmdb.*{cause}"):
            Places(tmp_path / "x.mmdb", language)


def test_a_file_without_a_mapped_address_is_named(make_world, tmp_path, caplog):
    make_world(geoip=write_database(tmp_path / "a.mmdb", {"192.0.2.0/24": record("p", "c")}))
    assert "places no click until ADFLOW_CLICK_FIELDS" in caplog.text


def line(id_, time_ms, ip="192.0.2.1"):
    return json.dumps({"time": time_ms, "user": "u", "ad": "1", "id": id_, "ip": ip})


async def test_a_newer_file_changes_no_count_and_a_resend_is_still_one(make_world, tmp_path):
    file = write_database(tmp_path / "a.mmdb", {"192.0.2.0/24": record("Old", "Town")})
    world = make_world(geoip=file, click_fields="id=id,ip=ip")
    file.write_bytes(b"An update in place has begun.")
    world.feed_values([line("a", NOON), line("b", NOON + 1, "10.0.0.1")])
    world.driver.settle()
    write_database(file, {"192.0.2.0/24": record("New", "City")})
    world.restart()
    world.feed_values([line("a", NOON), line("a", NOON + 5), line("c", NOON + 2)])
    world.driver.settle()
    totals = await ledger(world.driver)
    assert [totals[name] for name in ("valid", "invalid", "duplicate")] == [3, 1, 1]
    assert {tuple(key.split("\t")[2:]): row for key, row in world.rows("counts")} == {
        ("Old", "Town"): [1, 0],
        ("New", "City"): [2, 1],
        NOWHERE: [1, 0],
    }


@pytest.mark.slow
def test_verify_agrees_with_the_same_file_and_with_a_newer_one(make_app, tmp_path):
    file = write_database(tmp_path / "a.mmdb", {"192.0.2.0/24": record("Old", "Town")})
    app, now_ms = make_app(jobs="clicks", geoip=file, click_fields="id=id,ip=ip"), int(time.time() * 1000)
    app.send_lines("click", [line(f"id{n}", now_ms - n, f"192.0.{2 + n % 2}.1") for n in range(20)])
    worker = app.worker()
    until(lambda: worker.get("/api/ledger")["ledger"]["valid"] == 20)
    assert {row["province"] for row in worker.get("/api/counts")["counts"]} == {"Old", "unknown"}
    assert "were placed" not in app.run("verify").stdout
    write_database(file, {"192.0.2.0/24": record("New", "City")})
    assert "were placed by this command's ADFLOW_GEOIP" in " ".join(app.run("verify").stdout.split())
