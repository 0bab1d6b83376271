import re

import pytest

from adflow.engine.topology import build_topology
from adflow.errors import UserError
from adflow.runtime.membership import shared_settings
from adflow.settings import Settings, load_settings
from scripts.settings_docs import ROOT, env_example, settings_page


@pytest.fixture
def dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".env"


def test_the_example_and_the_page_are_current():
    hint = "run: python scripts/settings_docs.py"
    assert (ROOT / ".env.example").read_text() == env_example(), hint
    assert (ROOT / "docs/reference/settings.md").read_text() == settings_page(), hint


def test_the_example_uncommented_names_every_setting_with_its_default(dotenv):
    defaults = load_settings()
    dotenv.write_text((ROOT / ".env.example").read_text().replace("#ADFLOW_", "ADFLOW_"))
    names = re.findall(r"^ADFLOW_(\w+)=", dotenv.read_text(), re.MULTILINE)
    assert [name.lower() for name in names] == list(Settings.model_fields)
    assert load_settings() == defaults


def test_a_dotenv_as_notepad_saves_it(dotenv):
    text = 'ADFLOW_TOP_N = 5\r\n\r\n# 注释\r\nexport ADFLOW_SEARCH_CITIES="北京，天津"\r\nOTHER=1\r\n'
    dotenv.write_bytes(text.encode("utf-8-sig"))
    settings = load_settings()
    assert (settings.top_n, settings.search_cities) == (5, ("北京", "天津"))


def test_a_flag_beats_the_environment_which_beats_the_file(dotenv, monkeypatch):
    dotenv.write_text("ADFLOW_TOP_N=5\n")
    monkeypatch.setenv("ADFLOW_TOP_N", "6")
    assert (load_settings(top_n=None).top_n, load_settings(top_n=7).top_n) == (6, 7)


def test_an_empty_variable_undoes_a_line_of_the_file(dotenv, monkeypatch):
    dotenv.write_text("ADFLOW_REDIS_URL=redis://host\nADFLOW_JOBS=clicks\nADFLOW_TOP_N=\n")
    monkeypatch.setenv("ADFLOW_REDIS_URL", "")
    monkeypatch.setenv("ADFLOW_JOBS", "")
    settings = load_settings()
    assert (settings.redis_url, len(settings.jobs), settings.top_n) == (None, 4, 3)


def test_letter_case_of_a_choice_and_blanks_around_a_token_do_not_matter(dotenv, monkeypatch):
    dotenv.write_text("adflow_jobs=Clicks, SESSIONS\nADFLOW_LOG_FORMAT=JSON\nADFLOW_KAFKA_SECURITY=ssl\n")
    monkeypatch.setenv("ADFLOW_API_TOKEN", "a word of some length\n")
    settings = load_settings()
    assert settings.jobs == ("clicks", "sessions")
    assert (settings.log_format, settings.kafka_security) == ("json", "SSL")
    assert settings.api_token.get_secret_value() == "a word of some length"


def test_the_start_is_any_time_that_a_record_may_have():
    assert load_settings(start_from="2020/08/15 09:30").start_from == "2020/08/15 09:30"


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_dotenv_in_another_encoding_says_so(dotenv, encoding):
    dotenv.write_bytes("ADFLOW_SEARCH_CITIES=北京\n".encode(encoding))
    with pytest.raises(UserError, match="save it as UTF-8"):
        load_settings()


@pytest.mark.parametrize(
    "line",
    [
        "ADFLOW_TIMEZONE=Beijing",
        "ADFLOW_START_FROM=2020-08-15 09",
        "ADFLOW_CLICK_FORMAT=avro",
        "ADFLOW_SCHEMA_REGISTRY=me:s3cret@registry:8081",
        "ADFLOW_KAFKA_OAUTH_TOKEN_URL=login.example.com",
        "ADFLOW_KAFKA_OAUTH_EXTENSIONS=s3cret",
        "ADFLOW_PARTITIONS=many",
        "ADFLOW_JOBS=clicks,views",
        "ADFLOW_KAFKA=http://broker:9092",
        "ADFLOW_KAFKA=broker:90920",
        "ADFLOW_CLICK_TOPIC=ad clicks",
        "ADFLOW_KEEP_DAYS=inf",
        "ADFLOW_RESOURCE_ENCODING=ansi-chinese",
        "ADFLOW_API_TOKEN=s3cret密",
        "ADFLOW_API_TOKEN=s3cret",
        "ADFLOW_MYSQL_URL=mysql://me:s3cret/x@host/db",
        "ADFLOW_REDIS_URL=http://:s3cret@host",
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_quoted(dotenv, line):
    dotenv.write_text(line)
    with pytest.raises(UserError, match=line.partition("=")[0]) as error:
        load_settings()
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("ADFLOW_TIME_ZONE", "TIMEZONE"),
        ("adflow_time_zone", "TIMEZONE"),
        ("ADFLOW_TZ", "TIMEZONE"),
        ("ADFLOW__TIMEZONE", "TIMEZONE"),
        ("AD_FLOW_TIMEZONE", "TIMEZONE"),
        ("ADFLOWTIMEZONE", "TIMEZONE"),
        ("ADLFOW_TIMEZONE", "TIMEZONE"),
        ("ADFLOW_KEEPDAYS", "KEEP_DAYS"),
        ("ADFLOW_DAYS_KEEP", "KEEP_DAYS"),
        ("ADFLOW_THRESHOLD", "BAN_THRESHOLD"),
        ("ADFLOW_BAN_TRESHOLD", "BAN_THRESHOLD"),
        ("ADFLOW_CLICKS_TOPIC", "CLICK_TOPIC"),
        ("ADFLOW_CITIES", "SEARCH_CITIES"),
        ("ADFLOW_ADS_FILE", "ADS"),
        ("ADFLOW_KAFKA_BOOTSTRAP_SERVERS", "KAFKA"),
        ("ADFLOW_TOKEN", "API_TOKEN"),
    ],
)
def test_a_near_miss_of_a_name_is_refused(dotenv, monkeypatch, in_file, variable, meant):
    if in_file:
        dotenv.write_text(f"{variable}=s3cret\n")
    else:
        monkeypatch.setenv(variable, "s3cret")
    with pytest.raises(UserError, match=f"{variable} is no setting; rename it to ADFLOW_{meant} ") as error:
        load_settings()
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    "line", ["ADFLOW_TIMEZONE: Asia/Tokyo", "set ADFLOW_TIMEZONE=Asia/Tokyo", 'ADFLOW_TIMEZONE="Asia/Tokyo']
)
def test_a_line_that_would_be_skipped_is_refused(dotenv, line):
    dotenv.write_text(f"# ADFLOW_TOP_N is left alone\n\n{line}\n")
    with pytest.raises(UserError, match="ADFLOW_TIMEZONE: its line"):
        load_settings()


def test_other_programs_variables_are_left_alone(dotenv, monkeypatch):
    defaults = load_settings()
    links = ["PORT", "SERVICE_HOST", "KAFKA_PORT", "KAFKA_PORT_9092_TCP_ADDR", "REDIS_SERVICE_PORT_TCP"]
    for name in [*links, "TEST_KAFKA", "VERSION", "IMAGE", "HOME", "SLACK_WEBHOOK"]:
        monkeypatch.setenv(f"ADFLOW_{name}", "1")
    dotenv.write_text("AIRFLOW_URL=1\nMLFLOW_URL=1\nMYSQL_URL=1\nTZ=UTC\nADFLOW_TIME_ZONE=\nno setting\n")
    assert load_settings() == defaults


SECRETS = {
    "kafka_password": " pass word ",
    "kafka_oauth_client_secret": "密",
    "schema_registry": "http://ana:word@localhost:8081",
    "schema_registry_password": "word",
    "redis_url": "redis://:word@localhost/0",
    "mysql_url": "mysql://ana:word@localhost/adflow",
    "api_token": "a word of some length",
}


def test_every_secret_may_come_from_a_file_and_its_variable_wins(monkeypatch, tmp_path):
    fields = Settings.model_fields
    assert {name for name in fields if "SecretStr" in str(fields[name].annotation)} == SECRETS.keys()
    for name, secret in SECRETS.items():
        (tmp_path / name).write_bytes(f"\ufeff{secret}\r\n".encode())
        monkeypatch.setenv(f"ADFLOW_{name.upper()}_FILE", str(tmp_path / name))
    settings = load_settings()
    assert {name: getattr(settings, name).get_secret_value() for name in SECRETS} == SECRETS
    assert str(tmp_path) not in str(shared_settings(build_topology(settings)))
    # `adflow up` passes these on, and must be able to switch an output off.
    assert [settings.model_dump(exclude_unset=True)[f"{name}_file"] for name in SECRETS] == [None] * len(
        SECRETS
    )
    monkeypatch.setenv("ADFLOW_API_TOKEN", "mine, and long enough")
    assert load_settings().api_token.get_secret_value() == "mine, and long enough"


@pytest.mark.parametrize(
    ("content", "problem"), [(None, "cannot be read"), (b"\n", "empty"), (b"\xff", "UTF-8")]
)
def test_a_secrets_file_that_cannot_be_used_never_means_no_token(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(UserError, match=f"ADFLOW_API_TOKEN_FILE.*{problem}"):
        load_settings(api_token_file=tmp_path / "token")
