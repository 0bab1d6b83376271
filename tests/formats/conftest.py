import pytest
from click.testing import CliRunner

from adflow.cli.main import main
from adflow.formats import frames, records, shapes
from tests.formats.tables import write


@pytest.fixture(params=["python", "polars"])
def cutter(request, monkeypatch):
    """Even a few records take the fast path, in which Python or Polars cuts and checks them."""
    monkeypatch.setattr(records, "MIN_RECORDS", 1)
    if request.param == "polars":
        monkeypatch.setattr(frames, "MIN_CELLS", 1)
        monkeypatch.setattr(frames, "MIN_LINES_OF_SHAPE", 1)
        monkeypatch.setattr(shapes, "MIN_LINES_OF_SHAPE", 0)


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
