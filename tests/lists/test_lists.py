"""Lists for rules, as they are published and typed: every item, whole, or a refusal with the cause."""

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.rules.file import parse_rules, warnings_about

MATCH = '[rules.a]\nkind = "match"\nwhere.'
BLOCK = "203.0.113.0/24"


def listed(test, text):
    return parse_rules(f'{MATCH}{test} = "list"', {"list": text}).rules[0].where[0].argument


def inline(test, items):
    return parse_rules(f"{MATCH}{test} = {items}").rules[0].where[0].argument


@pytest.mark.parametrize(
    ("test", "text", "items"),
    [
        ("ad.in", "google\nbing\nads\nfb", ["google", "bing", "ads", "fb"]),
        ("ad.in", "ads\nfb", ["ads", "fb"]),
        ("ad.in", "Big sale\nad\nfb", ["Big sale", "ad", "fb"]),
        ("ad.in", "ads\n7\n8", ["7", "8"]),
        ("ad.in", "7\n8\nad_id\n9", ["7", "8", "ad_id", "9"]),
        ("ad.in", "ad,why\n7,bots\nwhy,ad\nspam,8", ["7", "8"]),
        ("ad.in", "7 #old\n;8\n// 9\n-- 10\n/* 11\n12 */\n<!-- 13 -->\n14 // new", ["7", "14"]),
        ("ad.in", '{"data": [{"ad_id": 7, "tags": ["a"]}, {"ad_id": "b"}]}', ["7", "b"]),
        ("ad.in", '["a", 7]', ["a", "7"]),
        (
            "publisher.in",
            "127.0.0.1 localhost\n::1 ip6-loopback\n0.0.0.0\ta.example b.example #x\n#0.0.0.0 c.example",
            ["a.example", "b.example"],
        ),
        ("agent.in", "User agent\nA/1 (b; c, d)", ["A/1 (b; c, d)"]),
    ],
)
def test_every_value_is_listed(test, text, items):
    assert listed(test, text) == sorted(items)


@pytest.mark.parametrize(
    "text",
    [
        "network,prefix\n203.0.113.0,24",
        "Mask length;IP\n24;203.0.113.0",
        "ip prefixlen\n203.0.113.0 /24",
        "203.0.113.0,/24",
        "203.0.113.0 / 24 Hosting",
        "203.0.113.0 255.255.255.0",
        "203.0.113.0/255.255.255.0",
        "ip,netmask\n203.0.113.0,255.255.255.0",
        "203.0.113.0 to 203.0.113.255",
        "203.0.113.0,203.0.113.127,A\n203.0.113.128,203.0.113.130,B\n203.0.113.131,203.0.113.255,C",
        "first,last\n203.0.113.0,203.0.113.2\n203.0.113.3,203.0.113.255",
        "# Top\nStart\tEnd\tNetblock\tAttacks\n203.0.113.0\t203.0.113.255\t24\t512",
        f"allow 192.0.2.1;\ndeny {BLOCK}; # 192.0.2.2\nallow all;",
        f"{BLOCK}\n;192.0.2.1\n//192.0.2.2\n-- 192.0.2.3\n!192.0.2.4\nREM 192.0.2.5\n/*\n192.0.2.6\n*/",
        f"Require not ip {BLOCK}\nRequire ip 192.0.2.1\nAllow from 192.0.2.2",
        f"-A INPUT -s {BLOCK} -j DROP\n-A INPUT -s 192.0.2.1 -j ACCEPT",
        f"cidr,owner,action\n{BLOCK},Trusted Cloud,block\n192.0.2.1,Office,Allow",
        f"cidr,blocked\n{BLOCK},true\n192.0.2.1,false",
        f'{{"values": [{{"name": "a", "properties": {{"addressPrefixes": ["{BLOCK}"]}}}}]}}',
        f'{{"cidr": "{BLOCK}", "sblid": "SBL1"}}\n{{"type": "metadata", "records": 1}}',
        f'{{"deny": ["{BLOCK}"], "allow": ["192.0.2.1"], "except": "192.0.2.2"}}',
        '[{"ip": "203.0.113.0", "prefixLength": 24}]',
        '[{"start": "203.0.113.0", "end": "203.0.113.255"}]',
    ],
)
def test_a_range_is_read_whole_and_nothing_else(text):
    assert listed("ip.in_ranges", text) == inline("ip.in_ranges", [BLOCK])


@pytest.mark.parametrize("text", ["ip,hits\n192.0.2.8,30", "192.0.2.8\t3", "17,192.0.2.8,2026-01-24"])
def test_a_count_beside_an_address_is_no_length(text):
    assert listed("ip.in_ranges", text) == inline("ip.in_ranges", ["192.0.2.8"])


@pytest.mark.parametrize(
    ("test", "text", "words"),
    [
        *(
            ("ip.in_ranges", f"203.0.113.0{rest}", "may be the length")
            for rest in (",24", " 24", "\t24\tA", " ; 24", " (24)", "|256|20260101", ",255", " len=24")
        ),
        ("ip.in_ranges", "Netz;Länge\n203.0.113.0;24", "may be the length"),
        ("ip.in_ranges", "start,size\n203.0.113.8,4", "may be the length"),
        ("ip.in_ranges", "network,prefix\n203.0.113.0,n/a", "is not an address"),
        ("ip.in_ranges", "203.0.113.0-255", "is not an address"),
        ("ip.in_ranges", "203.0.113.0 0.0.0.255", "lower address"),
        ("ip.in_ranges", "192.0.2.1,192.0.2.200", "several addresses"),
        ("ip.in_ranges", f"allow 203.0.113.5;\ndeny {BLOCK};", "line 1: this allows a part"),
        ("ip.in_ranges", "allow 192.0.2.1;", "only allows"),
        ("ip.in_ranges", f"allow 192.0.2.1; deny {BLOCK};", "may allow"),
        ("ip.in_ranges", f"[allow]\n192.0.2.1\n[deny]\n{BLOCK}", "line 1"),
        ("ip.in_ranges", f"Allowed:\n192.0.2.1\n\n{BLOCK}", "line 1"),
        ("ip.in_ranges", f"{BLOCK};spam\n;192.0.2.2", "line 2"),
        ("ip.in_ranges", f"farm.example\n{BLOCK}", "line 1: 'farm.example' is not an address"),
        ("ip.in_ranges", "0.0.0.0 farm.example", "hosts file"),
        ("publisher.in", "||farm.example^", "blocker's pattern"),
        ("publisher.in", "address=/farm.example/0.0.0.0", "blocker's pattern"),
        ("ad.in", "google,bing\nads,fb", "several values"),
        ("ad.in", "google,bing,ads,fb", "several values"),
        ("ad.in", "ad\n7,8", "header's 1 columns"),
        ("ad.in", "7\n/* 8\n9", "does not end"),
    ],
)
def test_a_line_in_doubt_is_refused(test, text, words):
    with pytest.raises(UserError, match=words):
        listed(test, text)


def test_listing_unknown_raises_no_warning():
    file = parse_rules(f'{MATCH}city.in = ["unknown"]')
    assert warnings_about(file, {"user", "city"}, "--fields") == []
