"""The files that the manual's commands name."""

import gzip

from tests.jobs.sessions.generate import Profile, actions

_CLICKS = [
    f"2020-08-15 09:{user % 60:02}:00,河北,石家庄,{user},{ad}"
    for user in range(1001, 1021)
    for ad in range(1 + user % 12, 13)
] + [f"2020-08-15 09:30:{n % 60:02},河北,石家庄,42,7" for n in range(101)]
_EVENTS = ["7,-85,2020-08-15 12:00:00"]

FILES = {
    "clicks.csv": _CLICKS,
    "export.csv.gz": ["ip,app,click_time", "1001,3,2020-08-15 09:00:00"],
    "areas.csv": ["河北,华北"],
    "ads.csv": ["ad,name,advertiser,cpc", "7,Red Shoes,Acme,0.40"],
    "bans.txt": ["9001", "9002"],
    "searches.tsv": [f"2020-08-15\t火锅\t{user}\t北京" for user in (1001, 1002)],
    "measurements.csv": _EVENTS,
    "events.csv": _EVENTS,
    "resources/2020-08-15.csv": ["7,500,2020-08-15 06:00:00"],
    "actions.txt": [action.line() for action in actions(seed=1, sessions=20, users=5)],
    "users.txt": [Profile(str(user), 30, "teacher", "北京", "female").line() for user in range(5)],
    "task.json": ['{"startAge": 20}'],
}


def write_examples(folder):
    for name, lines in FILES.items():
        data = "".join(f"{line}\n" for line in lines).encode()
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
