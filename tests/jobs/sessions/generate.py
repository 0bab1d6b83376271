"""Seeded actions and profiles. It imports nothing of adflow."""

from random import Random
from typing import NamedTuple

# Two hours before the midnight, in UTC, that begins August 15, 2020.
START_MS = 1_597_442_400_000
KEYWORDS = ["火锅", "新辣道鱼火锅", "a|b=c,d", "Ad", "ad", "温泉", "👍", "tea cups"]
CITIES = ["北京", "上海", "city1", "city10"]

# Either side of every bucket's end, and long enough to pass a midnight or two.
_LENGTHS_S = [0, 1, 3, 4, 6, 7, 9, 10, 30, 31, 60, 61, 180, 181, 600, 601, 1800, 1801, 30_000, 100_000]


class Action(NamedTuple):
    user: str
    session: str
    time_ms: int
    keyword: str | None = None
    click: str | None = None
    orders: tuple[str, ...] = ()
    payments: tuple[str, ...] = ()

    def line(self):
        orders, payments = ",".join(self.orders) or "null", ",".join(self.payments) or "\\N"
        return (
            f"2020-08-15\t{self.user}\t{self.session}\t7\t{self.time_ms}\t{self.keyword or 'null'}\t"
            f"{self.click or -1}\t{self.click or -1}\t{orders}\t{orders}\t{payments}\t{payments}\t3"
        )


class Profile(NamedTuple):
    user: str
    age: int | None = None
    professional: str | None = None
    city: str | None = None
    sex: str | None = None

    def line(self):
        facts = ("null" if fact is None else str(fact) for fact in self[1:])
        return "\t".join([self.user, f"user{self.user}", "name", *facts])


def actions(seed, sessions, *, users=50, categories=25, steps=(1, 3, 4, 7, 10), start_ms=START_MS, hours=30):
    """Yields session after session. They start within `hours`, and some users share a session id."""
    random = Random(seed)
    names = [str(number) for number in range(1, categories - 1)] + ["007", "家电"]
    for number in range(sessions):
        user = str(random.randrange(users))
        session = str(number % 5) if number % 10 == 0 and number < 1000 else f"{random.getrandbits(128):032x}"
        first_ms = start_ms + random.randrange(hours * 3_600_000)
        length_ms = random.choice(_LENGTHS_S) * 1000 + random.choice((0, 999))
        for step in range(random.choice(steps)):
            where = user, session, first_ms + (step * length_ms if step < 2 else random.randint(0, length_ms))
            kind = random.random()
            if kind < 0.5:
                yield Action(*where, click=random.choice(names))
            elif kind < 0.75:
                yield Action(*where, keyword=random.choice(KEYWORDS))
            else:
                listed = tuple(random.choices(names, k=random.randint(1, 3)))
                yield Action(*where, orders=listed) if kind < 0.9 else Action(*where, payments=listed)


def profiles(seed, users=50):
    """One each for nine users in ten, some with a fact missing."""
    random = Random(seed)
    return [
        Profile(
            str(user),
            random.choice([None, *range(18, 30)]),
            random.choice([None, "professional1", "professional12", "教师"]),
            random.choice([None, *CITIES]),
            random.choice([None, "male", "female", "female"]),
        )
        for user in range(users)
        if user % 10 != 3
    ]


def task(seed):
    """A task with a few of the filters, which suits the defaults of `actions`."""
    random = Random(seed)
    filters = {
        "startDate": random.choice(["2020-08-15", "2020-08-16"]),
        "endDate": "2020-08-16",
        "startAge": random.randint(18, 23),
        "endAge": random.randint(23, 30),
        "professionals": ["professional1", "教师"],
        "cities": random.sample(CITIES, 3),
        "sex": random.choice(["male", "female"]),
        "keywords": random.sample(KEYWORDS, 3),
        "categoryIds": ["1", "7", "家电"],
    }
    chosen = dict(random.sample(sorted(filters.items()), random.randint(0, 3)))
    return chosen | {"sampleSize": random.choice([0, 1, 7, 40, 10_000]), "seed": random.randrange(3)}
