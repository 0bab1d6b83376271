"""A command starts quickly, since it imports no large library that it does not use."""

import subprocess
import sys

import pytest

LARGE = {"polars", "numpy", "aiohttp", "aiokafka", "faust"}


def large_imports(*arguments, folder):
    command = [sys.executable, "-X", "importtime", "-m", "adflow", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "adflow.cli.client" in imported, done.stderr[-2000:]
    return {name.partition(".")[0] for name in imported} & LARGE


@pytest.mark.parametrize(
    "command", ["ledger", "blacklist why", "rules apply", "days close", "table list", "report clicks"]
)
def test_a_command_imports_no_large_library_before_it_runs(command, tmp_path):
    assert large_imports(*command.split(), "--help", folder=tmp_path) == set()


def test_the_list_of_commands_imports_no_large_library(tmp_path):
    assert large_imports("--help", folder=tmp_path) == set()


def test_a_report_imports_no_server(tmp_path):
    (tmp_path / "clicks.txt").write_text("1597456800000 Hebei Baoding 42 7\n")
    assert large_imports("report", "clicks", "clicks.txt", folder=tmp_path) == {"polars", "numpy"}
