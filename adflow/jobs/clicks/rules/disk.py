"""Reads a rules file and the lists beside it from this machine's disk. A worker never does."""

from pathlib import Path

from adflow.errors import UserError
from adflow.formats.cells import has_bad_bytes
from adflow.formats.files.lines import open_text
from adflow.formats.files.opening import name_of, open_parts
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.limits import MAX_FILE_BYTES, MAX_LIST_BYTES
from adflow.jobs.clicks.rules.model import RuleFile


def starting_rules() -> str:
    return Path(__file__).with_name("starting.toml").read_text(encoding="utf-8")


def read_rules(path: str) -> tuple[RuleFile, dict[str, str]]:
    """The checked file, and the text of its lists by name. "-" is standard input. Raises UserError."""
    lists: dict[str, str] = {}

    def read_list(name: str) -> str:
        if not (file := list_path(path, name)).is_file():
            raise UserError(
                f'there is no file {name_of(file):.200}; for that one value, write ["{name:.40}"]'
            )
        lists[name] = _read_text(file, MAX_LIST_BYTES)
        return lists[name]

    return parse_rules(_read_text(path, MAX_FILE_BYTES), read_list, name=name_of(path)), lists


def list_path(rules_path: str, name: str) -> Path:
    return Path(rules_path).parent / name


def _read_text(path: str | Path, limit: int) -> str:
    """Reading stops just past the limit, which is enough for the parser to refuse the text."""
    text = ""
    for number, part in enumerate(open_parts(path)):
        if number or part.kind != "text":
            raise UserError(f"{name_of(path)} is not one text file; save it as text or CSV")
        with open_text(part, "utf-8") as (_, file):
            text = file.read(limit + 2)
    if has_bad_bytes(text):
        line = next(at for at, line in enumerate(text.split("\n"), 1) if has_bad_bytes(line))
        raise UserError(f"{name_of(path)}, line {line}: this is not UTF-8 text; save the file as UTF-8")
    return text
