"""Ad clicks: rules, bans, counts, top ads, the trend and bills. `verdict.py` says which are invalid."""

# The modules that hold these sides of the job: see `adflow.registry`.
SIDES = {
    "cli": "commands",
    "routes": "api.routes",
    "verify": "verify.compare",
    "audit": "upkeep",
    "privacy": "upkeep",
    "repartition": "upkeep",
    "check": "services",
    "demo": "metrics",
}
