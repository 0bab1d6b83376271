"""A left join of events with the rows of daily resource files."""

# The modules that hold these sides of the job: see `adflow.registry`.
SIDES = {
    "metrics": "routes",
    "migrations": "matching",
    "repartition": "agents",
    "services": "watch",
    "check": "watch",
}
