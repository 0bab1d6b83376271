"""Rules and their editor, bans and their evidence, the audit, and tokens."""

import re
from collections import Counter

from playwright.sync_api import expect

from tests.support import until_equal
from tests.web.browser import column, download, enter, figure, panel, press, rows, visit
from tests.web.dashboard.data import DAY, PUBLISHER_DAY, click
from tests.web.month import BOT, FORGIVEN, RULES
from tests.web.traffic import MARKUP, ODD_IDS, THRESHOLD, at

SPREAD = '[rules.spread]\nkind = "limit"\nby = ["user"]\nover = 45\nper = "1h"\nvoid = "ban"\n'


def open_editor(page, site, **choices):
    visit(page, site.worker, page="rules", day=DAY, **choices)
    editor = panel(page, "Change the rules")
    expect(editor.get_by_label("rules file")).to_have_value(site.in_force("rules")["text"])
    return editor, editor.get_by_label("rules file")


def apply(editor, reason):
    enter(editor, "Reason", reason)
    press(editor.page, "Yes, apply")


def test_the_rules_page_leads_from_each_rule_to_whom_it_marks_and_their_clicks(page, site):
    visit(page, site.worker, page="rules", day=DAY)
    rules, top = panel(page, "Rules"), panel(page, "Marked most")
    figures = [
        (row["rule"], str(row["marked"]), str(row["invalid"])) for row in site.recount.rule_figures([DAY])
    ]
    until_equal(lambda: column(rules, "Rule", "Marked", "Invalid"), figures)
    expect(rules.get_by_role("img")).to_be_visible()
    press(rules, "hosting")
    ips = Counter(each["ip"] for each, marks, _ in site.recount.marks([DAY]) if "hosting" in marks)
    ranking = top.locator(".stack", has=page.get_by_role("heading", name="IPs"))
    expect(ranking).to_contain_text(f"1 to 10 of {len(ips)} IPs")
    assert {row["value"].strip(): int(row["marked"]) for row in download(top) if row["field"] == "ip"} == ips
    ip = rows(ranking)[0][0]
    ranking.locator("tbody a").first.click()
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), ips[ip])


def test_publishers_with_one_invalid_click_do_not_bury_a_large_one(page, worker):
    visit(page, worker, page="rules", day=PUBLISHER_DAY)
    publishers = panel(page, "Publishers")
    until_equal(lambda: rows(publishers)[:1], [["big", "531", "411", "77.4%"]])
    assert rows(publishers)[1][1:] == ["1", "1", "100.0%*"]


def test_allowing_a_user_shows_in_marked_most(page, site):
    site.send(click(at("2020-09-05 12:00") + 1000 * n, "tester", 1) for n in range(5))
    visit(page, site.worker, page="rules", day="2020-09-05", rule="double_click")
    top = panel(page, "Marked most")
    expect(top).to_contain_text("tester")
    site.command("tester", "allow")
    expect(top).to_have_text(re.compile(r"Stale|^(?!.*tester)"))


def test_a_changed_file_outlives_a_reload_and_is_tried_and_applied_once(page, site, same_rules):
    editor, area = open_editor(page, site)
    version = site.in_force("rules")["version"]
    area.fill(wrong := RULES.replace('"10s"', '"soon"'))
    page.reload()
    expect(area).to_have_value(wrong)
    press(editor, "Try")
    expect(editor.get_by_role("alert")).to_contain_text("line 4")
    selected = "(area) => area.value.slice(area.selectionStart, area.selectionEnd)"
    until_equal(lambda: area.evaluate(selected), 'within = "soon"')

    area.fill(text := RULES.replace('["203.0.113.0/24"]\nmode = "shadow"', '"lists/hosting.txt"'))
    expect(editor.get_by_role("alert")).to_have_count(0)
    file = {"name": "hosting.txt", "mimeType": "text/plain", "buffer": "192.0.2.0/29".encode("utf-16")}
    editor.get_by_label("Add lists").set_input_files(file)
    expect(editor.get_by_role("alert")).to_contain_text("hosting.txt is not UTF-8")
    editor.get_by_label("Add lists").set_input_files(file | {"buffer": b"\xef\xbb\xbf192.0.2.0/29\r\n"})
    expect(editor.get_by_role("button", name="Drop hosting.txt")).to_be_visible()
    press(editor, "Try")
    before = site.recount.ledger()["invalid"]
    site.recount.apply(text, {"lists/hosting.txt": ["192.0.2.0/29"]})
    expect(figure(editor, "Invalid clicks")).to_have_text(f"+{site.recount.ledger()['invalid'] - before}")
    area.fill(text + "# A note.\n")
    expect(editor).to_contain_text("Stale: the file has changed")

    # The first answer is lost on its way back.
    page.route("**/api/rules", lambda route: (route.fetch(), route.abort()), times=1)
    apply(editor, MARKUP)
    expect(editor).to_contain_text("Not confirmed")
    expect(editor).to_contain_text(f"Version {version + 1}, which is in force.")
    site.settle()
    expect(editor).to_contain_text("The list lists/hosting.txt stays as it is, with 1 item.")
    expect(panel(page, "Versions").locator("tbody tr").first).to_contain_text(
        f"{MARKUP}By ADFLOW_API_TOKENChanged: hosting"
    )


def test_of_two_people_who_apply_rules_the_second_is_refused_with_the_difference(page, site, same_rules):
    editor, area = open_editor(page, site)
    area.fill(mine := RULES.replace("10s", "11s"))
    enter(editor, "Reason", "mine")
    theirs = RULES + "\n" + SPREAD
    site.apply("rules", theirs)
    press(page, "Yes, apply")
    expect(editor.get_by_role("alert").first).to_contain_text("othing was applied")
    expect(editor.locator(".difference .good")).to_contain_text(["+[rules.spread]"])
    assert site.in_force("rules")["text"] == theirs
    press(editor, "Take that into my draft")
    apply(editor, "both")
    until_equal(lambda: site.in_force("rules")["text"], mine + "\n" + SPREAD)


def test_nothing_is_removed_or_lost_unasked_and_any_version_can_be_restored(page, site, same_rules):
    editor, area = open_editor(page, site)
    first, question = site.in_force("rules")["version"], page.get_by_role("dialog")
    area.fill("")
    enter(editor, "Reason", "a slip")
    expect(question).to_contain_text("every rule will be removed")
    page.keyboard.press("Enter")
    expect(question).to_have_count(0)

    area.fill(commented := "# Ask the fraud desk.\n" + RULES)
    press(editor, "Discard changes")
    expect(question).to_contain_text("+# Ask the fraud desk.")
    press(question, "Cancel")
    expect(area).to_have_value(commented)
    editor.get_by_label("Add lists").set_input_files(
        {"name": "spare.txt", "mimeType": "text/plain", "buffer": b"a\n"}
    )
    expect(editor.get_by_role("button", name="Drop spare.txt")).to_be_visible()
    assert site.in_force("rules")["version"] == first
    enter(editor, "Reason", "only a comment")
    expect(question).to_contain_text("No rule names spare.txt")
    press(question, "Yes, apply")
    expect(editor).to_contain_text(f"Version {first + 1}, which is in force.")
    expect(area).to_have_value(commented)
    expect(editor).to_contain_text("The list spare.txt is kept")

    press(panel(page, "Versions"), f"Version {first}")
    expect(question).to_contain_text("-# Ask the fraud desk.")
    press(question, "Restore as a draft")
    apply(editor, "as it was")
    until_equal(lambda: site.in_force("rules")["text"], RULES)


def test_a_ban_by_a_rule_is_foretold_by_try_and_has_its_evidence(page, site, same_rules):
    day = "2020-09-06"
    site.send(click(at(f"{day} 12:00") + 3000 * n, "sprayer", 100 + n // 2) for n in range(50))
    editor, area = open_editor(page, site)
    area.fill(RULES + SPREAD)
    press(editor, "Try")
    banned = site.recount.blacklist().keys()
    site.recount.apply(RULES + SPREAD)
    expect(figure(editor, "Newly banned")).to_have_text(str(len(site.recount.blacklist().keys() - banned)))
    apply(editor, "a ban")
    site.settle()
    visit(page, site.worker, page="audit", user="sprayer")
    drawer = page.get_by_role("dialog")
    expect(drawer).to_contain_text(f"Rule spread on {day}: 50 clicks, against a limit of 45 clicks in 1 h.")
    expect(drawer.locator("canvas")).to_be_visible()
    expect(drawer).to_contain_text(
        re.compile(r"Forgives every offence.*marks stay, and keep \d+ clicks invalid")
    )
    press(drawer, "spread")
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), len(site.clicks([day], rule="spread")))


def test_a_ban_opens_to_its_evidence_and_can_be_undone(page, site):
    day, user = "2020-09-07", "<i>hasty</i>"
    site.send(click(at(f"{day} 12:00") + 11_000 * n, user, 4) for n in range(THRESHOLD + 5))
    visit(page, site.worker, day=day)
    press(panel(page, "Recent bans"), user)
    drawer = page.get_by_role("dialog")
    expect(drawer).to_contain_text(f"25 clicks on ad 4 that day, over the limit of {THRESHOLD}")
    expect(drawer.locator("canvas")).to_be_visible()
    expect(drawer).to_contain_text("Forgives every offence up to today. Restores 25 clicks, for 1.75.")
    press(drawer, "Unban")
    expect(drawer.get_by_label("Reason")).to_be_focused()
    drawer.get_by_label("Reason").fill(f"误封 {MARKUP}")

    def lose_the_answer(route):
        route.fetch()
        route.fulfill(status=503, json={"error": "Kafka has not confirmed the command"})

    page.route("**/unban", lose_the_answer)
    press(drawer, "Unban")
    expect(drawer).to_contain_text("Not confirmed: the command may still take effect")
    press(drawer, "Close")
    expect(page.locator("#notices")).to_contain_text(f"Unban {user}: Not confirmed")
    page.unroute_all(behavior="wait")
    expect(page.locator("#notices .success")).to_contain_text("25")
    [command] = site.worker.get("/api/audit", target=user)["audit"]
    site.recount.command(user, "unban", command["time_ms"])
    assert command["reason"] == f"误封 {MARKUP}"
    expect(panel(page, "Recent bans")).not_to_contain_text(user)


def test_what_if_names_who_would_be_freed_and_goes_stale(page, site):
    visit(page, site.worker, page="what-if")
    what_if = panel(page, "What-if")
    expect(what_if).to_contain_text(f"The limit is now {THRESHOLD}")
    enter(what_if, "Threshold", str(THRESHOLD + 1))
    until_equal(lambda: column(what_if, "User", "Would be"), [(FORGIVEN, "freed")])
    site.command("someone", "ban")
    expect(what_if).to_contain_text("Stale")
    press(what_if, "Try it")
    expect(what_if).not_to_contain_text("Stale")


def test_any_id_can_be_looked_up_or_found_by_a_part(page, site):
    visit(page, site.worker, page="blacklist")
    drawer, found = page.get_by_role("dialog"), panel(page, "Find a user")
    for user in ODD_IDS:
        enter(page, "Any user's id", user)
        expect(drawer.locator(".heading h2")).to_have_text(f"User {user}")
        expect(figure(drawer, "Clicks")).to_have_text("1")
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(re.compile("user="))
    page.get_by_label("Any user's id").fill("HONEST11")
    press(found, "Search")
    until_equal(lambda: set(column(found, "User")), {"honest11", *(f"honest11{n}" for n in range(10))})
    found.get_by_role("link", name="honest110").press("Enter")
    expect(drawer).to_contain_text("Not banned")
    page.keyboard.press("Escape")
    expect(found.get_by_role("link", name="honest110")).to_be_focused()
    press(found, "Look up")
    expect(drawer).to_contain_text("This id was never seen")


def sign_in(page, worker, name, role):
    secret = worker.post("/api/tokens", {"name": name, "role": role})["token"]["secret"]
    enter(page, "Token", secret)
    expect(page.get_by_role("group", name="Signed in as", include_hidden=True)).to_contain_text(name + role)
    return secret


def test_a_reader_cannot_decide_or_see_the_tokens_and_names_differ_by_more_than_case(stranger, worker):
    visit(stranger, worker, page="audit", user=BOT)
    enter(stranger, "Token", "x" * 9000)
    expect(stranger.get_by_text("too long for a token")).to_be_visible()
    enter(stranger, "Token", "wrong")
    expect(stranger.get_by_text("That token was refused")).to_be_visible()
    secret = sign_in(stranger, worker, "ana", "read")
    expect(stranger.get_by_role("button", name="Unban")).to_be_disabled()
    expect(stranger.get_by_text("the role operate")).to_be_visible()
    assert secret not in stranger.url
    for path in ("tokens", "tokens/stats", "tokens/row?key=ana", "%74okens"):
        response = stranger.request.get(
            f"{worker.url}/api/tables/{path}", headers={"Authorization": f"Bearer {secret}"}
        )
        assert response.status == 403
    assert worker.get("/api/tables/tokens")["rows"]
    refused = worker.request("POST", "/api/tokens", {"name": "Ana", "role": "read"})
    assert "there is already a token ana" in refused.json()["error"]


def test_a_command_of_a_revoked_token_is_dropped_and_the_page_is_cleared(stranger, worker):
    visit(stranger, worker, page="blacklist", user="bystander")
    secret = sign_in(stranger, worker, "bo", "operate")
    drawer = stranger.get_by_role("dialog", name="A user's evidence")
    drawer.get_by_label("Reason").fill("a grudge")

    def revoke_first(route):
        worker.post("/api/tokens/bo/revoke")
        headers = {"Authorization": f"Bearer {secret}"}
        until_equal(lambda: worker.request("GET", "/api/caller", None, headers).status, 401)
        route.continue_()

    stranger.route("**/ban", revoke_first, times=1)
    press(drawer, "Ban")
    expect(
        stranger.get_by_text("That token was refused. The command that was under way is not sent again.")
    ).to_be_visible()
    assert BOT not in stranger.locator("body").text_content()
    sign_in(stranger, worker, "cy", "operate")
    expect(drawer.get_by_label("Reason")).to_have_value("")
    assert worker.get("/api/blacklist/bystander")["history"] == []

    visit(stranger, worker, page="audit", kind="Tokens", target="bo")
    until_equal(lambda: column(panel(stranger, "Audit"), "What"), ["Revoked a token bo", "Made a token bo"])
    press(stranger, "Sign out")
    expect(stranger.get_by_label("Token", exact=True)).to_be_visible()
