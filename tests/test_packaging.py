"""Installed from a wheel and from a git URL. tests/local/test_demo.py runs the demo from the wheel."""

import json
import zipfile

import pytest

from tests.support import until_equal
from tests.support.install import ROOT

CLICK = "2020-08-15 09:00:00,河北,唐山,7,42"


def test_the_wheel_holds_every_data_file_under_adflow(installs):
    names = set(zipfile.ZipFile(installs.wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"adflow"}
    for folder, prefix in (("tables", "adflow/"), ("adflow/web/static", "")):
        files = {
            prefix + str(path.relative_to(ROOT)) for path in (ROOT / folder).rglob("*") if path.is_file()
        }
        assert files and files <= names


@pytest.mark.slow
def test_report_and_a_worker_count_a_click_when_installed_from_git(installs, app):
    app.bin = installs.from_git
    report = json.loads(app.run("report", "clicks", "-", "--json", stdin=CLICK).stdout)
    assert [(row["ad"], row["valid"]) for row in report["counts"]] == [("42", 1)]

    app.send("click", [CLICK])
    worker = app.worker()
    until_equal(lambda: app.sql("SELECT city, ad_id, click_count FROM ad_stat"), [("唐山", "42", 1)])
    assert worker.request("GET", "/").status == 200
