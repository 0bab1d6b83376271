"""`adflow report`, as a command."""

import base64
import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from adflow.cli import reading
from tests.formats.saving import as_csv, as_json, as_parquet
from tests.formats.tables import MORNING, NOON, SAVED, TABLES, delimited, files, milliseconds, write

TASK = {"task": '{"cities": "北京", "startAge": 20}'}
CLICKS = delimited(TABLES["clicks"])


def check_clicks(adflow, flags=""):
    result = adflow(f"report clicks clicks --areas areas --threshold 2 --json {flags}")
    answer = json.loads(result.stdout)
    assert answer["ledger"].items() >= {"read": 5, "valid": 2, "invalid": 3, "rejected": 0}.items()
    assert [(row["user"], row["day"]) for row in answer["blacklist"]] == [("7", "2020-08-15")]
    assert [(row["day"], row["city"], row["ad"], row["gross"], row["valid"]) for row in answer["counts"]] == [
        ("2020-08-15", "朝阳", "1", 1, 1),
        ("2020-08-15", "Kowloon, East", "2", 3, 0),
        ("2020-08-16", "朝阳", "2", 1, 1),
    ]
    assert [(row["area"], row["ads"]) for row in answer["top"]] == [
        ("华北", [{"ad": "1", "clicks": 1}]),
        ("华北", [{"ad": "2", "clicks": 1}]),
    ]
    assert answer["trend"]["ads"] == {"2": [0] * 59 + [1]}
    return result.stderr


def check_searches(adflow, flags=""):
    result = adflow(f"report searches searches --json {flags}")
    [day] = json.loads(result.stdout)["days"]
    assert (day["day"], day["total"]) == ("2020-08-15", 3)
    assert day["keywords"] == [{"keyword": "火锅", "users": 2}, {"keyword": 'tea, "green"', "users": 1}]
    return result.stderr


def check_enrich(adflow, flags=""):
    result = adflow(f"report enrich measurements --resources folder {flags}")
    names = ("int_id", "rsrp", "enodeb_id", "mro_timestamp", "res_timestamp")
    assert [tuple(map(json.loads(line).get, names)) for line in result.stdout.splitlines()] == [
        ("1", -95.5, "基站1", milliseconds(NOON), milliseconds(MORNING)),
        ("2", -80, None, milliseconds(NOON), None),
    ]
    return result.stderr


def check_sessions(adflow, flags=""):
    result = adflow(f"report sessions --actions actions --users users --task task --json {flags}")
    answer = json.loads(result.stdout)
    assert (answer["sessions"], answer["visit_length"]["30m"]) == (1, 1)
    assert [
        (row["category"], row["clicks"], row["orders"], row["payments"]) for row in answer["categories"]
    ] == [
        ("7", 1, 1, 0),
        ("8", 0, 1, 1),
    ]
    return result.stderr


CHECKS = [check_clicks, check_searches, check_enrich, check_sessions]


@pytest.mark.parametrize("form", SAVED)
def test_every_reader_takes_files_as_people_save_them(adflow, form, caplog):
    write(files(SAVED[form]) | TASK)
    assert [check(adflow) for check in CHECKS] == [""] * 4
    assert not caplog.text


def test_gbk_needs_its_flag_and_the_message_names_it(adflow):
    write({name: text.encode("gbk") for name, text in (files() | TASK).items()})
    assert [check(adflow, "--encoding gbk") for check in CHECKS] == [""] * 4
    for line, status in [
        ("clicks clicks", 0),
        ("clicks clicks --areas areas", 1),
        ("searches searches", 1),
        ("enrich measurements --resources folder", 1),
        ("sessions --actions actions", 0),
        ("sessions --actions actions --task task", 1),
    ]:
        assert "--encoding" in adflow(f"report {line}", status=status).stderr


def test_the_workers_file_of_areas_is_always_utf8(adflow):
    saved = files() | {"clicks": CLICKS.encode("gbk")}
    result = adflow("report clicks clicks --encoding gbk --json", saved, env={"ADFLOW_AREAS": "areas"})
    assert {row["area"] for row in json.loads(result.stdout)["top"]} == {"华北", "South China"}


def test_tables_for_people(adflow):
    def lines(command):
        return [line.split() for line in adflow(command, files()).stdout.splitlines()]

    clicks = lines("report clicks clicks --threshold 2")
    assert ["5", "2", "3", "0", "0", "0", "0", "0"] in clicks
    assert ["2020-08-16", "北京", "1", "2", "1"] in clicks
    assert ["2020-08-15", "3", "1", "火锅", "2"] in lines("report searches searches")
    assert ["30m", "1"] in [line[:2] for line in lines("report sessions --actions actions")]


def test_many_files_and_standard_input_add_up(adflow):
    result = adflow("report clicks clicks - clicks --json", files(), stdin=SAVED["gzip"](TABLES["clicks"]))
    assert json.loads(result.stdout)["ledger"]["valid"] == 15
    result = adflow(
        "report sessions --actions actions - --json", stdin=files()["actions"].replace("s2", "s3")
    )
    assert json.loads(result.stdout)["sessions"] == 3
    result = adflow("report clicks clicks --areas - --json", stdin="北京,North")
    assert {row["area"] for row in json.loads(result.stdout)["top"]} == {"North", "Hong Kong"}


def test_a_flag_beats_the_environment_which_beats_the_env_file(adflow):
    def invalid(flags="", **env):
        saved = files() | {".env": '\ufeff# mine\r\n\r\nADFLOW_BAN_THRESHOLD="0"\r\n'}
        return json.loads(adflow(f"report clicks clicks --json {flags}", saved, env=env).stdout)["ledger"][
            "invalid"
        ]

    assert invalid() == 5
    assert invalid(ADFLOW_BAN_THRESHOLD="2") == 3
    assert invalid("--threshold 3", ADFLOW_BAN_THRESHOLD="2") == 0
    assert invalid("--threshold 2 --no-retract") == 1


def test_flags_for_another_layout(adflow):
    flags = (
        "--fields user=ip,ad=app,time=at --separator '|' --time-format '%d/%m/%Y %H:%M' "
        "--input-timezone UTC --timezone Asia/Shanghai"
    )
    result = adflow(f"report clicks f --json {flags}", {"f": "..ip|app|at\n1|2|03/04/2020 16:00"})
    [row] = json.loads(result.stdout)["counts"]
    assert (row["day"], row["province"], row["ad"]) == ("2020-04-04", "unknown", "2")


def test_rejects_are_counted_explained_and_written_with_their_lines(adflow):
    content = CLICKS.encode() + b"\n03/04/2020,p,c,1,2\n2020-08-15,p,c,1.2E+11,2\n2020-08-15,\xb1\xb1,c,1,2\n"
    result = adflow("report clicks f --rejects out --json", {"f": content})
    assert json.loads(result.stdout)["ledger"].items() >= {"read": 8, "valid": 5, "rejected": 3}.items()
    assert "3 of 8 records were rejected" in result.stderr
    assert "line 8: time: '03/04/2020' could have the day or the month first" in result.stderr
    date, rounded, gbk = map(json.loads, Path("out").read_text().splitlines())
    assert (date["line"], date["reason"], date["value"]) == (8, "ambiguous", "03/04/2020,p,c,1,2")
    assert "spreadsheet" in rounded["detail"]
    assert (gbk["line"], base64.b64decode(gbk["value"])) == (10, content.splitlines()[-1])


def test_a_wrong_layout_is_loud_and_fails(adflow):
    result = adflow("report clicks f", {"f": "9001,17,hebei,baoding,1597483800\n"}, status=1)
    assert all(part in result.stderr for part in ("MOST OF f WAS REJECTED", "9001,17,hebei", "--fields"))
    assert not result.stdout


def test_every_report_takes_envelopes_and_conditions(adflow):
    def wrapped(table):
        records = SAVED["json lines"](table).splitlines()
        return "".join(f'{{"op": "{op}", "after": {record}}}\n' for record in records for op in "cd")

    def flags(*prefixes):
        return " ".join(f"--{prefix}unwrap after --{prefix}where op=c" for prefix in prefixes)

    write(files(wrapped) | TASK)
    assert check_searches(adflow, flags("")) == "searches: --where skipped 4 of 8 records.\n"
    assert "resources: --where skipped 2 of 4" in check_enrich(adflow, flags("", "resource-"))
    assert "users: --where skipped 2 of 4" in check_sessions(adflow, flags("", "user-"))
    assert json.loads(adflow(f"report searches searches --json {flags('')}").stdout)["skipped"] == 4


def test_nulls_are_the_users_own(adflow):
    result = adflow("report clicks f --nulls n/a --json", {"f": "1597483800,n/a,NULL,1,2"})
    [row] = json.loads(result.stdout)["counts"]
    assert (row["province"], row["city"]) == ("unknown", "NULL")


@pytest.mark.parametrize("save", [as_csv, as_json, as_parquet])
def test_records_that_do_not_fit_get_a_mapping_that_works(adflow, save):
    records = [{"click_time": MORNING, "device_id": f"d{number}", "ad_id": 7} for number in range(3)]
    said = adflow("report clicks f", {"f": save(records)}, status=1).stderr
    assert "d0" in said
    [flags] = re.findall(r"--fields '?\w+=\S+", said)
    assert json.loads(adflow(f"report clicks f --json {flags}").stdout)["ledger"]["valid"] == 3


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("clicks absent", 2, "'absent' does not exist"),
        ("clicks folder --rejects folder/out", 1, "would be read as a part of folder"),
        ("clicks clicks --where city=Rome", 1, "--where skipped 5 of 5 records"),
        ("clicks empty", 1, "no usable clicks in empty"),
        ("clicks - -", 1, "only once"),
        ("clicks clicks --rejects clicks", 1, "would overwrite"),
        ("clicks clicks --areas areas --rejects areas", 1, "would overwrite"),
        ("clicks clicks --rejects absent/out", 1, "cannot write the rejects"),
        ("clicks clicks --timezone Mars", 1, "'Mars' is no time zone"),
        ("clicks clicks --threshold -1", 1, "ADFLOW_BAN_THRESHOLD"),
        ("clicks clicks --fields time,user", 1, "no column is given for ad"),
        ("clicks clicks --encoding klingon", 1, "no text encoding"),
        ("enrich measurements", 1, "--resources"),
        ("enrich measurements --resources absent", 1, "absent"),
        ("sessions --actions actions --task clicks", 1, "task: not JSON"),
    ],
)
def test_a_mistake_gets_a_message_and_spoils_no_file(adflow, line, status, message):
    saved = files() | {"empty": ""}
    assert message in adflow(f"report {line}", saved, status=status).stderr
    assert {name: Path(name).read_text() for name in saved} == saved


def test_long_work_shows_progress_on_standard_error(adflow, monkeypatch):
    monkeypatch.setattr(reading, "_QUIET_START_S", 0)
    result = adflow("report clicks clicks --json", files())
    assert result.stderr == "clicks: 5 records, 100%\n"
    assert json.loads(result.stdout)["ledger"]["read"] == 5


@pytest.mark.parametrize("line", ["clicks many", "clicks many --no-retract"])
def test_no_room_for_scratch_files_is_one_line(tmp_path, line):
    (tmp_path / "many").write_text("".join(f"1597492800000,p,c,1,{ad}\n" for ad in range(60_000)))
    (scratch := tmp_path / "scratch").mkdir()
    result = subprocess.run(
        [Path(sys.executable).with_name("adflow"), "report", *line.split()],
        cwd=tmp_path,
        env={"TMPDIR": scratch, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Error: cannot write scratch files in {scratch} ")
    assert "Traceback" not in result.stderr
    assert not list(scratch.iterdir())
