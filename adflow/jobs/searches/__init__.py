"""Each day's top search keywords, by exact distinct users."""

# The modules that hold these sides of the job: see `adflow.registry`.
SIDES = {"routes": "outputs", "privacy": "searchers", "migrations": "searchers", "repartition": "searchers"}
