"""Servers that answer, but that adflow cannot rely on."""

import ssl

import pytest
from redis import Redis

from adflow.errors import UserError
from adflow.outputs.mysql.output import MySQLOutput, unfit_server
from adflow.outputs.redis.output import RedisOutput
from adflow.settings import Settings
from tests.support import free_port, own_mysql, own_redis, until
from tests.support.app import run_sql


async def findings(kind, **settings):
    async with kind.connect(Settings(_env_file=None, **settings)) as output:
        return {finding.subject: finding async for finding in output.check()}


async def test_a_redis_that_may_evict_the_keys_gets_a_warning(tmp_path):
    with own_redis(tmp_path, ["--maxmemory", "100mb"]) as server, Redis.from_url(server.url) as client:
        client.config_set("maxmemory-policy", "volatile-lru")
        assert "Redis memory" not in await findings(RedisOutput, redis_url=server.url)
        client.config_set("maxmemory-policy", "allkeys-lru")
        warning = (await findings(RedisOutput, redis_url=server.url))["Redis memory"]
        assert warning.level == "warning" and "allkeys-lru" in warning.text
        client.execute_command("ACL", "SETUSER", "default", "-info")
        assert list(await findings(RedisOutput, redis_url=server.url)) == ["Redis", "Redis keys"]


async def test_a_redis_cluster_of_one_shard_is_named(tmp_path):
    options = ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
    with own_redis(tmp_path, options) as server, Redis.from_url(server.url) as client:
        client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        until(lambda: "ok" in str(client.execute_command("CLUSTER INFO")).split("cluster_slots")[0])
        with pytest.raises(UserError, match="Redis Cluster"):
            await findings(RedisOutput, redis_url=server.url)


@pytest.mark.slow
async def test_a_binary_log_of_statements_is_named(tmp_path):
    with own_mysql(tmp_path, ["--log-bin=binlog", "--server-id=1", "--binlog-format=STATEMENT"]) as server:
        with pytest.raises(UserError, match="binlog_format to ROW"):
            await findings(MySQLOutput, mysql_url=server.url)
        run_sql(server.url, "SET GLOBAL binlog_format = 'MIXED'")
        assert (await findings(MySQLOutput, mysql_url=server.url))["MySQL"].level == "ok"


@pytest.mark.parametrize(
    ("version", "variables", "cause"),
    [
        ("8.0.11-TiDB-v8.5.0", {}, "TiDB"),
        ("8.4.3-3.1", {"pxc_strict_mode": "ENFORCING"}, "pxc_strict_mode"),
        ("8.4.3-3.1", {"pxc_strict_mode": "PERMISSIVE"}, None),
        ("8.4.3", {"log_bin": "OFF", "binlog_format": "STATEMENT"}, None),
    ],
)
def test_other_servers_are_told_by_their_version_and_variables(version, variables, cause):
    found = unfit_server(version, variables)
    assert found is None if cause is None else cause in found


@pytest.mark.parametrize(("query", "is_strict"), [("", True), ("?ssl_ca_certs=ca.pem", False)])
async def test_a_ca_file_that_is_named_for_redis_is_not_checked_strictly(monkeypatch, query, is_strict):
    contexts = []

    def as_in_python_3_13():
        contexts.append(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations = lambda **_: None
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    with pytest.raises(UserError, match="cannot reach"):
        await findings(RedisOutput, redis_url=f"rediss://127.0.0.1:{free_port()}/0{query}")
    assert {bool(context.verify_flags & ssl.VERIFY_X509_STRICT) for context in contexts} == {is_strict}
