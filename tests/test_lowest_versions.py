"""The lowest version that pyproject.toml allows of each library has to work."""

import json
import subprocess
import sys
import tomllib
from uuid import UUID

import pyarrow
import pytest
from uv import find_uv_bin

from tests.formats.saving import as_avro, as_parquet
from tests.registry.decoding import TIME_MS, record
from tests.support import until_equal
from tests.support.install import ROOT

USER = UUID(int=7)


@pytest.mark.slow
def test_a_report_and_a_worker_run_on_the_lowest_versions(installs, app, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    libraries = [*project["dependencies"], *project["optional-dependencies"]["all"]]
    uv = [find_uv_bin(), "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    install = [*uv, "pip", "install", "--python", tmp_path / "venv", "--resolution", "lowest-direct"]
    subprocess.run([*install, installs.wheel, *libraries], check=True)
    app.bin = tmp_path / "venv" / "bin"

    click = {"time": TIME_MS, "user": USER.bytes, "ad": "42", "cost": 0.4}
    fixed = {"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"}
    types = {"time": "long", "user": fixed, "ad": "string", "cost": "float"}
    columns = {"user": pyarrow.array([USER.bytes], pyarrow.uuid()), "cost": pyarrow.array([0.4], "float32")}
    files = {
        "clicks.avro": as_avro([click], record("Click", **types)),
        "clicks.parquet": as_parquet(pyarrow.table({"time": [TIME_MS], "ad": ["42"]} | columns)),
    }
    for name, data in files.items():
        (app.folder / name).write_bytes(data)
        report = json.loads(app.run("report", "clicks", name, "--fields", "cost=cost", "--json").stdout)
        assert [(row["ad"], row["valid"]) for row in report["counts"]] == [("42", 1)]

    app.send("click", ["2020-08-15 09:00:00,河北,唐山,7,42"])
    app.worker()
    until_equal(lambda: app.sql("SELECT ad_id, click_count FROM ad_stat"), [("42", 1)])
    until_equal(lambda: bool(app.redis.keys(f"{app.redis_prefix}*")), True)
