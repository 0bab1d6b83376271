"""A task's answer, worked out the plain way from every action. It imports nothing of adflow."""

import hashlib
from collections import Counter, defaultdict
from datetime import datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

_VISITS = ["0s", "1s_3s", "4s_6s", "7s_9s", "10s_30s", "30s_60s", "1m_3m", "3m_10m", "10m_30m", "30m"]
_VISIT_ENDS = [0, 3, 6, 9, 30, 60, 180, 600, 1800]
_STEPS = ["1_3", "4_6", "7_9", "10_30", "30_60", "60"]
_STEP_ENDS = [3, 6, 9, 30, 60]
_KEYS = ("sessions", "visit_length", "step_length", "categories", "sample")


def counted(answer):
    """The part of adflow's answer that `recount` gives."""
    return {key: answer[key] for key in _KEYS}


def recount(actions, profiles, task, timezone="UTC"):
    """`actions` and `profiles` are those of generate.py. The task's lists are arrays."""
    zone = ZoneInfo(timezone)
    profile_of = {profile.user: profile for profile in profiles}
    everything = defaultdict(list)
    for action in actions:
        day = datetime.fromtimestamp(action.time_ms // 1000, zone).date().isoformat()
        if task.get("startDate", "0") <= day <= task.get("endDate", "9"):
            everything[action.user, action.session].append(action)
    sessions = {who: own for who, own in everything.items() if _passes(own, profile_of.get(who[0]), task)}
    return {
        "sessions": len(sessions),
        "visit_length": _buckets(map(_seconds, sessions.values()), _VISITS, _VISIT_ENDS),
        "step_length": _buckets(map(len, sessions.values()), _STEPS, _STEP_ENDS),
        "categories": _categories(sessions),
        "sample": [_entry(sessions[who], zone) for who in _sample(sessions, task, zone)],
    }


def _passes(actions, profile, task):
    age, professional, city, sex = profile[1:] if profile else (None,) * 4
    tests = {
        "startAge": lambda bound: age is not None and age >= bound,
        "endAge": lambda bound: age is not None and age <= bound,
        "professionals": lambda wanted: professional in wanted,
        "cities": lambda wanted: city in wanted,
        "sex": lambda wanted: sex == wanted,
        "keywords": lambda wanted: any(action.keyword in wanted for action in actions),
        "categoryIds": lambda wanted: any(action.click in wanted for action in actions),
    }
    return all(test(task[key]) for key, test in tests.items() if key in task)


def _seconds(actions):
    times = [action.time_ms for action in actions]
    return (max(times) - min(times)) // 1000


def _start(actions, zone):
    return datetime.fromtimestamp(min(action.time_ms for action in actions) // 1000, zone)


def _buckets(values, names, ends):
    counts = Counter(names[sum(value > end for end in ends)] for value in values)
    return {name: counts[name] for name in names}


def _by_id(id_):
    return (int(id_) if set(id_) <= set("0123456789") else float("inf")), id_


def _categories(sessions):
    actions = [action for own in sessions.values() for action in own]
    clicks = Counter(action.click for action in actions if action.click)
    orders = Counter(category for action in actions for category in action.orders)
    payments = Counter(category for action in actions for category in action.payments)
    ranked = sorted(
        clicks + orders + payments, key=lambda c: (-clicks[c], -orders[c], -payments[c], _by_id(c))
    )
    return [
        {
            "category": category,
            "clicks": clicks[category],
            "orders": orders[category],
            "payments": payments[category],
            "sessions": _top_sessions(actions, category),
        }
        for category in ranked[:10]
    ]


def _top_sessions(actions, category):
    clicks = Counter((action.session, action.user) for action in actions if action.click == category)
    ranked = sorted(clicks, key=lambda who: (-clicks[who], _by_id(who[0]), _by_id(who[1])))
    return [
        {"session": session, "user": user, "clicks": clicks[session, user]} for session, user in ranked[:10]
    ]


def _sample(sessions, task, zone):
    size = min(task.get("sampleSize", 100), len(sessions))
    hours = defaultdict(list)
    for who, own in sessions.items():
        start = _start(own, zone)
        hours[start.date(), start.hour].append(who)
    owed = {hour: Fraction(size * len(hours[hour]), len(sessions)) for hour in sorted(hours)}
    places = Counter()
    for _ in range(size):
        places[max(owed, key=lambda hour: owed[hour] - places[hour])] += 1

    def digest(who):
        return hashlib.sha256(b"\0".join(str(part).encode() for part in (task.get("seed", 0), *who))).digest()

    return [who for hour in owed for who in sorted(hours[hour], key=digest)[: places[hour]]]


def _entry(actions, zone):
    keywords = sorted({action.keyword for action in actions} - {None})
    categories = sorted({action.click for action in actions} - {None}, key=_by_id)
    return {
        "session": actions[0].session,
        "user": actions[0].user,
        "start_time": _start(actions, zone).isoformat(),
        "seconds": _seconds(actions),
        "steps": len(actions),
        "search_keywords": keywords[:100],
        "click_category_ids": categories[:100],
        "truncated": len(keywords) > 100 or len(categories) > 100,
    }
