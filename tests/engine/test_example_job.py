"""The manual's example job, added to a copy of the package as the page says."""

import random
import re
import shutil
from collections import Counter

from tests.docs.pages import ROOT
from tests.support import until_equal

DAYS = ("2020-08-15", "2020-08-16")


def add_the_job(package):
    page = (ROOT / "docs/internals/adding-a-job.md").read_text()
    folder = package / "jobs/installs"
    folder.mkdir()
    (folder / "__init__.py").touch()
    for name, code in re.findall(r"^`(\w+\.py)` .*\n\n```python\n((?s:.*?))```", page, re.MULTILINE):
        (folder / name).write_text(code)
    [(context, line)] = re.findall(r"```diff\n (.*\n)\+(.*\n)```", page)
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace(context, context + line))


def test_one_folder_and_one_line_reach_redis_mysql_http_and_the_command_line(app, tmp_path, monkeypatch):
    # The workers and commands find the copy first. Its MySQL migrations lie beside the package.
    for folder in ("adflow", "tables"):
        # Another process may be writing bytecode, under a name that is gone a moment later.
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc.*"))
    add_the_job(tmp_path / "adflow")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    choose = random.Random(1).choice
    installs = [(choose(DAYS), choose(["7", "8", "9", "a", "A", "广告"])) for _ in range(500)]
    (app.folder / "installs.csv").write_text("".join(f"{day} 09:00,{ad}\n" for day, ad in installs))
    app.topics.create(f"{app.id}.installs", 3)
    app.run("feed", "installs", "installs.csv")
    worker = app.worker()

    until_equal(
        lambda: {(str(day), ad): count for day, ad, count in app.sql("SELECT * FROM installs")},
        Counter(installs),
    )
    for day in DAYS:
        counts = Counter(ad for its_day, ad in installs if its_day == day)
        as_text = {ad: str(count) for ad, count in counts.items()}
        until_equal(lambda day=day: app.redis.hgetall(f"{app.redis_prefix}installs:{day}"), as_text)
        assert worker.get("/api/installs", day=day)["installs"] == counts
        _header, _line, *rows = app.run("installs", day).stdout.splitlines()
        assert dict(row.split() for row in rows) == as_text
    assert worker.request("GET", "/api/installs?day=yesterday").status == 400

    app.redis.hincrby(f"{app.redis_prefix}installs:{DAYS[0]}", "7")
    verified = app.run("verify", "--no-recount", check=False)
    assert verified.returncode == 1
    assert f"installs:{DAYS[0]}" in verified.stdout
