"""Signing in with a named token, and the audit's page, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.support import until_equal
from tests.web.browser import download, panel, rows, visit

BOT = "<b>bot</b>"


@pytest.fixture(scope="module")
def worker(make_module_app):
    app = make_module_app(redis_url=None, mysql_url=None, jobs="clicks", api_token="the-workers-own-token")
    app.send("click", [f"2020-08-15 09:00,河北,唐山,{BOT},2"] * 3)
    worker = app.worker()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 3)
    return worker


def sign_in(page, worker, name, role):
    secret = worker.post("/api/tokens", {"name": name, "role": role})["token"]["secret"]
    page.get_by_label("Token", exact=True).fill(secret)
    page.get_by_role("button", name="Open the dashboard").click()
    expect(page.get_by_role("group", name="Signed in as", include_hidden=True)).to_contain_text(name + role)


def test_a_reader_cannot_decide_and_an_operators_ban_is_in_the_audit(page, worker):
    worker.post("/api/blacklist", {"users": list(range(60)), "reason": "a list"})
    visit(page, worker, page="audit")
    sign_in(page, worker, "ana", "read")
    visit(page, worker, page="audit", user=BOT)
    ban, needs = page.get_by_role("button", name="Ban", exact=True), page.get_by_text("the role operate")
    expect(ban).to_be_disabled()
    expect(needs).to_be_visible()

    visit(page, worker, page="audit")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, worker, "bo", "operate")
    visit(page, worker, page="audit", user=BOT)
    page.get_by_label("Reason").fill("<i>a script</i>")
    expect(needs).to_be_hidden()
    ban.click()

    visit(page, worker, page="audit", actor="bo", kind="Blacklist")
    audit = panel(page, "Audit")
    until_equal(lambda: [row[1:3] + row[4:] for row in rows(audit)], [["bo", f"Banned {BOT}", "0", "0"]])
    expect(audit).to_contain_text("<i>a script</i>")
    visit(page, worker, page="audit")
    expect(audit).to_contain_text("1 to 50, and more follow")
    assert len(download(audit)) == 63
    audit.get_by_role("link", name="Next").click()
    expect(audit).to_contain_text("51 to 63 of 63 changes")

    worker.post("/api/tokens/bo/revoke")
    expect(page.get_by_text("That token was refused.")).to_be_visible()
