"""Reading a rules file and its lists, and the tests that it compiles to."""

import gzip
import ipaddress
import random
import re

import polars as pl
import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.click import Fields
from adflow.jobs.clicks.rules import conditions
from adflow.jobs.clicks.rules.file import MAX_FILE_BYTES, parse_rules, read_rules, starting_rules
from adflow.jobs.clicks.rules.kinds import Selector
from adflow.jobs.clicks.rules.model import Rule, RuleFile

MATCH = '[rules.a]\nkind = "match"\n'
LIMIT = '[rules.a]\nkind = "limit"\nby = ["ip"]\nover = 5\n'
BROWSER = "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0"


def passing(tests, field, values, lists=None):
    """The values that pass, by way of the stored form."""
    [rule] = RuleFile.unpack(parse_rules(MATCH + tests, lists).pack()).rules
    standard = {"province": "p", "city": "c", "user": "u", "ad": "7"}
    clicks = pl.DataFrame({field: values}, {field: pl.String}).with_columns(
        pl.lit(value).alias(name) for name, value in standard.items() if name != field
    )
    return [value for value, is_seen in zip(values, Selector(rule)(Fields(clicks)), strict=True) if is_seen]


def refusal(text, lists=None, **options):
    with pytest.raises(UserError) as raised:
        parse_rules(text, lists, name="r.toml", **options)
    return str(raised.value)


def test_every_key_reaches_its_rule():
    text = """
        [rules.twice]
        kind = "repeat"
        by = ["user", "x_os"]
        within = "500ms"
        from = 2026-11-17
        to = "2026/11/18"
        [rules.crowd]
        kind = "limit"
        by = "user"
        distinct = "subnet"
        over = 0
        per = "90m"
        void = "ban"
        mode = "shadow"
    """
    empty = {"where": [], "unless": []}
    days = {"first_day": "2026-11-17", "last_day": "2026-11-18"}
    assert parse_rules(text).rules == [
        Rule("twice", "repeat", by=["user", "x_os"], within_ms=500, **days, **empty),
        Rule(
            "crowd", "limit", "shadow", by=["user"], distinct="subnet", per_ms=5_400_000, void="ban", **empty
        ),
    ]
    assert parse_rules("# Nothing.\n").rules == []


def test_the_starting_file_enforces_only_bots_repeats_and_bursts():
    rules = parse_rules(starting_rules()).rules
    enforced = [(r.kind, r.within_ms, r.over, r.per_ms) for r in rules if r.mode == "enforce"]
    assert enforced == [("match", 0, 0, 0), ("repeat", 10_000, 0, 0), ("limit", 0, 20, 60_000)]
    assert [r.name for r in rules if r.mode == "shadow"] == ["data_centres", "crowded_ip", "bad_publisher"]
    uncommented = re.sub(r"(?m)^# (?=\[rules|\w+ = )", "", starting_rules())
    assert parse_rules(uncommented).rules[-1].bans


def test_spelling_makes_no_new_version():
    one = MATCH + 'where.ad.in = [7, " 8"]\nwhere.ip.in_ranges = ["10.0.0.0/25", "10.0.0.128/25"]'
    other = "\ufeff" + MATCH + 'where = {ip.in_ranges = "r", ad.in = ["8", "7"]} # Note\r\n'
    assert parse_rules(one).digest == parse_rules(other, {"r": "10.0.0.0/24"}).digest
    assert parse_rules(one).digest != parse_rules(other, {"r": "10.0.0.0/23"}).digest


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (MATCH + "mode = shadow", 3, "text needs straight quotes"),
        (MATCH + 'where.agent.matches = "\\d"', 3, "single quotes"),
        (MATCH + MATCH, 3, "a name of its own"),
        (MATCH + 'where.ad.in = ["7",\n', 3, "not TOML"),
        (MATCH + "a." * 20 + "a = 1", 3, "too many parts"),
        ('\n[rule.a]\nkind = "match"', 2, "[rules.NAME]"),
        ('[[rules]]\nkind = "match"', 1, "[rules.NAME]"),
        ('[rules]\nkind = "match"', 2, "[rules.NAME]"),
        ('# [rules.a]\n[rules.a]\nmode = "shadow"', 2, "has no kind"),
        ('[rules.a]\nknid = "match"', 2, "did you mean kind?"),
        ('[rules.a]\nkind = "Limit"', 2, "did you mean limit?"),
        ("[rules.a]\nkind = []", 2, "use one of match, repeat, limit"),
        (MATCH + '[rules.Blacklist]\nkind = "match"', 3, "another name"),
        ('[rules.resent]\nkind = "match"', 1, "another name"),
        ('[rules."<b>"]\nkind = "match"', 1, "cannot name a rule"),
        ('[rules."a\\tb"]\nkind = "match"', 1, "cannot name a rule"),
        (MATCH + 'within = "1s"', 3, 'kind = "repeat"'),
        (MATCH + 'ad.in = ["1"]', 3, "where.ad.in"),
        (MATCH + 'mode = "shadows"', 3, "did you mean shadow?"),
        (MATCH + "from = 2026-11-18\nto = 2026-11-17", 4, "swap them"),
        (MATCH + "from = 2026-11-18T10:00:00", 3, "is not a day"),
        (LIMIT, 1, 'per = "1m"'),
        (LIMIT + 'per = "7m"', 5, 'does not divide 24 hours; use a length that does, such as "6m"'),
        (LIMIT + 'per = "0s"', 5, '"1s"'),
        (LIMIT + 'per = "1d"', 5, 'write "day"'),
        (LIMIT + 'per = "48h"', 5, '"24h" at most'),
        (LIMIT + 'per = "1h"\nvoid = "ban"', 6, 'add "user" to by'),
        (LIMIT + 'per = "1h"\nvoid = "excess"\ndistinct = "user"', 6, "remove void or distinct"),
        (LIMIT.replace("5", "true") + 'per = "1h"', 4, "whole number"),
        (LIMIT.replace("5", "-1") + 'per = "1h"', 4, "whole number"),
        (LIMIT.replace('"ip"', "") + 'per = "1h"', 3, "1 to 8 fields"),
        (LIMIT.replace('"ip"', '"usr"') + 'per = "1h"', 3, "did you mean user?"),
        ('[rules.a]\nkind = "repeat"\nby = ["ip"]\nwithin = 10', 4, '"10s"'),
        (MATCH + 'where = "ad = 7"', 3, "where.FIELD.TEST"),
        (MATCH + 'where.ad = "7"', 3, "where.ad.in"),
        (MATCH + 'where.ad.in = ["]\\"#"]\nwhere.ad.match = "7"', 4, "did you mean matches?"),
        (MATCH + '[rules.a.unless]\nad.missing = true\npublsher.in = ["7"]', 5, "did you mean publisher?"),
        (MATCH + 'where.ad.missing = "yes"', 3, "true or false"),
        (MATCH + "where.ad.in = 7", 3, "takes a list"),
        (MATCH + "where.ad.in = [7.5]", 3, "put it in quotes"),
        (MATCH + 'where.ad.in = [" "]', 3, "empty"),
        (MATCH + 'where.cost.in = ["free"]', 3, "'free'"),
        (MATCH + "where.cost.in = [nan]", 3, "'NaN'"),
        (MATCH + 'where.ad.in = "pub666"', 3, '["pub666"]'),
        (MATCH + 'where.ip.in = ["10.0.0.0/8"]', 3, "in_ranges"),
        (MATCH + 'where.subnet.in = ["10.0.0.0/8"]', 3, "write 10.0.0.0/24"),
        (MATCH + 'where.ip.in_ranges = [\n"10.0.0.0/8", # ]\n"10.0.0.0/33",\n]', 5, "'10.0.0.0/33'"),
        (MATCH + 'where.ip.in_ranges = ["10.0.0.9-10.0.0.1"]', 3, "lower address"),
        (MATCH + "where.ad.matches = '''a\n[b]'''\nwhere.agent.matches = '(?!a)'", 5, "no look-around"),
        (MATCH + "where.agent.matches = ''", 3, "1 to 4,000"),
        (MATCH + "where.agent.matches = ['.{400}', 'a.{400}']", 3, "instructions"),
        ("".join(f'[rules.r{n}]\nkind = "match"\n' for n in range(51)), 101, "50 rules"),
        (MATCH + "".join(f"where.x_{n}.missing = true\n" for n in range(21)), 1, "20 tests"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_wrong_file_is_refused_with_the_line_and_the_fix(text, line, words):
    message = refusal(text)
    assert message.startswith(f"r.toml, line {line}: ")
    assert words in message


def test_no_damage_to_a_file_gives_a_traceback():
    rng = random.Random(1)
    whole = re.sub("(?m)^#.*\n", "", starting_rules()).replace("known_bot = true", "matches = '''a'''")
    pieces = [
        *"[]{}\"'#=.,\n\\\0",
        '"""',
        "1e999",
        "inf",
        "true",
        "[[",
        "2026-01-01",
        "{a=1}",
        "[1]",
        "\ud800",
    ]
    refused = 0
    for _ in range(1500):
        tokens = re.split(r'("[^"]*"|\W)', whole)
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice(pieces + tokens[:20])
        try:
            parse_rules("".join(tokens)).pack()
        except UserError as error:
            refused += 1
            assert re.match(r"the rules, line \d+: ", str(error))
    assert 500 < refused < 1500


@pytest.mark.parametrize(
    ("tests", "field", "passes", "fails"),
    [
        ('where.ad.in = [7, " b "]', "ad", ["7", "b"], ["07", "B"]),
        ('where.ip.in = ["::FFFF:1.2.3.4", "2001:DB8:0::1"]', "ip", ["1.2.3.4", "2001:db8::1"], [None]),
        ('where.subnet.in = ["1.2.3.0/24", "2001:DB8::/64"]', "ip", ["1.2.3.9", "2001:db8::9"], ["1.2.4.0"]),
        ('where.cost.in = [0.50, 100, "2.0"]', "cost", ["0.5", "100", "2"], ["5", None]),
        ('where.ip.in_ranges = ["::/0"]', "ip", ["::1"], ["1.2.3.4", None]),
        ('where.x_via.in_ranges = ["::ffff:1.2.3.0/120"]', "x_via", ["1.2.3.4", "::ffff:1.2.3.4"], ["a"]),
        ("where.agent.matches = ['(?i)curl', '^$|^é.$']", "agent", ["a CURL b", "é中"], ["aé中", None]),
        ("where.agent.known_bot = true", "agent", ["Googlebot/2.1"], [BROWSER, None]),
        ("where.agent.known_bot = false", "agent", [BROWSER], ["Googlebot/2.1", None]),
        ("where.city.missing = true", "city", ["unknown"], ["Rome"]),
        ("where.user.missing = false", "user", ["0"], ["0" * 32]),
        ("where.id.matches = 'a'\nwhere.id.in = ['a', 'b']", "id", ["a"], ["b", "aa", None]),
        ("unless.id.matches = 'a'\nunless.id.in = ['b']", "id", ["c", None], ["a", "b"]),
        ("where.id.matches = []", "id", [], ["a"]),
    ],
)
def test_which_values_pass(tests, field, passes, fails):
    assert passing(tests, field, fails + passes + fails) == passes


def test_patterns_that_explode_other_engines_give_the_right_answer():
    assert passing("where.agent.matches = '^(a+)+$'", "agent", ["a" * 999 + "b", "aa"]) == ["aa"]
    # This one has more states than RE2 can remember.
    rng = random.Random(1)
    agents = ["".join(rng.choices("ab", k=999)) + "c" for _ in range(300)]
    assert passing("where.agent.matches = 'a[ab]{40}c'", "agent", agents) == [
        a for a in agents if a[-42] == "a"
    ]


@pytest.mark.parametrize("seed", range(20))
def test_ranges_agree_with_the_standard_library(seed):
    rng = random.Random(seed)
    starts = [*map(ipaddress.ip_address, ["0.0.0.0", "255.255.252.0", "::", "2001:db8::"])]
    networks = [
        ipaddress.ip_network(
            (start + rng.randrange(1024), start.max_prefixlen - rng.randrange(5)), strict=False
        )
        for start in rng.choices(starts, k=seed % 4 * 70)
    ]
    lines = [rng.choice([str(each), f"{each[0]}-{each[-1]}"]) for each in networks]
    inside = {address for network in networks for address in network}
    addresses = [start + offset for start in starts for offset in range(1024)]
    passed = passing('where.ip.in_ranges = "r"', "ip", list(map(str, addresses)), {"r": "\n".join(lines)})
    assert passed == [str(address) for address in addresses if address in inside]


def read_list(tmp_path, test, content):
    (tmp_path / "list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "r.toml").write_text(f'{MATCH}where.{test} = "list.txt"')
    return read_rules(str(tmp_path / "r.toml"))[0].digest


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff10.0.0.0/8\r\n\r\n 2001:DB8::/32 \r\n\x1a",
        "10.0.0.0/8\r2001:db8::/32".encode("utf-16"),
        gzip.compress(b"10.0.0.0/8\n2001:db8::/32\n", mtime=0),
        "; A list of 17.11.2026\n10.0.0.0/8 ; was 11.0.0.0/8\n# 12.0.0.0/8\n2001:db8::/32# Note",
        'Hosting, 2026-11-17 12:30:00\n\nowner;cidr\n"A; B";"10.0.0.0/8"\n;\nC;2001:db8::/32',
        "10.0.0.0 - 10.255.255.255\tA\n10.1.1.1,\n2001:db8::5/32",
    ],
    ids=range(6),
)
def test_a_list_of_ranges_as_people_save_it(tmp_path, content):
    clean = parse_rules(MATCH + 'where.ip.in_ranges = ["10.0.0.0/8", "2001:db8::/32"]')
    assert read_list(tmp_path, "ip.in_ranges", content) == clean.digest


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff# Note\r\n Site #2  # since May\r\n\r\n"a,b",,\r\n007\r\n-x',
        'Bad ones\nPublisher ID\nSite #2\n"a,b"\n007\n-x',
        '"day","publisher"\n1,"Site #2"\n2,"a,b"\n3,"\t007"\n4,"\'-x"',
        "Publisher;Why\nSite #2;bots, many\na,b;\n;none\n007\n-x;",
    ],
)
def test_a_list_of_values_as_people_save_it(tmp_path, content):
    clean = parse_rules(MATCH + 'where.publisher.in = ["Site #2", "a,b", "007", "-x"]')
    assert read_list(tmp_path, "publisher.in", content) == clean.digest
    assert passing('where.agent.in = "a"', "agent", [BROWSER], {"a": BROWSER}) == [BROWSER]


@pytest.mark.parametrize(
    ("test", "content", "words"),
    [
        ("ip.in_ranges", "10.0.0.0/8\n\n10.0.0.256", "line 3: '10.0.0.256' is not an address"),
        ("ip.in_ranges", "10.0.0\n10.0.0.0/8", "line 1: '10.0.0' is not an address"),
        ("ip.in_ranges", "10.0.0.1x\n10.0.0.0/8", "line 1: '10.0.0.1x' is not an address"),
        ("ip.in_ranges", "10.0.0.0/8\nexample.com", "line 2: 'example.com' is not an address"),
        ("ip.in_ranges", "Not Found", "line 1: 'Not Found' is not an address"),
        ("ip.in_ranges", "10.0.0.0,10.0.0.9,A", "line 1: '10.0.0.0,10.0.0.9,A' has several addresses"),
        ("ip.in_ranges", '{"error": "Not Found"}', "is JSON that holds no address"),
        ("ad.in", "1\n2,3", "line 2: '2,3' has several values"),
        ("ad.in", "note,ad\na,b,3", "line 2: 'a,b,3' does not have the header's 2 columns"),
        ("ad.in", "1\n1.23E+11", "line 2: '1.23E+11' is an id that a spreadsheet rounded"),
        ("ad.in", "1\né".encode("latin-1"), "line 2: this is not UTF-8"),
    ],
)
def test_a_wrong_list_is_refused_with_both_lines(tmp_path, test, content, words):
    with pytest.raises(UserError, match=r"r\.toml, line 3: .*list\.txt") as raised:
        read_list(tmp_path, test, content)
    assert words in str(raised.value)


def test_a_list_that_is_left_out_is_the_one_in_force():
    text = MATCH + 'where.ip.in_ranges = "r"\nunless.ad.in = "a"'
    in_force = parse_rules(text, {"r": "10.0.0.0/8", "a": "7"})
    edited = text.replace("rules.a", "rules.b")
    expected = parse_rules(edited, {"r": "10.0.0.0/8", "a": "8"})
    assert parse_rules(edited, {"a": "8"}, in_force=in_force) == expected
    assert "line 4: the list 'a' was not sent" in refusal(text.replace(".ad.", ".user."), in_force=in_force)


def test_the_limits_on_size(monkeypatch):
    assert "over 1 MiB" in refusal("#" * (MAX_FILE_BYTES + 1))
    assert "nest too deeply" in refusal("a = " + "[" * 5000)
    text = MATCH + 'where.ad.in = "a"\nunless.ip.in_ranges = "r"'
    assert "32 MiB" in refusal(text, {"a": "7" * (conditions.MAX_LIST_BYTES + 1)})
    monkeypatch.setattr(conditions, "MAX_LIST_ITEMS", 4)
    in_force = parse_rules(text, {"a": "7\n8", "r": "::1\n::3"})
    assert "line 4: a file's lists may have 4 items" in refusal(text, {"a": "7\n8\n9"}, in_force=in_force)
    assert "line 4: a file's lists may have 4 items" in refusal(
        text, {"r": "::1\n::3\n::5"}, in_force=in_force
    )
