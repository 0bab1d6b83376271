"""Seeded searches, and a recount that shares no code with adflow."""

from collections import defaultdict
from datetime import datetime
from random import Random
from zoneinfo import ZoneInfo

CITIES = ("北京", "天津", "南京", "上海", "")
_WORDS = ("火锅", "新辣道鱼火锅", "北京烤鸭", "a|b=c,d", "hot pot", "Ad", "ad", "𠮷", "7", "007", "10", "9")


def searches(seed, count, start_ms, *, days=3, users=1000, keywords=200):
    """Yield `count` lines in no order of time, over `days` from `start_ms`. A few keywords are popular."""
    random = Random(seed)
    words = [*_WORDS, *(f"word {number}" for number in range(keywords))][:keywords]
    for _ in range(count):
        time_ms = start_ms + random.randrange(int(days * 86_400_000))
        keyword = words[int(random.random() ** 3 * keywords)]
        yield f"{time_ms}\t{keyword}\t{random.randrange(users)}\t{random.choice(CITIES)}"


def recount(lines, *, timezone="UTC", cities=(), top_n=3):
    """[(day, [(keyword, users)])], in the order that days are listed."""
    users = defaultdict(lambda: defaultdict(set))
    for line in lines:
        time_ms, keyword, user, city = line.split("\t")
        if not cities or city in cities:
            day = datetime.fromtimestamp(int(time_ms) // 1000, ZoneInfo(timezone)).date().isoformat()
            users[day][keyword].add(user)
    days = [
        (day, sorted(((word, len(ids)) for word, ids in words.items()), key=_rank)[:top_n])
        for day, words in users.items()
    ]
    return sorted(days, key=lambda day: (-sum(count for _, count in day[1]), day[0]))


def as_recount(answer):
    """The answer of /api/keywords or `report searches --json`, in the shape of `recount`."""
    return [(day["day"], [(k["keyword"], k["users"]) for k in day["keywords"]]) for day in answer["days"]]


def _rank(entry):
    word, count = entry
    return -count, int(word) if word.isascii() and word.isdigit() else float("inf"), word
