"""Each file in `backups` was written by an earlier `adflow backup`, and must restore whole.

Never replace a released one. To add one, run `python -m tests.promises.test_backups FILE`.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.chaos.comparisons import differences, in_mysql
from tests.jobs.enrichment.workload import write_file
from tests.recount.clicks import Recount
from tests.support import App, Servers, until, until_equal

NOON_MS = 1_597_492_800_000  # 2020-08-15 UTC
# The backup's days stay open however old the file is.
SETTINGS = {
    "ban_threshold": 3,
    "keep_days": 36_000,
    "history_days": 36_000,
    "join_wait": 10**9,
    "click_fields": "ip=ip",
}
RULES = '[rules.busy_ip]\nkind = "limit"\nby = ["ip"]\nover = 2\nper = "day"\n'


def click(user, ad, ip=None):
    return json.dumps({"time": NOON_MS, "province": "河北", "city": "保定", "user": user, "ad": ad, "ip": ip})


CLICKS = [
    *[click("bot", "1")] * 4,
    *[click("near", "2")] * 3,
    *[click(user, "3", "192.0.2.1") for user in ("ann", "bob")],
    *[click(user, ad) for user in ("banned", "pending", "eve") for ad in "1234"],
]


def write_backup(path):
    from adflow.engine.state.table import shard_of
    from adflow.jobs.clicks.channels import COMMANDS
    from adflow.runtime.repartition import encode_record

    with (
        TemporaryDirectory() as folder,
        Servers(folder) as servers,
        App(folder, servers.kafka, resource_dir=Path(folder, "resources"), **SETTINGS) as app,
    ):
        app.values["resource_dir"].mkdir()
        write_file(app.values["resource_dir"], "a.csv", [f"1,71,{NOON_MS}"])
        app.send("click", [*CLICKS, "no click"], partitions=3)
        app.send("search", [f"{NOON_MS}\t火锅\t{user}\t北京" for user in ("ann", "bob")])
        app.send("action", [f"2020-08-15\tann\ts1\t7\t{NOON_MS}\t火锅" + "\tnull" * 6 + "\t3"])
        app.send("measurement", [f"{key},-80,{NOON_MS}" for key in (1, 2)])
        worker = app.worker()
        app.run("rules", "apply", "-", "--reason", "a busy IP", stdin=RULES)
        worker.post("/api/blacklist/banned/ban", {"reason": "by hand", "day": "2020-08-15"})
        until_equal(lambda: worker.get("/api/ledger")["ledger"]["invalid"], 8)
        until(lambda: worker.get("/api/enrichment")["enrichment"]["events"]["matched"])
        until(lambda: worker.get("/api/keywords")["days"] and worker.post("/api/sessions")["sessions"])
        assert worker.stop() == 0
        # This message is in the backup unread.
        ban = {"id": "1", "user": "pending", "action": "ban", "reason": "unread", "time_ms": NOON_MS}
        [(key, value)] = encode_record(COMMANDS.record(shard := shard_of("pending", 4), [ban]))
        app.topics._kcat("-P", "-t", f"{app.id}-shuffle", "-p", str(shard), "-k", key, data=value)
        app.run("backup", path)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).with_name("backups").glob("version-*")), ids=lambda path: path.stem
)
def test_an_earlier_backup_restores(file, make_app, tmp_path):
    app = make_app(partitions=3, resource_dir=tmp_path, **SETTINGS)
    assert "ADFLOW_START_FROM" in app.run("restore", file, "--yes").stdout
    rejects = [json.loads(line)["value"] for line in app.topics.read(f"{app.id}-rejects")]
    assert rejects == ([] if file.stem == "version-1" else ["no click"])
    # Each of these takes stored clicks back: by the threshold, and by the rule.
    later = [click("near", "2"), click("carl", "3", "192.0.2.1")]
    app.send("click", later)
    app.send("search", [f"{NOON_MS}\t火锅\t{user}\t北京" for user in ("bob", "carl")])
    write_file(tmp_path, "b.csv", [f"2,72,{NOON_MS}"])
    worker = app.worker()

    recount = Recount(3).add(CLICKS + later).apply(RULES)
    for user in ("banned", "pending"):
        recount.command(user, "ban", NOON_MS)
    expected = recount.ledger(rejected=1)
    until(lambda: worker.get("/api/ledger")["ledger"].items() >= expected.items())
    until_equal(lambda: differences(in_mysql(app, recount)), [])
    assert [command["reason"] for command in worker.get("/api/blacklist/banned")["history"]] == ["by hand"]
    until_equal(lambda: worker.get("/api/keywords")["days"][0]["keywords"][0]["users"], 3)
    assert worker.post("/api/sessions")["sessions"] == 1
    until_equal(
        lambda: [json.loads(value)["enodeb_id"] for value in app.topics.read(app.topic("enriched"))], ["72"]
    )


if __name__ == "__main__":
    write_backup(Path(sys.argv[1]).resolve())
