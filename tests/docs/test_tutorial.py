"""The tutorial's commands print what it shows. A worker on the tests' servers stands in for `adflow up`."""

import re
from functools import partial

from tests.docs.pages import TUTORIAL, shell
from tests.support import until_equal

_TIME = re.compile(r"(?!2020)\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
# These change something, so they run once. Any other is asked again until the worker has caught up.
_WRITES = re.compile(r"\b(feed|unban|apply|close|adjust)\b|>")


def test_each_command_prints_what_the_tutorial_shows(app):
    app.worker()

    def output(line):
        done = shell(app, line)
        return _TIME.sub("TIME", done.stdout + done.stderr).replace(app.topic("click"), "ad-clicks")

    transcript = "".join(re.findall(r"```console\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]
    assert any("unban" in line for line, _ in steps)
    for line, shown in steps:
        if _WRITES.search(line):
            assert output(line) == shown, line
        else:
            until_equal(partial(output, line), _TIME.sub("TIME", shown))
