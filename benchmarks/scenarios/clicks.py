"""The click job through a backlog, and what is then asked of the day that it holds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.harness.drain import drain
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Clicks
from benchmarks.peers.flink import Flink
from benchmarks.recount import SEARCHED, Recount
from benchmarks.scenarios.compare import compare_rules
from benchmarks.scenarios.workers import ClickWorkers
from benchmarks.spellings import JSON, Registry
from benchmarks.workloads import EDITED_RULES, FIVE_RULES, mixed, rules_file
from tests.support import until

_WORKERS = 2


@contextmanager
def _workers(rig: Rig, clicks: Clicks, **settings: object) -> Iterator[ClickWorkers]:
    with ExitStack() as stack:
        if clicks.spelling.frame:
            settings["schema_registry"] = stack.enter_context(Registry()).url
        app = stack.enter_context(rig.app(**clicks.settings, **settings))
        yield ClickWorkers(rig, app, _WORKERS, clicks.rules)


def _drain(rig: Rig, engine: ClickWorkers, clicks: Clicks) -> Figures:
    figures = drain(rig, engine, clicks)
    state_bytes = sum(worker["state_bytes"] for worker in engine.status()["workers"])
    return figures | {"state_mib": state_bytes / 2**20}


def click_rate(rig: Rig, clicks: Clicks, **settings: object) -> Iterator[Figures]:
    with _workers(rig, clicks, **settings) as engine:
        yield _drain(rig, engine, clicks)


def flink_rate(rig: Rig, prepared: tuple[list[str], Clicks]) -> Iterator[Figures]:
    command, clicks = prepared
    with Flink(rig, command, clicks) as engine:
        yield drain(rig, engine, clicks)


def prepare_what_if(cache: Cache) -> tuple[Clicks, Recount]:
    clicks = cache.clicks(mixed, 500_000, FIVE_RULES, JSON)
    return clicks, cache.recount([clicks.table], clicks.threshold, EDITED_RULES)


def what_if(rig: Rig, prepared: tuple[Clicks, Recount]) -> Iterator[Figures]:
    clicks, edited = prepared
    file = rig.folder / "edited.toml"
    file.write_text(rules_file(EDITED_RULES))
    with _workers(rig, clicks) as engine:
        yield _drain(rig, engine, clicks)
        seconds, answer = engine.ask("what-if", "--rules", file)
        compare_rules(answer, edited)
        require_equal(
            "valid clicks", [day["valid_after"] for day in answer["days"]], [edited.ledger()["valid"]]
        )
        yield {"what_if_s": seconds}


def big_day(rig: Rig, clicks: Clicks) -> Iterator[Figures]:
    expected: Recount = clicks.expected
    with _workers(rig, clicks, redis=True) as engine:
        yield _drain(rig, engine, clicks)

        bot = max(expected.bot_clicks, key=expected.bot_clicks.__getitem__)
        seconds, answer = engine.ask("blacklist", "why", bot)
        require_equal(f"invalid clicks of {bot}", answer["totals"]["invalid"], expected.bot_clicks[bot])
        yield {"why_s": seconds}

        asked_s = time.monotonic()
        users = engine.first.get("/api/users", contains=SEARCHED)["users"]
        seconds = time.monotonic() - asked_s
        require_equal("users found", {row["user"]: row["clicks"] for row in users}, expected.found)
        yield {"search_s": seconds}

        yield {"ban_s": _ban_busiest(engine, expected)}


def _ban_busiest(engine: ClickWorkers, expected: Recount) -> float:
    """The seconds until the ban is in Redis and its clicks are taken back there too."""
    user, valid = expected.busiest
    day = min(expected.bans.values())
    due = expected.ledger()
    due |= {"valid": due["valid"] - valid, "invalid": due["invalid"] + valid}
    app, asked_s = engine.app, time.monotonic()
    engine.first.post(f"/api/blacklist/{user}/ban", {"reason": "benchmark", "day": day})
    until(lambda: app.redis.sismember(f"{app.redis_prefix}ads:blacklist", user), what="the ban in Redis")
    engine.wait_for_ledger(due)
    return time.monotonic() - asked_s
