"""No command drops the value of an option that is given twice."""

import click
import pytest

from adflow.cli.main import main
from tests.cli.console import Console


def options_of(command, path=()):
    yield from ((path, each) for each in command.params if isinstance(each, click.Option))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from options_of(command.get_command(context, name), (*path, name))


OPTIONS = list(options_of(main))


def test_an_option_that_cannot_repeat_is_refused_when_it_is_repeated():
    single = [(path, option.opts[0]) for path, option in OPTIONS if not (option.multiple or option.is_flag)]
    assert len(single) > 50
    for path, flag in single:
        # With --help, a command that let the repeat through would print its help and not run.
        result = Console({}).run(*path, flag, "1", f"{flag}=2", "--help", code=2)
        assert f"{flag} is given 2 times" in result.stderr or f"{flag} / " in result.stderr, (path, flag)


@pytest.mark.parametrize("flag", ["--ad", "--area", "--province", "--day", "--job", "--reason"])
def test_every_filter_may_be_repeated(flag):
    filters = [option for _, option in OPTIONS if flag in option.opts and option.help.startswith("Only ")]
    assert filters
    assert all(option.multiple for option in filters)
