"""Session statistics: summaries of users' sessions, and the tasks that run over them."""

# The modules that hold these sides of the job: see `adflow.registry`.
SIDES = {"privacy": "upkeep", "repartition": "upkeep", "migrations": "upkeep"}
