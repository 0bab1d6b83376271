from pathlib import Path

import pytest
from click.testing import CliRunner

from adflow.cli.main import main


@pytest.fixture
def adflow(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder that first gets `files`."""
    monkeypatch.chdir(tmp_path)

    def run(line, files=None, *, status=0, stdin=None, env=None):
        for name, content in (files or {}).items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(main, line, input=stdin, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run
