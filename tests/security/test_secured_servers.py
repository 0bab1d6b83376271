"""TLS, passwords and rights on real servers. The rights granted are read from docs/guide/deployment.md."""

import asyncio
import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest

from adflow.errors import UserError
from adflow.runtime.kafka.clients import connected, new_admin
from tests.support import own_mysql, own_redis, until, until_equal
from tests.support.app import run_sql
from tests.support.secured import PASSWORD, Certificates, secured_kafka
from tests.support.tokens import CLIENT_SECRET

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/guide/deployment.md").read_text()
INPUTS = ("click", "search", "measurement", "action", "user")
CLICKS = [f"2020-08-15 09:00:00,河北,唐山,{user},42" for user in (1, 2, 2, 2, 2)]
ODD_PASSWORD = "p@ss/w#rd?密"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def broker(tmp_path_factory, certificates):
    with secured_kafka(tmp_path_factory.mktemp("kafka"), certificates) as broker:
        yield broker


@pytest.fixture
def app(make_app, broker):
    return make_app(kafka=broker.address, redis_url=None, mysql_url=None, ban_threshold=3, tidy=False)


@pytest.fixture
def secured_app(make_app, broker, certificates, tmp_path):
    """Its outputs take it only over TLS, with the manual's rights. The test itself comes in freely."""
    cert, key, ca = certificates.server_cert, certificates.server_key, certificates.ca
    redis = own_redis(tmp_path / "redis")
    redis.options = ["--tls-port", str(redis.port + 1), "--tls-ca-cert-file", ca]
    redis.options += ["--tls-cert-file", cert, "--tls-key-file", key]
    with redis, own_mysql(tmp_path / "mysql", [f"--ssl-cert={cert}", f"--ssl-key={key}"]) as mysql:
        app = make_app(kafka=broker.address, redis_url=redis.url, mysql_url=mysql.url, tidy=False)
        rule = re.search("ACL SETUSER .*", MANUAL)[0]
        app.redis.execute_command(
            *rule.replace("PASSWORD", ODD_PASSWORD).replace("PREFIX", app.redis_prefix).split()
        )
        account = "writer@'127.0.0.1'"
        run_sql(mysql.url, f"CREATE USER {account} IDENTIFIED BY %s REQUIRE SSL", [ODD_PASSWORD])
        grant = re.search("GRANT .*", MANUAL)[0]
        run_sql(mysql.url, grant.replace("adflow", app.id).replace("USER", account))
        login = f"{quote(ODD_PASSWORD, safe='')}@127.0.0.1"
        client = f"ssl_certfile={certificates.client_cert}&ssl_keyfile={certificates.client_key}"
        app.values |= {
            "redis_url": f"rediss://adflow:{login}:{redis.port + 1}/0?ssl_ca_certs={ca}&{client}",
            "mysql_url": f"mysql://writer:{login}:{mysql.port}/{app.id}?ssl_ca={ca}",
            "ban_threshold": 3,
        }
        yield app


def grant_as_in_the_manual(broker, app, user, inputs=INPUTS):
    names = {
        "`APP-`": [f"{app.id}-"],
        "`APP`": [app.id],
        "`APP-agents`": [f"{app.id}-agents"],
        "each input topic": [app.topic(kind) for kind in inputs],
        "the enriched topic": [app.topic("enriched")],
    }
    rows = re.findall(r"^\| (\w+) \| (literal|prefixed) \| (.+?) \| (.+?) \|", MANUAL, re.MULTILINE)
    for resource, pattern, name, operations in rows:
        for each in names[name]:
            broker.allow(user, resource, pattern, each, operations.split(", "))


def failures(app, **settings):
    done = app.run("check", "--json", check=False, **settings)
    if "Traceback" in done.stderr:
        pytest.fail(done.stderr)
    checks = json.loads(done.stdout)["checks"]
    return {check["subject"]: check["text"] for check in checks if check["level"] == "failure"}


async def connect(settings):
    async with connected(settings, new_admin(settings)):
        pass


def ledger(worker):
    totals = worker.get("/api/ledger")["ledger"]
    return totals["valid"], totals["invalid"]


def test_only_one_module_makes_kafka_clients():
    makes_one = re.compile(r"AIOKafka(Consumer|Producer|AdminClient|Client)\(")
    makers = [path for path in (ROOT / "adflow").rglob("*.py") if makes_one.search(path.read_text())]
    assert makers == [ROOT / "adflow/runtime/kafka/clients.py"]


def test_everything_works_over_tls_with_only_the_manuals_rights(secured_app, broker):
    app = secured_app
    app.values |= broker.settings("SASL_SSL", "SCRAM-SHA-512", "alice")
    for kind in (*INPUTS, "enriched"):
        app.topics.create(app.topic(kind))
    refused = failures(app)
    assert "grant Write" in refused["transactions"] and "grant Read" in refused[f"group {app.id}"]
    assert "grant Delete and Read and Write" in refused[f"topic {app.id}-shuffle"]

    grant_as_in_the_manual(broker, app, "alice")
    app.send("click", CLICKS)
    app.send("measurement", ["1,-80"])
    until_equal(lambda: failures(app), {})
    worker = app.worker(join_wait=0)
    until_equal(lambda: app.sql("SELECT click_count, invalid_count FROM ad_stat"), [(1, 4)])
    until_equal(lambda: app.redis.smembers(f"{app.redis_prefix}ads:blacklist"), {"2"})
    until(lambda: app.topics.read(app.topic("enriched")))
    app.run("blacklist", "unban", "2", "--reason", "a test")
    until_equal(lambda: app.sql("SELECT click_count, invalid_count FROM ad_stat"), [(5, 0)])
    app.run("resync")
    until(lambda: app.run("verify"))
    # A worker publishes its positions a little after it has committed.
    until(lambda: app.topics.admin(lambda admin: admin.list_consumer_group_offsets(app.id)))
    assert worker.stop() == 0
    assert not re.search(f"WARNING|ERROR|{PASSWORD}", worker.log)

    app.values["jobs"] = "clicks"  # Fewer topics for each further check to sample.
    wrong = {
        name: app.values[name].replace("/ca.pem", "/other-ca.pem") for name in ("redis_url", "mysql_url")
    }
    refused = failures(app, **wrong)
    assert "not trusted" in refused["Redis"] and "not trusted" in refused["MySQL"]
    refused = failures(app, **{name: app.values[name].replace("p%40", "q%40") for name in wrong})
    assert "refused the login" in refused["Redis"] and "refused the login" in refused["MySQL"]

    app.run("reset", "--yes")
    assert not [topic for topic in app.topics.names() if topic.startswith(app.id)]


@pytest.mark.parametrize(
    "login", [("SSL",), ("SASL_PLAINTEXT", "PLAIN"), ("SASL_SSL", "SCRAM-SHA-256")], ids="-".join
)
def test_each_kind_of_login_feeds_and_counts(app, broker, login):
    app.values |= broker.settings(*login)
    worker = app.worker(wait=False, jobs="clicks")
    app.run("feed", "clicks", "-", stdin="\n".join(CLICKS))
    worker.wait_ready()
    until_equal(lambda: ledger(worker), (1, 4))


def test_a_wrong_login_or_certificate_is_named(app, broker, certificates):
    scram, mutual = broker.settings("SASL_SSL", "SCRAM-SHA-256"), broker.settings("SSL")
    for settings, fix in [
        (scram | {"kafka_password": "mistaken-word"}, "ADFLOW_KAFKA_PASSWORD"),
        (
            scram | {"kafka_password": "mistaken-word", "kafka_sasl_mechanism": "PLAIN"},
            "ADFLOW_KAFKA_PASSWORD",
        ),
        (scram | {"kafka_ca_file": certificates.other_ca}, "ADFLOW_KAFKA_CA_FILE"),
        (mutual | {"kafka_cert_file": None}, "ADFLOW_KAFKA_CERT_FILE"),
        (mutual | {"kafka_security": "PLAINTEXT"}, "hangs up; check ADFLOW_KAFKA_SECURITY"),
        (scram | {"kafka_security": "SSL"}, "hangs up; check ADFLOW_KAFKA_SECURITY"),
        (scram | {"kafka": broker.address}, "hangs up; check ADFLOW_KAFKA_SECURITY"),
        (scram | {"kafka": broker.address, "kafka_security": "SASL_PLAINTEXT"}, "takes no password"),
    ]:
        with pytest.raises(UserError, match=fix) as error:
            asyncio.run(connect(app.settings(**settings)))
        assert "mistaken-word" not in str(error.value)

    worker = app.worker(wait=False, **scram | {"kafka_password": "mistaken-word"})
    assert worker.wait() == 1
    assert "ADFLOW_KAFKA_PASSWORD" in worker.log
    assert not re.search("Traceback|mistaken-word", worker.log)


def test_a_forbidden_or_uncreatable_topic_pauses_only_its_own_job(app, broker):
    app.values |= broker.settings("SASL_PLAINTEXT", user="bob")
    grant_as_in_the_manual(broker, app, "bob", inputs=("click", "action", "user"))
    app.send("search", ["2020-08-15\t火锅\t1\t北京"])  # Hidden from bob.
    app.send("measurement", ["1,-80"])  # Seen, but not to be read.
    broker.allow("bob", "Topic", "literal", app.topic("measurement"), ["Describe"])
    for kind in ("enriched", "user"):  # The actions are allowed, but missing.
        app.topics.create(app.topic(kind))
    app.send("click", CLICKS)

    worker = app.worker()
    until_equal(lambda: ledger(worker), (1, 4))
    for job, kind in (("searches", "search"), ("enrichment", "measurement"), ("sessions", "action")):
        until(lambda job=job, kind=kind: re.search(f"The {job} job is paused.*{app.topic(kind)}", worker.log))
    assert app.topic("search") in app.run("status", check=False).stdout
    assert failures(app).keys() == {
        f"topic {app.topic(kind)}" for kind in ("search", "measurement", "action")
    }
    app.send("click", CLICKS[:1])
    until_equal(lambda: ledger(worker), (2, 4))

    broker.allow("bob", "Topic", "literal", app.topic("search"), ["Read"])
    until(lambda: worker.get("/api/keywords")["days"])
    assert "Traceback" not in worker.log


@pytest.fixture
def oauth_worker(app, broker, monkeypatch):
    """It has counted CLICKS, with tokens that the broker takes for 8 seconds."""
    monkeypatch.setattr(broker.tokens, "life_s", 4)
    app.values |= broker.oauth_settings() | {"jobs": "clicks", "kafka_oauth_extensions": "cluster=lkc-1"}
    app.run("feed", "clicks", "-", stdin="\n".join(CLICKS))
    worker = app.worker()
    until_equal(lambda: ledger(worker), (1, 4))
    yield worker
    assert "Traceback" not in worker.log
    assert not [secret for secret in (CLIENT_SECRET, *broker.tokens.issued) if secret in worker.log]


def test_a_worker_outlives_its_oauth_tokens_without_a_restart(app, broker, oauth_worker):
    issued = len(broker.tokens.issued)
    until(lambda: len(broker.tokens.issued) >= issued + 4)
    app.send("click", CLICKS[:1])
    until_equal(lambda: ledger(oauth_worker), (2, 4))
    assert "Restarting" not in oauth_worker.log
    assert oauth_worker.log.count("Ready") == 1


@pytest.mark.slow
def test_an_outage_of_the_token_server_loses_nothing(app, broker, oauth_worker, monkeypatch):
    monkeypatch.setattr(broker.tokens, "is_down", True)
    until(lambda: "gave no token (HTTP 503)" in oauth_worker.log)
    app.send("click", CLICKS[:1])
    broker.tokens.is_down = False
    until_equal(lambda: ledger(oauth_worker), (2, 4))


def test_a_wrong_oauth_login_is_named(app, broker, certificates):
    right = broker.oauth_settings()
    asyncio.run(connect(app.settings(**right)))
    for wrong, fix in [
        ({"kafka_oauth_client_secret": "mistaken-word"}, "invalid_client.*ADFLOW_KAFKA_OAUTH_CLIENT_SECRET"),
        ({"kafka_oauth_scope": "forged"}, "refused the token"),
        ({"kafka_oauth_ca_file": certificates.other_ca}, "not trusted.*ADFLOW_KAFKA_OAUTH_CA_FILE"),
        ({"kafka_oauth_token_url": broker.tokens.url}, "HTTP 404.*ADFLOW_KAFKA_OAUTH_TOKEN_URL"),
        ({"kafka": broker.settings("SASL_SSL")["kafka"]}, "accepts OAUTHBEARER"),
    ]:
        with pytest.raises(UserError, match=fix) as error:
            asyncio.run(connect(app.settings(**right | wrong)))
        assert "mistaken-word" not in str(error.value)
