import pytest
from click.testing import CliRunner

from adflow.cli.main import main
from tests.formats.tables import write


@pytest.fixture
def adflow(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder that first gets `files`."""
    monkeypatch.chdir(tmp_path)

    def run(line, files=None, *, status=0, stdin=None, env=None):
        write(files or {})
        result = CliRunner().invoke(main, line, input=stdin, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run
