"""Ad clicks: rules, bans, counts, top ads, the trend and bills.

verdict.py, rules/kinds.py   what makes a click invalid: start here
agents.py                    the steps that a click passes, with `channels.py` and `tables.py`
screen.py, rekeyed.py        storing clicks, and showing them to the rules
blacklist.py, changes.py     bans, and taking counted clicks back
count.py, trend.py, top.py   the sums
ads.py, bills.py             prices and money
history.py, adjustments.py   final days, and their corrections
api/, commands/, outputs.py  the answers, the commands, and the copies in Redis and MySQL
verify/                      a recount that shares no rule with the agents
"""

# The modules that hold these sides of the job: see `adflow.registry`.
SIDES = {
    "cli": "commands",
    "routes": "api.routes",
    "verify": "verify.compare",
    "audit": "upkeep",
    "privacy": "upkeep",
    "repartition": "upkeep",
    "check": "services",
    "demo": "commands.rules",
}
