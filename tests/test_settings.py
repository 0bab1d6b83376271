import re

import pytest

from adflow.errors import UserError
from adflow.settings import Settings, load_settings
from scripts.settings_docs import ROOT, env_example, settings_page


@pytest.fixture
def dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".env"


def test_the_example_and_the_page_are_current():
    hint = "run: python scripts/settings_docs.py"
    assert (ROOT / ".env.example").read_text() == env_example(), hint
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), hint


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


@pytest.mark.parametrize(
    "line",
    [
        "ADFLOW_TIMEZONE=Beijing",
        "ADFLOW_PARTITIONS=many",
        "ADFLOW_JOBS=clicks,views",
        "ADFLOW_KAFKA=http://broker:9092",
        "ADFLOW_MYSQL_URL=mysql://me:s3cret/x@host/db",
        "ADFLOW_REDIS_URL=http://:s3cret@host",
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_quoted(dotenv, line):
    dotenv.write_text(line)
    with pytest.raises(UserError, match=line.partition("=")[0]) as error:
        load_settings()
    assert "s3cret" not in str(error.value)
