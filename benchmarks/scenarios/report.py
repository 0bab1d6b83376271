"""`adflow report clicks` on a file, and the same job on DuckDB. Neither needs a server."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks.harness.drain import rates
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import ADFLOW, ROOT, Figures, Rig
from benchmarks.inputs import Cache, threshold_for
from benchmarks.recount import Recount
from benchmarks.scenarios.compare import compare_ledger, compare_lists, compare_rules
from benchmarks.spellings import FULL_LINES, LINES
from benchmarks.workloads import FIVE_RULES, mixed, rules_file
from tests.support.app import clean_environment

_DUCKDB = (sys.executable, ROOT / "benchmarks" / "peers" / "on_duckdb.py")


class ClickFile(NamedTuple):
    path: Path
    records: int
    expected: Recount


def prepare_file(cache: Cache, count: float, *, with_rules: bool) -> ClickFile:
    records = cache.scaled(count)
    table = cache.table(mixed, records)
    expected = cache.recount([table], threshold_for(records), FIVE_RULES if with_rules else {})
    return ClickFile(cache.text(table, FULL_LINES if with_rules else LINES), records, expected)


def adflow_report(rig: Rig, file: ClickFile) -> Iterator[Figures]:
    command = [*ADFLOW, "report", "clicks", "--json", file.path]
    if file.expected.rules:
        (rules := rig.folder / "rules.toml").write_text(rules_file(FIVE_RULES))
        command += ["--fields", FULL_LINES.settings["click_fields"], "--rules", rules]
    yield _time(rig, command, file)


def duckdb_report(rig: Rig, file: ClickFile) -> Iterator[Figures]:
    yield _time(rig, [*_DUCKDB, file.path, *(["--rules"] if file.expected.rules else [])], file)


def _time(rig: Rig, command: list[object], file: ClickFile) -> Figures:
    env = clean_environment() | {"ADFLOW_BAN_THRESHOLD": str(threshold_for(file.records))}
    used, output = rig.run(command, env)
    answer, expected = orjson.loads(output), file.expected
    compare_ledger(answer["ledger"], expected)
    compare_rules(answer, expected)
    compare_lists(answer, expected)
    require_equal("trend", answer["trend"]["ads"], expected.hour(expected.last_minute))
    return rates(file.records, used)
