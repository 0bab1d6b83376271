"""An analyst's terminal. Commands run in this process, which spares each a second of imports."""

import csv
import io
import json

from click.testing import CliRunner

from adflow.cli.main import main


def read_csv(data):
    assert data.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


class Console:
    def __init__(self, env):
        self.env = env

    def run(self, *arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), stdin, self.env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def text(self, *arguments, **options):
        """Standard output, with single blanks between a table's cells."""
        return "\n".join(
            " ".join(line.split()) for line in self.run(*arguments, **options).stdout.split("\n")
        )

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def csv(self, *arguments):
        return read_csv(self.run(*arguments, "--csv").stdout_bytes)

    def error(self, *arguments):
        result = self.run(*arguments, code=1)
        assert not result.stdout
        return result.stderr
