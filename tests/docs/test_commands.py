"""The manual's commands parse, and those that end by themselves run."""

import re
import shlex

import click
import pytest
from faust.cli.faust import cli as faust

from adflow.cli.main import main
from tests.docs.examples import FILES, write_examples
from tests.docs.pages import PAGES, ROOT, TUTORIAL, commands, shell
from tests.support import until, until_equal


def parse(command, arguments):
    """Raise click.UsageError for an unknown command or flag, or a stray argument. Values are not judged."""
    context = click.Context(command, help_option_names=["-h", "--help"])
    _, rest, _ = command.make_parser(context).parse_args(list(arguments))
    if rest:
        group = main if command is faust and rest[0] == "table" else command
        if not isinstance(group, click.Group) or not (inner := group.get_command(context, rest[0])):
            raise click.UsageError(f"{command.name} does not take {rest[0]}")
        parse(inner, rest[1:])


@pytest.fixture
def app(make_app):
    app = make_app(areas="areas.csv", resource_dir="resources")
    write_examples(app.folder)
    app.send("click", ["no click", *FILES["clicks.csv"]])
    for kind, name in (("search", "searches.tsv"), ("action", "actions.txt"), ("user", "users.txt")):
        app.send(kind, FILES[name])
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["invalid"], 101)
    until(lambda: worker.get("/api/keywords")["days"] and worker.post("/api/sessions")["sessions"])
    return app


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_parses(page):
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands(page.read_text()):
        program, *arguments = command.words
        if program == "make":
            assert {word for word in arguments if "=" not in word} <= set(targets), command.line
        elif cli := {"adflow": main, "faust": faust}.get(program):
            parse(cli, arguments)


def test_the_commands_run(app):
    """In the order of the pages, since one uses the files that an earlier one wrote. Each runs once."""
    passed = []
    for page in (page for page in PAGES if page != TUTORIAL):
        print(page)
        for command in commands(page.read_text()):
            if command.runs and (bare := shlex.split(command.line, comments=True)) not in passed:
                shell(app, command.line)
                passed.append(bare)


def command_names(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        is_group = isinstance(command, click.Group)
        if not is_group or command.invoke_without_command:
            yield name
        if is_group:
            yield from (f"{name} {inner}" for inner in command_names(command))


def test_the_commands_page_lists_every_command_and_no_other():
    page = (ROOT / "docs/reference/commands.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", page.split("\n## ")[1], re.MULTILINE)
    assert set(re.findall("`(.*?)`", " ".join(first_cells))) == set(command_names(main))


def test_which_lines_are_commands_and_which_of_them_run():
    page = """
```sh
TZ=UTC adflow counts \\
  --day 2020-08-15 > day.csv  # the day's counts
curl localhost:6066/readyz
adflow status --url http://elsewhere:6066
faust -A adflow worker
```
```console
$ adflow ledger | cat
adflow says this
```
```sh parse-only
adflow blacklist why USER
```
"""
    assert [(" ".join(command.words), command.runs) for command in commands(page)] == [
        ("adflow counts --day 2020-08-15", True),
        ("curl localhost:6066/readyz", True),
        ("adflow status --url http://elsewhere:6066", False),
        ("faust -A adflow worker", False),
        ("adflow ledger", True),
        ("adflow blacklist why USER", False),
    ]


@pytest.mark.parametrize("line", ["legder", "up --worker 2", "blacklist why 1 2", "demo --seed"])
def test_a_wrong_command_does_not_parse(line):
    with pytest.raises(click.UsageError):
        parse(main, line.split())
