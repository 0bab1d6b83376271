"""The module that the page on a user's own agents shows."""

import json
import re

from tests.docs.pages import ROOT
from tests.support import until, until_equal


def test_it_flags_the_sign_ups_of_banned_users(make_app):
    app = make_app(ban_threshold=1, redis_url=None, mysql_url=None)
    sign_ups, flagged = f"{app.id}.sign-ups", f"{app.id}.flagged"
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide/own-agents.md").read_text(), re.DOTALL)
    (app.folder / "myapp.py").write_text(code.replace('app.topic("', f'app.topic("{app.id}.'))
    app.faust = [app.bin / "faust", "-A", "myapp"]
    for topic in (sign_ups, flagged):
        app.topics.create(topic, 1)
    app.send("click", [f"2020-08-15 09:00,p,c,{user},7" for user in (42, 42, 1001)])
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["invalid"], 2)

    app.topics.send(sign_ups, ['{"user": 1001}', '{"user": 42}'])
    assert list(map(json.loads, until(lambda: app.topics.read(flagged)))) == [{"user": 42}]
